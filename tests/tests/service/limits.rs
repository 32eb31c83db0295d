//! The limits on one client's use of a server, and clients that break the protocol.

use std::io::ErrorKind;

use telpher::{Any, Error};
use telpher_harness::fabric::{Fabric, eventually, wait_until};
use telpher_harness::payload::{assert_same, pattern};
use telpher_harness::{service, warnings};
use tokio::{join, try_join};

use crate::{accepted, assert_becomes_idle, assert_works, remote};

service!(
    full_listener_refuses_a_client_until_another_has_gone,
    clients_that_nobody_accepts_do_not_fill_the_listener,
    departed_clients_with_unreceived_messages_are_evicted,
    dropped_set_returns_the_message_of_a_client_that_has_been_forgotten,
    connection_that_gives_up_on_a_stuck_peer_says_so,
    client_past_its_budget_blocks_neither_its_own_accesses_nor_others,
    malformed_frame_closes_that_connection_alone,
    client_that_ignores_its_credit_is_cut_off,
    absurd_length_is_an_error_for_one_receive,
);

async fn full_listener_refuses_a_client_until_another_has_gone(fabric: &Fabric) {
    let listener = fabric.listen(fabric.config().max_connections(2)).await;
    let (first, second) = (accepted(fabric, &listener).await, accepted(fabric, &listener).await);
    let error = fabric.for_service(fabric.config()).connect(listener.address()).await.unwrap_err();
    assert!(matches!(error, Error::Connect { kind: ErrorKind::QuotaExceeded, .. }), "{error}");
    assert!(error.to_string().contains("2 connections (its limit is TELPHER_MAX_CONNECTIONS)"));

    drop(first);
    assert_becomes_idle(&listener, 1).await;
    let third = accepted(fabric, &listener).await;
    assert_works((&second.0, &second.1)).await;
    assert_works((&third.0, &third.1)).await;
}

async fn clients_that_nobody_accepts_do_not_fill_the_listener(fabric: &Fabric) {
    let listener = fabric.listen(fabric.config().max_connections(1)).await;
    for number in 1..6 {
        let server = fabric.client(&listener).await;
        server.send(0, "").await.unwrap();
        let client = listener.peer(listener.recv_vec::<u8>(0).await.unwrap().1.source()).unwrap();
        assert_eq!(client.rank(), number);
        server.close().await.unwrap();
        client.closed().await;
    }
}

async fn client_past_its_budget_blocks_neither_its_own_accesses_nor_others(fabric: &Fabric) {
    let config = fabric.roomy_config().eager_limit(1024).unexpected_bytes(64 << 10);
    let listener = fabric.listen(config.clone()).await;
    let server = fabric.client_with(&listener, config).await;
    let (client, other) = (listener.accept().await.unwrap(), accepted(fabric, &listener).await);
    let region = client.expose_mut(vec![0u8; 6]);
    let messages: Vec<_> = (0..fabric.times(10_000)).map(|tag| pattern(tag, 1024)).collect();
    let mut requests = server.requests();
    for (tag, message) in (100..).zip(&messages) {
        requests.send(&server, tag, message);
    }
    let receive = async {
        client.probe(99 + messages.len() as u64).await?;
        let stats = client.stats();
        assert_eq!(stats.unexpected_messages, messages.len());
        assert!(stats.unexpected_bytes <= 64 << 10, "{stats:?}");
        remote::<u8>(&server, &region).await.target().put(0, "passes").await?;
        assert_works((&other.0, &other.1)).await;
        for (tag, message) in messages.iter().enumerate().rev() {
            assert_same(&client.recv_vec::<u8>(100 + tag as u64).await?.0, message);
        }
        Ok(())
    };
    try_join!(requests, receive).unwrap();
    assert_eq!(region.revoke().await, b"passes");
}

// The kinds of frame.
const EAGER: u64 = 1;
const RMA_REQUEST: u64 = 3;
const RMA_RESPONSE: u64 = 4;
const GOSSIP: u64 = 6;
const CONTROL: u64 = 7;

/// The body of a control frame that is an RTS with tag 0, for a message of `len` bytes.
fn rts(signature: u32, len: u64) -> Vec<u8> {
    let (variant, header, send) = (1u8, ([0u8; 4], 0u64, signature.to_le_bytes(), 0u64), [0u32; 2]);
    postcard::to_allocvec(&(variant, header, send, len, None::<()>)).unwrap()
}

