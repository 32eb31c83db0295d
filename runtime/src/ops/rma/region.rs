//! Exposing a buffer to one peer, and taking it back.
//!
//! A region's handle carries a *fingerprint*, which names the direction and the connection that it was made for.

use crate::Result;
use crate::memory::{Loan, Owned};
use crate::ops::Channel;
use crate::protocol::WindowId;

/// Returns the id and the fingerprint of the new region.
pub(crate) fn expose(to: &Channel, buffer: Owned, is_writable: bool) -> (WindowId, u64) {
    let Channel { ref shared, peer, .. } = *to;
    let region = shared.endpoint.with(|core| {
        let id = core.expose_region(peer, Loan::new(buffer, is_writable));
        (id, core.region_fingerprint(shared.me, peer))
    });
    if let Err(error) = shared.endpoint.start_progress_thread() {
        tracing::debug!(target: "telpher", %error, "a region is served only while its runtime runs");
    }
    region
}

/// Connects if need be, and returns the fingerprint of the regions that the peer exposes to this side.
pub(crate) async fn peers_fingerprint(&Channel { ref shared, peer, .. }: &Channel) -> Result<u64> {
    shared.link(peer).await?;
    Ok(shared.endpoint.with(|core| core.region_fingerprint(peer, shared.me)))
}

pub(crate) fn revoke(channel: &Channel, id: WindowId) -> Owned {
    channel.shared.endpoint.with(|core| core.revoke(id))
}

/// As [`revoke`], for a destructor.
pub(crate) fn revoke_and_free(channel: &Channel, id: WindowId) {
    // The buffer is freed after the lock has been released.
    let mut _buffer = None;
    channel.shared.endpoint.with_unless_forked(|core| _buffer = Some(core.revoke(id)));
}
