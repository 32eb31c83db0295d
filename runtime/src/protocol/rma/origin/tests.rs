use super::*;
use crate::config::Settings;
use crate::memory::{Location, Opcode};
use crate::protocol::tests::actor::Fitted;
use crate::protocol::tests::fixture::{Fixture, PEER};
use crate::protocol::wire::AccessDescriptor;

fn access(opcode: Opcode, at: usize) -> AccessDescriptor<'static> {
    let location = Location { at, layout: None };
    AccessDescriptor { peer: PEER, window: WindowId(1), opcode, location, len: 2, element_size: 1 }
}

#[test]
fn responses_go_to_the_requests_in_order_and_an_extra_one_is_a_violation() {
    let (origin, cx) = (&mut Origin::new(0), &mut Fixture::new(&Settings::default()));
    let (get, waiter, into) = (access(Opcode::Get, 0), cx.waiter(), &mut Fitted(vec![0; 2]));
    let mut step =
        |origin: &mut Origin, cx: &mut Cx, id| origin.step_access(cx, id, &get, &&[][..], into);
    let [dropped, kept] =
        [(); 2].map(|()| origin.post_access(cx, &get, AccessPath::Requests, 0, waiter));
    assert!(
        [dropped, kept].iter().all(|&id| matches!(step(origin, cx, id), AccessProgress::Issued))
    );
    origin.cancel_access(cx, dropped);
    let results =
        [b"ab", b"cd", b"ef"].map(|bytes| origin.on_response(cx, PEER, bytes, 1, &mut ()).is_ok());
    assert!(matches!(step(origin, cx, kept), AccessProgress::Done(Ok(()))));
    assert_eq!((results, &into.0[..], origin.records()), ([true, true, false], &b"cd"[..], 0));
}

#[test]
fn dropped_batch_leaves_as_one_request_and_its_loss_is_reported() {
    let (origin, cx) = (&mut Origin::new(0), &mut Fixture::new(&Settings::default()));
    let batch = origin.open_batch(cx, PEER, WindowId(1));
    for at in [0, 10, 20] {
        origin.add_to_batch(cx, batch, &access(Opcode::Put, at), &&b"ab"[..], &mut 0).unwrap();
    }
    origin.abandon_batch(cx, batch);
    assert_eq!((cx.sent(PEER).len(), origin.owes_delivery(PEER)), (1, true));
    origin.on_link_ended(cx, PEER, &Error::Closed);
    assert!(matches!(cx.links.take_undelivered(), Err(Error::Undelivered { count: 1, .. })));
}
