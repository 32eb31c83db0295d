//! The calls that start a rank, a listener or a client.

use std::io::Write;
use std::sync::Arc;

use futures::future::BoxFuture;
use tokio::net::ToSocketAddrs;

use super::peer::Peer;
use super::{Communicator, Listener};
#[cfg(doc)]
use crate::Error;
use crate::bootstrap::{in_process, join, service};
use crate::config::variables::Environment;
use crate::protocol::LISTENER;
use crate::{Config, Launcher, Result};

/// Joins the job that a launcher started this process in. Without a launcher, it gives a world of one rank.
///
/// The launcher can be `telpher run`, `srun` with `--mpi=pmix` or `pmi2`, `mpirun`, `mpiexec`, `prterun`, or anything that sets
/// a rank, a size and an address of rank 0:
///
/// | Rank and size | Address |
/// | --- | --- |
/// | `TELPHER_RANK` and `TELPHER_SIZE`; `RANK` and `WORLD_SIZE`; Open MPI's; Slurm's | `TELPHER_MEETING`, as `host:port`; `MASTER_ADDR` and `MASTER_PORT` |
///
/// Ranks that meet at an address need a [key](Config::key), unless they are on one machine.
///
/// It returns once every rank has called it. A second call, which every rank must then make too,
/// gives another world of the same ranks. [`Config::init`] takes settings.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> telpher::Result<()> {
/// let world = telpher::init().await?;
/// println!("rank {} of {}", world.rank(), world.size());
/// world.close().await
/// # }
/// ```
///
/// # Errors
/// - [`Error::Setting`] for a bad `TELPHER_*` variable.
/// - [`Error::Transport`] if a transport that was asked for cannot be used.
/// - [`Error::Startup`], naming the rank, if one ends without joining or does not come in time.
///   Also if this process is one of several and has no way to meet the others, or is refused.
///
/// # Cancel safety
/// Dropping the future leaves the job for good, and the other ranks' calls fail.
pub async fn init() -> Result<Communicator> {
    Config::new().init().await
}

/// Runs this program as `ranks` ranks on this machine, and returns in each of them.
///
/// In a process that a launcher started this is [`init`], and `ranks` is not used. Any other
/// process becomes a [`Launcher`]: it starts its own program again, `ranks` times and with the same
/// arguments, and exits with the job's status. So call it early: whatever comes before it happens
/// in the launcher as well as in every rank. [`Config::launch`] takes settings.
///
/// ```no_run
/// #[tokio::main]
/// async fn main() -> telpher::Result<()> {
///     let world = telpher::launch(4).await?;
///     println!("rank {} of {}", world.rank(), world.size());
///     world.close().await
/// }
/// ```
///
/// # Errors
/// Those of [`init`] in a rank, and those of [`Launcher::run`] in the launcher.
///
/// # Cancel safety
/// In a rank, as for [`init`]. In the launcher, dropping the future kills the ranks.
pub async fn launch(ranks: usize) -> Result<Communicator> {
    Config::new().launch(ranks).await
}

/// Makes a job of `ranks` ranks within this process, for tests and simulations.
///
/// Hand each communicator to a task. They behave as they do between processes, but they never spin, use no descriptor
/// and, unless one is dropped with messages to deliver, no timer. So they suit either tokio scheduler, and paused time.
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

/// Listens for connections at a TCP address, such as `"0.0.0.0:4000"`. No launcher is needed.
///
/// Without a [key](Config::key) the listener must be on loopback and serves only its own user, unless it is told to
/// [let anyone in](Config::keyless). It raises the soft limit on open files to fit its clients. See
/// [`Listener`] for an example, and [`connect`](crate::connect) for the client's side.
///
/// # Errors
/// [`Error::System`] if the address cannot be resolved or is in use. [`Error::Setting`] if there is no key,
/// or for a bad `TELPHER_*` variable. [`Error::Transport`] if a transport is named and unusable.
///
/// # Cancel safety
/// The future waits only for the name to be resolved, and starts nothing before that.
pub async fn listen(address: impl ToSocketAddrs) -> Result<Listener> {
    Config::new().listen(address).await
}

