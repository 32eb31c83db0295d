//! The `telpher` command.

#![forbid(unsafe_code)]

mod bench;
mod check;
mod info;
mod job;
mod profile;
mod run;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;

/// Starts, checks and times Telpher jobs.
#[derive(Parser)]
#[command(name = "telpher", version)]
enum Command {
    Run(run::Run),
    Check(check::Check),
    Bench(bench::Bench),
    Profile(profile::Profile),
    /// Lists the transports, their devices and limits, the vector instructions in use, and the settings.
    Info,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let status = match Command::parse() {
        Command::Run(run) => run.run().await,
        Command::Check(check) => check.run().await,
        Command::Bench(bench) => bench.run().await,
        Command::Profile(profile) => profile.run(),
        Command::Info => info::run(),
    };
    status.unwrap_or_else(|error| {
        // A reader that closed our output, as `head` does, needs no error message.
        if error.downcast_ref().is_none_or(|e: &io::Error| e.kind() != io::ErrorKind::BrokenPipe) {
            print_error(format_args!("{error:#}"));
        }
        ExitCode::FAILURE
    })
}

/// Prints with a single write, so that the lines of several ranks do not interleave.
fn print_error(message: impl std::fmt::Display) {
    let _ = io::stderr().write_all(format!("telpher: {message}\n").as_bytes());
}

/// Parses `-n`.
fn rank_count(text: &str) -> Result<usize, String> {
    let most = telpher::Launcher::MAX_RANKS;
    let ranks = text.parse().ok().filter(|ranks| (1..=most).contains(ranks));
    ranks.ok_or_else(|| format!("it must be a number from 1 to {most}"))
}
