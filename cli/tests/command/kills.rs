//! A rank is killed at a random moment, and the survivors neither exit nor drop anything.
//!
//! It runs a few seeds, or those in `TELPHER_TEST_SEEDS`, such as `0..500`.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use rustix::process::{Signal, kill_process};
use telpher::datatype::Op;
use telpher::{Communicator, Error, HaloPlan, InPlace, Stencil, Window};

use crate::process::{DEADLINE, Start, pid};
use crate::program::{Program, WithVariables, case};

const LIMIT: Duration = Duration::from_secs(2);

struct Work {
    communicators: [Communicator; 2],
    plan: HaloPlan,
    window: Window<u64>,
}

impl Work {
    async fn new(world: Communicator) -> telpher::Result<Self> {
        let grid = world.grid([0, 0], [true, false]).await?;
        let plan = grid.ghost_plan::<u64>([32, 1500], 1, Stencil::Star).await?;
        let (window, reversed) = (world.window(4096).await?, world.split(0, !world.rank()).await?);
        Ok(Self { communicators: [world, reversed], plan, window })
    }

    /// Every rank draws the same steps.
    async fn run(&mut self, mut steps: fastrand::Rng) -> telpher::Result<Infallible> {
        let mut cells = vec![0u64; 34 * 1502];
        loop {
            let world = &self.communicators[steps.usize(..2)];
            let (size, root) = (world.size(), steps.usize(..world.size()));
            let values = &mut cells[..size * [1, 100, 3000][steps.usize(..3)]];
            let target = self.window.on((world.rank() + root) % size)?;
            match steps.u8(..13) {
                0 => world.barrier().await?,
                1 => world.allreduce(Op::Max, InPlace, values).await?,
                2 => world.broadcast(root, values).await?,
                3 => world.reduce(root, Op::Max, InPlace, values).await?,
                4 => world.alltoall(InPlace, values).await?,
                5 => world.scan(Op::Max, InPlace, values).await?,
                6 => drop(world.dup().await?),
                7 => drop(world.window::<u8>(1).await?),
                8 => target.put(0, &values[..values.len().min(4096)]).await?,
                9 => target.accumulate(0, Op::Sum, &[1]).await?,
                10 => self.window.fence().await?,
                _ => self.plan.exchange(&mut cells).await?,
            }
        }
    }
}

#[test]
fn survivors_of_a_random_kill_fail_within_a_second_or_two() {
    let program = Program::new(async || {
        let (world, seed) = (telpher::init().await?, case().parse()?);
        let mut work = Work::new(world.clone()).await?;
        world.barrier().await?;
        println!("pid {} {}", world.rank(), std::process::id());
        match work.run(fastrand::Rng::with_seed(seed)).await {
            Err(Error::PeerLost { rank, .. }) => println!("verdict: rank {rank} is lost"),
            Err(error) => println!("verdict: {error}"),
        }
        // In half of the jobs, the survivors also block their runtimes.
        if seed % 2 == 0 {
            std::thread::sleep(DEADLINE);
        }
        tokio::time::sleep(DEADLINE).await;
        anyhow::bail!("the test has not ended this job")
    });
    let seeds = std::env::var("TELPHER_TEST_SEEDS").unwrap_or("0..12".into());
    let (first, end) = seeds.split_once("..").unwrap();
    let mut slowest = Duration::ZERO;
    for seed in first.parse::<u64>().unwrap()..end.parse().unwrap() {
        let mut random = fastrand::Rng::with_seed(!seed);
        let (ranks, transport) = (random.usize(3..=16), ["auto", "tcp"][random.usize(..2)]);
        let victim = random.usize(..ranks);
        println!("seed {seed}: rank {victim} of {ranks}, over {transport}");
        let job = program.keep_going(ranks).case(seed).env("TELPHER_TRANSPORT", transport).start();
        let pids: Vec<_> = (0..ranks).map(|_| job.after("pid ")).collect();
        let victim_pid = pids.iter().find_map(|line| line.strip_prefix(&format!("{victim} ")));
        std::thread::sleep(Duration::from_micros(random.u64(..100_000)));

        kill_process(pid(victim_pid.unwrap()), Signal::KILL).unwrap();
        let killed = Instant::now();
        for _ in 1..ranks {
            assert_eq!(job.after("verdict: "), format!("rank {victim} is lost"), "seed {seed}");
        }
        slowest = slowest.max(killed.elapsed());
        assert!(slowest < LIMIT, "seed {seed} took {slowest:?}");
    }
    println!("the slowest survivor took {slowest:?}");
}
