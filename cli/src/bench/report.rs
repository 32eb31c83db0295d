//! What rank 0 prints: CSV rows, or a table with a progress bar below it.

use std::io::{self, Write};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::cases::Case;
use super::timer::TRIALS;

#[derive(Clone)]
pub enum Report {
    Silent,
    Csv,
    Table(ProgressBar),
}

impl Report {
    pub fn new(rank: usize, csv: bool, cases: usize, job: &str) -> anyhow::Result<Self> {
        if rank != 0 {
            return Ok(Self::Silent);
        } else if csv {
            return Ok(Self::Csv);
        }
        let note =
            if cfg!(debug_assertions) { " (a debug build: its times mean little)" } else { "" };
        writeln!(io::stdout(), "{job}{note}\n{:24}{:>14}{:>14}", "case", "time each", "rate")?;
        let bar = ProgressBar::new((cases * (TRIALS + 2)) as u64)
            .with_style(ProgressStyle::with_template("{msg:24}{bar:28}")?)
            .with_finish(ProgressFinish::AndClear);
        Ok(Self::Table(bar))
    }

    /// Call it before, between and after trials. The bar is never drawn during one.
    pub fn advance(&self, case: &Case) {
        if let Self::Table(bar) = self {
            bar.set_message(case.name);
            bar.inc(1);
        }
    }

    pub fn row(&self, case: &Case, nanoseconds: f64) -> io::Result<()> {
        match self {
            Self::Silent => Ok(()),
            Self::Csv => writeln!(io::stdout(), "{},{nanoseconds:.1},ns", case.name),
            Self::Table(bar) => {
                let time = scaled(nanoseconds, ["ns", "µs", "ms", "s"]);
                let rate = match case.work.bulk() {
                    Some(len) => {
                        scaled(len as f64 * 1e9 / nanoseconds, ["B/s", "kB/s", "MB/s", "GB/s"])
                    }
                    None => scaled(1e9 / nanoseconds, ["/s", "k/s", "M/s", "G/s"]),
                };
                bar.suspend(|| writeln!(io::stdout(), "{:24}{time:>14}{rate:>14}", case.name))
            }
        }
    }
}

/// Formats `value` to three significant figures, in the largest unit that fits. Each unit is 1,000 of the one before.
fn scaled(value: f64, units: [&str; 4]) -> String {
    let step = (1..4).rfind(|&step| value >= 1e3_f64.powi(step)).unwrap_or(0);
    let value = value / 1e3_f64.powi(step);
    let decimals = usize::from(value < 100.0) + usize::from(value < 10.0);
    format!("{value:.decimals$} {}", units[step as usize])
}
