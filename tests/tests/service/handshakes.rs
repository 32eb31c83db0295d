//! Who may connect, and what refused clients are told.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use telpher::{Config, Error, TransportKind, connect, listen};
use telpher_harness::fabric::Fabric;
use telpher_harness::{assert_err, conformance, warnings};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::assert_works;

const ANYWHERE: (Ipv4Addr, u16) = (Ipv4Addr::LOCALHOST, 0);

conformance!(@on tcp, of_connections, Tcp, Default:
    listener_off_loopback_needs_a_key_or_the_choice_to_go_without
    other_key_is_refused_with_one_warning_and_the_listener_goes_on
    client_says_what_is_wrong_with_the_other_end
    foreign_and_silent_connections_cannot_keep_a_client_out
    silent_connection_is_closed_in_time
    both_sides_know_the_route_and_a_named_transport_has_no_fallback
    rank_of_a_job_is_no_connection
);

#[track_caller]
fn assert_fails(result: telpher::Result<telpher::Peer>, expected: ErrorKind, text: &str) {
    let error = result.unwrap_err();
    let is_of_kind = matches!(error, Error::Connect { kind, .. } if kind == expected);
    assert!(is_of_kind && error.to_string().contains(text), "{error:?}");
}

async fn is_hung_up(socket: &mut TcpStream) -> bool {
    matches!(socket.read(&mut [0]).await, Ok(0) | Err(_))
}

async fn listener_off_loopback_needs_a_key_or_the_choice_to_go_without(_: &Fabric) {
    let tcp = || Config::new().transport(TransportKind::Tcp);
    let error = tcp().listen("0.0.0.0:0").await.unwrap_err().to_string();
    assert!(error.contains("TELPHER_KEY") && error.contains("TELPHER_KEYLESS=yes"), "{error}");
    for config in [tcp().key("secret"), tcp().keyless(true)] {
        let listener = config.listen("0.0.0.0:0").await.unwrap();
        let server = config.connect((ANYWHERE.0, listener.address().port())).await.unwrap();
        assert_works((&listener.accept().await.unwrap(), &server)).await;
    }
}

async fn other_key_is_refused_with_one_warning_and_the_listener_goes_on(_: &Fabric) {
    let keyed = Config::new().key("right");
    let (locked, open) = (keyed.listen(ANYWHERE).await.unwrap(), listen(ANYWHERE).await.unwrap());
    for config in [Config::new(), Config::new().key("wrong")] {
        assert_fails(config.connect(locked.address()).await, ErrorKind::PermissionDenied, "KEY");
    }
    let server = keyed.connect(locked.address()).await.unwrap();
    let client = locked.accept().await.unwrap();
    assert_works((&client, &server)).await;
    assert_eq!(client.rank(), 1);
    warnings::expect("refused a connection from 127.0.0.1", 1).await;
    // A client with a key does not talk to a server that cannot prove it.
    assert_fails(keyed.connect(open.address()).await, ErrorKind::PermissionDenied, "KEY");
}

/// Starts a server that answers one client with `bytes` and waits for it to disconnect. Returns its address.
async fn fake_server(bytes: &'static [u8]) -> SocketAddr {
    let socket = TcpListener::bind(ANYWHERE).await.unwrap();
    let address = socket.local_addr().unwrap();
    tokio::spawn(async move {
        let (mut client, _) = socket.accept().await?;
        client.write_all(bytes).await?;
        client.read_to_end(&mut Vec::new()).await
    });
    address
}

async fn client_says_what_is_wrong_with_the_other_end(_: &Fabric) {
    let http = fake_server(b"HTTP/1.1 400 Bad Request\r\n\r\n").await;
    assert_fails(connect(http).await, ErrorKind::InvalidData, "does not speak Telpher's");
    let future = fake_server(b"TLPH\xff\x00").await;
    assert_fails(connect(future).await, ErrorKind::InvalidData, "speaks version 255");
    let short_timeout = Config::new().connect_timeout(Duration::from_millis(50));
    let silent = fake_server(b"").await;
    assert_fails(short_timeout.connect(silent).await, ErrorKind::TimedOut, "CONNECT_TIMEOUT");
    assert_err!(connect("no port").await, Error::System { .. });
}

async fn foreign_and_silent_connections_cannot_keep_a_client_out(_: &Fabric) {
    let listener = Config::new().max_handshakes(2).listen(ANYWHERE).await.unwrap();
    let mut foreign = TcpStream::connect(listener.address()).await.unwrap();
    foreign.write_all(b"GET / HTTP/1.1\r\n\r\n").await.unwrap();
    assert!(is_hung_up(&mut foreign).await);

    let mut silent = Vec::new();
    for _ in 0..3 {
        silent.push(TcpStream::connect(listener.address()).await.unwrap());
    }
    let server = connect(listener.address()).await.unwrap();
    assert_works((&listener.accept().await.unwrap(), &server)).await;
    assert!(is_hung_up(&mut silent[0]).await);
}

async fn silent_connection_is_closed_in_time(_: &Fabric) {
    let config = Config::new().connect_timeout(Duration::from_millis(50));
    let listener = config.listen(ANYWHERE).await.unwrap();
    assert!(is_hung_up(&mut TcpStream::connect(listener.address()).await.unwrap()).await);
    warnings::expect("within TELPHER_CONNECT_TIMEOUT", 1).await;
}

async fn both_sides_know_the_route_and_a_named_transport_has_no_fallback(_: &Fabric) {
    let only = |kind: TransportKind| Config::new().transport(kind);
    let listener = only(TransportKind::Tcp).listen("[::1]:0").await.unwrap();
    let server = connect(listener.address()).await.unwrap();
    let client = listener.accept().await.unwrap();
    for peer in [client, server] {
        let route = peer.route().await.unwrap().to_string();
        let expected = "tcp (not shm: at the listener, the transport is set";
        assert!(route.starts_with(expected), "{route}");
    }
    let refused = only(TransportKind::Shm).connect(listener.address()).await;
    assert_fails(refused, ErrorKind::Unsupported, "over shm, at the listener");
    assert_err!(listen(listener.address()).await, Error::System { .. });
}

async fn rank_of_a_job_is_no_connection(_: &Fabric) {
    let ranks = telpher::in_process(2).unwrap();
    let peer = ranks[0].peer(1).unwrap();
    assert!(matches!((peer.close().await, peer.address()), (Err(Error::NotAConnection), None)));
    ranks[1].close().await.unwrap();
    assert!(matches!(peer.closed().await, Error::PeerClosed { rank: 1, address: None, .. }));
}
