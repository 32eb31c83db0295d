//! Settings, from a builder and from `TELPHER_*` variables.

#![forbid(unsafe_code)]

mod choice;
pub(crate) mod placement;
#[cfg(test)]
mod tests;
pub(crate) mod variables;

use std::path::PathBuf;
use std::time::Duration;

use telpher_auth::Key;

pub use self::choice::TransportChoice;
use self::variables::Environment;
use crate::network::Network;
use crate::{Result, TransportKind};

/// The most that [`Config::max_connections`] can be.
pub(crate) const MAX_CONNECTION_ID: usize = 1 << 20;

/// How a rank joins its job, or a listener or client connects, and the limits that it keeps to.
///
/// Each setting also has an environment variable, named after its method: `TELPHER_EAGER_LIMIT` for
/// [`eager_limit`](Self::eager_limit). A value set here overrides the variable, which overrides the default. Values are
/// checked when the job starts, and a bad one is an [`Error::Setting`](crate::Error::Setting).
///
/// ```
/// use telpher::{Config, TransportKind};
///
/// let config = Config::new().transport(TransportKind::Shm).eager_limit(4 << 10);
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Config {
    transport: Option<TransportChoice>,
    eager_limit: Option<usize>,
    unexpected_bytes: Option<usize>,
    unexpected_messages: Option<usize>,
    buffered_bytes: Option<usize>,
    recv_vec_limit: Option<usize>,
    queue_depth: Option<usize>,
    network: Option<String>,
    traffic_class: Option<u8>,
    service_level: Option<u8>,
    pinned_budget: Option<usize>,
    link_timeout: Option<Duration>,
    start_timeout: Option<Duration>,
    connect_timeout: Option<Duration>,
    max_connections: Option<usize>,
    max_handshakes: Option<usize>,
    hang_report: Option<Duration>,
    trace: Option<PathBuf>,
    keep_going: Option<bool>,
    keyless: Option<bool>,
    key: Option<Key>,
    named_keys: Vec<(String, Option<Key>)>,
    pub(crate) near_wrap: bool,
    pub(crate) rdma_hooks: Option<telpher_rdma::Hooks>,
}

impl Config {
    /// A configuration that leaves everything to the environment and the defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The transport to use with other ranks. By default it is chosen for each pair.
    ///
    /// This takes a [`TransportKind`], a [`TransportChoice`], or the `Option` of a command-line
    /// flag, whose `None` leaves the choice to the environment. A transport that is named and
    /// cannot be used is an error: there is no fallback.
    pub fn transport(self, transport: impl Into<Option<TransportChoice>>) -> Self {
        Self { transport: transport.into(), ..self }
    }

    /// The longest message that is sent before its receive is known. The default is 64 KiB.
    ///
    /// The limit is lower on a link whose frames are shorter.
    pub fn eager_limit(self, bytes: usize) -> Self {
        Self { eager_limit: Some(bytes), ..self }
    }

    /// The payload that one peer may have waiting here for a receive. The default is 8 MiB.
    ///
    /// Past this limit the peer sends only headers, and keeps each payload until it is asked for.
    pub fn unexpected_bytes(self, bytes: usize) -> Self {
        Self { unexpected_bytes: Some(bytes), ..self }
    }

    /// The messages that one peer may have waiting here for a receive, from 1 to 2³⁰. The default is 262,144.
    ///
    /// Past this limit the peer's sends wait.
    pub fn unexpected_messages(self, messages: usize) -> Self {
        Self { unexpected_messages: Some(messages), ..self }
    }

    /// The memory for the copies that buffered sends leave behind. The default is 256 MiB.
    pub fn buffered_bytes(self, bytes: usize) -> Self {
        Self { buffered_bytes: Some(bytes), ..self }
    }

    /// The longest message that `recv_vec` allocates for. The default is 16 GiB.
    pub fn recv_vec_limit(self, bytes: usize) -> Self {
        Self { recv_vec_limit: Some(bytes), ..self }
    }

    /// The frames in flight on one link, from 4 to 65,536. By default each transport chooses.
    pub fn queue_depth(self, frames: usize) -> Self {
        Self { queue_depth: Some(frames), ..self }
    }

    /// The network that TCP and RDMA use between machines. By default each transport finds a network.
    ///
    /// It is an interface (`eth0`), a subnet (`10.1.0.0/16`) or a local address, or several with commas
    /// between them, the best first.
    pub fn network(self, network: impl Into<String>) -> Self {
        Self { network: Some(network.into()), ..self }
    }

    /// The traffic class of RDMA packets, which selects a RoCE fabric's lossless queue. By default the system chooses.
    ///
    /// It is the whole byte of the IP header, and so four times the DSCP: 104 for DSCP 26.
    pub fn traffic_class(self, class: u8) -> Self {
        Self { traffic_class: Some(class), ..self }
    }

    /// The InfiniBand service level of RDMA packets, from 0 to 15. By default the subnet manager chooses.
    pub fn service_level(self, level: u8) -> Self {
        Self { service_level: Some(level), ..self }
    }

