//! Which element types may meet.

use telpher_datatype::{
    Datatype, Error, Plain, Primitive, Signature, View, ViewMut, bytes_of, fits,
};

use crate::{f64s, i32s};

#[derive(Clone, Copy, Default, Plain)]
#[repr(C)]
struct Pair(i32, f32);

/// The error for a layout of `L`s on a buffer of `B`s.
fn mismatch<L: Plain, B: Plain>() -> Error {
    Error::Mismatch { layout: Signature::of::<L>(), used_with: Signature::of::<B>() }
}

#[test]
fn a_primitive_matches_only_itself_and_bytes() {
    for &sent in Primitive::ALL {
        for &wanted in Primitive::ALL {
            let mut buffer = [0_u8; 16];
            let layout = Datatype::from(wanted).contiguous(16 / wanted.size()).unwrap();
            let into = layout.view_mut(&mut buffer).unwrap();
            let matches = sent == wanted || sent == Primitive::U8 || wanted == Primitive::U8;
            let signature = Datatype::from(sent).signature();
            assert_eq!(into.accepts(signature, 16), matches, "{sent} into {wanted}");
        }
    }
}

#[test]
fn a_struct_has_one_signature_however_many_there_are_and_wherever_they_lie() {
    let pair = Signature::of::<Pair>();
    let apart = Datatype::structure(&[(1, 40, &i32s()), (1, 0, &Datatype::of::<f32>())]).unwrap();
    for count in [1, 2, 1000, 1 << 40] {
        assert_eq!(apart.vector(count, 3, 7).unwrap().signature(), pair);
    }
    assert_eq!(View::from(&[Pair::default(); 5]).signature(), pair);
    assert!(fits::<Pair>(pair, 40) && fits::<[Pair; 5]>(pair, 40) && !fits::<Pair>(pair, 36));
    assert_eq!(Signature::from_bits(pair.to_bits()), pair);

    let swapped = Datatype::structure(&[(1, 0, &Datatype::of::<f32>()), (1, 4, &i32s())]).unwrap();
    assert!(!fits::<Pair>(swapped.signature(), 8) && !fits::<i32>(pair, 8));
}

#[test]
fn a_message_may_end_in_the_middle_of_a_layout_but_not_of_an_element() {
    let (mut pairs, mut bytes) = ([Pair::default(); 4], [0u8; 32]);
    let one_and_a_half =
        Datatype::structure(&[(1, 0, &Datatype::of::<Pair>()), (1, 8, &i32s())]).unwrap();
    let into = ViewMut::from(&mut pairs);
    assert!(!into.accepts(one_and_a_half.signature(), 12) && !into.accepts(Signature::BYTES, 12));
    assert!(!into.accepts(Signature::of::<i32>(), 4) && into.accepts(Signature::of::<Pair>(), 8));

    let into = Datatype::of::<Pair>().contiguous(4).unwrap().view_mut(&mut bytes).unwrap();
    assert!(into.accepts(one_and_a_half.signature(), 12));
    assert!(into.accepts(Signature::of::<i32>(), 4));
    assert!(!into.accepts(Signature::of::<f32>(), 4) && !into.accepts(Signature::of::<i32>(), 8));
    assert!(!into.accepts(Signature::of::<i32>(), 3));
    assert!(!into.accepts(Signature::from_bits(u32::MAX), usize::MAX));
}

#[test]
fn a_layout_of_one_primitive_is_refused_on_a_buffer_of_another() {
    let error = f64s().view(&[0.0_f32; 2]).unwrap_err();
    assert_eq!(error, mismatch::<f64, f32>());
    assert_eq!(error.to_string(), "the layout holds f64, but is used with f32");
    assert!(f64s().view(bytes_of(&[0.0_f32; 2])).is_ok());
    assert!(Datatype::from_runs(&[(1, 3)]).unwrap().view(&[0.0]).is_ok());
}

#[derive(Clone, Copy, Default, Plain)]
#[repr(C)]
struct Named([u8; 8], i32);

#[test]
fn bytes_at_the_start_of_a_struct_match_only_bytes() {
    let mut bytes = [0u8; 24];
    let into = Datatype::of::<Named>().contiguous(2).unwrap().view_mut(&mut bytes).unwrap();
    assert!(into.accepts(Signature::BYTES, 8) && into.accepts(Signature::of::<Named>(), 12));
    assert!(!into.accepts(Signature::of::<f64>(), 8) && !into.accepts(Signature::of::<Pair>(), 8));
}

#[test]
fn each_number_of_a_layout_must_lie_on_one_of_its_type() {
    let at = |layout: Datatype, offset| layout.hindexed_block(1, &[offset]).unwrap();
    let named = [Named::default(); 3];
    assert_eq!(f64s().view(&named).unwrap_err(), mismatch::<f64, Named>());
    for offset in 0..=32 {
        assert_eq!(at(i32s(), offset).view(&named).is_ok(), offset % 12 == 8, "at {offset}");
        assert!(at(Datatype::of::<[u8; 4]>(), offset).view(&named).is_ok());
    }

    let (pair, pairs) = (Datatype::of::<Pair>(), [Pair::default(); 3]);
    assert!(pair.vector(2, 1, 2).unwrap().view(&pairs).is_ok());
    assert!(pair.view(bytes_of(&pairs)).is_ok());
    for refused in [at(pair.clone(), 4).view(&pairs), pair.view(&[0; 2]), pair.view(&named)] {
        assert!(matches!(refused, Err(Error::Mismatch { .. })), "{refused:?}");
    }
}
