//! Decides when a job is over, and ends it: first with a catchable signal, then with `SIGKILL`.

#![forbid(unsafe_code)]

use std::io::{self, Write};
use std::pin::pin;
use std::time::{Duration, Instant};

use futures::stream::{self, BoxStream, SelectAll, StreamExt};
use rustix::process::Signal;
use tokio::select;

use super::failure::{Exit, blame};
use super::reaper::{Reaper, Reapers};
use super::signals::{CaughtSignal, Signals};
use crate::bootstrap::server::{Departure, MeetingServer};
use crate::clock::{monotonic, sleep, sleep_until};
use crate::warning::warn;
use crate::{Error, Result};

/// How long after the first failure the launcher collects further failures and the ranks' reports, before it picks the
/// root cause. It is a few time slices of an oversubscribed machine.
const BLAME_WINDOW: Duration = Duration::from_millis(150);
/// Replaces [`BLAME_WINDOW`] while a rank that was seen to leave is still running, perhaps freeing much memory.
const LONG_BLAME_WINDOW: Duration = Duration::from_secs(2);
/// How long a background process such as `tee` has to finish after the last rank exits.
const LINGER: Duration = Duration::from_millis(500);
/// The default time before `SIGKILL` when the launcher was signalled, since the ranks may have state to save.
const LONG_GRACE: Duration = Duration::from_secs(30);
/// The default time before `SIGKILL` when the job ends for any other reason.
const GRACE: Duration = Duration::from_secs(2);
/// How long to wait for killed processes to exit, which includes freeing their memory.
const KILL_TIMEOUT: Duration = Duration::from_secs(10);

/// The ranks of a job that has been started.
pub(super) struct Job<'a> {
    reapers: &'a [Reaper],
    server: &'a MeetingServer,
    signals: &'a Signals,
    has_exited: Vec<bool>,
    /// When the first failure was reported.
    failed_at: Option<Duration>,
    /// The failures among which the root cause is sought.
    failures: Vec<Exit>,
    reports: SelectAll<BoxStream<'a, Exit>>,
}

/// Why a job ended.
enum Outcome {
    Succeeded,
    Failed(Exit),
    Stopped(CaughtSignal),
}

/// What ended a wait.
enum JobEvent {
    Exit(Exit),
    AllExited,
    Stop(CaughtSignal),
    TimeUp,
}

impl<'a> Job<'a> {
    pub fn new(reapers: &'a Reapers, server: &'a MeetingServer, signals: &'a Signals) -> Self {
        let reapers = &reapers.0[..];
        let reports = (0..).zip(reapers).map(|(rank, reaper)| reports(rank, reaper)).collect();
        let has_exited = vec![false; reapers.len()];
        Self { reapers, server, signals, has_exited, failed_at: None, failures: vec![], reports }
    }

    /// Returns the launcher's exit status, once all of the job's processes have exited and `output` has relayed
    /// everything that they wrote. `grace` overrides both [`GRACE`] and [`LONG_GRACE`].
    pub async fn supervise(
        mut self,
        output: impl Future<Output = io::Result<()>>,
        keeps_going: bool,
        grace: Option<Duration>,
    ) -> Result<u8> {
        let server = self.server;
        let whole_job = async {
            let outcome = self.run(keeps_going).await;
            let all_exited = self.end(&outcome, grace).await;
            (outcome, all_exited)
        };
        let (mut outcome, all_exited) = select! {
            biased;
            never = server.serve() => match never {},
            end = whole_job => end,
        };

        // Wait indefinitely for a slow reader of the output, unless the job was stopped or has left processes behind.
        let hurry = !all_exited || matches!(outcome, Outcome::Stopped(_));
        select! {
            written = output => written.map_err(|cause| Error::system("write the output", cause))?,
            () = sleep(GRACE), if hurry => {}
            caught = next_stop(self.signals, &[]) => outcome = Outcome::Stopped(caught),
        }
        Ok(match outcome {
            Outcome::Succeeded => 0,
            Outcome::Failed(exit) if keeps_going => exit.code(),
            Outcome::Failed(exit) => {
                announce(exit);
                exit.code()
            }
            Outcome::Stopped(caught) => 128 + caught.signal.as_raw() as u8,
        })
    }

    /// Waits until there is a reason to end the job.
    async fn run(&mut self, keeps_going: bool) -> Outcome {
        let (mut first, mut later) = (None, Vec::new());
        for _ in self.reapers {
            match self.next(std::future::pending()).await {
                JobEvent::Exit(exit) if exit.status.success() => {}
                JobEvent::Exit(exit) if keeps_going => {
                    announce(exit);
                    let waited = first.get_or_insert_with(Instant::now).elapsed();
                    if self.failures.is_empty()
                        || waited < BLAME_WINDOW
                        || waited < LONG_BLAME_WINDOW && self.blamed_saw_leave(|r| r == exit.rank)
                    {
                        self.failures.push(exit);
                    } else {
                        later.push(exit);
                    }
                }
                JobEvent::Exit(exit) => return self.find_root_cause(exit).await,
                JobEvent::Stop(caught) => return Outcome::Stopped(caught),
                _ => {}
            }
        }
        if let JobEvent::Stop(caught) = self.next(sleep(LINGER)).await {
            return Outcome::Stopped(caught);
        }
        let counts = |exit: &Exit| !self.server.is_shrunk_away(exit.rank);
        self.failures.retain(counts);
        if self.failures.is_empty() {
            return later.into_iter().find(counts).map_or(Outcome::Succeeded, Outcome::Failed);
        }
        Outcome::Failed(blame(&self.failures, &self.departures()))
    }

