//! The decoder, given what an encoder would not write.

#[path = "../../fuzz/src/check.rs"]
mod check;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use telpher_datatype::{Datatype, Error, Order, Primitive};

use crate::strategies::{config, nested};
use crate::{doubling, f64s};

#[test]
fn the_wire_form_follows_the_description() {
    assert_eq!(f64s().vector(1000, 3, -5).unwrap().encode(), [1, 9, 0x80, 0, 0xe8, 0x07, 3, 79]);
    let face = f64s().subarray(&[130; 3], &[128, 128, 1], &[1; 3], Order::C).unwrap();
    assert!(face.encode().len() < 48);
    let list = f64s().indexed_block(3, &Vec::from_iter((0..1000).map(|i| 7 * i))).unwrap();
    assert!(list.encode().len() < 1010);

    let shared = doubling(60).encode();
    assert!(shared.len() < 1000);
    assert_eq!(Datatype::decode(&shared).unwrap().size(), doubling(60).size());
}

#[test]
fn malformed_bytes_are_refused() {
    let most = [0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0x01];
    for (bytes, why) in [
        (&[][..], "it ends too soon"),
        (&[1], "it ends too soon"),
        (&[2, 9], "unknown version"),
        (&[1, 0x7f], "unknown tag"),
        (&[1, 9, 0x80, 1, 1, 1, 0], "an inner layout is missing"),
        (&[&[1, 9, 0x80, 0][..], &[0x80; 11]].concat(), "a number is too long"),
        (&[&[1, 9, 0x82, 0, 1][..], &most, &[0; 20]].concat(), "it ends too soon"),
    ] {
        assert_eq!(Datatype::decode(bytes).unwrap_err(), Error::Malformed(why), "{bytes:?}");
    }
    let too_long = [&[1, 9, 0x80, 0][..], &most, &[1, 0]].concat();
    assert_eq!(Datatype::decode(&too_long).unwrap_err(), Error::Overflow);
    let too_deep = [vec![1, 9], [0x84, 0, 0, 2].repeat(100_000)].concat();
    assert_eq!(Datatype::decode(&too_deep).unwrap_err(), Error::TooDeep);
}

proptest! {
    #![proptest_config(config(3000))]

    #[test]
    fn a_damaged_wire_form_is_refused_or_sound(spec in nested(Primitive::ALL), damage in vec(any::<(Index, u8)>(), 0..3)) {
        let mut bytes = spec.build().unwrap().encode();
        damage.iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = *byte);
        check::wire_form(&bytes);
    }
}
