//! Views of `ndarray`'s arrays.
#![cfg(feature = "ndarray")]

use ndarray::{Array, Array2, ArrayD, Axis, Slice, arr0, array, s};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use telpher_datatype::{Element, Error, View, ViewMut, bytes_of};

use crate::received;
use crate::strategies::config;

proptest! {
    #![proptest_config(config(500))]

    #[test]
    fn any_slice_travels_in_logical_order(
        axes in vec((1..12_usize, 0..2_isize, select(&[1, 1, 2, 3, -1, -2])), 0..4),
        order in Just(vec![0, 1, 2]).prop_shuffle(),
    ) {
        let shape: Vec<_> = axes.iter().map(|axis| axis.0).collect();
        let mut whole = ArrayD::from_shape_vec(&*shape, (1..=shape.iter().product::<usize>() as i32).collect()).unwrap();
        let before = whole.clone();
        let part = whole.slice_each_axis_mut(|axis| Slice::new(axes[axis.axis.0].1, None, axes[axis.axis.0].2));
        let mut part = part.permuted_axes(Vec::from_iter(order.into_iter().filter(|axis| *axis < axes.len())));

        let values: Vec<_> = part.iter().copied().collect();
        prop_assert_eq!(&received::<i32>(&part), &values);
        prop_assert_eq!(View::from(&part).as_bytes().is_some(), part.is_standard_layout());

        let negated: Vec<_> = values.iter().map(|value| -value).collect();
        ViewMut::from(&mut part).unpack(0, bytes_of(&negated));
        prop_assert!(part.iter().eq(&negated));
        prop_assert_eq!(whole.iter().zip(&before).filter(|(a, b)| a != b).count(), values.len());
    }
}

#[test]
fn interleaved_views_are_written_from_two_threads_at_once() {
    let mut whole = Array::<u8, _>::zeros(4096);
    let halves = whole.multi_slice_mut((s![..;2], s![1..;2]));
    std::thread::scope(|scope| {
        for mut half in [halves.0, halves.1] {
            scope.spawn(move || {
                for round in (0..=255).cycle().take(5000) {
                    ViewMut::from(&mut half).unpack(0, &[round; 2048]);
                    assert!(
                        View::from(&half).to_vec() == [round; 2048],
                        "the other thread wrote to a gap"
                    );
                }
            });
        }
    });
}

#[test]
fn a_broadcast_is_sent_unless_its_length_overflows() {
    assert_eq!(received::<i32>(array![1, 2].broadcast((2, 2)).unwrap()), [1, 2, 1, 2]);
    assert_eq!(View::of_array(arr0(1.0).broadcast(1 << 62).unwrap()).unwrap_err(), Error::Overflow);
}

#[test]
fn elements_may_have_padding_and_bools() {
    #[derive(Clone, Debug, Default, PartialEq, Element)]
    struct Site(bool, u16);
    let mut sites = Array2::<Site>::default((2, 3));
    ViewMut::from(sites.index_axis_mut(Axis(1), 1).slice_move(s![..;-1]))
        .unpack(0, &[9, 1, 1, 0, 2, 2]);
    assert_eq!(sites.column(1), array![Site(false, 0x202), Site(true, 0x101)]);
    assert_eq!(View::from(sites.row(1)).to_vec(), [0, 0, 0, 1, 1, 1, 0, 0, 0]);
}
