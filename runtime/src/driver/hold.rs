//! A future's own reference to its endpoint, so that the future need not borrow the handle that made it.
//!
//! Cloning an `Arc` takes a locked instruction, which would halve the rate of a stream of short messages. So each thread
//! keeps the last reference that a future has dropped, for the next future to take. That spare may keep the
//! memory of one closed rank. Listeners and clients come and go, and have no spare.

use std::cell::Cell;
use std::ops::Deref;
use std::sync::Arc;

use super::Endpoint;

thread_local!(static SPARE: Cell<Option<Arc<Endpoint>>> = const { Cell::new(None) });

/// It keeps the endpoint's memory, and does not keep it open.
pub(crate) struct EndpointHold(Option<Arc<Endpoint>>);

impl EndpointHold {
    #[inline(always)]
    pub fn new(endpoint: &Arc<Endpoint>) -> Self {
        match SPARE.try_with(Cell::take) {
            Ok(Some(spare)) if Arc::ptr_eq(&spare, endpoint) => Self(Some(spare)),
            other => Self::replace(other.ok().flatten(), endpoint),
        }
    }

    #[inline(never)]
    fn replace(spare: Option<Arc<Endpoint>>, endpoint: &Arc<Endpoint>) -> Self {
        drop(spare);
        Self(Some(endpoint.clone()))
    }

    /// Drops this thread's spare, which may be the last reference to an endpoint that has closed.
    pub(super) fn drop_spare() {
        _ = SPARE.try_with(Cell::take);
    }
}

impl Deref for EndpointHold {
    type Target = Endpoint;

    #[inline(always)]
    fn deref(&self) -> &Endpoint {
        self.0.as_ref().expect("it is taken only by the destructor")
    }
}

impl Drop for EndpointHold {
    #[inline(always)]
    fn drop(&mut self) {
        if !self.is_service {
            _ = SPARE.try_with(|spare| spare.set(self.0.take()));
        }
    }
}
