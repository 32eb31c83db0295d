//! `telpher profile`, and the `--profile` of `telpher run`.

mod report;
mod totals;

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use tempfile::TempPath;

use self::report::Report;

/// Sums up a trace: where each rank's time went, and who waited for whom.
///
/// `telpher run --trace FILE` writes one, as does any job that has TELPHER_TRACE set. The job may still be running.
#[derive(clap::Args)]
pub struct Profile {
    /// The trace
    file: PathBuf,
}

impl Profile {
    pub fn run(self) -> Result<ExitCode> {
        io::stdout().write_all(report(&self.file)?.as_bytes())?;
        Ok(ExitCode::SUCCESS)
    }
}

fn report(trace: &Path) -> Result<String> {
    let ranks =
        totals::read(trace).with_context(|| format!("cannot read `{}`", trace.display()))?;
    Ok(Report::new(&ranks).to_string())
}

/// The profile of a job that is about to start.
pub struct PendingProfile {
    trace: PathBuf,
    /// The job whose trace is in the file now.
    earlier_job: Option<String>,
    _temporary: Option<TempPath>,
}

impl PendingProfile {
    /// Without a `trace`, the job writes to a temporary file.
    pub fn new(trace: Option<PathBuf>) -> Result<Self> {
        if let Some(trace) = trace {
            return Ok(Self { earlier_job: totals::job(&trace), trace, _temporary: None });
        }
        let file = tempfile::NamedTempFile::with_prefix("telpher-trace-");
        let path = file.context("cannot make a file for the profile")?.into_temp_path();
        Ok(Self { trace: path.to_path_buf(), earlier_job: None, _temporary: Some(path) })
    }

    pub fn trace(&self) -> &Path {
        &self.trace
    }

    /// Standard output and the exit status are the job's.
    pub fn print(self) {
        match self.report() {
            Ok(report) => _ = io::stderr().write_all(format!("\n{report}").as_bytes()),
            Err(error) => crate::print_error(format_args!("there is no profile: {error:#}")),
        }
    }

    fn report(&self) -> Result<String> {
        ensure!(totals::job(&self.trace) != self.earlier_job, "no rank has started a trace");
        report(&self.trace)
    }
}
