//! The harness: ranks in this process, over a real transport, with a deadline and a final audit.

use std::pin::Pin;
use std::sync::{Mutex, PoisonError, mpsc};
use std::task::Poll;
use std::time::Duration;

use telpher::testing::Audit;
use telpher::{Communicator, Config, Peer, TransportChoice, TransportKind};
use tokio::runtime::Builder;

use crate::warnings;

#[derive(Clone, Copy, PartialEq)]
pub enum Links {
    InProcess,
    Shm,
    Tcp,
    /// The last rank is reached by TCP, and the others by shared memory.
    ShmAndTcp,
    #[cfg_attr(not(feature = "rdma"), allow(dead_code))]
    Rdma,
    /// The last rank is reached by RDMA, and the others by shared memory.
    #[cfg_attr(not(feature = "rdma"), allow(dead_code))]
    Mixed,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Variant {
    /// The default limits, on one thread.
    Default,
    /// The default limits, on two worker threads.
    Threads,
    /// Four frames per link, little credit and counters about to wrap, on two worker threads.
    Tiny,
}

pub struct Fabric {
    pub links: Links,
    variant: Variant,
    audited: Mutex<Vec<Vec<Communicator>>>,
}

impl Fabric {
    pub fn run(links: Links, variant: Variant, test: impl AsyncFnOnce(&Self)) {
        // Ranks spin, and descriptors and locked memory are counted for the whole process.
        static ALONE: Mutex<()> = Mutex::new(());
        let _alone = ALONE.lock().unwrap_or_else(PoisonError::into_inner);
        let fabric = Self { links, variant, audited: Mutex::default() };
        let _watchdog = watchdog(Duration::from_secs(if fabric.is_emulated() { 300 } else { 120 }));
        warnings::start();

        let mut runtime = match variant {
            Variant::Default => Builder::new_current_thread(),
            Variant::Threads | Variant::Tiny => Builder::new_multi_thread(),
        };
        runtime.worker_threads(2).enable_all().build().unwrap().block_on(async {
            if fabric.is_emulated() {
                // The verbs libraries keep a few descriptors from their first use on.
                close(&fabric.connect(2, fabric.config()).await).await;
            }
            let before = descriptors();
            test(&fabric).await;
            for job in fabric.audited.into_inner().unwrap() {
                eventually(|| check_idle(&job)).await;
                close(&job).await;
            }
            let check =
                |now| if now == before { Ok(()) } else { Err(format!("{now} descriptors")) };
            eventually(|| check(descriptors())).await;
        });
    }

    /// A job that must be idle, with everything received, when the test ends.
    pub async fn ranks<const N: usize>(&self) -> [Communicator; N] {
        self.ranks_with(self.config()).await
    }

    pub async fn ranks_with<const N: usize>(&self, config: Config) -> [Communicator; N] {
        self.job(N, config).await.try_into().unwrap()
    }

    pub async fn job(&self, ranks: usize, config: Config) -> Vec<Communicator> {
        let job = self.connect(ranks, config).await;
        self.audited.lock().unwrap().push(job.clone());
        job
    }

    /// Rank 0's handle on rank 1, and rank 1's on rank 0.
    pub async fn pair(&self) -> (Peer, Peer) {
        ends(&self.ranks().await)
    }

    /// A job for a test that ends ranks itself.
    pub async fn unaudited<const N: usize>(&self) -> [Communicator; N] {
        self.connect(N, self.config()).await.try_into().unwrap()
    }

    pub async fn connect(&self, ranks: usize, config: Config) -> Vec<Communicator> {
        let over_rdma =
            |rank| self.links == Links::Rdma || self.links == Links::Mixed && rank + 1 == ranks;
        if self.links == Links::InProcess {
            return config.in_process(ranks).unwrap();
        }
        let choice = |rank| {
            if over_rdma(rank) {
                TransportChoice::Only(TransportKind::Rdma)
            } else if self.links == Links::Tcp
                || self.links == Links::ShmAndTcp && rank + 1 == ranks
            {
                TransportChoice::Only(TransportKind::Tcp)
            } else {
                TransportChoice::Auto
            }
        };
        let configs: Vec<_> =
            (0..ranks).map(|rank| config.clone().transport(choice(rank))).collect();
        let job = telpher::testing::connect(&configs).await.unwrap();
        // Only neighbours are connected yet.
        for (rank, world) in job.iter().enumerate().skip(1) {
            let expected = match choice(rank) {
                TransportChoice::Only(kind) => kind,
                _ => TransportKind::Shm,
            };
            assert_eq!(world.peer(rank - 1).unwrap().transport(), Some(expected));
        }
        job
    }

