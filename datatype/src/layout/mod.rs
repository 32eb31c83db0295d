//! Layouts as they are described: a graph of five shapes, to which every constructor reduces.
#![forbid(unsafe_code)]

mod array;
mod bounds;
mod constructors;
mod print;
mod wire;

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

pub use array::{Distribution, Order};
use bounds::Bounds;

use crate::element::Schema;
use crate::plan::{Part, Plan};
use crate::sequence::Sequence;
use crate::{Element, Error, Primitive, Signature};

/// Which bytes of a buffer make up a message, in what order, and what their types are.
///
/// Start from [`Datatype::of`] and nest constructors as in MPI, whose rules for size, bounds and extent hold here too.
/// A layout is immutable and cheap to clone. It is compiled when it is first used, so keep it rather than build it
/// again for each message. Its memory follows the size of its description, not the number of its elements.
///
/// ```
/// use telpher_datatype::Datatype;
///
/// let matrix: Vec<i32> = (0..12).collect(); // 3 rows of 4
/// let column = Datatype::of::<i32>().vector(3, 1, 4)?;
/// assert_eq!((column.size(), column.extent()), (12, 36));
///
/// let mut second = [0; 3];
/// column.view_at(&matrix, 1)?.pack(0, telpher_datatype::bytes_of_mut(&mut second));
/// assert_eq!(second, [1, 5, 9]);
/// # Ok::<(), telpher_datatype::Error>(())
/// ```
#[derive(Clone)]
pub struct Datatype(Arc<Description>);

struct Description {
    shape: Shape,
    bounds: Bounds,
    sequence: Sequence,
    /// A bit for each primitive that occurs.
    primitives: u32,
    depth: usize,
    plan: OnceLock<Plan>,
}

/// Offsets and strides are in bytes. The instances within a block are one extent apart.
enum Shape {
    Primitive(Primitive),
    Vector { count: usize, block: usize, stride: isize, of: Datatype },
    Indexed { blocks: Box<[Block]>, of: Datatype },
    Struct(Box<[(Block, Datatype)]>),
    Resized { lower_bound: isize, extent: isize, of: Datatype },
}

#[derive(Clone, Copy)]
struct Block {
    at: isize,
    count: usize,
}

impl Shape {
    /// The inner layouts, each with its number of instances, in packing order.
    fn contents(&self) -> impl Iterator<Item = (usize, &Datatype)> {
        // Only the count of an empty layout can saturate: any other would have overflowed the size.
        let (only, fields) = match self {
            Self::Primitive(_) => (None, &[][..]),
            Self::Vector { count, block, of, .. } => {
                (Some((count.saturating_mul(*block), of)), &[][..])
            }
            Self::Indexed { blocks, of } => (
                Some((blocks.iter().fold(0, |sum, block| block.count.saturating_add(sum)), of)),
                &[][..],
            ),
            Self::Struct(fields) => (None, &fields[..]),
            Self::Resized { of, .. } => (Some((1, of)), &[][..]),
        };
        only.into_iter().chain(fields.iter().map(|(block, of)| (block.count, of)))
    }

    fn bounds(&self) -> Result<Bounds, Error> {
        let add = |sum: Bounds, block: &Block, of: &Datatype| {
            sum.and(of.0.bounds.block(block.at, block.count)?)
        };
        match self {
            Self::Primitive(primitive) => Ok(Bounds::of(*primitive)),
            Self::Vector { count: 0, .. } => Ok(Bounds::EMPTY),
            Self::Vector { count, block, stride, of } => {
                of.0.bounds.block(0, *block)?.repeated(0, *count, *stride)
            }
            Self::Indexed { blocks, of } => {
                blocks.iter().try_fold(Bounds::EMPTY, |sum, block| add(sum, block, of))
            }
            Self::Struct(fields) => {
                fields.iter().try_fold(Bounds::EMPTY, |sum, (block, of)| add(sum, block, of))
            }
            Self::Resized { lower_bound, extent, of } => of.0.bounds.resized(*lower_bound, *extent),
        }?
        .checked()
    }
}

impl Datatype {
    /// How deep layouts can nest. A constructor takes one level, or up to three for each dimension of an array.
    pub const MAX_DEPTH: usize = 256;

    /// The layout of one `T`. Its extent is `T`'s size.
    ///
    /// # Panics
    /// If `T` is made of structs that nest more than half of [`MAX_DEPTH`](Self::MAX_DEPTH) deep.
    pub fn of<T: Element>() -> Self {
        Schema::of::<T>().one.clone()
    }

    /// The only way to make a layout, so that every one has been checked.
    fn new(shape: Shape) -> Result<Self, Error> {
        let bounds = shape.bounds()?;
        let (mut sequence, mut primitives, mut depth) = match shape {
            Shape::Primitive(primitive) => (Sequence::one(primitive), 1 << primitive as u32, 0),
            _ => (Sequence::EMPTY, 0, 0),
        };
        for (count, of) in shape.contents() {
            sequence = sequence.then(of.0.sequence.times(count));
            primitives |= if count > 0 { of.0.primitives } else { 0 };
            depth = depth.max(of.0.depth + 1);
        }
        if depth > Self::MAX_DEPTH {
            return Err(Error::TooDeep);
        }
        Ok(Self(Arc::new(Description {
            shape,
            bounds,
            sequence,
            primitives,
            depth,
            plan: OnceLock::new(),
        })))
    }

