//! Messages whose lengths do not fit 31 or 32 bits.

use std::time::Duration;

use telpher::datatype::Datatype;
use telpher::{Communicator, Config};
use tokio::try_join;

/// A prime, so that a piece that lands at a wrong offset is seen.
const PERIOD: usize = 1_000_003;

async fn check_lengths(ranks: Vec<Communicator>, into: &mut [u8]) {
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

/// One test, so that only one buffer of 4 GiB exists at a time.
#[tokio::test]
async fn messages_above_two_and_four_gibibytes_arrive_whole() {
    let mut into = vec![0u8; (1 << 32) + 1];
    let both = async {
        check_lengths(telpher::in_process(2).unwrap(), &mut into).await;
        let over_shm = telpher::testing::connect(&[Config::new(), Config::new()]).await.unwrap();
        check_lengths(over_shm, &mut into).await;
    };
    tokio::time::timeout(Duration::from_secs(300), both).await.unwrap();
}
