//! Heat diffusion that goes on when ranks die.
//!
//! Each rank has a slab of the grid's planes. Every few steps it copies them to the next two ranks, and all agree that
//! this checkpoint is complete. A rank that sees an error revokes the communicator, which brings every other to that
//! agreement too. The survivors then shrink, share out the planes of the last checkpoint, and take the steps again.

mod wave;

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use futures::future::try_join_all;
use rustix::process::{Signal, getpid, kill_process};
use telpher::datatype::Op;
use telpher::{Communicator, Config, TransportChoice};

const STEPS_PER_CHECKPOINT: u64 = 10;

/// A checkpoint outlasts any two deaths. If a third takes the last copy of a plane, the run starts again.
const COPIES: usize = 2;

/// Solves the problem of `heat`, while some ranks kill themselves.
#[derive(Parser)]
struct Args {
    /// The number of ranks to start, unless a launcher has started them
    #[arg(short = 'n', default_value_t = 4)]
    ranks: usize,
    /// Grid points along each axis
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = clap::value_parser!(u16).range(1..=2048))]
    size: u16,
    /// Time steps
    #[arg(long, value_name = "S", default_value_t = 100)]
    steps: u64,
    /// auto, shm, rdma or tcp
    #[arg(long, value_name = "T")]
    transport: Option<TransportChoice>,
    /// This rank kills itself after so many steps. It can be given several times
    #[arg(long, value_name = "RANK@STEP", value_parser = parse_kill)]
    kill: Vec<(usize, u64)>,
}

fn parse_kill(text: &str) -> Result<(usize, u64)> {
    let (rank, step) = text.split_once('@').context("it must be like 1@25")?;
    Ok((rank.trim().parse()?, step.trim().parse()?))
}

/// Planes of the grid, by their z.
type Planes = BTreeMap<usize, Vec<f64>>;

/// What this rank holds of the grid after `step` steps: its own planes and its neighbours', or at the end all or none.
#[derive(Default)]
struct Checkpoint {
    step: u64,
    planes: Planes,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let args = Args::parse();
    let world = Config::new().transport(args.transport).keep_going(true).launch(args.ranks).await?;
    for &(rank, step) in &args.kill {
        ensure!(rank < world.size(), "there is no rank {rank} to kill");
        ensure!(step <= args.steps, "there is no step {step} to kill rank {rank} at");
    }
    let dies_at = args.kill.iter().filter(|kill| kill.0 == world.rank()).map(|kill| kill.1).min();
    let problem = Problem { n: args.size.into(), steps: args.steps, dies_at };

    let (mut ranks, mut checkpoint) = (world, Checkpoint::default());
    loop {
        let next = problem.advance(&ranks, &checkpoint).await;
        if next.is_err() {
            ranks.revoke();
        }
        let agreed = ranks.agree(next.is_ok()).await?;
        if agreed.missing.is_empty() {
            // With no death to explain it, an error ends the run.
            checkpoint = next?;
            ensure!(agreed.value, "another rank has failed");
            if checkpoint.step == args.steps {
                break;
            }
        } else {
            ranks = ranks.shrink().await?;
            if ranks.rank() == 0 {
                println!("going on from step {} on {} ranks", checkpoint.step, ranks.size());
            }
        }
    }

    if ranks.rank() == 0 {
        let whole = Vec::from_iter(checkpoint.planes.into_values().flatten());
        wave::check(problem.n, args.steps, &whole)?;
    }
    Ok(ranks.close().await?)
}

struct Problem {
    n: usize,
    steps: u64,
    dies_at: Option<u64>,
}

impl Problem {
    /// Runs from one checkpoint to the next. The last one is the whole grid, on rank 0.
    async fn advance(&self, ranks: &Communicator, from: &Checkpoint) -> Result<Checkpoint> {
        let Checkpoint { mut step, mut planes } = self.restore(ranks, from).await?;
        let last = self.steps.min(step + STEPS_PER_CHECKPOINT);
        loop {
            if self.dies_at == Some(step) {
                kill_process(getpid(), Signal::KILL)?;
            }
            if step == last {
                break;
            }
            (step, planes) = (step + 1, self.step(ranks, planes).await?);
        }

        let owner = |z| self.owner(ranks, z);
        let next = |z| (1..=COPIES).map(move |distance| (owner(z) + distance) % ranks.size());
        let copies: Vec<_> = match step == self.steps {
            true => (0..self.n).map(|z| (z, owner(z), 0)).collect(),
            false => (0..self.n).flat_map(|z| next(z).map(move |to| (z, owner(z), to))).collect(),
        };
        planes.extend(self.copy(ranks, &planes, copies).await?);
        Ok(Checkpoint { step, planes })
    }

