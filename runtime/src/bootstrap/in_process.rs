//! A job whose ranks are tasks of one process.

#![forbid(unsafe_code)]

use telpher_memory::Arena;

use crate::driver::WaitPolicy;
use crate::peer::PeerId;
use crate::transport::Transport;
use crate::transport::directory::Directory;
use crate::transport::in_process::InProcess;
use crate::{Communicator, Config, Error, Result};

/// Each rank takes some bytes for every other, and a link some hundreds. If all pairs talk, this many
/// take several gibibytes.
const MOST_RANKS: u32 = 4096;

/// Makes a job of `ranks` ranks within this process, for tests and simulations.
///
/// Hand each communicator to a task. They behave as they do between processes, but they never spin,
/// use no descriptor and, unless one is dropped with messages to deliver, no timer. So they suit
/// either tokio scheduler, and paused time.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let tasks = telpher::in_process(4)?.into_iter().map(|world| {
///     tokio::spawn(async move {
///         world.barrier().await?;
///         world.close().await
///     })
/// });
/// for result in futures::future::try_join_all(tasks).await? {
///     result?;
/// }
/// # Ok(()) }
/// ```
///
/// # Errors
/// [`Error::Setting`] for a bad `TELPHER_*` variable. [`Error::Startup`] outside a tokio runtime, or
/// unless there are 1 to 4,096 ranks.
pub fn in_process(ranks: usize) -> Result<Vec<Communicator>> {
    Config::new().in_process(ranks)
}

impl Config {
    /// As [`in_process`](crate::in_process), with these settings, of which the transport is ignored.
    ///
    /// # Errors
    /// As [`in_process`](crate::in_process).
    pub fn in_process(&self, ranks: usize) -> Result<Vec<Communicator>> {
        self.in_process_over(ranks, |_, transport| Box::new(transport))
    }

    /// `wrap` makes each rank's transport of its queues.
    pub(crate) fn in_process_over(
        &self,
        ranks: usize,
        wrap: impl Fn(PeerId, InProcess) -> Box<dyn Transport>,
    ) -> Result<Vec<Communicator>> {
        let settings = self.resolve()?;
        let count = u32::try_from(ranks).ok().filter(|count| (1..=MOST_RANKS).contains(count));
        let count = count.ok_or_else(|| Error::Startup {
            cause: format!("one process can hold 1 to {MOST_RANKS} ranks, not {ranks}"),
        })?;
        let hosts = vec![0; ranks];
        let start = |(me, transport): (u32, InProcess)| {
            let (transports, directory) =
                (vec![wrap(PeerId(me), transport)], Directory::local(PeerId(me), count));
            Communicator::start(
                transports,
                directory,
                &hosts,
                Arena::new(),
                &settings,
                WaitPolicy::SLEEPING,
            )
        };
        let job: Vec<_> =
            (0..).zip(InProcess::mesh(0..count, &settings)).map(start).collect::<Result<_>>()?;
        // As between processes, each rank starts with a link to the next.
        while job.iter().fold(false, |any, world| any | world.take_turn()) {}
        Ok(job)
    }
}
