//! A server whose clients come and go.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::pin::pin;

use futures::future::join_all;
use telpher::{Any, Error};
use telpher_harness::fabric::{Fabric, drop_after, poll_counts, post, posted, spawn};
use telpher_harness::payload::{assert_same, pattern};
use telpher_harness::{assert_err, service};
use tokio::{join, try_join};

use crate::{accepted, assert_becomes_idle, assert_works};

service!(
    server_receives_from_any_client_and_answers_each,
    clients_that_connect_at_once_are_each_accepted_once,
    client_reconnects_to_a_restarted_server_and_gets_nothing_old,
    new_client_gets_nothing_of_one_that_has_gone,
    receive_from_any_client_outlives_one_that_dies_in_mid_message,
    slow_client_blocks_no_other_once_its_message_is_claimed,
    dropped_listener_frees_its_address_and_keeps_accepted_connections,
    connect_dropped_at_any_step_leaves_nothing,
    connections_that_come_and_go_leave_nothing,
    request_set_spans_a_listeners_clients,
    claimed_message_of_a_closed_connection_does_not_come_back,
);

async fn server_receives_from_any_client_and_answers_each(fabric: &Fabric) {
    let listener = fabric.listen(fabric.config()).await;
    let lengths = fabric.lengths();
    let mut clients = Vec::new();
    for seed in 0..3 {
        let (server, lengths) = (fabric.client(&listener).await, lengths.clone());
        clients.push(spawn(async move {
            for len in lengths {
                let request = pattern(seed + len, len);
                server.send(seed as u64, &request).await.unwrap();
                let (reply, status) = server.recv_vec::<u8>(Any).await.unwrap();
                assert_eq!((status.source(), status.tag()), (0, seed as u64));
                assert_same(&reply, &request);
            }
            server.close().await.unwrap();
        }));
    }
    for _ in 0..3 * lengths.len() {
        let (request, status) = listener.recv_vec::<u8>(Any).await.unwrap();
        assert_eq!(status.source() as u64, status.tag() + 1);
        listener.peer(status.source()).unwrap().send(status.tag(), &request).await.unwrap();
    }
    join_all(clients).await;
    assert_err!(listener.peer(4), Error::PeerClosed { rank: 4, .. });
    assert!(listener.peer(0).is_err() && listener.peer(usize::MAX).is_err());
}

async fn clients_that_connect_at_once_are_each_accepted_once(fabric: &Fabric) {
    let listener = fabric.listen(fabric.config().max_handshakes(2)).await;
    let count = if fabric.is_emulated() { 6 } else { 40 };
    let servers = join_all((0..count).map(|_| fabric.client(&listener))).await;
    let mut numbers = BTreeSet::new();
    for _ in 0..count {
        let client = listener.accept().await.unwrap();
        assert!(client.address().unwrap().ip().is_loopback());
        client.send(0, &[client.rank()]).await.unwrap();
    }
    for server in servers {
        assert_eq!(server.address(), Some(listener.address()));
        numbers.extend(server.recv_vec::<usize>(0).await.unwrap().0);
    }
    assert!(numbers.into_iter().eq(1..=count));
    post(pin!(listener.accept())).await;
}

async fn client_reconnects_to_a_restarted_server_and_gets_nothing_old(fabric: &Fabric) {
    let listener = fabric.listen(fabric.config()).await;
    let (address, (old_client, old)) = (listener.address(), accepted(fabric, &listener).await);
    let old_region = old_client.expose(vec![1u8; 8]);
    old_client.send(0, "old").await.unwrap();
    old.send(0, "old").await.unwrap();
    try_join!(old.probe(0), old_client.probe(0)).unwrap();
    old_client.crash();
    drop(listener);
    let end = old.closed().await;
    assert!(matches!(end, Error::PeerLost { address: Some(at), .. } if at == address));

    let config = || fabric.for_service(fabric.config());
    let refused = config().connect(address).await.unwrap_err();
    assert!(matches!(refused, Error::Connect { kind: ErrorKind::ConnectionRefused, .. }));
    let listener = config().listen(address).await.unwrap();
    let (client, new) = accepted(fabric, &listener).await;
    // This region has the same index and length as the old server's.
    let _region = client.expose(vec![2u8; 8]);
    assert_works((&client, &new)).await;
    assert_eq!((client.try_probe(Any).unwrap(), new.try_probe(Any).unwrap()), (None, None));
    assert_err!(new.region::<u8>(old_region.handle()).await, Error::Region { .. });
    assert_err!(old.send(0, "").await, Error::PeerLost { .. });
    assert_eq!(old.recv_vec::<u8>(0).await.unwrap().0, b"old");
}

async fn new_client_gets_nothing_of_one_that_has_gone(fabric: &Fabric) {
    let listener = fabric.listen(fabric.config().max_connections(1)).await;
    let (client, server) = accepted(fabric, &listener).await;
    let (number, handle) = (client.rank(), client.expose(vec![0u8]).handle());
    try_join!(client.send(0, "unread"), server.send(0, "unread")).unwrap();
    client.probe(0).await.unwrap();
    server.crash();
    drop(client);
    assert_becomes_idle(&listener, 0).await;

    let (client, server) = accepted(fabric, &listener).await;
    assert_works((&client, &server)).await;
    assert_eq!((client.rank(), client.stats().messages_received), (number + 1, 1));
    assert_eq!((listener.try_probe(Any).unwrap(), server.try_probe(Any).unwrap()), (None, None));
    assert_err!(listener.peer(number), Error::PeerClosed { .. });
    assert_err!(server.region::<u8>(handle).await, Error::Region { .. });
}

