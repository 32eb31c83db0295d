//! The one error type of the API.

#![forbid(unsafe_code)]

use std::net::SocketAddr;
use std::sync::Arc;
use std::{fmt, io};

use rustix::io::Errno;
use telpher_datatype::Signature;

use crate::{Status, TransportKind};

/// A `Result` whose error is Telpher's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an operation failed.
///
/// An error about another rank gives its [world rank](crate::Peer::world_rank), whichever communicator it comes from.
/// An error that repeats an argument, or has a [`Status`], gives the rank in that communicator. On a connection, the
/// peer's [number](crate::Peer::rank) stands for its rank.
///
/// `Debug` prints what `Display` does, since that is what a `main` that returns it shows. Its layout and
/// discriminants are not part of the API.
#[derive(Clone, thiserror::Error)]
#[non_exhaustive]
// Results are copied whole. With a one-byte discriminant those copies are unaligned, which stalls the next load.
#[repr(u64)]
pub enum Error {
    /// A message is longer than the buffer that it was to be received into. The message is
    /// consumed, the buffer is untouched, and the sender completes.
    #[error("{message} does not fit a buffer of {capacity} bytes")]
    #[non_exhaustive]
    Truncated {
        /// The message, with its true length.
        message: Status,
        /// The buffer's length in bytes.
        capacity: usize,
    },

    /// A message is longer than `recv_vec` allocates for. It is consumed.
    #[error("{message} is above the limit of {limit} bytes (raise TELPHER_RECV_VEC_LIMIT)")]
    #[non_exhaustive]
    TooLong {
        /// The message, with its true length.
        message: Status,
        /// The limit in bytes.
        limit: usize,
    },

    /// A message holds other elements than its receive expects, or ends inside one of the buffer's values. The
    /// message is consumed, the buffer is untouched, and the sender completes.
    #[error("{message} {}", mismatch(message.signature(), *expected))]
    #[non_exhaustive]
    TypeMismatch {
        /// The message.
        message: Status,
        /// The elements of the receive's buffer.
        expected: Signature,
    },

    /// A peer has died, cannot be reached, or has broken the protocol.
    #[error("{} is lost: {cause}", name(*rank, *address))]
    #[non_exhaustive]
    PeerLost {
        /// The peer.
        rank: usize,
        /// The peer's address, if it is the other side of a connection.
        address: Option<SocketAddr>,
        /// How the failure was detected.
        cause: String,
    },

    /// A peer has closed, and everything that it sent for this operation has been received.
    #[error("{} has closed{hint}", name(*rank, *address))]
    #[non_exhaustive]
    PeerClosed {
        /// The peer.
        rank: usize,
        /// The peer's address, if it is the other side of a connection whose record still exists.
        address: Option<SocketAddr>,
        #[doc(hidden)]
        hint: String,
    },

    /// A receive from any rank would wait for ever, since every other rank has closed or is lost.
    #[error("no message can come: every other rank has closed or is lost")]
    NoPeers,

    /// This rank, listener or connection has been closed on this side.
    #[error("this side has closed")]
    Closed,

    /// The tokio runtime on which this rank, listener or connection was made has shut down, which closed it.
    #[error("this side has closed: the tokio runtime that it was started on has shut down")]
    RuntimeShutDown,

    /// Buffered sends that had completed were never received, or a batch that was dropped unfinished
    /// was not confirmed.
    #[error("{count} buffered message(s) or batch(es) were not delivered: {cause}")]
    #[non_exhaustive]
    Undelivered {
        /// The number of messages and batches.
        count: usize,
        /// Why the first of them was not delivered.
        cause: Box<Error>,
    },

    /// [`Peer::try_send`](crate::Peer::try_send) would have had to wait. Nothing was sent.
    #[error("the message cannot be sent without waiting: it is too long, or the peer is behind")]
    WouldBlock,

    /// [`wait`](crate::blocking::Wait::wait) was called where blocking could hang the program. Nothing was started.
    #[error("`wait` cannot block {place}")]
    #[non_exhaustive]
    CannotBlock {
        /// Where it was called, and what to do instead.
        place: &'static str,
    },

    /// The send of a claimed message was dropped before the message had been received.
    #[error("rank {rank} dropped its send of the claimed message")]
    #[non_exhaustive]
    Withdrawn {
        /// The sender.
        rank: usize,
    },

    /// A long or synchronous message went to a rank that has dropped the communicator.
    #[error("rank {rank} has dropped the communicator, and will not receive the message")]
    #[non_exhaustive]
    CommunicatorDropped {
        /// The receiver.
        rank: usize,
    },

    /// The communicator has been [revoked](crate::Communicator::revoke).
    #[error("rank {rank} has revoked the communicator")]
    #[non_exhaustive]
    Revoked {
        /// A rank that has revoked it.
        rank: usize,
    },

    /// A receive was dropped midway, and the packer cannot produce the message a second time.
    #[error("rank {rank} dropped its receive midway, and the packer cannot start again")]
    #[non_exhaustive]
    CannotReplay {
        /// The receiver.
        rank: usize,
    },

