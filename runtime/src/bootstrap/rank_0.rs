//! The bootstrap server, when rank 0 runs it.
//!
//! The server has a thread of its own, so that it answers whatever the program's runtime is doing, and between one
//! `init` and the next. The thread ends when any rank leaves.

use std::io;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use super::client::{JoinOptions, MeetingClient};
use super::server::{HANDSHAKE_LIMITS, MeetingServer};
use super::socket::{self, ListenSocket};
use crate::descriptors::make_room_for;
use crate::{Error, Result};

/// Starts a server on `listeners`, and joins it as rank 0.
pub(super) fn serve(
    options: JoinOptions,
    listeners: impl IntoIterator<Item = ListenSocket>,
) -> Result<(Arc<MeetingServer>, MeetingClient)> {
    make_room_for(u64::from(options.ranks) + HANDSHAKE_LIMITS.capacity as u64);
    let server = Arc::new(MeetingServer::for_rank_0(options.ranks, options.key, &options.job));
    let socket = start(server.clone())
        .map_err(|cause| Error::system("start the bootstrap server", cause))?;
    listeners.into_iter().for_each(|listener| server.open(listener));
    let options = JoinOptions { server: "the bootstrap server's thread", ..options };
    let client = options.client(socket, &server.salt);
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
