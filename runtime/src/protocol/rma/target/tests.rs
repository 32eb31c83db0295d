//! What releases a part whose window is being made, and what must not.

use super::*;
use crate::config::Settings;
use crate::protocol::tests::fixture::{Fixture, ME, PEER};
use crate::protocol::tests::network::window_memory;
use crate::protocol::wire::{CollectiveKind, Command};

const PART: WindowId = WindowId(1);

fn making(sequence: u64) -> CollectiveTag {
    CollectiveTag::new(sequence, CollectiveKind::Window.into())
}

fn sharing() -> PartPhase {
    PartPhase::Sharing(ContextId::WORLD, making(5))
}

fn setup(phase: PartPhase) -> (RmaTarget, Fixture) {
    let (mut target, cx) = (RmaTarget::new(0), Fixture::new(&Settings::default()));
    let (pages, exposed) = window_memory(8);
    target.expose(&cx, PART, PartMemory::Window { pages, exposed }, &Group::world(2));
    target.set_phase(PART, phase);
    (target, cx)
}

#[test]
fn only_an_abort_of_the_making_itself_releases_a_part() {
    for (phase, context, sequence, is_held) in [
        (sharing(), ContextId::WORLD, 5, false),
        (sharing(), ContextId::WORLD, 6, true),
        (sharing(), ContextId::WORLD.next(), 5, true),
        // The sequence numbers have come round.
        (PartPhase::Made, ContextId::WORLD, 5 + (1 << 35), true),
    ] {
        let (target, cx) = &mut setup(phase);
        target.on_abort(cx, PEER, context, making(sequence));
        assert_eq!(target.parts[&PART].holders.contains(&PEER), is_held, "{context:?}, {sequence}");
    }
}

#[test]
fn release_that_comes_before_the_sharing_counts() {
    let (target, cx) = &mut setup(PartPhase::Unshared);
    target
        .on_request(
            cx,
            IncomingRequest { peer: PEER, window: PART, command: Command::Release, body: &[] },
        )
        .unwrap();
    target.set_phase(PART, sharing());
    target.release(cx, ME, PART);
    assert_eq!(target.next_freed(), Some(PART));
}

#[test]
fn this_rank_alone_frees_a_part_until_it_is_shared() {
    for (phase, freed) in [(PartPhase::Unshared, Some(PART)), (sharing(), None)] {
        let (target, cx) = &mut setup(phase);
        target.release(cx, ME, PART);
        assert_eq!((target.next_freed(), target.has_parts()), (freed, freed.is_none()));
    }
}
