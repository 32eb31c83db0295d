use super::*;
use crate::protocol::cx::Notice;
use crate::protocol::tests::actor::descriptor;
use crate::protocol::tests::fixture::{Fixture, PEER};
use crate::protocol::wire::{ContextId, Frame};

static DATA: [u8; 200_000] = [7; _];

fn setup(settings: &Settings) -> (Sender, Fixture) {
    (Sender::new(settings, 0), Fixture::new(settings))
}

fn post(sender: &mut Sender, cx: &mut Fixture, len: usize) -> OpId {
    let waiter = cx.waiter();
    let id = sender.post(cx, descriptor(PEER.index(), 0, len), &&DATA[..len], Some(waiter));
    assert!(sender.send_queued(cx, PEER, Lane::User));
    id
}

/// Steps a send. Returns the offset at which its segments start, and their bytes.
fn segments(sender: &mut Sender, cx: &mut Fixture, id: OpId) -> (usize, usize) {
    assert!(sender.step_send(cx, id, &&DATA[..]).is_none());
    let frames = cx.sent(PEER);
    let Frame::Data(Data::Segment { offset, .. }) = frames[0].0 else {
        panic!("{:?}", frames[0].0)
    };
    (offset, frames.iter().map(|(_, body)| body.len()).sum())
}

#[test]
fn long_send_goes_as_far_as_it_is_cleared_and_ends_with_the_fin() {
    let (sender, cx) = &mut setup(&Settings::default());
    let id = post(sender, cx, DATA.len());
    assert!(
        matches!(cx.controls(PEER)[..], [Control::Rts { send, len: 200_000, .. }] if send == id)
    );
    assert_eq!(segments(sender, cx, id), (0, 64 << 10));
    sender.on_cts(cx, PEER, id, Some(1000), 150_000).unwrap();
    assert_eq!(segments(sender, cx, id), (1000, 149_000));
    assert!(sender.on_cts(cx, PEER, id, None, 200_001).is_err());
    sender.on_fin(cx, PEER, id, Ok(()));
    assert!(matches!(sender.step_owned_send(id), Some((Ok(()), None))));
    assert_eq!(sender.records(), 0);
}

#[test]
fn send_without_credit_waits_and_can_be_withdrawn_unseen() {
    let (sender, cx) = &mut setup(&Settings { unexpected_messages: 1, ..Settings::default() });
    let [_, dropped, _] = [1, 2, 3].map(|len| post(sender, cx, len));
    sender.cancel_send(cx, dropped);
    cx.links.on_credit(PEER, Lane::User, Credit { messages: 5, bytes: 0 });
    sender.send_queued(cx, PEER, Lane::User);
    assert_eq!(Vec::from_iter(cx.sent(PEER).iter().map(|(_, body)| body.len())), [1, 3]);
}

#[test]
fn warning_of_credit_names_a_setting_only_if_that_would_help() {
    for (context, names_it) in [(ContextId::WORLD, true), (ContextId::WORLD.collectives(), false)] {
        let ((sender, cx), mut desc) = (&mut setup(&Settings::default()), descriptor(1, 0, 0));
        desc.header.context = context;
        let queue = cx.links[PEER].queue_mut(context.lane());
        queue.spend(queue.credit());
        sender.post(cx, desc, &&DATA[..0], None);
        sender.send_queued(cx, PEER, context.lane());
        let [Notice::Warning(warning)] = cx.effects.notices() else { panic!("no warning") };
        assert_eq!(warning.contains("TELPHER_UNEXPECTED_MESSAGES"), names_it, "{warning}");
    }
}