async fn receive_from_any_client_outlives_one_that_dies_in_mid_message(fabric: &Fabric) {
    let listener = fabric.listen(fabric.config()).await;
    let (long, mut into) = (pattern(0, fabric.long()), vec![0u8; fabric.long()]);
    let mut receive = posted(listener.recv(0, &mut into)).await;
    for is_clean in [false, true] {
        let victim = fabric.client(&listener).await;
        let _send = posted(victim.send(0, &long)).await;
        victim.send(1, "").await.unwrap();
        listener.recv_vec::<u8>(1).await.unwrap();
        post(receive.as_mut()).await;
        if is_clean {
            victim.close().await.unwrap()
        } else {
            victim.crash()
        }
        listener.accept().await.unwrap().closed().await;
        post(receive.as_mut()).await;
    }
    let server = fabric.client(&listener).await;
    server.send(0, "whole").await.unwrap();
    assert_eq!(receive.await.map(|status| (status.source(), status.len())).unwrap(), (3, 5));
    assert_becomes_idle(&listener, 1).await;
}

async fn slow_client_blocks_no_other_once_its_message_is_claimed(fabric: &Fabric) {
    let listener = fabric.listen(fabric.config()).await;
    let (slow, quick) = (fabric.client(&listener).await, fabric.client(&listener).await);
    let long = pattern(0, fabric.long());
    let send = posted(slow.send(0, &long)).await;
    let claimed = spawn(listener.claim(0).await.unwrap().recv_vec::<u8>());
    let (_, (received, _)) = try_join!(quick.send(0, &long), listener.recv_vec::<u8>(0)).unwrap();
    assert_same(&received, &long);
    assert_same(&try_join!(send, claimed).unwrap().1.0, &long);
}

async fn dropped_listener_frees_its_address_and_keeps_accepted_connections(fabric: &Fabric) {
    let listener = fabric.listen(fabric.config()).await;
    let (address, (client, server)) = (listener.address(), accepted(fabric, &listener).await);
    let unaccepted = fabric.client(&listener).await;
    unaccepted.send(0, "").await.unwrap();
    listener.probe(0).await.unwrap();
    drop(listener);
    tokio::net::TcpListener::bind(address).await.unwrap();
    assert!(matches!(unaccepted.closed().await, Error::PeerClosed { .. }));
    assert_works((&client, &server)).await;
}

async fn connect_dropped_at_any_step_leaves_nothing(fabric: &Fabric) {
    let listener = fabric.listen(fabric.config()).await;
    let acceptor = tokio::spawn({
        let listener = listener.clone();
        async move { while listener.accept().await.is_ok() {} }
    });
    for polls in (0..40).chain(poll_counts().skip(8)) {
        let config = fabric.for_service(fabric.config());
        let result = drop_after(polls, config.connect(listener.address())).await;
        if result.map(Result::unwrap).is_some() && polls > 40 {
            break;
        }
    }
    // Connections are accepted in order, so no earlier one is still pending once this one has been accepted.
    fabric.client(&listener).await.closed().await;
    acceptor.abort();
    assert_becomes_idle(&listener, 0).await;
}

async fn connections_that_come_and_go_leave_nothing(fabric: &Fabric) {
    let listener = fabric.listen(fabric.config().max_connections(8)).await;
    let long = pattern(0, 100_000);
    for cycle in 0..if fabric.is_emulated() { 12 } else { 240 } {
        let (client, server) = accepted(fabric, &listener).await;
        let (mut there, mut back) = (vec![0u8; long.len()], vec![0u8; long.len()]);
        let swap = async {
            join!(client.sendrecv(0, &long, 0, &mut there), server.sendrecv(0, &long, 0, &mut back))
        };
        drop_after(cycle % 5, swap).await;
        match cycle % 4 {
            0 => server.crash(),
            1 => server.close().await.unwrap(),
            2 => client.close().await.unwrap(),
            _ => {}
        }
        drop((client, server));
        assert_becomes_idle(&listener, 0).await;
    }
}

async fn request_set_spans_a_listeners_clients(fabric: &Fabric) {
    let listener = fabric.listen(fabric.config()).await;
    let (first, second) = (accepted(fabric, &listener).await, accepted(fabric, &listener).await);
    let (mut named, mut any) = ([0u8], [0u8]);
    let mut requests = listener.requests();
    requests.recv(&second.0, 0, &mut named);
    requests.recv_any(0, &mut any);
    try_join!(first.1.send(0, &[1u8]), second.1.send(0, &[2u8]), requests).unwrap();
    assert_eq!((named, any), ([2], [1]));

    let mut requests = listener.requests();
    requests.send(&first.1, 0, "");
    assert_err!(requests.await, Error::ForeignPeer);
}

async fn claimed_message_of_a_closed_connection_does_not_come_back(fabric: &Fabric) {
    let listener = fabric.listen(fabric.config()).await;
    let server = fabric.client(&listener).await;
    server.send(0, "unwanted").await.unwrap();
    let claim = listener.claim(Any).await.unwrap();
    listener.peer(claim.status().source()).unwrap().close().await.unwrap();
    drop(claim);
    assert_eq!(listener.try_probe(Any).unwrap(), None);
    assert_becomes_idle(&listener, 0).await;
}
