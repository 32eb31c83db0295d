//! The meeting's server, when rank 0 runs it.
//!
//! The server has a thread of its own, so that it answers whatever the program's runtime is doing, and between one
//! `init` and the next. The thread ends when any rank leaves.

#![forbid(unsafe_code)]

use std::io;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use telpher_auth::Key;

use super::client::MeetingClient;
use super::server::{HANDSHAKE_LIMITS, MeetingServer};
use super::socket;
use crate::config::placement::Placement;
use crate::descriptors::make_room_for;
use crate::peer::PeerId;
use crate::transport::Identity;
use crate::{Error, Result};

/// Starts a server that does not listen yet, and joins it as rank 0.
pub(super) fn serve(
    &Placement { ranks, ref job, .. }: &Placement,
    key: Option<Key>,
    time_limit: Duration,
) -> Result<(Arc<MeetingServer>, MeetingClient)> {
    make_room_for(u64::from(ranks) + HANDSHAKE_LIMITS.capacity as u64);
    let server = Arc::new(MeetingServer::for_rank_0(ranks, key, job.clone()));
    let socket = start(server.clone())
        .map_err(|cause| Error::system("start the meeting's server", cause))?;
    let identity = Identity { me: PeerId(0), ranks, key: server.job_key().into() };
    let client = MeetingClient { socket, identity, server: "the meeting's thread", time_limit };
    Ok((server, client))
}

fn start(server: Arc<MeetingServer>) -> io::Result<socket::Socket> {
    let slot = server.table.claim(0).map_err(io::Error::other)?;
    let (ours, theirs) = UnixStream::pair()?;
    ours.set_nonblocking(true)?;
    theirs.set_nonblocking(true)?;
    // A thread that fails hangs up, which rank 0 reports.
    let serve = move || {
        tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
            let socket = socket::adopt(theirs.into())?;
            tokio::select! {
                never = server.serve() => match never {},
                () = server.serve_client(socket, slot) => io::Result::Ok(()),
            }
        })
    };
    std::thread::Builder::new().name("telpher-meeting".into()).spawn(serve)?;
    socket::adopt(ours.into())
}
