//! Sizes, bounds and limits, and the layouts that other libraries have got wrong.

use telpher_datatype::{
    Datatype, Distribution, Error, Order, Signature, View, ViewMut, fits, zeroed_vec,
};

use crate::model::{bounds_of, noise};
use crate::{doubling, f64s, i32s, received, u8s};

#[test]
fn a_negative_stride_packs_backwards_from_its_origin() {
    let values: Vec<i32> = (0..64).collect();
    let backwards = i32s().vector(64, 1, -1).unwrap();
    assert_eq!((backwards.lower_bound(), backwards.extent()), (-252, 256));
    let packed = received::<i32>(backwards.view_at(&values, 63).unwrap());
    assert_eq!(packed, Vec::from_iter((0..64).rev()));
    let outside = |start, end| Error::OutOfBounds { start, end, len: 256 };
    assert_eq!(backwards.view(&values).unwrap_err(), outside(-252, 4));
    assert_eq!(backwards.view_at(&values, 64).unwrap_err(), outside(4, 260));
    assert!(matches!(backwards.view_at(&values, usize::MAX), Err(Error::OutOfBounds { .. })));
}

#[test]
fn empty_layouts_have_no_bounds_and_still_match() {
    for empty in [
        i32s().contiguous(0),
        i32s().hvector(0, 4, 8),
        i32s().indexed(&[0], &[0]),
        Datatype::structure(&[]),
    ] {
        let empty = empty.unwrap();
        assert_eq!(bounds_of(&empty), [0; 5]);
        assert_eq!(bounds_of(&empty.vector(usize::MAX, usize::MAX, 1).unwrap()), [0; 5]);
        let beside = Datatype::structure(&[(1, -80, &empty), (1, 8, &i32s())]).unwrap();
        assert_eq!(bounds_of(&beside), [4, 8, 4, 8, 4]);

        let three = Datatype::structure(&[(1, 16, &empty)]).unwrap().contiguous(3).unwrap();
        let sent = three.view::<i32>(&[]).unwrap();
        assert_eq!(sent.as_bytes(), Some(&[][..]));
        assert!(ViewMut::from(&mut [0.0; 2]).accepts(sent.signature(), 0));
        assert!(fits::<f64>(sent.signature(), 0));
        three.view_mut_at(&mut [0], usize::MAX).unwrap().unpack(0, &[]);
    }
}

#[test]
fn empty_blocks_do_not_move_the_bounds() {
    let layout = i32s().indexed(&[0, 2, 0], &[-100, 1, 1000]).unwrap();
    assert_eq!(bounds_of(&layout), [8, 4, 8, 4, 8]);
    let three = Datatype::structure(&[(1, 0, &layout)]).unwrap().contiguous(3).unwrap();
    assert_eq!(received::<i32>(three.view(&[0, 1, 2, 3, 4, 5, 6]).unwrap()), [1, 2, 3, 4, 5, 6]);
}

#[test]
fn zero_sized_elements_divide_nothing_by_zero() {
    let mut nothing = zeroed_vec::<[f64; 0]>(usize::MAX).unwrap();
    assert!(View::from(&nothing).is_empty());
    assert!(Datatype::of::<[f64; 0]>().view(&nothing).unwrap().is_empty());
    assert!(fits::<[f64; 0]>(Signature::BYTES, 0) && !fits::<[f64; 0]>(Signature::BYTES, 8));
    assert!(f64s().view(&nothing).is_err());
    telpher_datatype::reduce_with(|a, _| a, &[], &mut nothing).unwrap();
    ViewMut::from(&mut nothing).reducer_with(|a: [f64; 0], _| a).unwrap().reduce(0, &[]).unwrap();
}

#[test]
fn an_impossible_allocation_is_refused() {
    // An allocation that nothing uses is optimised away, and so succeeds.
    let huge = std::hint::black_box(zeroed_vec::<u8>(1 << 62));
    assert!(zeroed_vec::<u64>(usize::MAX).is_none() && huge.is_none());
    assert_eq!(zeroed_vec::<f32>(3), Some(vec![0.0; 3]));
}

#[test]
fn resized_bounds_carry_into_outer_layouts() {
    let three = Datatype::of::<[u8; 4]>().resized(6, -9).unwrap().contiguous(3).unwrap();
    assert_eq!(bounds_of(&three), [12, -12, 9, -18, 22]);
    assert_eq!(i32s().resized(0, 6).unwrap().contiguous(1).unwrap().extent(), 6);

    // A buffer is checked against the true bounds of all the repeats.
    assert!(three.view_at(&[0_u8; 22], 18).is_ok());
    assert!(three.view_at(&[0_u8; 21], 18).is_err() && three.view_at(&[0_u8; 22], 17).is_err());
}

