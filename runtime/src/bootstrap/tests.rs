//! The host and its guests, over the real socket.

use std::time::Duration;

use futures::future::join_all;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;

use super::guest::Invitation;
use super::host::Host;
use super::{Meeting, wire};
use crate::config::variables::{KEY, LAUNCHER, RANK, SIZE};

const PATIENCE: Duration = Duration::from_secs(20);

fn invitation(host: &Host, rank: u32) -> Invitation {
    let variables = host.variables().into_iter().chain([(RANK, rank.to_string())]);
    Invitation::read(&variables.collect()).unwrap().unwrap()
}

async fn serving(host: &Host, guests: impl Future<Output = ()>) {
    tokio::select! {
        error = host.serve() => panic!("{error}"),
        done = tokio::time::timeout(PATIENCE, guests) => done.unwrap(),
    }
}

async fn all_exchange(host: &Host, ranks: u32) {
    let card = |rank: u32, round: usize| vec![rank as u8; rank as usize * round * 100_000];
    let guests = (0..ranks).map(async |rank| {
        let invitation = invitation(host, rank);
        let mut guest = invitation.accept(PATIENCE).await.unwrap();
        for round in 0..3 {
            let expected: Vec<_> = (0..ranks).map(|rank| card(rank, round)).collect();
            assert!(guest.exchange(card(rank, round)).await.unwrap() == expected);
            guest = invitation.resume(guest.pause().unwrap(), PATIENCE).unwrap();
        }
    });
    join_all(guests).await;
}

#[tokio::test]
async fn guests_exchange_cards_of_any_length() {
    let host = Host::open(4).unwrap();
    serving(&host, all_exchange(&host, 4)).await;
}

#[tokio::test]
async fn wrong_callers_are_refused_and_the_job_goes_on() {
    type Mistake = fn(&mut wire::Hello);
    let mistakes: [(Mistake, &str); 4] = [
        (|hello| hello.key ^= 1, "TELPHER_KEY is not this job's key"),
        (|hello| hello.version += 1, "this program version 2"),
        (|hello| hello.ranks = 3, "TELPHER_SIZE is 3, but the launcher started 2"),
        (|hello| hello.rank = 2, "has no rank 2"),
    ];
    let host = Host::open(2).unwrap();
    serving(&host, async {
        for (mistake, expected) in mistakes {
            let mut invitation = invitation(&host, 0);
            mistake(&mut invitation.hello);
            let refusal = invitation.accept(PATIENCE).await.err().unwrap().to_string();
            assert!(refusal.contains(expected), "{refusal}");
        }
        let [_, (_, socket), _] = host.variables();
        let mut unfinished = UnixStream::connect(wire::abstract_path(&socket)).await.unwrap();
        unfinished.write_all(&[1]).await.unwrap();
        all_exchange(&host, 2).await;
    })
    .await;
}

#[tokio::test]
async fn seat_is_given_out_once() {
    let host = Host::open(2).unwrap();
    serving(&host, async {
        let _seated = invitation(&host, 1).accept(PATIENCE).await.unwrap();
        let refusal = invitation(&host, 1).accept(PATIENCE).await.err().unwrap().to_string();
        assert!(refusal.contains("already joined as rank 1"), "{refusal}");
    })
    .await;
}

#[test]
fn rank_of_several_with_nobody_to_meet_is_not_alone() {
    let read = |variables: &[(&str, &str)]| Invitation::read(&variables.iter().copied().collect());
    assert!(matches!(read(&[]), Ok(None)));
    assert!(matches!(read(&[(RANK, "0"), (SIZE, "1")]), Ok(None)));
    for variables in [
        &[(RANK, "0"), (SIZE, "2")][..],
        &[(RANK, "1"), (SIZE, "1")],
        &[(RANK, "0")],
        &[(SIZE, "4")],
        &[(LAUNCHER, "x"), (KEY, "1"), (RANK, "2"), (SIZE, "2")],
        &[(LAUNCHER, "x"), (KEY, "1"), (RANK, "0"), (SIZE, "0")],
        &[(LAUNCHER, "x"), (KEY, "?"), (RANK, "0"), (SIZE, "2")],
    ] {
        assert!(read(variables).is_err(), "{variables:?}");
    }
}
