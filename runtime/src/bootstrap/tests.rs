//! A host and its guests, over real sockets of both kinds.

use std::net::Ipv4Addr;
use std::time::Duration;

use futures::future::join_all;
use telpher_auth::{Handshake, Key, Parameters, Refusal, nonce};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::door::{Address, Door, Party};
use super::guest::Invitation;
use super::host::{Host, MOST_HANDSHAKES};
use super::{Meeting, hex, rank_0, wire};
use crate::config::place::{HostAndPort, Place};

const PATIENCE: Duration = Duration::from_secs(20);

fn key() -> Option<Key> {
    Some(Key::from_passphrase(b"right"))
}

/// Opens a door of each kind.
fn open(host: &Host) -> [Address; 2] {
    let name = format!("telpher-test-{}", hex(nonce()));
    let (door, port) = Door::network((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
    host.open(door);
    host.open(Door::local(&name).unwrap());
    [Address::Local(name), Address::Network(HostAndPort { host: "localhost".into(), port })]
}

fn invitation(address: &Address, rank: u32, ranks: u32) -> Invitation {
    let (job, addresses) = (String::new(), vec![address.clone()]);
    Invitation { rank, ranks, key: key(), job, addresses, host: "rank 0", patience: PATIENCE }
}

async fn refusal(invitation: Invitation) -> String {
    invitation.accept().await.err().unwrap().to_string()
}

/// Runs `guests` at a meeting of `ranks`.
async fn serving(ranks: u32, key: Option<Key>, guests: impl AsyncFnOnce(&[Address; 2])) {
    let host = Host::for_rank_0(ranks, key, String::new());
    let addresses = open(&host);
    tokio::select! {
        never = host.serve() => match never {},
        done = tokio::time::timeout(PATIENCE, guests(&addresses)) => done.unwrap(),
    }
}

/// Returns the job's key.
async fn all_exchange(addresses: &[Address], ranks: u32) -> [u8; 16] {
    let card = |rank: u32, round: usize| vec![rank as u8; rank as usize * round * 100_000];
    let guests = (0..ranks).zip(addresses.iter().cycle()).map(async |(rank, address)| {
        let mut guest = invitation(address, rank, ranks).accept().await.unwrap();
        for round in 0..3 {
            let expected: Vec<_> = (0..ranks).map(|rank| card(rank, round)).collect();
            assert!(guest.exchange(card(rank, round)).await.unwrap() == expected);
            guest = guest.pause().unwrap().resume(PATIENCE).unwrap();
        }
        guest.identity().key
    });
    let keys: Vec<[u8; 16]> = join_all(guests).await;
    assert!(keys.iter().all(|key| *key == keys[0]));
    keys[0]
}

#[tokio::test]
async fn guests_exchange_cards_of_any_length_and_each_job_has_its_own_key() {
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
async fn wrong_callers_are_refused_and_the_job_goes_on() {
    serving(2, key(), async |addresses| {
        for address in addresses {
            let right = || invitation(address, 0, 2);
            for (wrong, expected) in [
                (Invitation { key: Some(Key::random()), ..right() }, "does not hold the same key"),
                (
                    Invitation { ranks: 3, ..right() },
                    "rank 0 was told of 3 ranks, but the job has 2",
                ),
                (Invitation { rank: 2, ..right() }, "has no rank 2"),
                (Invitation { job: "other".into(), ..right() }, "belongs to another job"),
            ] {
                let refusal = refusal(wrong).await;
                assert!(refusal.contains(expected), "{refusal}");
            }

            let (ours, theirs) = (wire::VERSION + 1, wire::VERSION);
            let newer = Handshake::connect(
                Parameters { version: ours, ..wire::terms(key(), 0) },
                wire::host_name(""),
            );
            let outcome = wire::shake(&mut address.dial().await.unwrap().0, newer).await;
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
async fn key_that_everybody_knows_opens_only_the_local_door() {
    serving(2, None, async |[local, network]| {
        let well_known = Some(wire::terms(None, 0).key);
        let refusal = refusal(Invitation { key: well_known, ..invitation(network, 1, 2) }).await;
        assert!(refusal.contains("does not hold the same key"), "{refusal}");
        assert!(Invitation { key: None, ..invitation(local, 1, 2) }.accept().await.is_ok());
    })
    .await;
}

#[test]
fn another_user_is_never_trusted_without_a_key() {
    let us = rustix::process::geteuid().as_raw();
    assert!(Party::User(us).is_trusted(false));
    assert!(!Party::User(us + 1).is_trusted(false));
    assert_eq!(Party::User(0).is_trusted(false), us == 0);
    assert_eq!(Party::User(us + 1).is_trusted(true), us == 0);
}

#[tokio::test]
async fn callers_that_say_nothing_make_way_for_ranks() {
    serving(2, key(), async |[_, network]| {
        let mut silent = vec![];
        for _ in 0..MOST_HANDSHAKES {
            silent.push(network.dial().await.unwrap().0);
        }
        all_exchange(std::slice::from_ref(network), 2).await;
        assert_eq!(silent[0].read(&mut [0]).await.unwrap(), 0);
    })
    .await;
}

#[tokio::test]
async fn card_that_is_too_long_is_not_waited_for() {
    serving(2, key(), async |[local, network]| {
        let mut honest = invitation(local, 0, 2).accept().await.unwrap();
        let mut boastful = invitation(network, 1, 2).accept().await.unwrap();
        boastful.line.write_all(&[0xff; 13]).await.unwrap();
        let error = honest.exchange(vec![]).await.unwrap_err().to_string();
        assert!(error.contains("rank 1 left"), "{error}");
    })
    .await;
}

#[tokio::test]
async fn seat_is_given_out_once() {
    serving(2, key(), async |[local, network]| {
        let _seated = invitation(local, 1, 2).accept().await.unwrap();
        let refusal = refusal(invitation(network, 1, 2)).await;
        assert!(refusal.contains("already joined as rank 1"), "{refusal}");
    })
    .await;
}

#[tokio::test]
async fn rank_learns_why_the_meeting_failed_after_its_host_has_gone() {
    let place = Place { rank: 0, ranks: 3, way: None, job: String::new() };
    let (host, mut rank_0) = rank_0::host(&place, key(), PATIENCE).unwrap();
    let [_, network] = open(&host);
    let mut slow = invitation(&network, 1, 3).accept().await.unwrap();
    drop(invitation(&network, 2, 3).accept().await.unwrap());
    let first = rank_0.exchange(vec![]).await.unwrap_err().to_string();
    assert!(first.contains("rank 2 left"), "{first}");

    // The thread holds the other reference.
    let ended = async {
        while std::sync::Arc::strong_count(&host) > 1 {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    };
    tokio::time::timeout(PATIENCE, ended).await.unwrap();
    assert_eq!(slow.exchange(vec![]).await.unwrap_err().to_string(), first);
    assert!(network.dial().await.is_err());
}
