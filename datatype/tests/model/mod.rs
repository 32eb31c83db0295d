//! Layouts as plain data, and a naive interpreter of them that lists every element as the MPI standard's type maps do.
#![allow(dead_code, reason = "each test binary uses a part")]

use std::iter::repeat;

use telpher_datatype::{Datatype, Distribution, Error, Isa, Order, Primitive};

/// A layout's description.
#[derive(Clone, Debug)]
pub enum Spec {
    Primitive(Primitive),
    Struct(Vec<(usize, isize, Spec)>),
    Nested(Constructor, Box<Spec>),
}

/// A constructor that takes one inner layout. `bytes` selects its `h` form, whose offsets count bytes.
#[derive(Clone, Debug)]
pub enum Constructor {
    Contiguous { count: usize },
    Vector { count: usize, block: usize, stride: isize, bytes: bool },
    Indexed { blocks: Vec<usize>, at: Vec<isize>, bytes: bool },
    IndexedBlock { block: usize, at: Vec<isize>, bytes: bool },
    Strided { counts: Vec<usize>, strides: Vec<isize> },
    Subarray { shape: Shape, part: Shape, start: Vec<usize>, order: Order },
    Darray { shape: Shape, spread: Vec<Distribution>, grid: Shape, rank: usize, order: Order },
    Resized { lower_bound: isize, extent: isize },
}

/// A length for each axis.
type Shape = Vec<usize>;

impl Spec {
    pub fn build(&self) -> Result<Datatype, Error> {
        match self {
            Self::Primitive(primitive) => Ok((*primitive).into()),
            Self::Struct(fields) => {
                let built: Vec<_> = fields.iter().map(|f| f.2.build()).collect::<Result<_, _>>()?;
                let fields = fields.iter().zip(&built).map(|(&(count, at, _), of)| (count, at, of));
                Datatype::structure(&Vec::from_iter(fields))
            }
            Self::Nested(constructor, of) => constructor.clone().build(&of.build()?),
        }
    }

    pub fn type_map(&self) -> TypeMap {
        match self {
            &Self::Primitive(primitive) => {
                TypeMap { elements: vec![(0, primitive)], markers: None }
            }
            Self::Struct(fields) => {
                let mut all = TypeMap::default();
                for (count, at, of) in fields {
                    all.add(&of.type_map().blocks([(*count, *at)], true), 0);
                }
                all
            }
            Self::Nested(constructor, of) => constructor.clone().type_map(of.type_map()),
        }
    }
}

impl Constructor {
    pub fn of(self, inner: Spec) -> Spec {
        Spec::Nested(self, Box::new(inner))
    }

    fn build(self, of: &Datatype) -> Result<Datatype, Error> {
        match self {
            Self::Contiguous { count } => of.contiguous(count),
            Self::Vector { count, block, stride, bytes: false } => of.vector(count, block, stride),
            Self::Vector { count, block, stride, bytes: true } => of.hvector(count, block, stride),
            Self::Indexed { blocks, at, bytes: false } => of.indexed(&blocks, &at),
            Self::Indexed { blocks, at, bytes: true } => of.hindexed(&blocks, &at),
            Self::IndexedBlock { block, at, bytes: false } => of.indexed_block(block, &at),
            Self::IndexedBlock { block, at, bytes: true } => of.hindexed_block(block, &at),
            Self::Strided { counts, strides } => of.strided(&counts, &strides),
            Self::Subarray { shape, part, start, order } => {
                of.subarray(&shape, &part, &start, order)
            }
            Self::Darray { shape, spread, grid, rank, order } => {
                of.darray(&shape, &spread, &grid, rank, order)
            }
            Self::Resized { lower_bound, extent } => of.resized(lower_bound, extent),
        }
    }