#[test]
fn a_size_equal_to_the_extent_does_not_make_a_layout_dense() {
    let mut values: Vec<i32> = (0..8).collect();
    let interleaved = i32s().vector(2, 1, 3).unwrap().resized(0, 8).unwrap().contiguous(2).unwrap();
    assert_eq!(received::<i32>(interleaved.view(&values).unwrap()), [0, 3, 2, 5]);
    assert!(interleaved.view_mut(&mut values).is_ok());

    let overlapping = i32s().contiguous(4).unwrap().resized(0, 4).unwrap().contiguous(2).unwrap();
    assert_eq!(received::<i32>(overlapping.view(&values).unwrap()), [0, 1, 2, 3, 1, 2, 3, 4]);
    assert_eq!(overlapping.view_mut(&mut values).unwrap_err(), Error::Overlap);
}

#[test]
fn lengths_past_2_and_4_gib_are_exact() {
    // A prime period, so that an offset cut to 31 or 32 bits reads the wrong bytes.
    let period = noise(65521, 1);
    let run = |len| u8s().contiguous(len).unwrap();
    for len in [(1 << 31) + 100, (1 << 32) + 1] {
        let repeats = run(period.len()).hvector(len / period.len(), 1, 0).unwrap();
        let layout =
            Datatype::structure(&[(1, 0, &repeats), (1, 0, &run(len % period.len()))]).unwrap();
        let view = layout.view(&period).unwrap();
        assert_eq!(view.len(), len);

        let (twice, mut out) = (period.repeat(2), vec![0; 65000]);
        for offset in (0..len).step_by(out.len()) {
            let out = &mut out[..65000.min(len - offset)];
            view.pack(offset, out);
            assert!(*out == twice[offset % period.len()..][..out.len()], "at {offset}");
        }
    }
}

#[test]
fn memory_and_seeking_do_not_follow_the_element_count() {
    let huge =
        u8s().indexed_block(1, &[2, 0, 3]).unwrap().strided(&[1 << 30, 1 << 30], &[0, 0]).unwrap();
    let mut last = [0; 5];
    huge.view(b"abcd").unwrap().pack((3 << 60) - 5, &mut last);
    assert_eq!(&last, b"adcad");

    let shared = doubling(60);
    let mut buffer = noise(shared.true_extent(), 1);
    shared.view(&buffer).unwrap().pack(shared.size() - 2, &mut last[..2]);
    assert_eq!(last[..2], [buffer[120], buffer[122]]);
    assert_eq!(shared.view_mut(&mut buffer).unwrap_err(), Error::Overlap);
}

#[test]
fn overflow_is_an_error() {
    let (huge, far) = (f64s().contiguous(1 << 59).unwrap(), isize::MAX);
    let cyclic = [Distribution::Cyclic(usize::MAX)];
    let layouts = [
        f64s().vector(1 << 40, 1 << 40, 1),
        f64s().hvector(1 << 40, 1 << 40, 0),
        f64s().contiguous(usize::MAX),
        f64s().vector(2, 1, far),
        f64s().hvector(usize::MAX, 1, isize::MIN),
        f64s().hindexed_block(1, &[far - 7]),
        f64s().hindexed_block(1, &[-(1 << 62), 1 << 62]),
        f64s().hindexed_block(1, &[0, far - 9]),
        f64s().indexed(&[1], &[isize::MIN]),
        f64s().resized(1, far),
        f64s().resized(0, far).unwrap().contiguous(2),
        Datatype::structure(&[(1, 0, &huge), (1, 0, &huge)]),
        f64s().subarray(&[1 << 40, 1 << 40], &[1, 1], &[0, 0], Order::C),
        f64s().darray(&[usize::MAX], &cyclic, &[usize::MAX], 5, Order::C),
    ];
    for (i, layout) in layouts.into_iter().enumerate() {
        assert_eq!(layout.unwrap_err(), Error::Overflow, "case {i}");
    }
}

#[test]
fn inner_layouts_may_lie_at_the_ends_of_the_address_range() {
    let source: Vec<u8> = (0..200).collect();
    for (m, extent) in [(isize::MAX - 3, 3), (isize::MIN + 1, -3)] {
        let far = u8s().hindexed_block(1, &[m, m + 2]).unwrap();
        let far = far.resized(0, extent).unwrap();
        for count in [1, 3, 16, 17] {
            let expected = (0..count as isize).flat_map(|i| [0, 2].map(|at| 100 + i * extent + at));
            let expected = Vec::from_iter(expected.map(|at| at as u8));
            for layout in
                [far.hindexed_block(count, &[-m]), Datatype::structure(&[(count, -m, &far)])]
            {
                assert_eq!(layout.unwrap().view_at(&source, 100).unwrap().to_vec(), expected);
            }
        }
    }

    let m = isize::MAX - 3;
    let far = u8s().hindexed_block(1, &[m, m + 2]).unwrap();
    let near = far.hindexed_block(3, &[-m]).unwrap();
    assert_eq!(near.view(&source).unwrap().to_vec(), [0, 2, 3, 5, 6, 8]);

    let (lowest, mut flag) = (Datatype::from_runs(&[(isize::MIN, 1)]).unwrap(), [false]);
    lowest.view_mut_at(&mut flag, isize::MIN.unsigned_abs()).unwrap().unpack(0, &[7]);
    assert_eq!(View::from(&flag).to_vec(), [1]);
}

