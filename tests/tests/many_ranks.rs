//! A job of many ranks in one process. It has a test binary to itself, since it measures the process's peak memory.

use std::time::Duration;

use futures::future::try_join_all;
use telpher::InPlace;
use telpher::datatype::Op;

const RANKS: usize = 1024;

fn peak_memory() -> usize {
    telpher_harness::process::proc_bytes("self/status", "VmHWM:")
}

#[tokio::test(flavor = "multi_thread")]
async fn allreduce_on_a_thousand_ranks_fits_two_gibibytes() {
    let tasks = telpher::in_process(RANKS).unwrap().into_iter().map(|world| async move {
        for len in [1, 5000] {
            let mut sums: Vec<_> = (0..len).map(|index| index + world.rank()).collect();
            world.allreduce(Op::Sum, InPlace, &mut sums).await.unwrap();
            let expected = (0..len).map(|index| RANKS * index + RANKS * (RANKS - 1) / 2);
            assert!(sums.into_iter().eq(expected));
        }
        world.barrier().await.unwrap();
        world.close().await.unwrap();
    });
    tokio::time::timeout(Duration::from_secs(200), try_join_all(tasks.map(tokio::spawn)))
        .await
        .unwrap()
        .unwrap();
    println!("{} MiB at the peak", peak_memory() >> 20);
    assert!(peak_memory() < 2 << 30);
}
