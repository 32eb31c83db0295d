//! Starts the ranks of a job on this machine, and supervises them until the job ends.
//!
//! ```text
//! launcher ─┬─ reaper ── rank 0 ── whatever it starts
//!           └─ reaper ── rank 1 ── ...
//! ```
//!
//! The launcher runs the ranks' bootstrap server and decides when the job is over. Each [`reaper`] tracks the processes
//! of one rank, and kills them when its control socket to the launcher closes.

mod cores;
mod descendants;
mod descriptors;
mod failure;
mod output;
mod reaper;
mod signals;
mod supervisor;

use std::ffi::{OsStr, OsString};
use std::fmt;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use futures::future::BoxFuture;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use self::output::Output;
use self::reaper::{RankAttributes, Reaper, Reapers};
use self::signals::Signals;
use self::supervisor::Job;
use crate::bootstrap::server::MeetingServer;
use crate::config::placement::Placement;
use crate::config::variables::{self, Environment};
use crate::{Config, Error, Result};

/// Starts a program several times on this machine, as the ranks of one job.
///
/// This is what `telpher run` does. A program that starts its own ranks needs only
/// [`launch`](crate::launch).
///
/// - Each rank has `TELPHER_RANK` and `TELPHER_SIZE` set. It need not be a Telpher program.
/// - Rank 0 gets standard input. The ranks' output is merged a line at a time.
/// - When a rank fails or the launcher is told to stop, the ranks get a signal, and are killed
///   after a [grace period](Self::grace).
/// - No rank outlives the launcher, however that ends, and nor does anything that a rank started.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> telpher::Result<()> {
/// let launcher = telpher::Launcher::new("sh").args(["-c", "exit $((TELPHER_RANK * 3))"]);
/// assert_eq!(launcher.ranks(2).run().await?, 3);
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
#[must_use]
pub struct Launcher {
    program: OsString,
    /// What the program sees as its own name, if that is not `program`.
    name: Option<OsString>,
    args: Vec<OsString>,
    variables: Vec<(OsString, OsString)>,
    ranks: usize,
    bind: bool,
    keep_going: Option<bool>,
}

impl Launcher {
    /// The most ranks that a launcher starts. A larger number for one machine is assumed to be a typing mistake.
    pub const MAX_RANKS: usize = 4096;

    /// A job of one rank that runs `program`, which is looked for in `PATH` as a shell would.
    pub fn new(program: impl AsRef<OsStr>) -> Self {
        Self {
            program: program.as_ref().into(),
            name: None,
            args: vec![],
            variables: vec![],
            ranks: 1,
            bind: false,
            keep_going: None,
        }
    }

    /// A job that runs this process's own program, with the arguments that it was given.
    ///
    /// # Errors
    /// [`Error::System`] if the program's file cannot be found, as when `/proc` is not mounted.
    pub fn this_program() -> Result<Self> {
        let program = std::env::current_exe()
            .map_err(|cause| Error::system("find this program's file", cause))?;
        let mut args = std::env::args_os();
        Ok(Self { name: args.next(), ..Self::new(program) }.args(args))
    }

    /// Whether this process is a rank that some launcher started, and so should join its job
    /// instead of starting one.
    pub fn started_this_process() -> bool {
        // Invalid variables count as a launcher's, so that joining reports the error.
        !matches!(Placement::read(&Environment::of_this_process()), Ok(None))
    }

    /// The number of cores available to [`bind`](Self::bind): the physical cores that this thread may run on.
    ///
    /// # Errors
    /// [`Error::System`] if the thread's CPU affinity cannot be read.
    pub fn cores() -> Result<usize> {
        Ok(cores::allowed()?.len())
    }

    /// Adds arguments for the program.
    pub fn args(mut self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.args.extend(args.into_iter().map(|arg| arg.as_ref().into()));
        self
    }

