//! Reductions, on every instruction set that this CPU has, against plain Rust.

use std::fmt::Debug;

use telpher_datatype::{
    Datatype, Error, Isa, Located, Op, Operand, Plain, Primitive, Reducer, Reducible, Reduction,
    ViewMut, bytes_of, bytes_of_mut, reduce, reduce_with,
};

use crate::model::noise;
use crate::{f64s, guarded, i32s, on_every_isa};

/// Reduces the `T`s in the bytes `from` into those in `into`, with `isa`.
#[track_caller]
fn apply<T: Reducible>(op: Op, isa: Isa, from: &[u8], into: &mut [u8]) {
    Reduction::of::<T>(op).unwrap().with_isa(isa).apply(from, into).unwrap();
}

/// Checks `op` on every pair of `values`, bit for bit. Each pair passes through every lane and through the tail.
fn check_pairs<T: Reducible + Debug>(op: Op, values: &[T], expected: impl Fn(T, T) -> T) {
    let pairs: Vec<_> = values.iter().flat_map(|&a| values.iter().map(move |&b| (a, b))).collect();
    for (first, isa) in on_every_isa(0..pairs.len()) {
        let lanes = || pairs.iter().cycle().skip(first).take(256 / size_of::<T>() * 2 - 1);
        let (mut into, from): (Vec<T>, Vec<T>) = lanes().map(|pair| (pair.0, pair.1)).unzip();
        apply::<T>(op, isa, bytes_of(&from), bytes_of_mut(&mut into));
        for (found, &(a, b)) in into.into_iter().zip(lanes()) {
            assert!(
                bytes_of(&[found]) == bytes_of(&[expected(a, b)]),
                "{op} of {a:?} and {b:?} is {found:?} with {isa}"
            );
        }
    }
}

fn every_reduction() -> impl Iterator<Item = Reduction> {
    (0..=u16::MAX).filter_map(|bits| Reduction::from_bits(bits).ok())
}

#[test]
fn integers_wrap_at_every_length_and_alignment() {
    fn check<T: Reducible>(a: T, b: T, sum: T) {
        let [a, b, sum] = [a, b, sum].map(|value| bytes_of(&[value; 257]).to_vec());
        for (start, isa) in on_every_isa(0..64) {
            for len in (0..=257).map(|count| count * size_of::<T>()) {
                let [mut into, expected] = [&a, &sum]
                    .map(|middle| [&[0x55; 64][..start], &middle[..len], &[0x55; 64]].concat());
                apply::<T>(Op::Sum, isa, &b[..len], &mut into[start..][..len]);
                assert!(into == expected, "{len} bytes at {start} with {isa}");
            }
        }
    }
    check(16384_i16, 16384, -32768);
    check(200_u8, 100, 44);
    check(127_i8, 1, -128);
}

#[test]
fn integer_operations_respect_width_and_sign() {
    macro_rules! check {
        ($($type:ty),*) => {$({
            let half = 1_u64 << (<$type>::BITS - 1);
            let values = [0, 1, 6, half - 1, half, u64::MAX].map(|value| value as $type);
            check_pairs(Op::Sum, &values, <$type>::wrapping_add);
            check_pairs(Op::Product, &values, <$type>::wrapping_mul);
            check_pairs(Op::Min, &values, Ord::min);
            check_pairs(Op::Max, &values, Ord::max);
            check_pairs(Op::BitAnd, &values, |a, b| a & b);
            check_pairs(Op::BitOr, &values, |a, b| a | b);
            check_pairs(Op::BitXor, &values, |a, b| a ^ b);
            check_pairs(Op::LogicalAnd, &values, |a, b| (a != 0 && b != 0).into());
            check_pairs(Op::LogicalOr, &values, |a, b| (a != 0 || b != 0).into());
            check_pairs(Op::LogicalXor, &values, |a, b| ((a != 0) != (b != 0)).into());
            check_pairs(Op::Replace, &values, |_, b| b);

            let located: Vec<_> = values[3..].iter().flat_map(|&value| [2, u64::MAX].map(|i| Located::new(value, i))).collect();
            check_pairs(Op::Min, &located, |a, b| std::cmp::min_by_key(a, b, |x| (x.value(), x.index())));
            check_pairs(Op::Max, &located, |a, b| std::cmp::max_by_key(a, b, |x| (x.value(), !x.index())));
        })*};
    }
    check!(u8, u16, u32, u64, i8, i16, i32, i64);
}

