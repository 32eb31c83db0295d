//! `telpher run`.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use telpher::{Config, Error, Launcher, TransportChoice};

use crate::profile::PendingProfile;

const TRACE: &str = "TELPHER_TRACE";

/// Starts a program several times on this machine, as the ranks of one job.
///
/// Each rank has TELPHER_RANK and TELPHER_SIZE set, and rank 0 gets standard input. The exit status
/// is that of the first rank to fail, which ends the others. No rank outlives this command.
#[derive(clap::Args)]
pub struct Run {
    /// The number of ranks
    #[arg(short = 'n', long, value_name = "N", value_parser = crate::rank_count)]
    ranks: usize,
    /// auto, shm, rdma or tcp [default: TELPHER_TRANSPORT, or auto]
    #[arg(long, value_name = "T")]
    transport: Option<TransportChoice>,
    /// Pin each rank to a core, among those that this command may use
    #[arg(long)]
    bind: bool,
    /// Leave the other ranks running when one fails. A rank that they shrink away does not fail the job
    #[arg(long)]
    keep_going: bool,
    /// Write a timeline of all ranks, which Perfetto opens [default: TELPHER_TRACE, or none]
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// At the end, print where each rank's time went, and who waited for whom
    #[arg(long)]
    profile: bool,
    /// How long ranks have to end before they are killed [default: 30s after a signal, 2s after a failure]
    #[arg(long, value_name = "TIME")]
    grace: Option<String>,
    /// The program, and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

impl Run {
    pub async fn run(self) -> anyhow::Result<ExitCode> {
        let mut launcher = Launcher::new(&self.command[0]).args(&self.command[1..]);
        if let Some(transport) = self.transport {
            launcher = launcher.env("TELPHER_TRANSPORT", transport.to_string());
        }
        if let Some(grace) = self.grace {
            launcher = launcher.env("TELPHER_GRACE", grace);
        }
        if self.keep_going {
            launcher = launcher.keep_going(true);
        }
        // A rank may change its directory before it joins.
        let trace = self.trace.or_else(trace_from_environment).map(std::path::absolute);
        let trace = trace.transpose().context("cannot use the name of the trace")?;
        let profile = self.profile.then(|| PendingProfile::new(trace.clone())).transpose()?;
        if let Some(trace) = profile.as_ref().map(PendingProfile::trace).or(trace.as_deref()) {
            launcher = launcher.env(TRACE, trace);
        }
        let status = launcher.ranks(self.ranks).bind(self.bind).run().await;
        if let (Ok(_), Some(profile)) = (&status, profile) {
            profile.print();
        }
        status.map(ExitCode::from).or_else(|error| {
            let status = shell_status(&error).ok_or_else(|| error.clone())?;
            crate::print_error(error);
            Ok(status)
        })
    }
}

/// The launcher reports a bad setting.
fn trace_from_environment() -> Option<PathBuf> {
    let (_, file) = Config::new().describe().ok()?.into_iter().find(|(name, _)| name == TRACE)?;
    (file != "auto").then(|| file.into())
}

/// The exit status that a shell gives when it cannot run a program.
fn shell_status(error: &Error) -> Option<ExitCode> {
    let Error::System { cause, .. } = error else { return None };
    match cause.kind() {
        ErrorKind::NotFound => Some(127.into()),
        ErrorKind::PermissionDenied => Some(126.into()),
        _ => None,
    }
}
