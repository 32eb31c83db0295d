//! `telpher bench`.

mod cases;
mod collectives;
mod lateness;
mod layouts;
mod matching;
mod one_sided;
mod pages;
mod plain_tcp;
mod progress;
mod report;
mod service;
mod timer;
mod work;

use std::process::ExitCode;

use anyhow::{Context, ensure};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use telpher::blocking::Wait;
use telpher::{Communicator, Launcher, TransportKind};

use self::cases::Case;
use self::report::Report;
use self::timer::Timer;
use self::work::Scratch;
use crate::job::{self, Job};

/// The variable in which the command tells its pinned ranks which CPUs it was given.
const ALL_CPUS: &str = "_TELPHER_BENCH_CPUS";

/// Times messages, datatypes and one-sided operations.
///
/// Each figure is the median of seven trials, after one to warm up. The ranks are pinned to cores when there are
/// enough. More than two ranks run only the `crowded/` cases. With `--transport tcp`, the `tcp/` cases compare it with
/// a bare tokio socket.
#[derive(clap::Args)]
pub struct Bench {
    #[command(flatten)]
    job: Job,
    /// Print only rows of `case,time,ns`
    #[arg(long)]
    csv: bool,
    /// Run only the cases whose name starts with this, such as `latency/`
    #[arg(default_value = "", hide_default_value = true)]
    prefix: String,
}

impl Bench {
    pub async fn run(self) -> anyhow::Result<ExitCode> {
        if !Launcher::started_this_process() {
            return self.start_ranks().await;
        }
        let world = self.job.join().await?;
        let mut cases = self.cases(world.size())?;
        let is_local = |case: &&Case| case.work.needs_loopback();
        if cases.iter().any(is_local) && world.split_by_host().await?.size() == 1 {
            cases.retain(|case| !is_local(case));
        }
        let report =
            Report::new(world.rank(), self.csv, cases.len(), &job::describe(&world).await?)?;
        let blocking = Vec::from_iter(cases.extract_if(.., |case| case.is_blocking()));
        let (spawned, plain): (Vec<_>, _) =
            cases.into_iter().partition(|case| case.is_multi_thread());

        run_cases(world, plain, report.clone()).await?;
        for case in blocking {
            let run = || self.without_runtime(case, &report);
            std::thread::scope(|scope| scope.spawn(run).join().expect("it does not panic"))?;
        }
        if !spawned.is_empty() {
            tokio::task::spawn_blocking(move || self.on_default_runtime(spawned, report)).await??;
        }
        Ok(ExitCode::SUCCESS)
    }

    async fn start_ranks(&self) -> anyhow::Result<ExitCode> {
        let ranks = self.job.ranks();
        self.cases(ranks)?;
        let allowed = sched_getaffinity(None).context("cannot list the allowed CPUs")?;
        let cpus = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu));
        let launcher = Launcher::this_program()?
            .env(ALL_CPUS, cpus.map(|cpu| format!("{cpu} ")).collect::<String>())
            .ranks(ranks)
            .bind(ranks <= Launcher::cores()?);
        Ok(launcher.run().await?.into())
    }

    fn cases(&self, ranks: usize) -> anyhow::Result<Vec<&'static Case>> {
        ensure!(ranks >= 2, "a benchmark needs at least two ranks");
        let all = if ranks == 2 { cases::TWO_RANKS } else { cases::CROWDED };
        let tcp =
            if ranks == 2 && self.job.asks_for(TransportKind::Tcp) { cases::TCP } else { &[] };
        let asked = if ranks == 2 && !self.prefix.is_empty() { cases::ON_REQUEST } else { &[] };
        let all = all.iter().chain(tcp).chain(asked);
        let cases: Vec<_> =
            all.clone().filter(|case| case.name.starts_with(&self.prefix)).collect();
        ensure!(
            !cases.is_empty(),
            "no case for {ranks} ranks starts with `{}`; there are {}",
            self.prefix,
            all.map(|case| case.name).collect::<Vec<_>>().join(", ")
        );
        Ok(cases)
    }

    /// Joins the job again and runs `case`, as a program that is not async would.
    fn without_runtime(&self, case: &Case, report: &Report) -> anyhow::Result<()> {
        let world = async { Ok(self.job.join().await) }.wait()??;
        let mut timer = Timer::new(&world, case, report);
        work::run_blocking(case.work, &world, &mut timer).context(case.name)?;
        report.row(case, timer.median())?;
        Ok(world.close().wait()?)
    }

    /// Joins the job again and runs `cases` in a spawned task, as a program under `#[tokio::main]` would. The rank is
    /// unpinned first. Otherwise its runtime would have a single worker, and never pay for waking another.
    fn on_default_runtime(self, cases: Vec<&'static Case>, report: Report) -> anyhow::Result<()> {
        if let Ok(list) = std::env::var(ALL_CPUS) {
            let mut cpus = CpuSet::new();
            let listed = list.split(' ').filter_map(|cpu| cpu.parse().ok());
            listed.filter(|&cpu| cpu < CpuSet::MAX_CPU).for_each(|cpu| cpus.set(cpu));
            sched_setaffinity(None, &cpus).context("cannot unpin the rank")?;
        }
        tokio::runtime::Runtime::new()?.block_on(async {
            let world = self.job.join().await?;
            tokio::spawn(run_cases(world, cases, report)).await?
        })
    }
}

async fn run_cases(world: Communicator, cases: Vec<&Case>, report: Report) -> anyhow::Result<()> {
    let mut scratch = Scratch::default();
    for case in cases {
        let mut timer = Timer::new(&world, case, &report);
        work::run(case.work, &world, &mut scratch, &mut timer).await.context(case.name)?;
        report.row(case, timer.median())?;
    }
    Ok(world.close().await?)
}