/// Checks the four operations on the special values of a float type, whose canonical NaN has the bits `$nan`.
macro_rules! check_floats {
    ($type:ty, $nan:literal, $from:expr) => {{
        let (nan, infinity) = (<$type>::from_bits($nan), <$type>::INFINITY);
        let odd_nans = [<$type>::from_bits(infinity.to_bits() + 1), <$type>::from_bits(!0)];
        let ordinary = [0.0, -0.0, 1.5, -3.0].map($from);
        let extreme = [<$type>::from_bits(1), <$type>::MAX, infinity, -infinity];
        let values = [&ordinary[..], &extreme, &odd_nans].concat();
        let rule = |op: fn($type, $type) -> $type| {
            move |a: $type, b: $type| {
                if a.is_nan() || b.is_nan() || op(a, b).is_nan() { nan } else { op(a, b) }
            }
        };
        check_pairs(Op::Sum, &values, rule(|a, b| a + b));
        check_pairs(Op::Product, &values, rule(|a, b| a * b));
        check_pairs(Op::Min, &values, rule(|a, b| std::cmp::min_by(a, b, <$type>::total_cmp)));
        check_pairs(Op::Max, &values, rule(|a, b| std::cmp::max_by(a, b, <$type>::total_cmp)));
    }};
}

#[test]
fn floats_follow_one_rule_for_nan_and_zero() {
    check_floats!(f32, 0x7fc0_0000, std::convert::identity);
    check_floats!(f64, 0x7ff8_0000_0000_0000, std::convert::identity);
}

#[test]
fn a_nan_wins_in_every_order() {
    let values = [1.0, f32::NAN, 3.0, 4.0];
    let digits = |n: usize| [n % 4, n / 4 % 4, n / 16 % 4, n / 64];
    let orders: Vec<_> =
        (0..256).map(digits).filter(|order| (0..4).all(|i| order.contains(&i))).collect();
    assert_eq!(orders.len(), 24);
    for (order, op) in orders.iter().flat_map(|order| [(order, Op::Min), (order, Op::Max)]) {
        for isa in Isa::available() {
            let (mut plain, mut located) =
                ([values[order[0]]; 95], [Located::new(values[order[0]], order[0] as u64); 95]);
            for &i in &order[1..] {
                apply::<f32>(op, isa, bytes_of(&[values[i]; 95]), bytes_of_mut(&mut plain));
                let offered = [Located::new(values[i], i as u64); 95];
                apply::<Located<f32>>(op, isa, bytes_of(&offered), bytes_of_mut(&mut located));
            }
            assert_eq!(plain.map(f32::to_bits), [0x7fc0_0000; 95]);
            assert!(located.iter().all(|found| found.value().is_nan() && found.index() == 1));
        }
    }
}

#[cfg(feature = "half")]
#[test]
fn half_precision_rounds_as_the_half_crate_does() {
    macro_rules! check {
        ($type:ty, $nan:literal) => {
            check_floats!($type, $nan, <$type>::from_f32);
            let all: Vec<_> = (0..=u16::MAX).map(<$type>::from_bits).collect();
            for (seed, op) in (0..12).zip([Op::Sum, Op::Product].iter().cycle()) {
                let exact = |a: f32, b: f32| if *op == Op::Sum { a + b } else { a * b };
                let (mut into, mut from) = (all.clone(), all.clone());
                bytes_of_mut(&mut from).copy_from_slice(&noise(1 << 17, seed));
                reduce(*op, &from, &mut into).unwrap();
                for ((a, b), found) in all.iter().zip(from).zip(into) {
                    let expected = <$type>::from_f32(exact(a.to_f32(), b.to_f32()));
                    let expected = if expected.is_nan() { $nan } else { expected.to_bits() };
                    assert_eq!(found.to_bits(), expected, "{op} of {a} and {b}");
                }
            }
        };
    }
    check!(half::f16, 0x7e00);
    check!(half::bf16, 0x7fc0);
}

