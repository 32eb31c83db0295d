//! A server and its clients, over real sockets of both kinds.

use std::net::Ipv4Addr;
use std::time::Duration;

use futures::future::join_all;
use telpher_auth::{Handshake, Key, Parameters, Refusal, nonce};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::client::{JoinOptions, MeetingClient};
use super::server::{HANDSHAKE_LIMITS, MeetingServer};
use super::socket::{self, ListenSocket, RemoteEnd, ServerAddress};
use super::{Meeting, hex, rank_0, stream, wire};
use crate::config::placement::HostAndPort;

const TIME_LIMIT: Duration = Duration::from_secs(20);

fn key() -> Option<Key> {
    Some(Key::from_passphrase(b"right"))
}

/// Listens on a socket of each kind.
fn open(server: &MeetingServer) -> [ServerAddress; 2] {
    let name = format!("telpher-test-{}", hex(nonce()));
    let listener = socket::bind((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
    let port = listener.local_addr().unwrap().port();
    server.open(ListenSocket::Network(listener));
    server.open(ListenSocket::local(&name).unwrap());
    [
        ServerAddress::Local(name),
        ServerAddress::Network(HostAndPort { host: "localhost".into(), port }),
    ]
}

fn options(rank: u32, ranks: u32) -> JoinOptions {
    let job = String::new();
    JoinOptions { rank, ranks, key: key(), job, server: "rank 0", time_limit: TIME_LIMIT }
}

async fn join(address: &ServerAddress, options: JoinOptions) -> crate::Result<MeetingClient> {
    options.join(std::slice::from_ref(address)).await
}

async fn refusal(address: &ServerAddress, options: JoinOptions) -> String {
    join(address, options).await.err().unwrap().to_string()
}

/// Runs `clients` at a meeting of `ranks`.
async fn serving(ranks: u32, key: Option<Key>, clients: impl AsyncFnOnce(&[ServerAddress; 2])) {
    let server = MeetingServer::for_rank_0(ranks, key, "");
    let addresses = open(&server);
    tokio::select! {
        never = server.serve() => match never {},
        done = tokio::time::timeout(TIME_LIMIT, clients(&addresses)) => done.unwrap(),
    }
}

/// Returns the job's key.
async fn all_exchange(addresses: &[ServerAddress], ranks: u32) -> [u8; 16] {
    let data = |rank: u32, round: usize| vec![rank as u8; rank as usize * round * 100_000];
    let clients = (0..ranks).zip(addresses.iter().cycle()).map(async |(rank, address)| {
        let mut client = join(address, options(rank, ranks)).await.unwrap();
        for round in 0..3 {
            let expected: Vec<_> = (0..ranks).map(|rank| data(rank, round)).collect();
            assert!(client.exchange(data(rank, round)).await.unwrap() == expected);
            client = client.pause().unwrap().resume(TIME_LIMIT).unwrap();
        }
        client.identity().key
    });
    let keys: Vec<[u8; 16]> = join_all(clients).await;
    assert!(keys.iter().all(|key| *key == keys[0]));
    keys[0]
}

#[tokio::test]
async fn clients_exchange_contributions_of_any_length_and_each_job_has_its_own_key() {
    let mut keys = vec![key().unwrap().into()];
    for _ in 0..2 {
        serving(4, key(), async |addresses| {
            let key = all_exchange(addresses, 4).await;
            assert!(!keys.contains(&key));
            keys.push(key);
        })
        .await;
    }
}

#[tokio::test]
async fn wrong_clients_are_refused_and_the_job_goes_on() {
    serving(2, key(), async |addresses| {
        for address in addresses {
            let right = || options(0, 2);
            for (wrong, expected) in [
                (JoinOptions { key: Some(Key::random()), ..right() }, "does not hold the same key"),
                (
                    JoinOptions { ranks: 3, ..right() },
                    "rank 0 was told of 3 ranks, but the job has 2",
                ),
                (JoinOptions { rank: 2, ..right() }, "has no rank 2"),
                (JoinOptions { job: "other".into(), ..right() }, "belongs to another job"),
            ] {
                let refusal = refusal(address, wrong).await;
                assert!(refusal.contains(expected), "{refusal}");
            }

            let (ours, theirs) = (wire::VERSION + 1, wire::VERSION);
            let newer = Handshake::connect(
                Parameters { version: ours, ..wire::parameters(key(), 0) },
                wire::server_name(""),
            );
            let outcome = stream::authenticate(&mut address.dial().await.unwrap().0, newer).await;
            assert_eq!(outcome.unwrap(), Err(Refusal::Version { ours, theirs }));

            let mut stranger = address.dial().await.unwrap().0;
            stranger.write_all(b"GET ").await.unwrap();
            assert_eq!(stranger.read(&mut [0]).await.unwrap(), 0);
        }
        all_exchange(addresses, 2).await;
    })
    .await;
}

#[tokio::test]
async fn key_that_everybody_knows_opens_only_the_local_socket() {
    serving(2, None, async |[local, network]| {
        let well_known = Some(wire::parameters(None, 0).key);
        let refusal = refusal(network, JoinOptions { key: well_known, ..options(1, 2) }).await;
        assert!(refusal.contains("does not hold the same key"), "{refusal}");
        assert!(join(local, JoinOptions { key: None, ..options(1, 2) }).await.is_ok());
    })
    .await;
}

#[test]
fn another_user_is_never_trusted_without_a_key() {
    let us = rustix::process::geteuid().as_raw();
    assert!(RemoteEnd::User(us).is_trusted(false));
    assert!(!RemoteEnd::User(us + 1).is_trusted(false));
    assert_eq!(RemoteEnd::User(0).is_trusted(false), us == 0);
    assert_eq!(RemoteEnd::User(us + 1).is_trusted(true), us == 0);
}

#[tokio::test]
async fn connections_that_say_nothing_make_way_for_ranks() {
    serving(2, key(), async |[_, network]| {
        let mut silent = vec![];
        for _ in 0..HANDSHAKE_LIMITS.capacity {
            silent.push(network.dial().await.unwrap().0);
        }
        all_exchange(std::slice::from_ref(network), 2).await;
        assert_eq!(silent[0].read(&mut [0]).await.unwrap(), 0);
    })
    .await;
}

#[tokio::test]
async fn contribution_that_is_too_long_is_not_waited_for() {
    serving(2, key(), async |[local, network]| {
        let mut honest = join(local, options(0, 2)).await.unwrap();
        let mut oversized = join(network, options(1, 2)).await.unwrap();
        oversized.socket.write_all(&[0xff; 13]).await.unwrap();
        let error = honest.exchange(vec![]).await.unwrap_err().to_string();
        assert!(error.contains("rank 1 left"), "{error}");
    })
    .await;
}

#[tokio::test]
async fn slot_is_given_out_once() {
    serving(2, key(), async |[local, network]| {
        let _joined = join(local, options(1, 2)).await.unwrap();
        let refusal = refusal(network, options(1, 2)).await;
        assert!(refusal.contains("already joined as rank 1"), "{refusal}");
    })
    .await;
}

#[tokio::test]
async fn rank_learns_why_the_meeting_failed_after_its_server_has_gone() {
    let (server, mut rank_0) = rank_0::serve(options(0, 3), []).unwrap();
    let [_, network] = open(&server);
    let mut slow = join(&network, options(1, 3)).await.unwrap();
    drop(join(&network, options(2, 3)).await.unwrap());
    let first = rank_0.exchange(vec![]).await.unwrap_err().to_string();
    assert!(first.contains("rank 2 left"), "{first}");

    // The thread holds the other reference.
    let ended = async {
        while std::sync::Arc::strong_count(&server) > 1 {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    };
    tokio::time::timeout(TIME_LIMIT, ended).await.unwrap();
    assert_eq!(slow.exchange(vec![]).await.unwrap_err().to_string(), first);
    assert!(network.dial().await.is_err());
}
