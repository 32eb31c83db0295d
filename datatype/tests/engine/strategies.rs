//! Random layouts.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};
use telpher_datatype::{Distribution, Order, Primitive};

use crate::model::Spec;

/// A configuration with a fixed seed. `PROPTEST_RNG_SEED` and `PROPTEST_CASES` override it, for a longer search.
pub fn config(cases: u32) -> Config {
    Config {
        cases,
        rng_seed: RngSeed::Fixed(0x7e1f),
        failure_persistence: None,
        ..Config::default()
    }
}

fn order() -> impl Strategy<Value = Order> {
    select(&[Order::C, Order::Fortran])
}

/// Any constructor around `inner`, with small arguments.
fn around(inner: BoxedStrategy<Spec>) -> impl Strategy<Value = Spec> {
    let of = || inner.clone().prop_map(Box::new);
    let count = || prop_oneof![1 => Just(0), 12 => 1..5_usize];
    let offset = |bytes| if bytes { -100..200_isize } else { -8..16 };
    let spread = prop_oneof![
        Just(Distribution::Block),
        (1..4_usize).prop_map(Distribution::Cyclic),
        Just(Distribution::None)
    ];
    let either = |make: &dyn Fn(bool) -> BoxedStrategy<Spec>| prop_oneof![make(false), make(true)];
    prop_oneof![
        (count(), of()).prop_map(|(count, of)| Spec::Contiguous { count, of }),
        either(&|bytes| (count(), count(), offset(bytes), of())
            .prop_map(move |(count, block, stride, of)| Spec::Vector {
                count,
                block,
                stride,
                bytes,
                of
            })
            .boxed()),
        either(&|bytes| (vec((count(), offset(bytes)), 0..5), of())
            .prop_map(move |(list, of)| {
                let (blocks, at) = list.into_iter().unzip();
                Spec::Indexed { blocks, at, bytes, of }
            })
            .boxed()),
        either(&|bytes| (count(), vec(offset(bytes), 0..7), of())
            .prop_map(move |(block, at, of)| Spec::IndexedBlock { block, at, bytes, of })
            .boxed()),
        vec((count(), offset(true), inner.clone()), 0..4).prop_map(Spec::Struct),
        (vec((count(), offset(true)), 0..3), of()).prop_map(|(levels, of)| {
            let (counts, strides) = levels.into_iter().unzip();
            Spec::Strided { counts, strides, of }
        }),
        (vec((0..3_usize, count(), 0..3_usize), 1..3), order(), of()).prop_map(
            |(axes, order, of)| {
                let (start, part, shape) = axes
                    .into_iter()
                    .map(|(start, part, rest)| (start, part, start + part + rest))
                    .collect();
                Spec::Subarray { shape, part, start, order, of }
            }
        ),
        (vec((0..9_usize, spread, 1..4_usize), 1..3), 0..36_usize, order(), of()).prop_map(
            |(axes, rank, order, of)| {
                let (shape, spread, grid): (_, _, Vec<_>) = axes.into_iter().collect();
                Spec::Darray {
                    shape,
                    spread,
                    rank: rank % grid.iter().product::<usize>(),
                    grid,
                    order,
                    of,
                }
            }
        ),
        (-40..40_isize, -40..120_isize, of()).prop_map(|(lower_bound, extent, of)| Spec::Resized {
            lower_bound,
            extent,
            of
        }),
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
            Spec::Indexed { blocks, at, bytes: false, of: Box::new(Spec::Primitive(primitive)) }
        });
    let repeated = move |inner: BoxedStrategy<Spec>, most: usize| {
        (inner, vec(0..3_usize, 1..most), gap(), 0..4).prop_map(move |(of, skips, gap, kind)| {
            let [.., low, width] = of.type_map().bounds();
            let extent = width + (gap * primitive.size()) as isize;
            let (count, of) = (
                skips.len(),
                Box::new(Spec::Resized { lower_bound: low, extent, of: Box::new(of) }),
            );
            let at = skips.iter().zip(0..).map(|(skip, i)| 3 * i + *skip as isize).collect();
            match kind {
                0 => Spec::Vector { count, block: 1, stride: 1, bytes: false, of },
                1 => Spec::Vector { count, block: 1, stride: -1, bytes: false, of },
                2 => Spec::IndexedBlock { block: 1, at, bytes: false, of },
                _ => Spec::Indexed {
                    blocks: skips.iter().map(|skip| 3 - skip).collect(),
                    at,
                    bytes: false,
                    of,
                },
            }
        })
    };
    let record = record.boxed();
    prop_oneof![2 => repeated(record.clone(), 150), 1 => repeated(repeated(record, 12).boxed(), 24)]
}