    fn type_map(self, of: TypeMap) -> TypeMap {
        match self {
            Self::Contiguous { count } => of.blocks([(count, 0)], true),
            Self::Vector { count, block, stride, bytes } => {
                of.blocks((0..count as isize).map(|i| (block, i * stride)), bytes)
            }
            Self::Indexed { blocks, at, bytes } => of.blocks(blocks.into_iter().zip(at), bytes),
            Self::IndexedBlock { block, at, bytes } => of.blocks(repeat(block).zip(at), bytes),
            Self::Strided { counts, strides } => {
                counts.iter().zip(strides).rfold(of, |inner, (count, stride)| {
                    inner.blocks((0..*count as isize).map(|i| (1, i * stride)), true)
                })
            }
            Self::Subarray { shape, part, start, order } => {
                let takes = |axis: usize, i| (start[axis]..start[axis] + part[axis]).contains(&i);
                of.array(&shape, order, takes)
            }
            Self::Darray { shape, spread, grid, rank, order } => {
                of.array(&shape, order, |axis, i| {
                    let chunk = match spread[axis] {
                        Distribution::None => shape[axis],
                        Distribution::Block => shape[axis].div_ceil(grid[axis]),
                        Distribution::BlockOf(chunk) | Distribution::Cyclic(chunk) => chunk,
                        other => panic!("the model lacks {other:?}"),
                    };
                    let position = rank / grid[axis + 1..].iter().product::<usize>() % grid[axis];
                    i / chunk % grid[axis] == position
                })
            }
            Self::Resized { lower_bound, extent } => {
                TypeMap { markers: Some((lower_bound, lower_bound + extent)), ..of }
            }
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct TypeMap {
    pub elements: Vec<(isize, Primitive)>,
    markers: Option<(isize, isize)>,
}

impl TypeMap {
    fn add(&mut self, other: &Self, at: isize) {
        self.elements
            .extend(other.elements.iter().map(|(offset, primitive)| (at + offset, *primitive)));
        if let Some((low, high)) = other.markers {
            let (lowest, highest) = self.markers.unwrap_or((isize::MAX, isize::MIN));
            self.markers = Some((lowest.min(at + low), highest.max(at + high)));
        }
    }

    fn blocks(&self, blocks: impl IntoIterator<Item = (usize, isize)>, bytes: bool) -> Self {
        let (mut all, extent) = (Self::default(), self.bounds()[2]);
        for (count, at) in blocks {
            (0..count as isize)
                .for_each(|i| all.add(self, if bytes { at } else { at * extent } + i * extent));
        }
        all
    }

    fn array(&self, shape: &[usize], order: Order, takes: impl Fn(usize, usize) -> bool) -> Self {
        let mut axes: Vec<_> = (0..shape.len()).collect();
        if order == Order::C {
            axes.reverse();
        }
        let is_taken = |cell: &usize| {
            axes.iter()
                .try_fold(*cell, |rest, &axis| {
                    takes(axis, rest % shape[axis]).then(|| rest / shape[axis])
                })
                .is_some()
        };
        let cells = shape.iter().product::<usize>();
        let taken = self.blocks((0..cells).filter(is_taken).map(|cell| (1, cell as isize)), false);
        Self { markers: Some((0, cells as isize * self.bounds()[2])), ..taken }
    }

    /// In the order of [`bounds_of`].
    pub fn bounds(&self) -> [isize; 5] {
        let sizes = || self.elements.iter().map(|(_, primitive)| primitive.size());
        let low = self.elements.iter().map(|element| element.0).min().unwrap_or(0);
        let ends = self.elements.iter().map(|(at, primitive)| at + primitive.size() as isize);
        let high = ends.max().unwrap_or(0);
        let padded = low + high.abs_diff(low).next_multiple_of(sizes().max().unwrap_or(1)) as isize;
        let (lower_bound, upper_bound) = self.markers.unwrap_or((low, padded));
        [sizes().sum::<usize>() as isize, lower_bound, upper_bound - lower_bound, low, high - low]
    }

    /// The offset of each packed byte.
    pub fn offsets(&self) -> Vec<isize> {
        self.elements
            .iter()
            .flat_map(|(at, primitive)| *at..at + primitive.size() as isize)
            .collect()
    }
}

/// Size, lower bound, extent, true lower bound and true extent.
pub fn bounds_of(layout: &Datatype) -> [isize; 5] {
    let (size, true_extent) = (layout.size() as isize, layout.true_extent() as isize);
    [size, layout.lower_bound(), layout.extent(), layout.true_lower_bound(), true_extent]
}

/// Bytes that depend on their position and on `seed`.
pub fn noise(len: usize, seed: u64) -> Vec<u8> {
    let mix = |x: u64| (x ^ x >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    (0..len as u64).map(|i| (mix(mix(i + 1).wrapping_add(seed)) >> 56) as u8).collect()
}

/// Checks that `layout` packs and unpacks the bytes at `offsets` and no others, with every instruction set, whole and
/// in segments of each of `sizes`, which are unpacked in reverse. If it overlaps itself, it must be refused as a
/// destination.
pub fn check_transfers(layout: &Datatype, offsets: &[isize], sizes: &[usize]) {
    const GUARD: usize = 70;
    let origin = GUARD + offsets.iter().min().map_or(0, |low| low.min(&0).unsigned_abs());
    let places: Vec<_> = offsets.iter().map(|&offset| origin.strict_add_signed(offset)).collect();
    let (source, blank) =
        [1, 2].map(|seed| noise(places.iter().max().unwrap_or(&origin) + GUARD, seed)).into();
    let packed: Vec<_> = places.iter().map(|&place| source[place]).collect();

    let (mut unpacked, mut covered, mut overlaps) =
        (blank.clone(), vec![false; source.len()], false);
    for &place in &places {
        unpacked[place] = source[place];
        overlaps |= std::mem::replace(&mut covered[place], true);
    }

    for (isa, &size) in Isa::available()
        .flat_map(|isa| sizes.iter().chain([&usize::MAX]).map(move |size| (isa, size)))
    {
        let view = layout.view_at(&source, origin).unwrap().with_isa(isa);
        assert_eq!(view.len(), packed.len(), "{layout:?}");
        // Pack in reverse too, so that a write past a segment's end corrupts a segment that is already packed.
        let mut out = vec![0xee; packed.len() + GUARD];
        for (i, segment) in out[..packed.len()].chunks_mut(size).enumerate().rev() {
            view.pack(i * size, segment);
        }
        let (written, guard) = out.split_at(packed.len());
        assert!(written == packed, "packing {layout:?} with {isa} in segments of {size}");
        assert!(guard == [0xee; GUARD], "packing {layout:?} with {isa} wrote past the end");

        let mut buffer = blank.clone();
        let into = layout.view_mut_at(&mut buffer, origin);
        if overlaps {
            assert_eq!(into.unwrap_err(), Error::Overlap, "{layout:?}");
            continue;
        }
        let mut into = into.unwrap().with_isa(isa);
        for (i, segment) in packed.chunks(size).enumerate().rev() {
            into.unpack(i * size, segment);
        }
        assert!(buffer == unpacked, "unpacking {layout:?} with {isa} in segments of {size}");
    }
}
