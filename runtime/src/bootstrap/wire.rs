//! The messages between the bootstrap server and its clients.
//!
//! After both sides have proved the key, the client sends a [`Join`], whose reply holds the job's salt. It then sends
//! any number of [`MeetingRequest`]s. When the meeting fails, rank 0 replies to the next request without waiting for
//! it, and hangs up.

use std::io;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use telpher_auth::{Key, Parameters, codec};
use tokio::io::AsyncRead;

use super::stream::{self, key_or_public};

/// The version of these messages, and of what ranks exchange through them.
pub(super) const VERSION: u16 = 5;

/// The longest message, or the longest for each rank in the reply to an exchange. A rank contributes a few addresses
/// and its list of cores.
pub(super) const MAX_LEN: usize = 1 << 20;

/// The error says why the server refuses, or why the meeting has failed.
pub(super) type MeetingReply<T> = Result<T, String>;

/// Every rank's contribution, in rank order.
pub(crate) type Gathered = MeetingReply<Vec<Vec<u8>>>;

/// The job that the client believes it belongs to.
#[derive(Serialize, Deserialize)]
pub(super) struct Join {
    pub ranks: u32,
    pub job: String,
}

/// Times are in nanoseconds.
#[derive(Serialize, Deserialize)]
pub(super) enum MeetingRequest {
    /// Asks for every rank's contribution.
    Exchange { timeout: u64, data: Vec<u8> },
    /// Asks for the cause of a failure that the client expects. If none comes in time, the reply has no contributions.
    AwaitFailure { timeout: u64 },
    /// Tells the launcher that the client saw `rank` leave, at this time of the monotonic clock. It gets no reply.
    Departure { rank: u32, at: u64 },
    /// Tells the launcher that the client goes on without these ranks. It gets no reply.
    Shrunk { without: Vec<u32> },
}

/// The encoded [`MeetingReply`] to an exchange. Every client gets the same bytes, so they are encoded once.
pub(super) fn encode_gathered(contributions: &[Vec<u8>]) -> Arc<[u8]> {
    codec::frame(&MeetingReply::Ok(contributions)).into()
}

/// Reads the reply to a request, which should hold `count` contributions.
pub(crate) async fn receive_gathered(
    from: &mut (impl AsyncRead + Unpin),
    count: usize,
) -> io::Result<Gathered> {
    match stream::receive::<Gathered>(from, (count + 1) * MAX_LEN).await? {
        Ok(contributions) if contributions.len() != count => Err(codec::Malformed.into()),
        reply => Ok(reply),
    }
}

/// The server's name in a handshake. It depends on the job's name, so that a client can tell another job's server from
/// its own job's with another key. The job's whole name is compared afterwards.
pub(super) fn server_name(job: &str) -> u32 {
    u128::from_le_bytes(key_or_public(None).mac(&[job.as_bytes()])) as u32
}

pub(super) fn parameters(key: Option<Key>, me: u32) -> Parameters {
    Parameters { key: key_or_public(key), version: VERSION, purpose: *b"meet", me }
}

/// Why a side that belongs to the job named `ours` refuses the other side.
pub(super) fn another_job(ours: &str) -> String {
    let ours = if ours.is_empty() { "no name" } else { ours };
    format!("it belongs to another job (this one has {ours}; give each job a port of its own)")
}
