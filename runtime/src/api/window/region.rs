//! Regions: a buffer that one peer may reach, until its owner takes it back.

use std::marker::PhantomData;

use telpher_datatype::{Plain, Signature};

use super::{Target, impl_debug};
use crate::memory::{Loan, Owned};
use crate::ops::Channel;
use crate::ops::rma::{PartView, WindowPart};
use crate::protocol::{PartPath, WindowId};
use crate::{Error, OwnedBuffer, OwnedBufferMut, Peer, Result, Status, TagPattern};

/// Names a [`Region`] to the one peer that it was exposed to.
///
/// It is 32 bytes of plain data, so it can be a message or a field of one. The default names no region.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Plain)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[repr(C)]
pub struct RegionHandle {
    /// Names the connection and the direction that the region was exposed for.
    #[cfg_attr(feature = "serde", serde(rename = "mark"))]
    fingerprint: u64,
    len: u64,
    id: u64,
    flags: u32,
    element: u32,
}

impl RegionHandle {
    const IS_REGION: u32 = 1;
    const IS_WRITABLE: u32 = 2;

    // These are not methods of `Region`, which is generic and so is compiled in users' crates.
    fn revoke(self, peer: &Peer) -> Owned {
        peer.channel.shared.endpoint.with(|core| core.revoke(WindowId(self.id)))
    }

    fn revoke_and_free(self, peer: &Peer) {
        // The buffer is freed after the lock has been released.
        let (id, mut _buffer) = (WindowId(self.id), None);
        peer.channel.shared.endpoint.with_unless_forked(|core| _buffer = Some(core.revoke(id)));
    }
}

/// A buffer that one peer may reach, from [`Peer::expose`] or [`Peer::expose_mut`].
///
/// The peer's accesses are served while this side computes. Dropping the region revokes it and frees the
/// buffer. It keeps the connection open, as a handle on the peer does.
///
/// ```
/// # #[tokio::main] async fn main() -> telpher::Result<()> {
/// # let ranks = telpher::in_process(2)?;
/// # let (a, b) = (ranks[0].peer(1)?, ranks[1].peer(0)?);
/// let region = a.expose_mut(vec![0u32; 4]);
/// a.send(0, &[region.handle()]).await?;
///
/// let mut handle = [telpher::RegionHandle::default()];
/// b.recv(0, &mut handle).await?;
/// let remote = b.region::<u32>(handle[0]).await?;
/// remote.target().put(1, &[7, 8]).await?;
///
/// assert_eq!(region.revoke().await, [0, 7, 8, 0]);
/// assert!(remote.target().put(0, &[9]).await.is_err());
/// # Ok(()) }
/// ```
#[must_use = "dropping the region revokes it"]
pub struct Region<B> {
    peer: Peer,
    handle: RegionHandle,
    is_revoked: bool,
    buffer: PhantomData<B>,
}

/// A region that a peer has exposed to this side, from [`Peer::region`].
pub struct RemoteRegion<T> {
    peer: Peer,
    part: WindowPart,
    element: PhantomData<T>,
}

impl Peer {
    /// Lets the peer read `buffer`, until the [`Region`] is revoked or dropped. Clones of one
    /// [`Bytes`](bytes::Bytes) can be exposed to many peers at once.
    ///
    /// It cannot fail. A peer that has gone just never reads it.
    pub fn expose<B: OwnedBuffer>(&self, buffer: B) -> Region<B> {
        self.expose_as(buffer, false)
    }

    /// As [`expose`](Self::expose), and lets the peer write, accumulate and do atomics too.
    pub fn expose_mut<B: OwnedBufferMut>(&self, buffer: B) -> Region<B> {
        self.expose_as(buffer, true)
    }

    fn expose_as<B: OwnedBuffer>(&self, buffer: B, is_writable: bool) -> Region<B> {
        let handle = self.expose_owned(Owned::new(buffer), is_writable);
        Region { peer: self.clone(), handle, is_revoked: false, buffer: PhantomData }
    }