    /// Sets a variable for every rank, beside those that they inherit.
    pub fn env(mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> Self {
        self.variables.push((name.as_ref().into(), value.as_ref().into()));
        self
    }

    /// The number of ranks, from 1 to [`MAX_RANKS`](Self::MAX_RANKS).
    pub fn ranks(self, ranks: usize) -> Self {
        Self { ranks, ..self }
    }

    /// Pins each rank to a core of its own, among those that this thread is allowed to run on.
    ///
    /// With more ranks than cores, each rank gets one hardware thread, round-robin.
    pub fn bind(self, bind: bool) -> Self {
        Self { bind, ..self }
    }

    /// Leaves the other ranks running when one fails. To them it is [lost](Error::PeerLost).
    ///
    /// Each failure is named on standard error as it happens, and the first still gives the status. A rank that the
    /// others have left out of a [`shrink`](crate::Communicator::shrink) does not count, so a job that recovers succeeds.
    /// By default it is `TELPHER_KEEP_GOING`, or else off.
    pub fn keep_going(self, keep_going: bool) -> Self {
        Self { keep_going: Some(keep_going), ..self }
    }

    /// How long ranks have between the signal that asks them to end and the one that kills them.
    ///
    /// By default it is `TELPHER_GRACE`, or else 30 seconds after a signal to the launcher and 2 seconds after a rank
    /// has failed. A second Ctrl-C cuts it short.
    pub fn grace(self, grace: Duration) -> Self {
        self.env(variables::GRACE.name, grace.as_secs_f64().to_string())
    }

    /// Runs the job, and returns the status that this process should exit with.
    ///
    /// The status is 0 if every rank exited with 0. Otherwise it is the status of the rank that failed first, which is
    /// named on standard error, or 128 plus the signal that ended that rank or stopped the job.
    ///
    /// This is meant to be the last thing that a process does. It takes over the signals that a
    /// launcher passes on (`HUP`, `INT`, `QUIT`, `TERM`, `USR1` and `USR2`), which afterwards no
    /// longer end the process, and it raises the process's limit on open files.
    ///
    /// # Errors
    /// [`Error::Setting`] for a bad `TELPHER_*` variable or number of ranks, before anything is
    /// started. [`Error::System`] if the program cannot be run, or its output cannot be written.
    ///
    /// # Cancel safety
    /// Dropping the future kills the ranks.
    pub async fn run(&self) -> Result<u8> {
        self.run_job().await
    }

    fn run_job(&self) -> BoxFuture<'_, Result<u8>> {
        Box::pin(async {
            let (keeps_going, grace) = self.check()?;
            let signals =
                Signals::catch().map_err(|cause| Error::system("catch signals", cause))?;
            let (server, variables) = MeetingServer::for_launcher(self.ranks as u32)?;
            let mut output = Output::new(self.ranks);
            let reapers = self.start_ranks(&variables, &mut output)?;
            let relays =
                output.relay().map_err(|cause| Error::system("relay the output", cause))?;
            Job::new(&reapers, &server, &signals).supervise(relays, keeps_going, grace).await
        })
    }

    /// Validates the settings here, so that a bad one is reported once and not by every rank.
    /// Returns whether to keep going, and the grace period if one is set.
    fn check(&self) -> Result<(bool, Option<Duration>)> {
        if !(1..=Self::MAX_RANKS).contains(&self.ranks) {
            let allowed = format!("from 1 to {}", Self::MAX_RANKS);
            return Err(Error::setting("the number of ranks", self.ranks, &allowed));
        }
        let environment = std::env::vars_os().chain(self.variables.iter().cloned()).collect();
        let settings = Config::new().resolve_in(&environment)?;
        let grace = variables::GRACE.choose(None, &environment)?;
        Ok((self.keep_going.unwrap_or(settings.keeps_going), grace))
    }

    fn start_ranks(&self, variables: &[(&str, String)], output: &mut Output) -> Result<Reapers> {
        let cores = if self.bind { cores::assign(&cores::allowed()?, self.ranks) } else { vec![] };
        // A rank costs the launcher four descriptors, and the usual soft limit is 1,024.
        let open_files = getrlimit(Resource::Nofile);
        let _ = setrlimit(Resource::Nofile, Rlimit { current: open_files.maximum, ..open_files });

        let mut start = |rank: usize| {
            let mut command = Command::new(&self.program);
            command
                .arg0(self.name.as_ref().unwrap_or(&self.program))
                .args(&self.args)
                .envs(self.variables.iter().cloned())
                .envs(variables.iter().cloned())
                .env(variables::RANK, rank.to_string())
                .stdin(if rank == 0 { Stdio::inherit() } else { Stdio::null() });
            output.attach(&mut command)?;
            Reaper::start(command, RankAttributes { cpus: cores.get(rank).copied(), open_files })
        };
        let failed = |cause| Error::system(format!("run `{}`", self.program.display()), cause);
        let mut reapers = Reapers::default();
        for rank in 0..self.ranks {
            reapers.0.push(start(rank).map_err(failed)?);
        }
        Ok(reapers)
    }
}

/// Leaves out the variables' values, which may be secrets.
impl fmt::Debug for Launcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { program, args, variables, ranks, bind, keep_going, .. } = self;
        f.debug_struct("Launcher")
            .field("program", program)
            .field("args", args)
            .field("variables", &variables.iter().map(|(name, _)| name).collect::<Vec<_>>())
            .field("ranks", ranks)
            .field("bind", bind)
            .field("keep_going", keep_going)
            .finish_non_exhaustive()
    }
}