    /// The memory that RDMA links may pin for their slots and queues, at least 64 KiB. By default it follows from the
    /// locked-memory limit.
    ///
    /// A rank has this much, and so do a process's connections together. Windows, buffers and arenas do not count.
    pub fn pinned_budget(self, bytes: usize) -> Self {
        Self { pinned_budget: Some(bytes), ..self }
    }

    /// How long a peer's machine may leave a link unanswered, from 2 seconds to 12 hours. The default is 30 seconds.
    ///
    /// A peer that is computing or paused does not time out, since its kernel or RDMA device answers. This is also how
    /// long a dropped connection waits for a peer that receives nothing.
    pub fn link_timeout(self, timeout: Duration) -> Self {
        Self { link_timeout: Some(timeout), ..self }
    }

    /// How long to wait for the other ranks to arrive and connect, from 1 ms to 30 days. The default is 5 minutes.
    pub fn start_timeout(self, timeout: Duration) -> Self {
        Self { start_timeout: Some(timeout), ..self }
    }

    /// How long a connection to a listener may take to be made, from 1 ms to 30 days. The default is
    /// 30 seconds. Each side applies its own limit.
    pub fn connect_timeout(self, timeout: Duration) -> Self {
        Self { connect_timeout: Some(timeout), ..self }
    }

    /// The connections that a listener has at once, from 1 to 2²⁰. The default is 16,384.
    ///
    /// A connection that has ended counts until its handles have been dropped. If nobody has accepted it, its messages
    /// are kept until they are received, or until a new client needs its slot.
    pub fn max_connections(self, connections: usize) -> Self {
        Self { max_connections: Some(connections), ..self }
    }

    /// The handshakes that a listener runs at once, from 1 to 2²⁰. The default is 256.
    ///
    /// Further clients wait in the kernel's queue. While they do, a handshake that takes over a second is dropped.
    pub fn max_handshakes(self, handshakes: usize) -> Self {
        Self { max_handshakes: Some(handshakes), ..self }
    }

    /// Gives the [hang report](crate::Communicator::hang_report) as a warning, once for each operation
    /// that has waited this long, from 1 ms to 30 days. With zero, and by default, there is none.
    pub fn hang_report(self, after: Duration) -> Self {
        Self { hang_report: Some(after), ..self }
    }

    /// Writes a timeline of all ranks to this file, in the Chrome trace format that Perfetto opens. By default there is
    /// none.
    ///
    /// It shows operations, waits, messages and [phases](crate::Communicator::phase), and `telpher profile` sums it up.
    /// The ranks append to the file as they run, so a job that hangs or is killed leaves one too. Listeners and clients
    /// ignore this setting.
    pub fn trace(self, file: impl Into<PathBuf>) -> Self {
        Self { trace: Some(file.into()), ..self }
    }

    /// Has [`launch`](Self::launch) leave the other ranks running when one fails, so that they can
    /// [recover](crate::Communicator::shrink). By default a failure ends the job.
    ///
    /// It is [`Launcher::keep_going`](crate::Launcher::keep_going). Other launchers have options of their own.
    pub fn keep_going(self, keep_going: bool) -> Self {
        Self { keep_going: Some(keep_going), ..self }
    }

    /// Lets a listener that has no [key](Self::key) accept connections from anyone who can reach it. By default such a
    /// listener must be on loopback, and accepts only its own user.
    pub fn keyless(self, keyless: bool) -> Self {
        Self { keyless: Some(keyless), ..self }
    }

    /// The secret that every rank, or a listener and each client, proves that it holds. It is never sent. By default
    /// there is none, which suffices under a launcher that passes a key on, and on one machine.
    ///
    /// It can be any text, but should be long and random: whoever records a handshake can try guesses against it.
    /// Spaces around it do not count, and an empty one is none. The ranks of Telpher's own
    /// [`Launcher`](crate::Launcher) prove a key that the launcher makes, and use this key only for connections.
    pub fn key(self, secret: &str) -> Self {
        Self { key: key_of(secret), ..self }
    }

    /// A further [key](Self::key) that a listener accepts from its start, as [`Listener::add_key`](crate::Listener::add_key)
    /// adds one later. Clients and ranks ignore it, and it has no variable.
    pub fn accept_key(mut self, name: &str, secret: &str) -> Self {
        self.named_keys.push((name.to_owned(), key_of(secret)));
        self
    }

    /// Each setting's variable, and the value that a job would use.
    ///
    /// ```
    /// let settings = telpher::Config::new().eager_limit(4096).describe()?;
    /// assert!(settings.contains(&("TELPHER_EAGER_LIMIT".into(), "4 KiB".into())));
    /// # Ok::<(), telpher::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::Setting`](crate::Error::Setting) for a bad value.
    pub fn describe(&self) -> Result<Vec<(String, String)>> {
        Ok(self.resolve()?.description)
    }

