//! Decides when a job is over, and ends it: first by asking, then by force.

#![forbid(unsafe_code)]

use std::io::{self, Write};
use std::pin::pin;
use std::time::{Duration, Instant};

use futures::stream::{self, Stream, StreamExt};
use rustix::process::Signal;
use tokio::select;

use super::failure::{Exit, blame};
use super::keeper::{Keeper, Keepers};
use super::signals::{Caught, Signals};
use crate::bootstrap::host::{Departure, Host};
use crate::clock::{monotonic, sleep, sleep_until};
use crate::warning::warn;
use crate::{Error, Result};

/// After a rank fails, the time in which the others can say what they saw, and in which a failure
/// that came first but was reported late still counts. A few time slices of a crowded machine.
const AFTERMATH: Duration = Duration::from_millis(150);
/// The same, while a rank that had been seen to leave is still running. It may have much memory to free.
const LONG_AFTERMATH: Duration = Duration::from_secs(2);
/// After the last rank succeeds, the time for a `tee` or the like that it left behind to finish.
const LINGER: Duration = Duration::from_millis(500);
/// The time between the signal that asks the ranks to end and the one that kills them: after a signal from
/// outside, when they may have state to save, and otherwise.
const LONG_GRACE: Duration = Duration::from_secs(30);
const GRACE: Duration = Duration::from_secs(2);
/// How long a killed process may take to go. It has its memory to give back.
const DYING: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
pub(super) struct Policy {
    pub keeps_going: bool,
    /// In place of both defaults.
    pub grace: Option<Duration>,
}

/// Why a job ended.
pub(super) enum Ending {
    Succeeded,
    Failed(Exit),
    Stopped(Caught),
}

impl Ending {
    pub fn status(&self) -> u8 {
        match self {
            Self::Succeeded => 0,
            Self::Failed(exit) => exit.code(),
            Self::Stopped(caught) => 128 + caught.signal.as_raw() as u8,
        }
    }
}

/// Returns when nothing of the job is left, and `output` has passed on all that it wrote.
pub(super) async fn supervise(
    keepers: Keepers,
    host: Host,
    output: impl Future<Output = io::Result<()>>,
    signals: Signals,
    policy: Policy,
) -> Result<Ending> {
    let mut job = Job {
        keepers: &keepers,
        host: &host,
        signals: &signals,
        has_exited: vec![false; keepers.len()],
        failed_at: None,
        reports: stream::select_all(
            (0..).zip(keepers.iter()).map(|(rank, keeper)| reports(rank, keeper)),
        ),
    };
    let whole_job = async {
        let ending = job.run(policy.keeps_going).await;
        let is_empty = job.end(&ending, policy.grace).await;
        (ending, is_empty)
    };
    let (ending, is_empty) = select! {
        biased;
        never = host.serve() => match never {},
        end = whole_job => end,
    };

    // Someone who is reading the output of a job that ran its course may take their time.
    let hurry = !is_empty || matches!(ending, Ending::Stopped(_));
    select! {
        written = output => written.map_err(|cause| Error::system("write the output", cause))?,
        () = sleep(GRACE), if hurry => {}
        caught = next_stop(&signals, &[]) => return Ok(Ending::Stopped(caught)),
    }
    Ok(ending)
}

/// Yields the rank's exit, and ends when nothing that it started is left.
fn reports(rank: u32, keeper: &Keeper) -> impl Stream<Item = Exit> + Unpin {
    let exit = stream::once(async move { Exit { rank, status: keeper.status().await } });
    Box::pin(exit.chain(stream::once(keeper.emptied()).filter_map(async |()| None)))
}

/// Waits for a signal that stops the job, and passes on the others.
async fn next_stop(signals: &Signals, keepers: &[Keeper]) -> Caught {
    loop {
        let caught = signals.next().await;
        if caught.stops_the_job() {
            return caught;
        }
        keepers.iter().for_each(|keeper| keeper.signal(caught.signal));
    }
}

struct Job<'a, R> {
    keepers: &'a [Keeper],
    host: &'a Host,
    signals: &'a Signals,
    has_exited: Vec<bool>,
    /// When the first failure was reported.
    failed_at: Option<Duration>,
    reports: R,
}

/// What ended a wait.
enum Event {
    Exit(Exit),
    Empty,
    Stop(Caught),
    TimeUp,
}