#[cfg(feature = "num-complex")]
#[test]
fn complex_numbers_add_and_multiply() {
    use num_complex::Complex;
    let parts = [(0.1, -0.7), (3.0, 4.0), (-1e10, 1e-10)];
    let doubles = parts.map(|(re, im)| Complex::new(re, im));
    let singles = parts.map(|(re, im)| Complex::new(re as f32, im as f32));
    check_pairs(Op::Sum, &doubles, |a, b| a + b);
    check_pairs(Op::Product, &doubles, |a, b| a * b);
    check_pairs(Op::Sum, &singles, |a, b| a + b);
    check_pairs(Op::Product, &singles, |a, b| a * b);
    let real_parts = f64s().vector(3, 1, 2).unwrap().view(&doubles).unwrap();
    assert_eq!(crate::received::<f64>(real_parts), [0.1, 3.0, -1e10]);
}

#[test]
fn every_instruction_set_gives_the_scalar_bits() {
    let scalar = Isa::available().next().unwrap();
    for (reduction, seed) in every_reduction().zip(0..) {
        let size = reduction.operand().size();
        // Many bytes are all ones or all zeros, to make NaNs, zeros and ties common.
        let spike = |byte: u8| [0, 0, 0xff, byte][usize::from(byte >> 6)];
        let spiked = |seed| Vec::from_iter(noise(5000, seed).into_iter().map(spike));
        let (start, from) = (spiked(seed), spiked(!seed));
        let counts = (0..70).chain([127, 129, 2048 / size, 4099 / size]);
        for (count, shift) in counts.filter(|count| count * size < 4900).zip(seed as usize..) {
            let result = |isa| {
                let mut into = start[..count * size + 100].to_vec();
                let (len, reduction) = (count * size, reduction.with_isa(isa));
                reduction.apply(&from[shift % 7..][..len], &mut into[shift % 64..][..len]).unwrap();
                into
            };
            let expected = result(scalar);
            Isa::available().for_each(|isa| {
                assert!(result(isa) == expected, "{reduction:?} of {count} with {isa}")
            });
        }
    }
}

#[test]
fn misaligned_elements_against_an_inaccessible_page_reduce_correctly() {
    fn check<T: Reducible + From<u8>>(counts: std::ops::RangeInclusive<usize>) {
        let (window, frame) = (guarded::pages(1), guarded::pages(1));
        let page = window.len();
        for (count, isa) in on_every_isa(counts) {
            let values =
                |first: u8| bytes_of(&Vec::from_iter((first..).take(count).map(T::from))).to_vec();
            let len = count * size_of::<T>();
            let sums = Vec::from_iter((0..count as u8).map(|i| T::from(2 * i + 11)));
            // Every byte offset of a cache line, with the payload 3 bytes into its frame or at the frame's end.
            for (at, payload) in
                (page - len - 64..=page - len).flat_map(|at| [(at, 3), (at, page - len)])
            {
                window[at..][..len].copy_from_slice(&values(1));
                frame[payload..][..len].copy_from_slice(&values(10));
                let into =
                    Datatype::of::<T>().contiguous(count).unwrap().view_mut_at(window, at).unwrap();
                let sum = Reduction::of::<T>(Op::Sum).unwrap().with_isa(isa);
                into.reducer(sum).unwrap().reduce(0, &frame[payload..][..len]).unwrap();
                assert!(window[at..][..len] == *bytes_of(&sums), "{count} at {at} with {isa}");
            }
        }
    }
    check::<f32>(8..=8);
    check::<f64>(1..=65);
}