    fn expose_owned(&self, buffer: Owned, is_writable: bool) -> RegionHandle {
        let (len, element) = (buffer.bytes().len() as u64, buffer.shape().signature.to_bits());
        let Channel { ref shared, peer, .. } = self.channel;
        let (WindowId(id), fingerprint) = shared.endpoint.with(|core| {
            let id = core.expose_region(peer, Loan::new(buffer, is_writable));
            (id, core.region_fingerprint(shared.me, peer))
        });
        if let Err(error) = shared.endpoint.start_progress_thread() {
            tracing::debug!(target: "telpher", %error, "a region is served only while its runtime runs");
        }
        let flags =
            RegionHandle::IS_REGION | if is_writable { RegionHandle::IS_WRITABLE } else { 0 };
        RegionHandle { fingerprint, len, id, flags, element }
    }

    /// The region that this peer has sent `handle` for, as values of `T`. See [`Region`] for an example.
    ///
    /// The owner is not asked, so a region that has been revoked shows only when it is accessed.
    ///
    /// # Errors
    /// [`Error::Region`] if the handle was not given by this peer on this connection, or if the region holds
    /// neither `T` nor bytes. Otherwise as [`route`](Self::route).
    ///
    /// # Cancel safety
    /// It changes nothing.
    pub async fn region<T: Plain>(&self, handle: RegionHandle) -> Result<RemoteRegion<T>> {
        let Channel { ref shared, peer, .. } = self.channel;
        shared.link(peer).await?;
        let fingerprint = shared.endpoint.with(|core| core.region_fingerprint(peer, shared.me));
        let refuse = |cause| Err(Error::Region { rank: self.world_rank(), cause });
        let id = WindowId(handle.id);
        let is_region = handle.flags & RegionHandle::IS_REGION != 0 && id != WindowId::NONE;
        if !is_region || handle.fingerprint != fingerprint || isize::try_from(handle.len).is_err() {
            return refuse("its handle was given to another peer or connection, or is forged");
        } else if !Signature::from_bits(handle.element).agrees(Signature::of::<T>()) {
            return refuse("it holds another type");
        }
        let mut part =
            WindowPart::new(self.rank(), peer, id, handle.len as usize, PartPath::Requests);
        part.is_writable = handle.flags & RegionHandle::IS_WRITABLE != 0;
        Ok(RemoteRegion { peer: self.clone(), part, element: PhantomData })
    }
}

impl<B: OwnedBuffer> Region<B> {
    /// What to send to the peer.
    pub fn handle(&self) -> RegionHandle {
        self.handle
    }

    /// Waits for the peer's [`put_notify`](Target::put_notify) with `tag`. Its data is then in the buffer.
    ///
    /// # Errors
    /// As [`Peer::recv`] when the peer has gone.
    ///
    /// # Cancel safety
    /// Dropping the future loses no notification.
    pub fn notified(&self, tag: impl TagPattern) -> impl Future<Output = Result<Status>> + Send {
        let (peer, id, tag) = (&self.peer, WindowId(self.handle.id), tag.tag());
        async move {
            let status = peer.channel.shared.notified(id, Some(peer.channel.peer), tag).await?;
            Ok(Status::new(peer.rank(), status.tag(), 0, status.signature()))
        }
    }

    /// Ends the peer's access, and returns the buffer once no access can land in it.
    ///
    /// It does not wait for the peer, whose later accesses fail with [`Error::Region`]. An access that is under
    /// way fails too, and may have been done in part.
    ///
    /// # Cancel safety
    /// Dropping the future revokes the region and frees the buffer.
    pub async fn revoke(mut self) -> B {
        self.is_revoked = true;
        self.handle.revoke(&self.peer).restore()
    }
}

impl<B> Drop for Region<B> {
    fn drop(&mut self) {
        if !self.is_revoked {
            self.handle.revoke_and_free(&self.peer);
        }
    }
}

impl<T: Plain> RemoteRegion<T> {
    /// The region, with all the operations of a window's part. Each can also fail with [`Error::Region`].
    pub fn target(&self) -> Target<'_, T> {
        Target(PartView::new(&self.peer.channel.shared, &self.part, 0))
    }

    /// Whether the owner allows more than reading.
    pub fn is_writable(&self) -> bool {
        self.part.is_writable
    }
}

impl_debug!([B] Region<B>, |region| Region { peer: region.peer, handle: region.handle });

impl_debug!([T: Plain] RemoteRegion<T>, |region| RemoteRegion {
    peer: region.peer,
    len: region.target().len(),
    writable: region.is_writable()
});
