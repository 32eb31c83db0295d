//! Random layouts.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};
use telpher_datatype::{Distribution, Order, Primitive};

use crate::model::Constructor::{
    Contiguous, Darray, Indexed, IndexedBlock, Resized, Strided, Subarray, Vector,
};
use crate::model::{Constructor, Spec};

/// A configuration with a fixed seed. `PROPTEST_RNG_SEED` and `PROPTEST_CASES` override it, for a longer search.
pub fn config(cases: u32) -> Config {
    let rng_seed = RngSeed::Fixed(0x7e1f);
    Config { cases, rng_seed, failure_persistence: None, ..Config::default() }
}

fn count() -> impl Strategy<Value = usize> {
    prop_oneof![1 => Just(0), 12 => 1..5_usize]
}

fn offset(bytes: bool) -> impl Strategy<Value = isize> {
    if bytes { -100..200_isize } else { -8..16 }
}

/// The three constructors that have an `h` form, in that form if `bytes`.
fn blocks(bytes: bool) -> impl Strategy<Value = Constructor> {
    prop_oneof![
        (count(), count(), offset(bytes)).prop_map(move |(count, block, stride)| Vector {
            count,
            block,
            stride,
            bytes
        }),
        vec((count(), offset(bytes)), 0..5).prop_map(move |list| {
            let (blocks, at) = list.into_iter().unzip();
            Indexed { blocks, at, bytes }
        }),
        (count(), vec(offset(bytes), 0..7)).prop_map(move |(block, at)| IndexedBlock {
            block,
            at,
            bytes
        }),
    ]
}

/// Any constructor around `inner`, with small arguments. The weights make all nine equally likely.
fn around(inner: BoxedStrategy<Spec>) -> impl Strategy<Value = Spec> {
    let order = || select(&[Order::C, Order::Fortran]);
    let spread = prop_oneof![
        Just(Distribution::Block),
        (1..4_usize).prop_map(Distribution::Cyclic),
        Just(Distribution::None)
    ];
    let constructor = prop_oneof![
        1 => count().prop_map(|count| Contiguous { count }),
        3 => prop_oneof![blocks(false), blocks(true)],
        1 => vec((count(), offset(true)), 0..3).prop_map(|levels| {
            let (counts, strides) = levels.into_iter().unzip();
            Strided { counts, strides }
        }),
        1 => (vec((0..3_usize, count(), 0..3_usize), 1..3), order()).prop_map(|(axes, order)| {
            let axis = |(start, part, rest)| (start, part, start + part + rest);
            let (start, part, shape) = axes.into_iter().map(axis).collect();
            Subarray { shape, part, start, order }
        }),
        1 => (vec((0..9_usize, spread, 1..4_usize), 1..3), 0..36_usize, order()).prop_map(|(axes, rank, order)| {
            let (shape, spread, grid): (_, _, Vec<_>) = axes.into_iter().collect();
            Darray { shape, spread, rank: rank % grid.iter().product::<usize>(), grid, order }
        }),
        1 => (-40..40_isize, -40..120_isize).prop_map(|(lower_bound, extent)| Resized { lower_bound, extent }),
    ];
    prop_oneof![
        8 => (constructor, inner.clone()).prop_map(|(constructor, inner)| constructor.of(inner)),
        1 => vec((count(), offset(true), inner), 0..4).prop_map(Spec::Struct),
    ]
}

/// Constructors nested freely over these primitives.
pub fn nested(primitives: &'static [Primitive]) -> impl Strategy<Value = Spec> {
    let leaf = select(primitives).prop_map(Spec::Primitive).boxed();
    let levels = std::iter::successors(Some(leaf), |inner| {
        Some(prop_oneof![1 => inner.clone(), 6 => around(inner.clone())].boxed())
    });
    levels.skip(3).map(Strategy::boxed).next().unwrap()
}

/// Long loops and lists around a record, with no overlap: what the kernels are for. Lengths are multiples of
/// `primitive`.
pub fn bulk(primitive: Primitive) -> impl Strategy<Value = Spec> {
    let len = prop_oneof![12 => 1..10_usize, 4 => 1..70_usize, 1 => 60..300_usize];
    let gap = || prop_oneof![4 => 0..4_usize, 1 => 0..40_usize];
    let fields = prop_oneof![3 => vec((len.clone(), gap()), 1), 3 => vec((len, gap()), 2..7), 1 => vec((1..3_usize, gap()), 30..50)];
    let record = fields
        .prop_map(|fields| {
            let place = |end: &mut usize, (len, gap)| {
                Some((len, std::mem::replace(end, *end + len + gap) as isize))
            };
            fields.into_iter().scan(0, place).collect::<Vec<_>>()
        })
        .prop_flat_map(|fields| prop_oneof![Just(fields.clone()), Just(fields).prop_shuffle()])
        .prop_map(move |fields| {
            let (blocks, at) = fields.into_iter().unzip();
            Indexed { blocks, at, bytes: false }.of(Spec::Primitive(primitive))
        });
    let repeated = move |inner: BoxedStrategy<Spec>, most: usize| {
        (inner, vec(0..3_usize, 1..most), gap(), 0..4).prop_map(move |(of, skips, gap, kind)| {
            let [.., low, width] = of.type_map().bounds();
            let extent = width + (gap * primitive.size()) as isize;
            let at = skips.iter().zip(0..).map(|(skip, i)| 3 * i + *skip as isize).collect();
            let blocks = skips.iter().map(|skip| 3 - skip).collect();
            let outer = match kind {
                0 => Vector { count: skips.len(), block: 1, stride: 1, bytes: false },
                1 => Vector { count: skips.len(), block: 1, stride: -1, bytes: false },
                2 => IndexedBlock { block: 1, at, bytes: false },
                _ => Indexed { blocks, at, bytes: false },
            };
            outer.of(Resized { lower_bound: low, extent }.of(of))
        })
    };
    let record = record.boxed();
    prop_oneof![2 => repeated(record.clone(), 150), 1 => repeated(repeated(record, 12).boxed(), 24)]
}