async fn malformed_frame_closes_that_connection_alone(fabric: &Fabric) {
    let listener = fabric.listen(fabric.config()).await;
    let bystander = accepted(fabric, &listener).await;
    let frames = [
        ([0xff, 0, 0], vec![]),
        ([CONTROL, 0, 0], vec![1, 2, 3]),
        ([CONTROL, 0, 0], rts(0, u64::MAX)),
        ([RMA_REQUEST, u64::MAX, 0], vec![0; 8]),
        ([RMA_RESPONSE | 1 << 32, 0, 0], vec![]),
        // A second `Hello`.
        ([CONTROL, 0, 0], vec![0, 1, 1]),
        ([GOSSIP, 0, 0], vec![]),
        // In a job, this gossip would say that rank 1 has died.
        ([GOSSIP, 0, 0], vec![1, 1, 1]),
    ];
    for (header, body) in frames {
        let (client, server) = accepted(fabric, &listener).await;
        wait_until("the link has room", || server.send_frame(header, &body)).await;
        let (here, there) = join!(client.closed(), server.closed());
        assert!(here.to_string().contains("it broke the protocol"), "{header:?}: {here}");
        assert!(matches!(there, Error::PeerLost { .. }), "{there}");
        assert_works((&bystander.0, &bystander.1)).await;
    }
    assert_becomes_idle(&listener, 1).await;
}

async fn client_that_ignores_its_credit_is_cut_off(fabric: &Fabric) {
    let listener = fabric.listen(fabric.config().unexpected_messages(10)).await;
    let (client, server) = accepted(fabric, &listener).await;
    for _ in 0..11 {
        wait_until("the link has room", || server.send_frame([EAGER, 0, 0], &[])).await;
    }
    assert!(client.closed().await.to_string().contains("it broke the protocol"));
    assert_eq!(listener.audit().messages, 10);
}

async fn absurd_length_is_an_error_for_one_receive(fabric: &Fabric) {
    let listener = fabric.listen(fabric.config()).await;
    let (_client, server) = accepted(fabric, &listener).await;
    server.send(0, &[0u8]).await.unwrap();
    let signature = listener.recv_vec::<u8>(Any).await.unwrap().1.signature().to_bits();
    assert!(server.send_frame([CONTROL, 0, 0], &rts(signature, 1 << 60)));
    let error = listener.recv_vec::<u8>(Any).await.unwrap_err();
    assert!(matches!(error, Error::TooLong { message, .. } if message.source() == 1), "{error}");
}

async fn departed_clients_with_unreceived_messages_are_evicted(fabric: &Fabric) {
    let listener = fabric.listen(fabric.config().max_connections(4)).await;
    for number in 0..12u8 {
        let server = fabric.client(&listener).await;
        server.send(7, &[number]).await.unwrap();
        server.close().await.unwrap();
        let client = || listener.peer(usize::from(number) + 1);
        eventually(|| client().map(drop).map_err(|error| error.to_string())).await;
        client().unwrap().closed().await;
    }
    wait_until("there is a warning", || warnings::count("had not been received") > 0).await;
    for number in 8..12 {
        assert_eq!(listener.recv_vec::<u8>(7).await.unwrap().0, [number]);
    }
}

async fn dropped_set_returns_the_message_of_a_client_that_has_been_forgotten(fabric: &Fabric) {
    let listener = fabric.listen(fabric.config().max_connections(1)).await;
    let (mut first, mut second) = ([0u8], [0u8]);
    let mut requests = listener.requests();
    requests.recv_any(0, &mut first);
    requests.recv_any(1, &mut second);
    let clients = async {
        let server = fabric.client(&listener).await;
        server.send_sync(0, &[7u8]).await.unwrap();
        server.close().await.unwrap();
        listener.peer(1).unwrap().closed().await;
        let successor = fabric.client(&listener).await;
        (listener.accept().await.unwrap(), successor)
    };
    let (successor, _server) = tokio::select! {
        result = &mut requests => panic!("{result:?}"),
        successor = clients => successor,
    };
    drop(requests);
    assert_eq!(successor.try_probe(0).unwrap(), None);
    let (message, status) = listener.recv_vec::<u8>(0).await.unwrap();
    assert_eq!((message, status.source()), (vec![7], 1));
}

async fn connection_that_gives_up_on_a_stuck_peer_says_so(fabric: &Fabric) {
    let config = fabric.config().link_timeout(std::time::Duration::from_secs(2));
    let listener = fabric.listen(config.clone()).await;
    let mut stuck = Vec::new();
    for is_server in [true, false] {
        let server = fabric.client_with(&listener, config.clone()).await;
        let client = listener.accept().await.unwrap();
        let (sender, receiver) = if is_server { (client, server) } else { (server, client) };
        sender.send_buffered(0, &pattern(0, 100_000)).await.unwrap();
        stuck.push(receiver);
    }
    warnings::expect("gave up on peer", 2).await;
    for receiver in stuck {
        receiver.recv_vec::<u8>(0).await.unwrap_err();
    }
}