    pub fn config(&self) -> Config {
        let config = Config::new().eager_limit(self.eager_limit());
        match self.variant {
            Variant::Default | Variant::Threads => config,
            Variant::Tiny => {
                config.queue_depth(4).unexpected_bytes(2048).unexpected_messages(16).near_wrap(true)
            }
        }
    }

    /// For a test that leaves more messages waiting than the tiny limits allow.
    pub fn roomy_config(&self) -> Config {
        self.config().unexpected_bytes(8 << 20).unexpected_messages(1 << 18)
    }

    pub fn eager_limit(&self) -> usize {
        if self.variant == Variant::Tiny { 256 } else { 8 << 10 }
    }

    /// Lengths on both sides of every threshold.
    pub fn lengths(&self) -> Vec<usize> {
        let eager = self.eager_limit();
        vec![0, 1, 32, 33, eager - 1, eager, eager + 1, (64 << 10) + 1, self.long() + 3]
    }

    /// A length that takes several grants.
    pub fn long(&self) -> usize {
        if self.is_emulated() { 640 << 10 } else { 4 << 20 }
    }

    /// A number of repeats, which is a hundredth where the device is emulated.
    pub fn times(&self, count: usize) -> usize {
        if self.is_emulated() { count.div_ceil(100) } else { count }
    }

    pub fn is_emulated(&self) -> bool {
        matches!(self.links, Links::Rdma | Links::Mixed)
    }

    /// Gives whatever can happen without the test the time to.
    pub async fn settle(&self) {
        tokio::time::sleep(Duration::from_millis(if self.is_emulated() { 100 } else { 10 })).await;
    }
}

pub fn ends([zero, one]: &[Communicator; 2]) -> (Peer, Peer) {
    (zero.peer(1).unwrap(), one.peer(0).unwrap())
}

/// Runs `future` as a task, so that it may get a thread of its own.
pub fn spawn<T: Send + 'static>(
    future: impl Future<Output = T> + Send + 'static,
) -> impl Future<Output = T> {
    let task = tokio::spawn(future);
    async { task.await.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic())) }
}

/// Polls a future once, with a fresh cooperative budget.
pub async fn poll_once<F: Future + ?Sized>(future: Pin<&mut F>) -> Poll<F::Output> {
    tokio::task::yield_now().await;
    futures::poll!(future)
}

/// Polls a future once, which posts it, and checks that it has to wait.
pub async fn post<F: Future + ?Sized>(future: Pin<&mut F>) {
    assert!(poll_once(future).await.is_pending(), "it did not wait");
}

/// Waits for `check` to pass, and fails with its last complaint if it never does.
pub async fn eventually(mut check: impl FnMut() -> Result<(), String>) {
    for _ in 0..10_000 {
        if check().is_ok() {
            return;
        }
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    check().unwrap();
}

fn check_idle(job: &[Communicator]) -> Result<(), String> {
    let audits: Vec<_> = job.iter().map(Communicator::audit).collect();
    for (rank, audit) in audits.iter().enumerate() {
        let Audit { records, messages, unexpected_bytes, buffered_bytes, .. } = *audit;
        let agrees =
            audits.iter().zip(&audit.credit).all(|(peer, credit)| peer.lent[rank] == *credit);
        if records + messages + unexpected_bytes + buffered_bytes > 0 || !agrees {
            return Err(format!("rank {rank} is not idle: {audits:?}"));
        }
    }
    Ok(())
}

async fn close(job: &[Communicator]) {
    futures::future::try_join_all(job.iter().map(Communicator::close)).await.unwrap();
}

fn descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

/// Ends the process unless the result is dropped in time. A timer could not interrupt a spin.
fn watchdog(deadline: Duration) -> mpsc::Sender<()> {
    let (alive, watch) = mpsc::channel();
    let test = std::thread::current().name().unwrap_or_default().to_owned();
    std::thread::spawn(move || {
        if watch.recv_timeout(deadline) == Err(mpsc::RecvTimeoutError::Timeout) {
            // Straight to the descriptor, past the capture that would never be shown.
            let line = format!("{test} did not end within {deadline:?}\n");
            let _ = std::io::Write::write_all(&mut std::io::stderr(), line.as_bytes());
            std::process::abort();
        }
    });
    alive
}
