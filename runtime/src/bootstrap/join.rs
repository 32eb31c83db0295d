//! The calls with which a program becomes a rank.

#![forbid(unsafe_code)]

use std::io::Write;
use std::sync::{Mutex, PoisonError};

use futures::future::BoxFuture;
use telpher_auth::Key;

use super::door::Address;
use super::guest::{Guest, Invitation, Paused};
use super::{by_address, local, mesh, pmi};
use crate::config::Settings;
use crate::config::place::{Place, Way};
use crate::config::variables::{Environment, LAUNCHER, LAUNCHER_KEY, MEETING};
use crate::descriptors;
use crate::peer::PeerId;
use crate::{Communicator, Config, Error, Launcher, Result};

/// Joins the job that a launcher started this process in. Alone, it gives a world of one.
///
/// The launcher can be `telpher run`, `srun --mpi=pmi2`, MPICH's `mpiexec`, or anything that sets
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

    /// Launches so many `ranks`, or joins if there is no number or this process is a rank already.
    fn start(&self, ranks: Option<usize>) -> BoxFuture<'_, Result<Communicator>> {
        Box::pin(async move {
            match ranks {
                Some(ranks) if !Launcher::started_this_process() => self.run_ranks(ranks).await,
                _ => self.join().await,
            }
        })
    }

    async fn join(&self) -> Result<Communicator> {
        let settings = self.resolve()?;
        let environment = Environment::of_this_process();
        let Some(place @ Place { way: Some(way), .. }) = &Place::read(&environment)? else {
            return mesh::connect(&mut local::meetings(1)[0], settings).await;
        };
        let mut guest = match Seat::InUse.swap() {
            Seat::Untaken => {
                descriptors::make_room_for(descriptors::for_job(place.ranks));
                take_seat(place, way, &environment, &settings).await?
            }
            Seat::Kept(guest) => guest.resume(settings.start_timeout)?,
            Seat::InUse => {
                let cause = "an earlier `init` in this process has failed, or is still running";
                return Err(Error::Startup { cause: cause.into() });
            }
        };
        let world = match mesh::connect(&mut guest, settings).await {
            Ok(world) => world,
            Err(error) => return Err(guest.explain(error).await),
        };
        Seat::Kept(guest.pause()?).swap();
        if matches!(way, Way::Launcher(_)) {
            world.report_departures(Seat::tell_of_departure);
        }
        Ok(world)
    }

    /// Becomes the launcher, and returns only an error.
    async fn run_ranks(&self, ranks: usize) -> Result<Communicator> {
        self.resolve_in(&Environment::of_this_process())?;
        let _ = std::io::stdout().flush();
        let status = Launcher::this_program()?.ranks(ranks).run().await?;
        std::process::exit(status.into())
    }
}

async fn take_seat(
    place: &Place,
    way: &Way,
    environment: &Environment,
    settings: &Settings,
) -> Result<Guest> {
    match way {
        Way::Launcher(socket) => meet_launcher(place, socket, environment, settings).await,
        &Way::Pmi(descriptor) => pmi::meet(place, descriptor, settings).await,
        // Ranks of one machine that are given both may be in network namespaces of their own.
        Way::Address { address, is_one_machine: true, .. }
            if !(environment.has(MEETING) && settings.key.is_some()) =>
        {
            by_address::meet_here(place, address, settings).await
        }
        Way::Address { address, is_taken, .. } => {
            by_address::meet(place, (address, *is_taken), settings).await
        }
    }
}

async fn meet_launcher(
    &Place { rank, ranks, .. }: &Place,
    socket: &str,
    environment: &Environment,
    settings: &Settings,
) -> Result<Guest> {
    let cause = format!("{LAUNCHER_KEY} does not hold the key that the launcher put there");
    let passphrase = environment.get(LAUNCHER_KEY).ok_or(Error::Startup { cause })?;
    let invitation = Invitation {
        rank,
        ranks,
        key: Some(Key::from_passphrase(passphrase.as_bytes())),
        job: String::new(),
        addresses: vec![Address::Local(socket.into())],
        host: "the launcher",
        patience: settings.start_timeout,
    };
    invitation.accept_if_open().await.map_err(|cause| Error::Startup {
        cause: format!(
            "the launcher that {LAUNCHER} names cannot be reached: {cause} (has it ended, or is \
             this process in another network namespace?)"
        ),
    })?
}

/// This process's seat at its job's meeting. The host gives it out once, so that a rank's
/// child process cannot pass for the rank, and it is kept for the next `init`.
enum Seat {
    Untaken,
    InUse,
    Kept(Paused),
}

static SEAT: Mutex<Seat> = Mutex::new(Seat::Untaken);

impl Seat {
    /// Makes this the process's seat, and returns the one that it had.
    fn swap(self) -> Self {
        std::mem::replace(&mut SEAT.lock().unwrap_or_else(PoisonError::into_inner), self)
    }

    fn tell_of_departure(peer: PeerId) {
        if let Self::Kept(guest) = &mut *SEAT.lock().unwrap_or_else(PoisonError::into_inner) {
            guest.tell_of_departure(peer.0);
        }
    }
}