impl<R: Stream<Item = Exit> + Unpin> Job<'_, R> {
    /// Waits until there is a reason to end the job.
    async fn run(&mut self, keeps_going: bool) -> Ending {
        let (mut failures, mut first) = (Vec::new(), None);
        for _ in self.keepers {
            match self.next(std::future::pending()).await {
                Event::Exit(exit) if exit.status.success() => {}
                Event::Exit(exit) if keeps_going => {
                    let _ = io::stderr().write_all(format!("telpher: {exit}\n").as_bytes());
                    let waited = first.get_or_insert_with(Instant::now).elapsed();
                    if failures.is_empty()
                        || waited < AFTERMATH
                        || waited < LONG_AFTERMATH && self.suspects(&failures, |r| r == exit.rank)
                    {
                        failures.push(exit);
                    }
                }
                Event::Exit(exit) => return self.aftermath(exit).await,
                Event::Stop(caught) => return Ending::Stopped(caught),
                _ => {}
            }
        }
        match self.next(sleep(LINGER)).await {
            Event::Stop(caught) => Ending::Stopped(caught),
            _ if failures.is_empty() => Ending::Succeeded,
            _ => Ending::Failed(blame(&failures, &self.departures())),
        }
    }

    async fn aftermath(&mut self, first: Exit) -> Ending {
        let (mut failures, start) = (vec![first], Instant::now());
        loop {
            let is_late = start.elapsed() >= AFTERMATH;
            if is_late
                && !self
                    .suspects(&failures, |rank| self.has_exited.get(rank as usize) == Some(&false))
            {
                break;
            }
            match self
                .next(sleep_until(start + if is_late { LONG_AFTERMATH } else { AFTERMATH }))
                .await
            {
                Event::Exit(exit) if exit.status.success() => {}
                Event::Exit(exit) => failures.push(exit),
                // The rank got the same signal as we did, a moment sooner.
                Event::Stop(caught) => return Ending::Stopped(caught),
                Event::TimeUp if !is_late => {}
                Event::Empty | Event::TimeUp => break,
            }
        }
        Ending::Failed(blame(&failures, &self.departures()))
    }

    fn departures(&self) -> Vec<Departure> {
        self.host.departures(self.failed_at.unwrap_or_default())
    }

    /// Whether the rank that is to blame so far saw such a rank leave.
    fn suspects(&self, failures: &[Exit], is_such: impl Fn(u32) -> bool) -> bool {
        let departures = self.departures();
        let blamed = blame(failures, &departures).rank;
        departures.iter().any(|seen| seen.witness == blamed && is_such(seen.rank))
    }

    /// Ends whatever still runs, and returns whether it has gone.
    async fn end(&mut self, ending: &Ending, grace: Option<Duration>) -> bool {
        let (request, usual_grace) = match ending {
            Ending::Stopped(caught) => ((!caught.typed).then_some(caught.signal), LONG_GRACE),
            _ => (Some(Signal::TERM), GRACE),
        };
        // A stopped process would not act on the request.
        for signal in request.into_iter().chain([Signal::CONT]) {
            self.keepers.iter().for_each(|keeper| keeper.signal(signal));
        }
        if self.empties_within(grace.unwrap_or(usual_grace)).await {
            return true;
        }
        self.keepers.iter().for_each(Keeper::kill);
        let is_empty = self.empties_within(DYING).await;
        if !is_empty {
            warn(format_args!("some of the job's processes were killed, but have not yet gone"));
        }
        is_empty
    }

    /// A further Ctrl-C cuts the wait short. Other signals do not: `timeout` sends each twice.
    async fn empties_within(&mut self, time: Duration) -> bool {
        let mut time = pin!(sleep(time));
        loop {
            match self.next(&mut time).await {
                Event::Empty => return true,
                Event::TimeUp | Event::Stop(Caught { typed: true, .. }) => return false,
                Event::Exit(_) | Event::Stop(_) => {}
            }
        }
    }

    async fn next(&mut self, time: impl Future<Output = ()>) -> Event {
        let event = select! {
            biased;
            caught = next_stop(self.signals, self.keepers) => Event::Stop(caught),
            exit = self.reports.next() => exit.map_or(Event::Empty, Event::Exit),
            () = time => Event::TimeUp,
        };
        if let Event::Exit(exit) = event {
            self.has_exited[exit.rank as usize] = true;
            self.failed_at = self.failed_at.or((!exit.status.success()).then(monotonic));
            self.host.dismiss(exit.rank, &exit.how());
        }
        event
    }
}
