//! How a case is timed.

use std::ops::Range;
use std::time::{Duration, Instant};

use telpher::{Communicator, Result};

use super::cases::Case;
use super::report::Report;

/// The trials that count. One more comes first, to warm up.
pub const TRIALS: usize = 7;

pub struct Timer<'a> {
    world: &'a Communicator,
    case: &'a Case,
    report: &'a Report,
    start: Option<Instant>,
    seconds: Vec<f64>,
    /// What a case reports in place of its time.
    pub figure: Option<Duration>,
}

impl<'a> Timer<'a> {
    pub fn new(world: &'a Communicator, case: &'a Case, report: &'a Report) -> Self {
        let seconds = Vec::with_capacity(1 + TRIALS);
        Self { world, case, report, start: None, seconds, figure: None }
    }

    /// Ends the trial that is running, and waits for all ranks. Then it starts the next trial and
    /// returns its steps, if there is one.
    pub async fn next_trial(&mut self) -> Result<Option<Range<usize>>> {
        self.seconds.extend(self.start.take().map(|start| start.elapsed().as_secs_f64()));
        self.report.advance(self.case);
        self.world.barrier().await?;
        self.start = (self.seconds.len() <= TRIALS).then(Instant::now);
        Ok(self.start.map(|_| 0..self.case.steps))
    }

    /// The median of this rank's nanoseconds for one operation.
    pub fn median(mut self) -> f64 {
        if let Some(figure) = self.figure {
            return figure.as_secs_f64() * 1e9;
        }
        let trials = &mut self.seconds[1..];
        trials.sort_by(f64::total_cmp);
        let operations = self.case.steps * self.case.work.operations();
        trials[TRIALS / 2] * 1e9 / operations as f64 - self.case.work.pause().as_nanos() as f64
    }
}
