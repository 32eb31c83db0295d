//! The work requests that messages and one-sided operations take.

use futures::future::try_join_all;
use telpher::datatype::Datatype;
use telpher::testing::{Counts, Hooks, Rules, connect};
use telpher::{Communicator, Window};
use telpher_harness::payload::{assert_same, pattern};
use tokio::try_join;

use crate::{job, over_rdma};

/// The shortest runs of a target's layout that get a work request each.
const OFFLOADED_RUN: usize = 2 << 10;

/// Two ranks in this process, and their cards.
struct Pair {
    ranks: Vec<Communicator>,
    cards: [Hooks; 2],
}

impl Pair {
    /// Runs `test` in a process of its own, and so with the whole locked-memory limit.
    fn run(rules: [Rules; 2], test: impl AsyncFnOnce(&Self)) {
        job(1, None, async |_| {
            let cards = rules.map(Hooks::new);
            let ranks = connect(&cards.clone().map(|card| over_rdma().rdma_hooks(card))).await;
            let pair = Self { ranks: ranks.unwrap(), cards };
            test(&pair).await;
            try_join_all(pair.ranks.iter().map(Communicator::close)).await.unwrap();
        });
    }

    /// Each rank's handle on a window in which rank 1 has 1 MiB.
    async fn window(&self) -> (Window<u8>, Window<u8>) {
        try_join!(self.ranks[0].window(0), self.ranks[1].window(1 << 20)).unwrap()
    }

    /// What the two ranks together ask of their cards during `work`.
    async fn count(&self, work: impl Future<Output = telpher::Result<()>>) -> Counts {
        let before = self.cards.each_ref().map(Hooks::counts);
        work.await.unwrap();
        crate::since(before, &self.cards)
    }
}

#[test]
fn short_message_is_one_work_request_and_registers_nothing() {
    Pair::run([Rules::default(); 2], async |pair| {
        let (a, b) = (pair.ranks[0].peer(1).unwrap(), pair.ranks[1].peer(0).unwrap());
        let ping_pong = async {
            for (from, to) in [(&a, &b), (&b, &a)].repeat(100) {
                from.send(0, &[1u64]).await?;
                to.recv(0, &mut [0u64]).await?;
            }
            Ok(())
        };
        let counts = pair.count(ping_pong).await;
        assert_eq!((counts.requests, counts.steps), (200, 0));
    });
}

#[test]
fn batch_of_4096_scattered_puts_takes_at_most_32_work_requests() {
    Pair::run([Rules::default(); 2], async |pair| {
        let (window, there) = pair.window().await;
        let (words, mut expected) = (window.view::<u64>(0).unwrap(), vec![0; 131_072]);
        let scatter = async {
            let mut batch = words.batch();
            for i in 0..4096 {
                let (at, value) = (i * 7919 % 131_072, i as u64 + 1);
                expected[at] = value;
                batch.put(1, at, &[value]).await?;
            }
            batch.finish().await.map(drop)
        };
        let counts = pair.count(scatter).await;
        assert!((1..=32).contains(&counts.requests), "{counts:?}");

        let mut contents = vec![0u64; 131_072];
        there.view::<u64>(0).unwrap().read(0, &mut contents).unwrap();
        assert!(contents == expected);
    });
}

#[test]
fn long_runs_get_a_work_request_each_and_shorter_ones_are_packed() {
    const RUNS: usize = 32;
    Pair::run([Rules::default(); 2], async |pair| {
        let (window, _there) = pair.window().await;
        let target = window.on(1).unwrap();
        for run in [256, OFFLOADED_RUN - 1, OFFLOADED_RUN] {
            let layout = Datatype::of::<u8>().vector(RUNS, run, 2 * run as isize).unwrap();
            let (data, mut back) = (pattern(run, RUNS * run), vec![0; RUNS * run]);
            let put = pair.count(target.put((0, &layout), &data)).await;
            let get = pair.count(target.get((0, &layout), &mut back)).await;
            assert_same(&back, &data);
            if run == OFFLOADED_RUN {
                // The put's read is the one that proves it visible.
                assert_eq!((put.writes, put.reads, put.sent_bytes), (RUNS, 1, 0));
                assert_eq!((get.writes, get.reads, get.sent_bytes), (0, RUNS, 0));
            } else {
                for counts in [put, get] {
                    assert_eq!((counts.writes, counts.reads), (0, 0));
                    assert!(counts.sent_bytes > data.len() && counts.requests < RUNS, "{counts:?}");
                }
            }
        }
    });
}

