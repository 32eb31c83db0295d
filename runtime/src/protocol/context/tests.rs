use super::*;
use crate::config::Settings;
use crate::protocol::tests::fixture::{Fixture, ME, PEER};
use crate::protocol::wire::{CollectiveKind, Control};

/// Both sides' fixtures are rank 0. The leaver knows the other side as this rank, which has no link at first.
const UNLINKED: PeerId = PeerId(2);

fn group(peers: [PeerId; 2], context: ContextId) -> Arc<Group> {
    Arc::new(Group::new(peers.map(|peer| Member { peer, context }).into()))
}

#[test]
fn message_of_another_call_aborts_that_collective_and_the_later_ones() {
    let (mut contexts, cx) = (Contexts::new(ContextId::WORLD), Fixture::new(&Settings::default()));
    let (world, barrier) = (ContextId::WORLD, CollectiveTag::numbered);
    contexts.open(world, group([ME, PEER], world));
    contexts.enter(ME, world, barrier(2), true);
    assert!(contexts.check_message(ME, world, (PEER, barrier(2))) && !contexts.take_must_recheck());
    let scan = CollectiveTag::new(2, CollectiveKind::Scan.into());
    assert!(!contexts.check_message(ME, world, (PEER, scan)) && contexts.take_must_recheck());
    let fails = [1, 2, 3].map(|sequence| {
        contexts.check_collective(&cx, world, barrier(sequence), |_| false).is_err()
    });
    assert_eq!(fails, [false, true, true]);
}

#[test]
fn only_a_dropped_communicator_counts_as_left_once_aborts_have_been_forgotten() {
    let [mut stayer, mut leaver] = [(); 2].map(|()| Contexts::new(ContextId::WORLD));
    let (cx, first) = (&mut Fixture::new(&Settings::default()), CollectiveTag::numbered(0));
    let all @ [dropped, unopened, being_made, kept] =
        [(); 4].map(|()| (stayer.reserve_context(|_| false), leaver.reserve_context(|_| false)).1);
    for context in [dropped, being_made, kept] {
        stayer.open(context, group([ME, PEER], context));
    }
    leaver.open(kept, group([ME, UNLINKED], kept));
    [dropped, unopened, kept].into_iter().for_each(|context| leaver.end_reservation(context));
    for _ in 0..300 {
        let context = leaver.reserve_context(|_| false);
        leaver.open(context, group([ME, PeerId(3)], context));
        leaver.end_reservation(context);
        leaver.abort(cx, context, first, &Error::Closed);
        leaver.close(context);
    }
    cx.bring_up(UNLINKED);
    leaver.on_link_up(cx, UNLINKED);
    for control in cx.controls(UNLINKED) {
        let Control::Dropped(range) = control else { panic!("{control:?}") };
        stayer.on_dropped(PEER, range);
    }
    stayer.open(unopened, group([ME, PEER], unopened));

    let fail = |partner| {
        all.map(|context| {
            stayer.check_collective(cx, context, first, |rank| rank == partner).is_err()
        })
    };
    assert_eq!((fail(1), fail(0)), ([true, true, false, false], [false; 4]));
}

#[test]
fn abort_that_comes_from_a_non_member_or_blames_one_is_ignored() {
    let (mut contexts, cx) =
        (Contexts::new(ContextId::WORLD), &mut Fixture::new(&Settings::default()));
    let (context, tag) = (ContextId::WORLD, CollectiveTag::numbered(1));
    contexts.open(context, group([ME, PEER], context));
    let fails = [(UNLINKED, PEER), (PEER, UNLINKED), (PEER, PEER)].map(|(sender, blamed)| {
        contexts.on_abort(cx, sender, Abort { context, tag, cause: AbortCause::Left(blamed) });
        contexts.check_collective(cx, context, tag, |_| false).is_err()
    });
    assert_eq!(fails, [false, false, true]);
}

#[test]
fn rank_that_fails_over_a_non_member_blames_itself() {
    let (mut contexts, cx) =
        (Contexts::new(ContextId::WORLD), &mut Fixture::new(&Settings::default()));
    let context = ContextId::WORLD;
    contexts.open(context, group([ME, PEER], context));
    let error = cx.links.lost_error(UNLINKED, "it was killed".into());
    contexts.abort(cx, context, CollectiveTag::numbered(1), &error);
    assert!(matches!(cx.controls(PEER)[..], [Control::Abort { cause: AbortCause::Left(ME), .. }]));
}

#[test]
fn deferred_abort_of_an_earlier_proposal_hides_no_later_one() {
    let (mut contexts, cx) =
        (Contexts::new(ContextId::WORLD), &mut Fixture::new(&Settings::default()));
    let (context, tag) = (contexts.reserve_context(|_| false), CollectiveTag::numbered(1));
    let proposed = [ME, PEER, UNLINKED].map(|peer| Member { peer, context });
    contexts.open(context, Arc::new(Group::new(proposed.into())));
    contexts.on_abort(cx, PEER, Abort { context, tag, cause: AbortCause::Closed(PEER) });
    contexts.close(context);
    contexts.open(context, group([ME, UNLINKED], context));
    contexts.abort(cx, context, tag, &Error::Closed);
    cx.bring_up(UNLINKED);
    contexts.on_link_up(cx, UNLINKED);
    assert!(matches!(
        cx.controls(UNLINKED)[..],
        [Control::Abort { cause: AbortCause::Left(ME), .. }]
    ));
}