#[test]
fn each_constructor_takes_its_stated_number_of_levels() {
    #[derive(telpher_datatype::Element)]
    struct Flags([bool; 2]);
    let levels = |layout: Result<Datatype, Error>| {
        let deeper = |inner: &Datatype| inner.contiguous(1).ok();
        Datatype::MAX_DEPTH + 1 - std::iter::successors(layout.ok(), deeper).count()
    };
    assert_eq!(levels(Ok(i32s())), 0);
    assert_eq!(levels(Ok(Datatype::of::<Flags>())), 2 + 1);
    assert_eq!(levels(i32s().vector(2, 2, 3)), 1);
    assert_eq!(levels(i32s().strided(&[2; 3], &[64, 16, 4])), 3);
    assert_eq!(levels(i32s().subarray(&[4; 3], &[2; 3], &[1; 3], Order::C)), 3 + 2);
    let cyclic = [Distribution::Cyclic(2); 3];
    assert_eq!(levels(i32s().darray(&[5; 3], &cyclic, &[2; 3], 0, Order::C)), 3 * 3 + 2);
}

#[test]
fn nesting_is_limited_and_the_deepest_layout_works() {
    let deeper = |inner: Datatype| Datatype::structure(&[(1, 2, &inner), (1, 0, &u8s())]);
    let deepest = (0..Datatype::MAX_DEPTH).try_fold(u8s(), |inner, _| deeper(inner)).unwrap();
    let deepest = Datatype::decode(&deepest.encode()).unwrap();
    let mut buffer = noise(2 * Datatype::MAX_DEPTH + 1, 1);
    let expected = Vec::from_iter(buffer.iter().copied().rev().step_by(2));
    assert_eq!(deepest.view(&buffer).unwrap().to_vec(), expected);
    assert!(deepest.view_mut(&mut buffer).is_ok());
    assert_eq!(deeper(deepest).unwrap_err(), Error::TooDeep);
}

#[test]
fn contradictory_arguments_are_refused() {
    use Distribution::{Block, BlockOf, Cyclic};
    for layout in [
        i32s().indexed(&[1, 1], &[0]),
        i32s().strided(&[1], &[]),
        i32s().subarray(&[4, 4], &[2], &[0, 0], Order::C),
        i32s().subarray(&[4], &[2], &[3], Order::C),
        i32s().subarray(&[4], &[2], &[usize::MAX], Order::C),
        i32s().darray(&[4], &[Block], &[2], 2, Order::C),
        i32s().darray(&[4], &[Block], &[0], 0, Order::C),
        i32s().darray(&[4], &[Block, Block], &[2], 0, Order::C),
        i32s().darray(&[5], &[BlockOf(2)], &[2], 0, Order::C),
        i32s().darray(&[4], &[Cyclic(0)], &[2], 0, Order::C),
    ] {
        assert!(matches!(layout, Err(Error::Invalid(_))), "{layout:?}");
    }
}

#[test]
fn debug_reads_like_the_description() {
    let record =
        Datatype::structure(&[(3, 0, &f64s()), (1, 48, &i32s())]).unwrap().resized(0, 64).unwrap();
    assert_eq!(
        format!("{:#?}", record.vector(10, 2, -3).unwrap()),
        "vector(10, stride -192 B) of [resized(from 0 B, extent 64 B) of struct {at 0 B: [f64; 3], at 48 B: i32}; 2]\n\
         size 560, lower bound -1728, extent 1856, true lower bound -1728, true extent 1844"
    );
    let long = format!("{:?}", i32s().indexed_block(1, &Vec::from_iter(0..1000)).unwrap());
    assert!(long.starts_with("indexed(1 at 0 B, 1 at 4 B, "), "{long}");
    assert!(long.ends_with("1 at 28 B and 992 more) of i32"), "{long}");
    assert!(format!("{:?}", doubling(60)).len() < 4000);
}

#[test]
fn only_a_narrow_layout_is_searched_for_overlap_in_shared_bytes() {
    let write = |pairs: usize| {
        let mut bytes = vec![0; 3 * pairs];
        // Its second half covers the first, which only a search shows.
        let overlapping = u8s().vector(pairs, 1, 3).unwrap().hindexed(&[1, 1], &[0, 0]).unwrap();
        let shared = telpher_datatype::SharedBytes::from(&mut bytes[..]);
        shared.unpack(&overlapping, 0, 0, &vec![7; overlapping.size()]).map(|()| bytes[3])
    };
    assert_eq!((write(1000), write(1 << 20)), (Err(Error::Overlap), Ok(7)));
}