    /// A user's packer failed. Its message does not arrive.
    #[error("the packer failed: {cause}")]
    #[non_exhaustive]
    Packer {
        /// The packer's error.
        cause: Arc<io::Error>,
    },

    /// There is no such rank.
    #[error("there is no rank {rank} among {size}")]
    #[non_exhaustive]
    NoSuchRank {
        /// The rank that was asked for.
        rank: usize,
        /// The number of ranks.
        size: usize,
    },

    /// A request set was given a peer of another communicator, listener or client.
    #[error("the peer does not come from the communicator or listener that made this request set")]
    ForeignPeer,

    /// [`Peer::close`](crate::Peer::close) was called on a rank of a job.
    #[error("a rank of a job cannot be closed by itself: close the communicator")]
    NotAConnection,

    /// A connection could not be made.
    #[error("cannot connect to {address}: {cause}")]
    #[non_exhaustive]
    Connect {
        /// The listener's address.
        address: SocketAddr,
        /// The reason, and what to do about it.
        cause: String,
        /// The kind of failure, such as `ConnectionRefused` or `TimedOut`. A wrong key or user is `PermissionDenied`,
        /// another protocol `InvalidData`, and a full listener `QuotaExceeded`.
        kind: io::ErrorKind,
    },

    /// A [call](crate::rpc) has no reply. [`may_retry`](Self::may_retry) says whether it is safe to make it again.
    #[error("the call `{method}` failed: {cause}")]
    #[non_exhaustive]
    Call {
        /// The name of its method.
        method: &'static str,
        /// Why it failed.
        kind: CallFailure,
        /// The same in words. For a handler's error, it is that error's message.
        cause: String,
    },

    /// A region's handle is stale, forged or another peer's, or does not allow the access. Nothing outside the region
    /// was touched, and the connection stays usable.
    #[error("cannot reach the region of peer {rank}: {cause}")]
    #[non_exhaustive]
    Region {
        /// The region's owner.
        rank: usize,
        /// Why the access was refused.
        cause: &'static str,
    },

    /// A value could not be serialised, or a message does not hold one of the type that was asked for.
    /// Such a message is consumed.
    #[cfg(feature = "serde")]
    #[error("cannot {}: {cause}", message.map_or("serialise the value".into(), |m| format!("deserialise {m}")))]
    #[non_exhaustive]
    Serde {
        /// The message, if one was received.
        message: Option<Status>,
        /// Serde's error message.
        cause: String,
    },

    /// An access does not lie within a window. Nothing was sent.
    #[error(
        "an access of length {count} at offset {at} is out of bounds: the window or region of peer {rank} \
         has length {len}"
    )]
    #[non_exhaustive]
    OutOfBounds {
        /// The window's owner.
        rank: usize,
        /// The offset, in elements.
        at: usize,
        /// The length of the access, or the span of its layout, in elements.
        count: usize,
        /// The length of the window, in elements.
        len: usize,
    },

    /// The data of an access is not made of the window's elements. Nothing was sent.
    #[error(
        "a window of {expected} cannot take this data ({found}, {len} bytes): it needs whole values of \
         its own type (a window of bytes has a `view` for each other type)"
    )]
    #[non_exhaustive]
    WindowType {
        /// The data's elements.
        found: Signature,
        /// The data's length in bytes.
        len: usize,
        /// The window's elements.
        expected: Signature,
    },

    /// An accumulate or atomic, or a view of a window, does not lie on whole elements. Nothing was sent.
    #[error(
        "the access is misaligned: its offsets and lengths must be multiples of {alignment} bytes"
    )]
    #[non_exhaustive]
    Misaligned {
        /// The required alignment, in bytes.
        alignment: usize,
    },

    /// A window cannot be lent, since a rank has more than one handle on it.
    #[error("cannot lend or freeze the window: rank {rank} still has a clone, view or batch of it")]
    #[non_exhaustive]
    WindowInUse {
        /// The lowest such rank.
        rank: usize,
    },

    /// A `lend` of the window was dropped or failed midway, so the window takes no more accesses.
    #[error("the window was lent and never returned, so it takes no more accesses")]
    WindowLent,

    /// A batch's results were read with a ticket from another batch.
    #[error("the ticket does not come from the batch that fetched these values")]
    ForeignTicket,

    /// A rank left a collective or a halo exchange midway, or dropped its communicator or plan. No later collective on
    /// that communicator, or exchange on that plan, can succeed.
    #[error(
        "rank {rank} failed or panicked in a collective or halo exchange, or dropped one midway, or dropped the \
         communicator or plan, so no later one can succeed (that rank's own error says which)"
    )]
    #[non_exhaustive]
    CollectiveAbandoned {
        /// The rank.
        rank: usize,
    },

    /// Another rank failed in a collective, or called it with arguments that disagree.
    #[error("the collective failed because rank {rank} {cause}")]
    #[non_exhaustive]
    Collective {
        /// The other rank.
        rank: usize,
        /// What it did.
        cause: String,
    },

    /// The arguments of a collective are inconsistent.
    #[error("`{collective}` cannot take these arguments: {cause}")]
    #[non_exhaustive]
    Arguments {
        /// The collective.
        collective: &'static str,
        /// What is wrong with them.
        cause: String,
    },

    /// A layout is invalid, or does not fit its buffer.
    #[error(transparent)]
    Datatype(#[from] telpher_datatype::Error),

    /// A setting has a value that cannot be used.
    #[error("{name} cannot be `{value}`: {expected}")]
    #[non_exhaustive]
    Setting {
        /// The setting's environment variable, or a description if it has none.
        name: &'static str,
        /// The value that it was given.
        value: String,
        /// What it should be.
        expected: String,
    },

    /// A transport that is needed cannot be used.
    #[error("the {transport} transport is unusable: {cause}")]
    #[non_exhaustive]
    Transport {
        /// The transport.
        transport: TransportKind,
        /// Why, and what to do about it.
        cause: String,
    },

    /// The job could not be started or joined.
    #[error("cannot start the job: {cause}")]
    #[non_exhaustive]
    Startup {
        /// Why, and what to do about it.
        cause: String,
    },

    /// A system call failed.
    #[error("cannot {action}: {cause}{}", remedy(cause))]
    #[non_exhaustive]
    System {
        /// What Telpher tried to do.
        action: String,
        /// The operating system's error.
        cause: Arc<io::Error>,
    },
}