    /// Gives each rank its slab of the checkpoint, or of the initial wave if a plane has no copy.
    async fn restore(&self, ranks: &Communicator, from: &Checkpoint) -> Result<Checkpoint> {
        let (n, slab) = (self.n, self.slab(ranks));
        // A plane comes from the nearest rank that has it, counting on from its owner.
        let distance = |z| (ranks.rank() + ranks.size() - self.owner(ranks, z)) % ranks.size();
        let held = |z| if from.planes.contains_key(&z) { distance(z) } else { usize::MAX };
        let mut nearest = vec![0; n];
        ranks.allreduce(Op::Min, &Vec::from_iter((0..n).map(held)), &mut nearest).await?;
        if nearest.contains(&usize::MAX) {
            let plane =
                |z| wave::points([1, n, n]).map(move |[_, y, x]| wave::initial(n, [z, y, x]));
            return Ok(Checkpoint {
                step: 0,
                planes: slab.map(|z| (z, plane(z).collect())).collect(),
            });
        }
        let owners = (0..n).map(|z| (z, self.owner(ranks, z)));
        let copies = owners.map(|(z, owner)| (z, (owner + nearest[z]) % ranks.size(), owner));
        let mut planes = self.copy(ranks, &from.planes, copies.collect()).await?;
        planes.extend(from.planes.range(slab).map(|(z, plane)| (*z, plane.clone())));
        Ok(Checkpoint { step: from.step, planes })
    }

    async fn step(&self, ranks: &Communicator, mut planes: Planes) -> Result<Planes> {
        let n = self.n;
        let beside = |i: usize| [(i + n - 1) % n, (i + 1) % n];
        let owner = |z| self.owner(ranks, z);
        let ghosts = (0..n).flat_map(|z| beside(z).map(|other| (z, owner(z), owner(other))));
        planes.extend(self.copy(ranks, &planes, ghosts.collect()).await?);

        let relax = |z| {
            let ([below, above], u) = (beside(z).map(|z| &planes[&z]), &planes[&z]);
            let mut next = vec![0.0; n * n];
            for y in 0..n {
                let [south, north] = beside(y).map(|y| y * n);
                for x in 0..n {
                    let ([west, east], i) = (beside(x), y * n + x);
                    let in_plane = u[y * n + west] + u[y * n + east] + u[south + x] + u[north + x];
                    next[i] = u[i] + (in_plane + below[i] + above[i] - 6.0 * u[i]) / 8.0;
                }
            }
            (z, next)
        };
        Ok(self.slab(ranks).map(relax).collect())
    }

    /// Sends each plane `(z, from, to)`, and returns those that came here. All ranks give the same list.
    async fn copy(
        &self,
        ranks: &Communicator,
        planes: &Planes,
        mut copies: Vec<(usize, usize, usize)>,
    ) -> Result<Planes> {
        let me = ranks.rank();
        copies.retain(|&(_, from, to)| (from == me) != (to == me));
        copies.dedup();
        let (incoming, outgoing): (Vec<_>, _) = copies.into_iter().partition(|copy| copy.2 == me);
        let sends = outgoing
            .into_iter()
            .map(async |(z, _, to)| ranks.peer(to)?.send(z as u64, &planes[&z]).await);
        let receives = incoming
            .into_iter()
            .map(async |(z, from, _)| Ok((z, ranks.peer(from)?.recv_vec(z as u64).await?.0)));
        let (_, received) = tokio::try_join!(try_join_all(sends), try_join_all(receives))?;
        Ok(received.into_iter().collect())
    }

    /// The planes that this rank updates. It has none if there are too few.
    fn slab(&self, ranks: &Communicator) -> Range<usize> {
        let first = |rank: usize| (rank * self.n).div_ceil(ranks.size());
        first(ranks.rank())..first(ranks.rank() + 1)
    }

    fn owner(&self, ranks: &Communicator, z: usize) -> usize {
        z * ranks.size() / self.n
    }
}
