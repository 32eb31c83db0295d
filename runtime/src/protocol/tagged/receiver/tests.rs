use std::sync::Arc;

use super::*;
use crate::config::Settings;
use crate::protocol::group::Group;
use crate::protocol::tests::actor::{Fitted, descriptor, pattern};
use crate::protocol::tests::fixture::{Fixture, PEER, RANKS};
use crate::protocol::wire::Credit;

const SEND: OpId = OpId::from_bits(9);

fn setup() -> (Receiver, Fixture) {
    let mut receiver = Receiver::new(0);
    receiver.open_context(ContextId::WORLD, Arc::new(Group::world(RANKS as usize)));
    (receiver, Fixture::new(&Settings::default()))
}

fn post(receiver: &mut Receiver, cx: &mut Fixture) -> OpId {
    let waiter = cx.waiter();
    receiver.post(cx, pattern(None), ReceiveKind::Receive, ReceiveMemory::Borrowed(100), waiter)
}

#[test]
fn long_message_starts_again_for_the_next_receive_and_ends_with_a_fin() {
    let ((receiver, cx), into) = (&mut setup(), &mut Fitted::default());
    let message = receiver.admit(cx, PEER, descriptor(0, 0, 6).header, 6, Credit::RTS);
    receiver.on_rts(cx, message.unwrap().unwrap(), SEND, None).unwrap();
    let dropped = post(receiver, cx);
    assert!(receiver.step_receive(cx, dropped, into).is_none());
    receiver.on_segment(cx, (PEER, SEND), 0, b"abc", &mut ());
    receiver.cancel_receive(cx, dropped, None);

    let next = post(receiver, cx);
    assert!(receiver.step_receive(cx, next, into).is_none());
    for (offset, bytes) in [(3, b"def"), (0, b"abc"), (3, b"def")] {
        receiver.on_segment(cx, (PEER, SEND), offset, bytes, &mut ());
    }
    assert_eq!(receiver.step_receive(cx, next, into).unwrap().unwrap().len(), 6);
    let cts = |resume| Control::Cts { send: SEND, resume, end: 6 };
    assert_eq!(cx.controls(PEER), [cts(None), cts(Some(0)), Control::Fin { send: SEND }]);
    assert_eq!((&into.0[..], receiver.records()), (&b"abcdef"[..], (0, 0)));
}

#[test]
fn later_receive_moves_up_when_an_earlier_one_is_dropped() {
    let (receiver, cx) = &mut setup();
    let [first, second] = [(); 2].map(|()| post(receiver, cx));
    for tag in [1, 2] {
        let message = receiver.admit(cx, PEER, descriptor(0, tag, 0).header, 0, Credit::eager(0));
        receiver.on_eager(cx, message.unwrap().unwrap(), &[], &mut ());
    }
    receiver.cancel_receive(cx, first, None);
    receiver.rematch_displaced(cx);
    assert_eq!(
        receiver.step_receive(cx, second, &mut Fitted::default()).unwrap().unwrap().tag(),
        1
    );
    assert_eq!(receiver.peek(cx, pattern(None)).unwrap().unwrap().tag(), 2);
}