#[test]
fn closures_reduce_any_plain_type_in_order() {
    #[derive(Clone, Copy, Debug, PartialEq, Plain)]
    #[repr(C)]
    struct Mean(f32, u32);
    let merge = |a: Mean, b: Mean| Mean(a.0 + b.0, a.1 + b.1);

    let (mut means, mut seen) = ([Mean(1.0, 1); 3], Vec::new());
    let from = [Mean(1.0, 1), Mean(2.0, 2), Mean(3.0, 3)];
    let record_and_merge = |a, b| {
        seen.push(b);
        merge(a, b)
    };
    reduce_with(record_and_merge, &from, &mut means).unwrap();
    assert_eq!(seen, from);

    let layout = Datatype::of::<Mean>().vector(2, 1, 2).unwrap();
    let mut ends = layout.view_mut(&mut means).unwrap().reducer_with(merge).unwrap();
    ends.reduce(5, &bytes_of(&from)[5..16]).unwrap();
    ends.reduce(0, &bytes_of(&from)[..5]).unwrap();
    drop(ends);
    assert_eq!(means, [Mean(3.0, 3), Mean(3.0, 3), Mean(6.0, 6)]);
}

#[test]
fn a_reducer_uses_the_instruction_set_of_its_view_or_else_of_its_reduction() {
    let sum = Reduction::of::<i32>(Op::Sum).unwrap();
    let uses = |reducer: Result<Reducer<'_>, Error>, isa: Isa| {
        let printed = format!("{:?}", reducer.unwrap());
        assert!(printed.contains(&format!("{isa:?}")), "{printed} does not use {isa}");
    };
    let values = &mut [0; 4];
    uses(ViewMut::from(&mut *values).reducer(sum), Isa::detect());
    uses(ViewMut::from(&mut *values).reducer_with(i32::wrapping_add), Isa::detect());
    for isa in Isa::available() {
        uses(ViewMut::from(&mut *values).reducer(sum.with_isa(isa)), isa);
        uses(ViewMut::from(&mut *values).with_isa(isa).reducer(sum), isa);
        uses(i32s().view_mut(values).unwrap().with_isa(isa).reducer_with(i32::wrapping_add), isa);
    }
}

#[test]
fn a_reduction_that_makes_no_sense_is_refused() {
    let undefined = reduce(Op::BitAnd, &[1.0], &mut [1.0]).unwrap_err();
    assert_eq!(undefined.to_string(), "BitAnd is not defined on f64");
    assert_eq!(reduce(Op::Sum, &[1, 2], &mut [1]), Err(Error::Lengths { into: 4, from: 8 }));
    assert!(Reduction::new(Op::Min, Operand::Complex(Primitive::F64)).is_err());
    assert!(Reduction::of::<Located<i32>>(Op::Sum).is_err());

    let sum = Reduction::of::<f64>(Op::Sum).unwrap();
    let partial = |size| Error::PartialElement { size };
    assert_eq!(sum.apply(&[0; 12], &mut [0; 12]), Err(partial(8)));
    assert!(matches!(i32s().view_mut(&mut [0]).unwrap().reducer(sum), Err(Error::Mismatch { .. })));
    assert_eq!(ViewMut::from(&mut [0_u8; 12]).reducer(sum).unwrap_err(), partial(8));
    let product = Reduction::new(Op::Product, Operand::Complex(Primitive::F64)).unwrap();
    let split = f64s().vector(2, 1, 2).unwrap();
    assert_eq!(split.view_mut(&mut [0.0; 3]).unwrap().reducer(product).unwrap_err(), partial(16));
}

#[test]
fn every_reduction_survives_the_wire() {
    let combining = every_reduction().filter(|reduction| reduction.op() != Op::Replace).count();
    // Ten operations on eight integers, four on four floats, two on two complex and on twelve located types.
    assert_eq!(combining, 10 * 8 + 4 * 4 + 2 * (2 + 12));
    assert!((0..=u16::MAX).all(|bits| {
        Reduction::from_bits(bits).ok().is_none_or(|reduction| reduction.to_bits() == bits)
    }));
}
