//! Messages whose lengths do not fit 31 or 32 bits.

use std::time::Duration;

use telpher::datatype::Datatype;
use telpher::{Communicator, Config, TransportKind};
use telpher_harness::fabric::receive_between_ticks;
use tokio::{join, select, try_join};

/// A prime, so that a piece that lands at a wrong offset is seen.
const PERIOD: usize = 1_000_003;

async fn check_lengths(ranks: &[Communicator], into: &mut [u8]) {
    let (a, b) = (ranks[0].peer(1).unwrap(), ranks[1].peer(0).unwrap());
    let (byte, mut period) = (Datatype::of::<u8>(), vec![0u8; PERIOD]);
    for len in [(1 << 31) + 100, (1 << 32) + 1] {
        fastrand::Rng::with_seed(len as u64).fill(&mut period);
        let repeats = byte.hvector(len / PERIOD, PERIOD, 0).unwrap();
        let layout = Datatype::structure(&[(1, 0, &repeats), (len % PERIOD, 0, &byte)]).unwrap();
        let ((), status) =
            try_join!(a.send(0, layout.view(&period).unwrap()), b.recv(0, &mut *into)).unwrap();
        assert_eq!(status.len(), len);
        assert!(into[..len].chunks(PERIOD).all(|chunk| chunk == &period[..chunk.len()]));
    }
}

/// Pages of `from` that are only read take no memory.
async fn check_owned(ranks: &[Communicator], mut into: Vec<u8>) -> Vec<u8> {
    let (a, b) = (ranks[0].peer(1).unwrap(), ranks[1].peer(0).unwrap());
    let (len, mut from) = (into.len(), vec![0u8; into.len()]);
    let marks = (0..len).rev().step_by(16 * PERIOD).zip((1..=u8::MAX).cycle());
    marks.for_each(|(at, mark)| (from[at], into[at]) = (mark, 0));
    let ((sent, from), (received, into)) = join!(a.send_owned(0, from), b.recv_owned(0, into));
    assert_eq!(sent.and(received).unwrap().len(), len);
    assert!(from == into);
    into
}

/// Checks that timers fire during a transfer. If the transfer never yielded, the timer would fire only once or twice.
async fn check_timer(ranks: &[Communicator], memory: &mut [u8]) {
    let (a, b) = (ranks[0].peer(1).unwrap(), ranks[1].peer(0).unwrap());
    let (from, into) = memory.split_at_mut(1 << 30);
    let mut ticks = 0;
    let timer = async {
        loop {
            tokio::time::sleep(Duration::from_millis(1)).await;
            ticks += 1;
        }
    };
    select! {
        result = async { try_join!(a.send(0, &*from), b.recv(0, into)) } => {
            assert_eq!(result.unwrap().1.len(), 1 << 30);
        }
        () = timer => {}
    }
    assert!(ticks >= 5, "the timer fired {ticks} times");
}

/// One test, so that only one buffer of 4 GiB exists at a time.
#[tokio::test]
async fn messages_above_two_and_four_gibibytes_arrive_whole_and_leave_timers_running() {
    let mut into = vec![0u8; (1 << 32) + 1];
    let both = async move {
        let over_shm = telpher::testing::connect(&[Config::new(), Config::new()]).await.unwrap();
        for ranks in [telpher::in_process(2).unwrap(), over_shm] {
            check_lengths(&ranks, &mut into).await;
            check_timer(&ranks, &mut into).await;
            into = check_owned(&ranks, into).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(300), both).await.unwrap();
}

#[tokio::test]
async fn gibibyte_arrives_in_a_loop_that_drops_its_receive_every_millisecond() {
    let data: Vec<u32> = (0..1 << 28).collect();
    let (data, mut into) = (telpher::datatype::bytes_of(&data), vec![0u8; 1 << 30]);
    for transport in [TransportKind::Shm, TransportKind::Tcp] {
        let config = Config::new().transport(transport);
        let ranks = telpher::testing::connect(&[config.clone(), config]).await.unwrap();
        let (a, b) = (ranks[0].peer(1).unwrap(), ranks[1].peer(0).unwrap());
        into.fill(0);
        let both = async { join!(a.send(0, data), receive_between_ticks(&b, &mut into)) };
        let (sent, len) = tokio::time::timeout(Duration::from_secs(120), both).await.unwrap();
        assert!(sent.is_ok() && len == data.len() && into == data);
    }
}
