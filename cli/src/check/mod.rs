//! `telpher check`.

mod collectives;
mod messages;
mod one_sided;
mod operation;
mod payload;
mod plan;
#[cfg(test)]
mod tests;

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use telpher::{Communicator, Counters, Peer, Window};

use self::operation::Operation;
use crate::job::{self, Job};

/// One step takes a few seconds at worst, on an emulated device or an oversubscribed machine.
const STEP_TIMEOUT: Duration = Duration::from_secs(120);

/// Verifies this machine or fabric.
///
/// Every kind of operation runs between every pair of ranks, at many lengths, and every byte is
/// checked. The exit status is 0 only if all is right.
#[derive(clap::Args)]
pub struct Check {
    #[command(flatten)]
    job: Job,
    /// After one full pass, go on with other lengths and data until this time has passed
    #[arg(long, value_name = "S", value_parser = seconds, default_value = "0")]
    seconds: Duration,
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let time = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    time.ok_or("it must be a number of seconds")
}

impl Check {
    pub async fn run(self) -> Result<ExitCode> {
        let world = self.job.join().await?;
        let rank = world.rank();
        self.check(world).await.with_context(|| format!("the check failed on rank {rank}"))?;
        Ok(ExitCode::SUCCESS)
    }

    async fn check(&self, world: Communicator) -> Result<()> {
        let (start, is_root) = (Instant::now(), world.rank() == 0);
        let say = |line: String| if is_root { writeln!(io::stdout(), "{line}") } else { Ok(()) };
        say(format!("checking {}", job::describe(&world).await?))?;

        let mut checker = with_timeout(Checker::new(&world)).await.context("creating a window")?;
        let mut passes = 0;
        'passes: loop {
            for operation in Operation::ALL {
                if passes > 0
                    && with_timeout(checker.agree(start.elapsed() >= self.seconds)).await?
                {
                    break 'passes;
                }
                checker.verify(operation, passes).await?;
                if passes == 0 {
                    say(format!("  {:<28}ok", operation.name()))?;
                }
            }
            passes += 1;
        }

        let checked = checker.tag * world.size() as u64;
        drop(checker);
        with_timeout(async { Ok(world.close().await?) }).await.context("closing")?;
        Ok(say(format!("ok: {checked} operations in {:.1} s", start.elapsed().as_secs_f64()))?)
    }
}

/// One rank's part in a check, which is a series of *exchanges*. All ranks make the same ones, in the same order. In
/// each they run one operation at once, towards the rank a fixed distance ahead, so every rank is both an origin and a
/// target.
struct Checker {
    world: Communicator,
    window: Window<u8>,
    counters: Counters,
    to: Peer,
    from: Peer,
    /// Counts the exchanges, so no two have the same tag.
    tag: u64,
    len: usize,
    /// Seeds every payload. Only the tests change it, to make ranks disagree.
    seed: u64,
}

impl Checker {
    async fn new(world: &Communicator) -> Result<Self> {
        let window = world.window(payload::guarded_len(plan::longest(world.size()))).await?;
        let counters = world.counters(1).await?;
        let (to, from) = (world.peer(world.rank())?, world.peer(world.rank())?);
        Ok(Self { world: world.clone(), window, counters, to, from, tag: 0, len: 0, seed: 0 })
    }

    /// Returns once `operation` has worked from every rank to every rank, itself included.
    async fn verify(&mut self, operation: Operation, pass: u64) -> Result<()> {
        let (me, ranks) = (self.world.rank(), self.world.size());
        for distance in 0..if operation.is_collective() { 1 } else { ranks } {
            let (to, from) = ((me + distance) % ranks, (me + ranks - distance) % ranks);
            (self.to, self.from) = (self.world.peer(to)?, self.world.peer(from)?);
            for len in plan::lengths(pass, operation, ranks) {
                (self.tag, self.len) = (self.tag + 1, len);
                with_timeout(operation.run(self)).await.with_context(|| {
                    let ranks = format!(", to rank {to} and from rank {from}");
                    let ranks = if operation.is_collective() { "" } else { &ranks };
                    format!("{} of {len} bytes{ranks}", operation.name())
                })?;
            }
        }
        with_timeout(async { Ok(self.world.barrier().await?) }).await
    }

    /// Rank 0's `answer`, on every rank.
    async fn agree(&self, answer: bool) -> Result<bool> {
        let mut answer = [u8::from(answer)];
        self.world.broadcast(0, &mut answer).await?;
        Ok(answer != [0])
    }

    /// The data that `rank` provides in this exchange.
    fn data_of(&self, rank: usize) -> Vec<u8> {
        payload::payload([self.seed, self.tag, rank as u64], self.len)
    }

    fn outgoing(&self) -> Vec<u8> {
        self.data_of(self.world.rank())
    }

    fn incoming(&self) -> Vec<u8> {
        self.data_of(self.from.rank())
    }
}

/// A fabric that loses messages must fail the check, not hang it.
async fn with_timeout<T>(step: impl Future<Output = Result<T>>) -> Result<T> {
    let result = tokio::time::timeout(STEP_TIMEOUT, step).await;
    result.map_err(|_| anyhow!("it has not finished after {} s", STEP_TIMEOUT.as_secs()))?
}