    /// The number of bytes of data, which is the length when packed.
    #[inline]
    pub fn size(&self) -> usize {
        self.0.bounds.size
    }

    /// Where an instance is taken to begin, in bytes from the origin.
    pub fn lower_bound(&self) -> isize {
        self.0.bounds.lower_bound()
    }

    /// The distance in bytes from one instance to the next in an outer layout.
    ///
    /// It is the true extent, padded to a multiple of the largest primitive, unless bounds were set here or in an inner
    /// layout by [`resized`](Self::resized), an array constructor or a derive.
    pub fn extent(&self) -> isize {
        self.0.bounds.extent()
    }

    /// The offset of the lowest byte of data, or 0 if there is none.
    #[inline]
    pub fn true_lower_bound(&self) -> isize {
        self.0.bounds.true_lower_bound()
    }

    /// The distance from the lowest byte of data to one past the highest.
    #[inline]
    pub fn true_extent(&self) -> usize {
        self.0.bounds.true_extent()
    }

    /// What the elements are.
    pub fn signature(&self) -> Signature {
        self.plan().signature
    }

    /// Calls `visit` with the offset and length in bytes of each run of consecutive bytes, in packing order.
    ///
    /// ```
    /// let mut runs = Vec::new();
    /// telpher_datatype::Datatype::of::<f32>().indexed(&[1, 2, 1], &[4, 5, 0])?.for_each_run(|at, len| runs.push((at, len)));
    /// assert_eq!(runs, [(16, 12), (0, 4)]);
    /// # Ok::<(), telpher_datatype::Error>(())
    /// ```
    pub fn for_each_run(&self, visit: impl FnMut(isize, usize)) {
        self.plan().root.for_each_run(visit);
    }

    #[inline]
    pub(crate) fn plan(&self) -> &Plan {
        self.0.plan.get_or_init(|| Plan::new(self.compile(), self.0.sequence.signature()))
    }

    /// Inner layouts keep their plans, so one that occurs many times is compiled, and stored, once.
    fn compile(&self) -> Part {
        let block = |count, of: &Self| of.plan().root.repeated(count, of.extent());
        match &self.0.shape {
            _ if self.size() == 0 => Part::run(0, 0),
            Shape::Primitive(primitive) => Part::run(0, primitive.size()),
            Shape::Vector { count, block: len, stride, of } => {
                block(*len, of).repeated(*count, *stride)
            }
            Shape::Indexed { blocks, of } => {
                let mut by_count = BTreeMap::new();
                let part = |&Block { at, count }| {
                    by_count.entry(count).or_insert_with(|| block(count, of)).moved(at)
                };
                Part::sequence(blocks.iter().map(part))
            }
            Shape::Struct(fields) => Part::sequence(
                fields.iter().map(|(field, of)| block(field.count, of).moved(field.at)),
            ),
            Shape::Resized { of, .. } => of.plan().root.clone(),
        }
    }

    /// The elements in the first `len` packed bytes, or `None` if that is not a whole number of them.
    pub(crate) fn prefix(&self, mut len: usize) -> Option<Sequence> {
        let mut sequence = Sequence::EMPTY;
        if len == self.size() {
            return Some(self.0.sequence);
        }
        for (count, of) in self.0.shape.contents().filter(|(_, of)| of.size() > 0) {
            let whole = count.min(len / of.size());
            sequence = sequence.then(of.0.sequence.times(whole));
            len -= whole * of.size();
            if whole < count {
                return Some(sequence.then(of.prefix(len)?));
            }
        }
        (len == 0).then_some(sequence)
    }

    /// Calls `visit` with the offset of each `wanted` primitive, when the origin is at `origin`.
    pub(crate) fn find(&self, wanted: Primitive, origin: isize, visit: &mut impl FnMut(isize)) {
        if self.0.primitives & 1 << wanted as u32 == 0 {
            return;
        }
        let mut search = |Block { at, count }, of: &Self| {
            (0..count)
                .for_each(|i| of.find(wanted, origin + at + i.cast_signed() * of.extent(), visit));
        };
        match &self.0.shape {
            Shape::Primitive(_) => visit(origin),
            Shape::Vector { count, block, stride, of } => {
                (0..*count).for_each(|i| {
                    search(Block { at: i.cast_signed() * stride, count: *block }, of)
                });
            }
            Shape::Indexed { blocks, of } => blocks.iter().for_each(|block| search(*block, of)),
            Shape::Struct(fields) => fields.iter().for_each(|(block, of)| search(*block, of)),
            Shape::Resized { of, .. } => of.find(wanted, origin, visit),
        }
    }
}

impl From<Primitive> for Datatype {
    fn from(primitive: Primitive) -> Self {
        Self::new(Shape::Primitive(primitive)).expect("a primitive is neither large nor deep")
    }
}
