//! The program's own marks on its timeline.

use std::sync::Arc;

use super::{Communicator, impl_debug};
use crate::driver::Endpoint;
use crate::trace::{Label, SpanId, phase_name};

/// A part of the program that is shown in its trace and its profile, from [`Communicator::phase`] until it is dropped.
#[must_use = "a phase ends when it is dropped"]
pub struct Phase(Option<(Arc<Endpoint>, SpanId)>);

impl Communicator {
    /// Starts a [`Phase`] of this rank. Phases may nest and overlap. Unless the job is [traced](crate::Config::trace),
    /// this does nothing.
    ///
    /// The profile adds up the phases of each name. A process can have 1,000 names of 200 bytes, and any further
    /// ones count as one.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// # let (world, assemble) = (telpher::in_process(1)?.remove(0), || ());
    /// let phase = world.phase("assemble");
    /// assemble();
    /// drop(phase);
    /// # Ok(()) }
    /// ```
    #[inline]
    pub fn phase(&self, name: &str) -> Phase {
        let endpoint = &self.comm.shared.endpoint;
        let span = endpoint.begin_span(|| Some(Label::phase(phase_name(name))));
        Phase(span.map(|span| (endpoint.clone(), span)))
    }
}

impl Drop for Phase {
    #[inline]
    fn drop(&mut self) {
        if let Some((endpoint, span)) = &self.0 {
            endpoint.end_span(*span);
        }
    }
}

impl_debug!([] Phase, |_| Phase { .. });