#[test]
fn concurrent_puts_wait_for_no_fence() {
    Pair::run([Rules::default(); 2], async |pair| {
        let (window, there) = pair.window().await;
        let (target, data) = (window.on(1).unwrap(), pattern(0, 64 << 12));
        let puts =
            data.chunks(1 << 12).enumerate().map(|(put, bytes)| target.put(put << 12, bytes));
        let counts = pair.count(async { try_join_all(puts).await.map(drop) }).await;
        println!("{counts:?}");
        assert_eq!((counts.writes, counts.fenced), (64, 0));

        let mut contents = vec![0; data.len()];
        there.read(0, &mut contents).unwrap();
        assert_same(&contents, &data);
    });
}

#[test]
fn layout_is_sent_only_once() {
    Pair::run([Rules::default(); 2], async |pair| {
        let (window, _there) = pair.window().await;
        let mut random = fastrand::Rng::with_seed(1);
        let places: Vec<_> = (0..1000).map(|i| 1000 * i + random.isize(0..500)).collect();
        let layout = || Datatype::of::<u8>().indexed_block(1, &places).unwrap();
        let (target, first, data) = (window.on(1).unwrap(), layout(), pattern(0, places.len()));
        let described = data.len() + first.encode().len();
        assert!(pair.count(target.put((0, &first), &data)).await.sent_bytes > described);

        // An equal layout that was built anew counts as the same.
        for (at, layout) in [(1, first), (2, layout())] {
            let mut back = vec![0; data.len()];
            let put = pair.count(target.put((at, &layout), &data)).await;
            let get = pair.count(target.get((at, &layout), &mut back)).await;
            assert_same(&back, &data);
            assert!(put.sent_bytes.max(get.sent_bytes) < data.len() + 200, "{put:?} {get:?}");
        }
    });
}

#[test]
fn counters_use_the_owners_card_if_it_has_atomics_whatever_the_callers_has() {
    let without = Rules { has_atomics: false, ..Rules::default() };
    let reversing = Rules { atomic_result: u64::swap_bytes, ..Rules::default() };
    Pair::run([without, reversing], async |pair| {
        let counters = try_join_all(pair.ranks.iter().map(|rank| rank.counters(1))).await.unwrap();
        for owner in [0, 1] {
            for (caller, counters) in (0..).zip(&counters) {
                assert_eq!(counters.on(owner).unwrap().uses_device(), owner == 1);
                assert_eq!(counters.on(owner).unwrap().fetch_add(0, 5).await.unwrap(), 5 * caller);
            }
        }
        // Two of the atomics test the byte order of the card's results.
        assert_eq!(pair.cards.each_ref().map(|card| card.counts().atomics), [0, 2 + 2]);
    });
}

#[test]
fn atomic_on_a_peers_counter_is_one_work_request() {
    Pair::run([Rules::default(); 2], async |pair| {
        let counters = try_join_all(pair.ranks.iter().map(|rank| rank.counters(1))).await.unwrap();
        assert_eq!(counters[0].on(1).unwrap().fetch_add(0, 7).await.unwrap(), 0);
        let swap = async { counters[0].on(1).unwrap().compare_and_swap(0, 7, 8).await.map(drop) };
        let counts = pair.count(swap).await;
        assert_eq!((counts.requests, counts.sent_bytes), (1, 0));
        assert_eq!(counters[1].on(1).unwrap().load(0).await.unwrap(), 8);
    });
}
