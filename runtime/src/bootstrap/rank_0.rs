//! Rank 0 as the host of its job's meeting.
//!
//! The host has a thread of its own, so that it answers whatever the program's runtime is doing,
//! and between one `init` and the next. The thread ends when any rank leaves.

#![forbid(unsafe_code)]

use std::io;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use telpher_auth::Key;

use super::door;
use super::guest::Guest;
use super::host::{Host, MOST_HANDSHAKES};
use crate::config::place::Place;
use crate::descriptors::make_room_for;
use crate::peer::PeerId;
use crate::transport::Identity;
use crate::{Error, Result};

/// Starts a meeting that has no door yet, and takes rank 0's seat at it.
pub(super) fn host(
    &Place { ranks, ref job, .. }: &Place,
    key: Option<Key>,
    patience: Duration,
) -> Result<(Arc<Host>, Guest)> {
    make_room_for(u64::from(ranks) + MOST_HANDSHAKES as u64);
    let host = Arc::new(Host::for_rank_0(ranks, key, job.clone()));
    let line = start(host.clone()).map_err(|cause| Error::system("host the meeting", cause))?;
    let identity = Identity { me: PeerId(0), ranks, key: host.job_key().into() };
    Ok((host, Guest { line, identity, host: "the meeting's thread", patience }))
}

fn start(host: Arc<Host>) -> io::Result<door::Line> {
    let seat = host.table.seat(0).map_err(io::Error::other)?;
    let (ours, theirs) = UnixStream::pair()?;
    ours.set_nonblocking(true)?;
    theirs.set_nonblocking(true)?;
    // A thread that fails hangs up, which rank 0 reports.
    let serve = move || {
        tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
            let line = door::adopt(theirs.into())?;
            tokio::select! {
                never = host.serve() => match never {},
                () = host.attend(line, seat) => io::Result::Ok(()),
            }
        })
    };
    std::thread::Builder::new().name("telpher-meeting".into()).spawn(serve)?;
    door::adopt(ours.into())
}