    /// Combines the builder's values, the environment and the defaults, and checks the result.
    pub(crate) fn resolve(&self) -> Result<Settings> {
        let environment = Environment::of_this_process();
        environment.warn_of_unknown_names();
        self.resolve_in(&environment)
    }

    /// As [`resolve`](Self::resolve), in the given environment and without warnings.
    pub(crate) fn resolve_in(&self, env: &Environment) -> Result<Settings> {
        use variables::*;

        let mut read = Reader { env, description: Vec::new() };
        let seconds = Duration::from_secs;
        Ok(Settings {
            transport: read.optional(TRANSPORT, self.transport)?.and_then(TransportChoice::only),
            eager_limit: read.or(EAGER_LIMIT, self.eager_limit, 64 << 10)?,
            unexpected_bytes: read.or(UNEXPECTED_BYTES, self.unexpected_bytes, 8 << 20)?,
            unexpected_messages: read.or(UNEXPECTED_MESSAGES, self.unexpected_messages, 1 << 18)?,
            buffered_bytes: read.or(BUFFERED_BYTES, self.buffered_bytes, 256 << 20)?,
            recv_vec_limit: read.or(RECV_VEC_LIMIT, self.recv_vec_limit, 16 << 30)?,
            queue_depth: read.optional(QUEUE_DEPTH, self.queue_depth)?,
            network: read
                .optional(NETWORK, self.network.clone())?
                .and_then(|text| Network::parse(&text))
                .unwrap_or_default(),
            traffic_class: read.optional(TRAFFIC_CLASS, self.traffic_class)?,
            service_level: read.optional(SERVICE_LEVEL, self.service_level)?,
            pinned_budget: read.optional(PINNED_BUDGET, self.pinned_budget)?,
            link_timeout: read.or(LINK_TIMEOUT, self.link_timeout, seconds(30))?,
            start_timeout: read.or(START_TIMEOUT, self.start_timeout, seconds(300))?,
            connect_timeout: read.or(CONNECT_TIMEOUT, self.connect_timeout, seconds(30))?,
            max_connections: read.or(MAX_CONNECTIONS, self.max_connections, 1 << 14)?,
            max_handshakes: read.or(MAX_HANDSHAKES, self.max_handshakes, 256)?,
            hang_report: read.optional(HANG_REPORT, self.hang_report)?.filter(|t| !t.is_zero()),
            trace: read
                .optional(TRACE, self.trace.clone())?
                .filter(|it| !it.as_os_str().is_empty()),
            keeps_going: read.or(KEEP_GOING, self.keep_going, false)?,
            is_keyless: read.or(KEYLESS, self.keyless, false)?,
            description: read.description,
            key: self.key.or(env.key()?),
            named_keys: self.named_keys.clone(),
            host_cpus: Vec::new(),
            near_wrap: self.near_wrap,
            rdma_hooks: self.rdma_hooks.clone().unwrap_or_default(),
        })
    }
}

/// The key that a secret stands for, unless that is empty.
pub(crate) fn key_of(secret: &str) -> Option<Key> {
    Some(secret.trim())
        .filter(|secret| !secret.is_empty())
        .map(|secret| Key::from_passphrase(secret.as_bytes()))
}

/// The checked settings of one endpoint. The methods of [`Config`] document them.
#[derive(Clone, Debug)]
pub(crate) struct Settings {
    /// The only transport to use with other ranks. `None` chooses for each pair.
    pub transport: Option<TransportKind>,
    pub eager_limit: usize,
    pub unexpected_bytes: usize,
    pub unexpected_messages: usize,
    pub buffered_bytes: usize,
    pub recv_vec_limit: usize,
    /// `None` leaves it to the transport.
    pub queue_depth: Option<usize>,
    pub network: Network,
    pub traffic_class: Option<u8>,
    pub service_level: Option<u8>,
    pub pinned_budget: Option<usize>,
    pub link_timeout: Duration,
    pub start_timeout: Duration,
    pub connect_timeout: Duration,
    pub max_connections: usize,
    pub max_handshakes: usize,
    pub hang_report: Option<Duration>,
    pub trace: Option<PathBuf>,
    pub keeps_going: bool,
    pub is_keyless: bool,
    /// The variable of each setting above, and the value as that variable would give it.
    pub description: Vec<(String, String)>,
    /// The key that a rank proves at start-up. The key of the job's links is derived from it.
    pub key: Option<Key>,
    /// The further keys of a listener. One whose secret is empty is `None`.
    pub named_keys: Vec<(String, Option<Key>)>,
    /// The CPUs that each rank of this machine may run on, in order, as far as this rank. They determine its RDMA port.
    pub host_cpus: Vec<Vec<u16>>,
    /// Starts every counter that can wrap just short of wrapping. Only tests set it.
    pub near_wrap: bool,
    /// Hooks in front of the RDMA device. Only tests set any.
    pub rdma_hooks: telpher_rdma::Hooks,
}

impl Default for Settings {
    fn default() -> Self {
        Config::new().resolve_in(&Environment::default()).expect("the defaults are valid")
    }
}