/// Connects to a [`Listener`](crate::Listener), such as `"cache7:4000"`. No launcher is needed.
///
/// The two meet over TCP and prove their [key](Config::key). They then use shared memory if they can, else
/// RDMA, else the same socket. [`Peer::route`] says which, and why.
///
/// ```
/// # #[tokio::main] async fn main() -> telpher::Result<()> {
/// # let listener = telpher::listen("127.0.0.1:0").await?;
/// # let address = listener.address();
/// let server = telpher::connect(address).await?;
/// server.send(0, "hello").await?;
/// server.close().await
/// # }
/// ```
///
/// It makes one attempt. To reconnect, call it again: the new connection shares nothing with the old.
///
/// # Errors
/// [`Error::Connect`] if nobody listens, the key, user or version differs, the listener is full, the two have no
/// transport in common, or [the time](Config::connect_timeout) runs out. [`Error::System`] if the address
/// cannot be resolved, and [`Error::Setting`] for a bad `TELPHER_*` variable.
///
/// # Cancel safety
/// Dropping the future ends the attempt. The listener may see a client that closes at once.
pub async fn connect(address: impl ToSocketAddrs) -> Result<Peer> {
    Config::new().connect(address).await
}

impl Config {
    /// [`init`], with these settings.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// let world = telpher::Config::new().eager_limit(4 << 10).init().await?;
    /// world.close().await
    /// # }
    /// ```
    ///
    /// # Errors
    /// As for [`init`], whose cancel safety it shares.
    pub async fn init(&self) -> Result<Communicator> {
        self.start(None).await
    }

    /// [`launch`], with these settings.
    ///
    /// # Errors
    /// As for [`launch`], whose cancel safety it shares.
    pub async fn launch(&self, ranks: usize) -> Result<Communicator> {
        self.start(Some(ranks)).await
    }

    /// As [`in_process`](crate::in_process), with these settings. The transport setting is ignored.
    ///
    /// # Errors
    /// As [`in_process`](crate::in_process).
    pub fn in_process(&self, ranks: usize) -> Result<Vec<Communicator>> {
        let settings = self.resolve()?;
        let transports = in_process::open(ranks, &settings)?.map(|queues| Box::new(queues) as _);
        let worlds = in_process::start(transports.collect(), &settings)?;
        Ok(worlds.into_iter().map(Communicator::world).collect())
    }

    /// As [`listen`](crate::listen), with these settings.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// let config = telpher::Config::new().key("a long random secret");
    /// let listener = config.listen("127.0.0.1:0").await?;
    ///
    /// assert!(config.connect(listener.address()).await.is_ok());
    /// assert!(telpher::connect(listener.address()).await.is_err());
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As [`listen`](crate::listen), whose cancel safety it shares.
    pub async fn listen(&self, address: impl ToSocketAddrs) -> Result<Listener> {
        let settings = self.resolve()?;
        let (shared, accept_task) = service::listen(address, &settings).await?;
        Ok(Listener { shared, accept_task: accept_task.into(), server: Arc::default() })
    }

    /// As [`connect`](crate::connect), with these settings. [`listen`](Self::listen) has an example.
    ///
    /// # Errors
    /// As [`connect`](crate::connect), whose cancel safety it shares.
    pub async fn connect(&self, address: impl ToSocketAddrs) -> Result<Peer> {
        let settings = self.resolve()?;
        let shared = service::connect(address, &settings).await?;
        Ok(Peer::connected(shared, (LISTENER, 0), None))
    }

    /// Launches `ranks` ranks. Without a number, or in a process that is a rank already, it joins instead.
    fn start(&self, ranks: Option<usize>) -> BoxFuture<'_, Result<Communicator>> {
        Box::pin(async move {
            let Some(ranks) = ranks.filter(|_| !Launcher::started_this_process()) else {
                return join::join(self.resolve()?).await.map(Communicator::world);
            };
            let keeps_going = self.resolve_in(&Environment::of_this_process())?.keeps_going;
            _ = std::io::stdout().flush();
            let status =
                Launcher::this_program()?.ranks(ranks).keep_going(keeps_going).run().await?;
            std::process::exit(status.into())
        })
    }
}
