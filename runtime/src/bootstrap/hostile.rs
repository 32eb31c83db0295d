//! What must hold of any bytes given to the decoders of handshakes. The fuzzer runs this too.

use super::card::{Card, Report};
use super::service::talk::{self, Choice, Offer};

pub(crate) fn handshake(bytes: &[u8]) {
    for mut handshake in [talk::dial(None), talk::answer(None)] {
        let mut said = handshake.take_output().len();
        for piece in bytes.chunks(1 + bytes.len() % 7) {
            handshake.receive(piece);
            said += handshake.take_output().len();
        }
        // The nonce is fresh, so no input holds its proof.
        assert!(said <= 50 && !matches!(handshake.outcome(), Some(Ok(_))));
    }
    if let Some(offer) = Offer::decode(bytes) {
        assert_eq!(Offer::decode(&offer.encode()), Some(offer));
    }
    if let Some(choice) = Choice::decode(bytes) {
        assert_eq!(Choice::decode(&choice.encode()), Some(choice));
    }
    if let Some(card) = Card::decode(bytes) {
        assert!(Card::decode(&card.encode()).is_some());
    }
    if let Some(report) = Report::decode(bytes) {
        assert!(Report::decode(&report.encode()).is_some());
    }
}

#[test]
fn damaged_handshakes_are_refused_or_mean_something() {
    let ways = [Ok(vec![1; 20]), Err("there is no device".to_owned()), Ok(Vec::new())];
    let offer = Offer::Welcome { id: crate::peer::PeerId(1), salt: [0; 16], ways };
    let choice = Choice(vec!["not here".to_owned(); 2]);
    for sound in [talk::dial(None).take_output(), offer.encode(), choice.encode()] {
        for (at, byte) in (0..sound.len()).flat_map(|at| [0, 1, 0x7f, 0xff].map(|byte| (at, byte)))
        {
            handshake(&[&sound[..at], &[byte], &sound[at + 1..], &[0; 16][..at % 2 * 16]].concat());
            handshake(&sound[..at]);
        }
    }
}
