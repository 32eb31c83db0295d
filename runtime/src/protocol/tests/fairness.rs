//! On a link that is always full, messages and one-sided traffic take turns.

use telpher_datatype::Signature;

use super::actor::turn;
use super::network::{Capability, Network};
use crate::config::Settings;
use crate::peer::PeerId;
use crate::protocol::frame::Command;
use crate::protocol::{Context, Core, MatchHeader, SendDescriptor};

const FLOOD: usize = 500;

fn send(core: &mut Core) {
    let label =
        MatchHeader { context: Context::WORLD, tag: 0, signature: Signature::BYTES, total: 0 };
    let parcel =
        SendDescriptor { peer: PeerId(1), label, len: 0, synchronous: false, replayable: true };
    let owner = core.waiters.add().into();
    core.post_send(parcel, &&[0u8; 0][..], owner);
}

/// Has rank 0 queue so many of each, and says how many of each rank 1 has had after `frames`.
fn arrivals(messages: usize, orders: usize, frames: usize) -> (u64, usize) {
    let network = Network::new(2, 8);
    let mut cores = network.cores(Capability::Frames, &Settings::default());
    let order = |core: &mut Core| core.command(PeerId(1), Command::Flush, &[]);
    // The flood comes first, and fills the link.
    let mut kinds = [(messages, &send as &dyn Fn(&mut Core)), (orders, &order)];
    kinds.sort_by_key(|(count, _)| std::cmp::Reverse(*count));
    for (count, start) in kinds {
        (0..count).for_each(|_| turn(&mut cores[0], start));
    }
    for _ in 0..frames {
        for (from, to) in [(0, 1), (1, 0)] {
            network.lock().deliver(from, to);
            cores.iter_mut().for_each(|core| _ = turn(core, |core| core.drain(&mut ())));
        }
    }
    let unanswered = cores[0].links[1].outbound().unfinished();
    (cores[1].stats(PeerId(0)).messages_received, orders - unanswered)
}

#[test]
fn order_does_not_wait_for_a_flood_of_messages() {
    let (messages, orders) = arrivals(FLOOD, 1, 50);
    assert_eq!((orders, messages < FLOOD as u64), (1, true));
}

#[test]
fn message_does_not_wait_for_a_flood_of_orders() {
    let (messages, orders) = arrivals(1, FLOOD, 50);
    assert_eq!((messages, orders < FLOOD), (1, true));
}

#[test]
fn message_leaves_in_a_turn_whose_fuel_has_gone_to_other_work() {
    let network = Network::new(2, 8);
    let mut cores = network.cores(Capability::Frames, &Settings::default());
    for sent in 1..=3 {
        turn(&mut cores[0], |core| {
            send(core);
            core.burn(1 << 20);
        });
        assert_eq!(cores[0].stats(PeerId(1)).messages_sent, sent);
    }
}
