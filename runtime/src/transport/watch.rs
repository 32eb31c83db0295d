//! Waiting in tokio for a transport's descriptor.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::task::{Context, Poll};

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::Transport;
use crate::{Error, Result};

/// [`Waking::descriptor`](super::Waking::descriptor) or [`Waking::listener`](super::Waking::listener).
pub(crate) type PickDescriptor = fn(&dyn Transport) -> Option<BorrowedFd<'_>>;

pub(crate) struct Watch(AsyncFd<OwnedFd>);

impl Watch {
    /// Watches the descriptor that `which` picks, if the transport has it.
    pub fn new(transport: &dyn Transport, which: PickDescriptor) -> Result<Option<Self>> {
        let watch = |descriptor: OwnedFd| {
            // SAFETY: an `OwnedFd` stays open and the same, and nothing can reach this one but to
            // drop it.
            Ok(Self(unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) }?))
        };
        let watched = which(transport).map(|fd| fd.try_clone_to_owned().and_then(watch));
        let action = || format!("watch the {} transport", transport.kind());
        watched.transpose().map_err(|cause| Error::system(action(), cause))
    }

    /// Calls `service`, which stands for [`Waking::service`](super::Waking::service), while the descriptor is readable.
    ///
    /// Returns `true` if there is more to do. Otherwise the task is woken when there is.
    pub fn poll(&self, cx: &mut Context<'_>, mut service: impl FnMut() -> bool) -> bool {
        while let Poll::Ready(Ok(mut ready)) = self.0.poll_read_ready(cx) {
            if service() {
                return true;
            }
            ready.clear_ready();
        }
        false
    }
}

/// A descriptor that the current runtime watches, while it is borrowed.
pub(crate) struct Readable<'a>(AsyncFd<BorrowedFd<'a>>);

impl<'a> Readable<'a> {
    pub fn new(descriptor: BorrowedFd<'a>) -> io::Result<Self> {
        // SAFETY: the descriptor stays open and the same for as long as it is borrowed, and this is never forgotten.
        Ok(Self(unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) }?))
    }

    /// Makes a call that does not block, whenever the descriptor is readable, until it has another result than
    /// `WouldBlock`.
    pub async fn when_ready<T>(&self, mut call: impl FnMut() -> io::Result<T>) -> io::Result<T> {
        self.0.async_io(Interest::READABLE, |_| call()).await
    }
}
