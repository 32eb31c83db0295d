use super::*;
use crate::config::Settings;
use crate::protocol::link::Role;
use crate::protocol::tests::fixture::{Fixture, ME, PEER, RANKS};
use crate::transport::directory::Column;

fn connecting() -> (Connector, Fixture) {
    let columns = [(TransportKind::Shm, 0), (TransportKind::Tcp, 1)]
        .map(|(kind, at)| Column::new(kind, Ok(at), []));
    let mut connector = Connector::new(Directory { me: ME, ranks: RANKS, columns: columns.into() });
    let mut cx = Fixture::unlinked(Role::Rank, &Settings::default());
    connector.connect(&mut cx, PEER);
    (connector, cx)
}

#[test]
fn peer_is_unreachable_once_every_transport_has_failed() {
    let (connector, cx) = &mut connecting();
    for (transport, cause) in ["far", "refused"].into_iter().enumerate() {
        assert_eq!(connector.advance(cx, PEER), None);
        connector.on_lost(cx, PEER, transport, cause);
    }
    assert_eq!(connector.advance(cx, PEER), Some(ConnectEvent::Unreachable));
    assert_eq!(
        connector.why_unreachable(&cx.links, PEER),
        "it cannot be reached; over shm, far; over tcp, refused"
    );
}

#[test]
fn lower_rank_chooses_the_best_connection_and_takes_an_answer_on_no_other() {
    let (connector, cx) = &mut connecting();
    [1, 0].into_iter().for_each(|transport| connector.on_connected(cx, PEER, transport));
    assert_eq!(connector.advance(cx, PEER), None);
    let [hello @ Control::Hello { credit }] = cx.controls(PEER)[..] else { panic!("no `Hello`") };
    let mut answer = |transport| connector.on_frame(cx, PEER, transport, Frame::Control(hello));
    assert!(answer(1).is_err());
    assert_eq!(answer(0), Ok(Some(ConnectEvent::Agreed { transport: 0, credit })));
}