/// Why a call has failed, in [`Error::Call`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub enum CallFailure {
    /// The server runs as many calls as it allows, or its handler has [refused](crate::rpc::Busy) this one without acting
    /// on it.
    Busy,
    /// The server is shutting down. The handler did not run.
    ShuttingDown,
    /// No server could be reached before the call's deadline or the connect time-out. The handler did not run.
    Unreachable,
    /// The server has refused this client's key, user or version. The handler did not run.
    Rejected,
    /// The connection ended after the call had been sent. The handler may have run.
    Disconnected,
    /// The call's deadline, or the server's own time-out, has passed. The handler may have run.
    DeadlineExceeded,
    /// The handler returned an error.
    Handler,
    /// The handler panicked.
    Panicked,
    /// The server has no route for the method.
    UnknownMethod,
    /// The request or the reply could not be serialised, or is not of the type that the other side expects.
    Malformed,
    /// The request or the reply is above a limit.
    TooLong,
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Error {
    /// Whether this is the error of a call whose handler certainly did not run, and which may succeed later.
    pub fn may_retry(&self) -> bool {
        use CallFailure::{Busy, ShuttingDown, Unreachable};
        matches!(self, Self::Call { kind: Busy | ShuttingDown | Unreachable, .. })
    }

    pub(crate) fn system(action: impl Into<String>, cause: impl Into<io::Error>) -> Self {
        Self::System { action: action.into(), cause: Arc::new(cause.into()) }
    }

    pub(crate) fn out_of_memory(action: String) -> Self {
        Self::system(action, io::ErrorKind::OutOfMemory)
    }

    pub(crate) fn startup(cause: impl Into<String>) -> Self {
        Self::Startup { cause: cause.into() }
    }

    /// `allowed` completes the sentence "it must be".
    pub(crate) fn setting(name: &'static str, value: impl ToString, allowed: &str) -> Self {
        Self::Setting { name, value: value.to_string(), expected: format!("it must be {allowed}") }
    }

    pub(crate) fn undelivered((count, cause): (usize, Self)) -> Self {
        Self::Undelivered { count, cause: Box::new(cause) }
    }
}

/// Wraps the error under the closest [`io::ErrorKind`], for code that returns `io::Result`.
impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match &error {
            Error::PeerLost { .. } => io::ErrorKind::ConnectionReset,
            Error::PeerClosed { .. } => io::ErrorKind::BrokenPipe,
            Error::Closed | Error::RuntimeShutDown => io::ErrorKind::NotConnected,
            Error::Call { kind: CallFailure::DeadlineExceeded, .. } => io::ErrorKind::TimedOut,
            Error::WouldBlock => io::ErrorKind::WouldBlock,
            Error::Connect { kind, .. } => *kind,
            Error::System { cause, .. } | Error::Packer { cause } => cause.kind(),
            _ => io::ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}

/// How error messages and warnings refer to a peer.
pub(crate) fn name(rank: usize, address: Option<SocketAddr>) -> String {
    address.map_or_else(|| format!("rank {rank}"), |address| format!("peer {rank} at {address}"))
}

fn mismatch(sent: Signature, expected: Signature) -> String {
    if sent.agrees(expected) {
        format!("ends inside one of the values ({expected}) that it was to be received as")
    } else {
        format!("holds {sent}, and cannot be received as {expected}")
    }
}

fn remedy(cause: &io::Error) -> &'static str {
    let is_out_of_descriptors = Errno::from_io_error(cause) == Some(Errno::MFILE);
    if is_out_of_descriptors { " (raise the limit with `ulimit -n`)" } else { "" }
}
