//! The memory and descriptors that a rank, a peer and a link take. `--nocapture` prints the figures.

use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use futures::future::try_join_all;
use telpher::{Communicator, Config, TransportChoice, TransportKind};
use telpher_harness::allocator::{self, Counting};
use telpher_harness::process::{descriptors, pinned, proc_bytes};

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// What the whole process holds once the ranks are idle: bytes of heap, of touched shared pages and of pinned pages,
/// and descriptors.
async fn usage() -> [f64; 4] {
    tokio::time::sleep(Duration::from_millis(300)).await;
    let shared = proc_bytes("self/smaps_rollup", "Pss_Shmem:");
    [allocator::heap_bytes(), shared, pinned(), descriptors()].map(|count| count as f64)
}

fn each(before: [f64; 4], after: [f64; 4], count: usize) -> [f64; 4] {
    std::array::from_fn(|index| (after[index] - before[index]) / count as f64)
}

/// Starts a job, and returns it with what each rank takes.
async fn start(choice: TransportChoice, ranks: usize) -> (Vec<Communicator>, [f64; 4]) {
    let (before, config) = (usage().await, Config::new().transport(choice));
    let job = match choice {
        TransportChoice::Only(TransportKind::InProcess) => config.in_process(ranks),
        _ => telpher::testing::connect(&vec![config; ranks]).await,
    };
    (job.unwrap(), each(before, usage().await, ranks))
}

/// Has every pair that is not on the ring swap `count` messages of `len` bytes, one pair at a time.
/// Returns the number of their ends.
async fn swap(job: &[Communicator], count: usize, len: usize) -> usize {
    let pairs = (0..job.len()).flat_map(|a| (a + 2..job.len()).map(move |b| (a, b)));
    let pairs: Vec<_> = pairs.filter(|&pair| pair != (0, job.len() - 1)).collect();
    let (data, [mut there, mut back]) = (vec![1u8; len], [(); 2].map(|()| vec![0u8; len]));
    for &(a, b) in &pairs {
        let (a, b) = (job[a].peer(b).unwrap(), job[b].peer(a).unwrap());
        for _ in 0..count {
            let swaps = (a.sendrecv(0, &data, 0, &mut back), b.sendrecv(0, &data, 0, &mut there));
            tokio::try_join!(swaps.0, swaps.1).unwrap();
        }
    }
    2 * pairs.len()
}

async fn close(job: Vec<Communicator>) {
    try_join_all(job.iter().map(Communicator::close)).await.unwrap();
}

/// Compares jobs of two sizes, and then connects every pair of the smaller. Returns the bytes of
/// heap that a peer with no link takes.
fn measure(choice: impl Into<Option<TransportChoice>>, [few, many]: [usize; 2]) -> f64 {
    static ALONE: Mutex<()> = Mutex::new(());
    let (_alone, choice) =
        (ALONE.lock().unwrap_or_else(PoisonError::into_inner), choice.into().unwrap());
    let show = |what: &str, [heap, shared, pinned, descriptors]: [f64; 4]| {
        println!(
            "{choice:<10} {what:<22} heap {heap:>7.0}  shared {shared:>7.0}  pinned {pinned:>8.0}  \
             descriptors {descriptors:.1}"
        );
    };
    telpher_harness::block_on(async {
        // A first job pays for whatever is set up once in a process.
        close(start(choice, 4).await.0).await;
        let (job, in_large_job) = start(choice, many).await;
        close(job).await;
        let (job, in_small_job) = start(choice, few).await;
        let unconnected = each(in_small_job, in_large_job, many - few);

        let before = usage().await;
        let ends = swap(&job, 1, 8).await;
        let connected = each(before, usage().await, ends);
        swap(&job, 2, 1 << 20).await;
        let busy = each(before, usage().await, ends);
        close(job).await;

        show(&format!("rank of {few}"), in_small_job);
        show("unconnected peer", unconnected);
        show("connected peer", connected);
        show("peer after 2 MiB", busy);
        assert!(unconnected[3] < 0.1, "a peer with no link takes a descriptor");
        assert!((500.0..32_000.0).contains(&connected[0]), "a link is not made when it is used");
        unconnected[0]
    })
}

#[test]
fn in_process() {
    assert!(measure(TransportKind::InProcess, [16, 256]) < 100.0);
}

#[test]
fn shm() {
    assert!(measure(TransportKind::Shm, [16, 48]) < 100.0);
}

#[test]
fn tcp() {
    assert!(measure(TransportKind::Tcp, [16, 48]) < 100.0);
}

#[test]
fn auto() {
    assert!(measure(TransportChoice::Auto, [16, 40]) < 100.0);
}

/// RDMA's links are larger in a job of fewer ranks, so there is no bound to check.
#[cfg(feature = "rdma")]
#[test]
fn rdma() {
    measure(TransportKind::Rdma, [5, 8]);
}