    /// Collects the failures that closely follow `first`, and picks the root cause.
    async fn find_root_cause(&mut self, first: Exit) -> Outcome {
        self.failures.push(first);
        let start = Instant::now();
        loop {
            let is_late = start.elapsed() >= BLAME_WINDOW;
            let is_running = |rank| self.has_exited.get(rank as usize) == Some(&false);
            if is_late && !self.blamed_saw_leave(is_running) {
                break;
            }
            let window = if is_late { LONG_BLAME_WINDOW } else { BLAME_WINDOW };
            match self.next(sleep_until(start + window)).await {
                JobEvent::Exit(exit) if exit.status.success() => {}
                JobEvent::Exit(exit) => self.failures.push(exit),
                // The rank probably failed from the same signal, which reached it a moment sooner.
                JobEvent::Stop(caught) => return Outcome::Stopped(caught),
                JobEvent::TimeUp if !is_late => {}
                JobEvent::AllExited | JobEvent::TimeUp => break,
            }
        }
        Outcome::Failed(blame(&self.failures, &self.departures()))
    }

    fn departures(&self) -> Vec<Departure> {
        self.server.departures(self.failed_at.unwrap_or_default())
    }

    /// Whether the rank that is blamed so far saw a rank leave for which `is_candidate` holds.
    fn blamed_saw_leave(&self, is_candidate: impl Fn(u32) -> bool) -> bool {
        let departures = self.departures();
        let blamed = blame(&self.failures, &departures).rank;
        departures.iter().any(|seen| seen.witness == blamed && is_candidate(seen.rank))
    }

    /// Ends the remaining processes, and returns whether all have exited.
    async fn end(&mut self, outcome: &Outcome, grace: Option<Duration>) -> bool {
        let (request, usual_grace) = match outcome {
            Outcome::Stopped(caught) if caught.from_terminal => (None, LONG_GRACE),
            Outcome::Stopped(caught) => (Some(caught.signal), LONG_GRACE),
            _ => (Some(Signal::TERM), GRACE),
        };
        // `SIGCONT` follows, since a stopped process would not handle the first signal.
        for signal in request.into_iter().chain([Signal::CONT]) {
            self.reapers.iter().for_each(|reaper| reaper.signal(signal));
        }
        if self.all_exit_within(grace.unwrap_or(usual_grace)).await {
            return true;
        }
        self.reapers.iter().for_each(Reaper::kill);
        let all_exited = self.all_exit_within(KILL_TIMEOUT).await;
        if !all_exited {
            warn("some of the job's processes were killed, but have not yet exited");
        }
        all_exited
    }

    /// Whether all processes exit within `time`. A further Ctrl-C cuts the wait short. Other signals do not, because
    /// `timeout(1)` sends each signal twice.
    async fn all_exit_within(&mut self, time: Duration) -> bool {
        let mut time = pin!(sleep(time));
        loop {
            match self.next(&mut time).await {
                JobEvent::AllExited => return true,
                JobEvent::TimeUp => return false,
                JobEvent::Stop(caught) if caught.from_terminal => return false,
                JobEvent::Exit(_) | JobEvent::Stop(_) => {}
            }
        }
    }

    async fn next(&mut self, time: impl Future<Output = ()>) -> JobEvent {
        let event = select! {
            biased;
            caught = next_stop(self.signals, self.reapers) => JobEvent::Stop(caught),
            exit = self.reports.next() => exit.map_or(JobEvent::AllExited, JobEvent::Exit),
            () = time => JobEvent::TimeUp,
        };
        if let JobEvent::Exit(exit) = event {
            self.has_exited[exit.rank as usize] = true;
            self.failed_at = self.failed_at.or((!exit.status.success()).then(monotonic));
            self.server.table.leave(exit.rank, &exit.how());
        }
        event
    }
}

/// Yields the rank's exit, and ends once all of its descendants have exited.
fn reports(rank: u32, reaper: &Reaper) -> BoxStream<'_, Exit> {
    let exit = stream::once(async move { Exit { rank, status: reaper.status().await } });
    exit.chain(stream::once(reaper.wait_for_descendants()).filter_map(async |()| None)).boxed()
}

/// Waits for a signal that stops the job, and passes on the others.
async fn next_stop(signals: &Signals, reapers: &[Reaper]) -> CaughtSignal {
    loop {
        let caught = signals.next().await;
        if caught.stops_the_job() {
            return caught;
        }
        reapers.iter().for_each(|reaper| reaper.signal(caught.signal));
    }
}

fn announce(failure: Exit) {
    let _ = io::stderr().write_all(format!("telpher: {failure}\n").as_bytes());
}
