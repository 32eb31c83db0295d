//! What all collectives share: their turn, their tags, and what a failure does to later ones.

use std::sync::{Mutex, MutexGuard, PoisonError};

use telpher_datatype::Signature;

use super::Communicator;
use super::receiving::Receive;
use super::sending::Send;
use crate::datatype::{View, ViewMut};
use crate::protocol::{Label, Parcel, Pattern};
use crate::transport::PeerId;
use crate::{Error, Result};

/// The tags that one collective may use.
const STEPS: u64 = 1 << 8;

#[derive(Default)]
pub(super) struct Collectives(Mutex<State>);

#[derive(Default)]
struct State {
    started: u64,
    is_running: bool,
    /// Why an earlier one did not finish. The ranks no longer agree on where they are.
    broken: Option<Error>,
}

impl Collectives {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A collective that is running. Dropping it unfinished breaks the communicator's collectives, here
/// and on every other rank.
pub(super) struct Collective<'a> {
    pub world: &'a Communicator,
    first_tag: u64,
    outcome: Option<Result<()>>,
}

impl<'a> Collective<'a> {
    pub fn start(world: &'a Communicator) -> Result<Self> {
        let mut state = world.collectives.lock();
        if let Some(error) = &state.broken {
            return Err(error.clone());
        }
        if std::mem::replace(&mut state.is_running, true) {
            return Err(Error::CollectiveBusy);
        }
        state.started += 1;
        Ok(Self { world, first_tag: state.started * STEPS, outcome: None })
    }

    /// Its number among the communicator's collectives.
    pub fn serial(&self) -> u64 {
        self.first_tag / STEPS
    }

    pub fn send<'b>(&self, to: usize, step: u8, bytes: &'b [u8]) -> Send<View<'b>> {
        let (context, tag) = (self.world.context.internal(), self.first_tag + u64::from(step));
        let label = Label { context, tag, signature: Signature::of::<u8>() };
        let (peer, len) = (PeerId(to as u32), bytes.len());
        Send::new(Parcel { peer, label, len, synchronous: false, replayable: true }, bytes.into())
    }

    pub fn receive<'b>(&self, from: usize, step: u8, into: &'b mut [u8]) -> Receive<ViewMut<'b>> {
        let (context, tag) = (self.world.context.internal(), self.first_tag + u64::from(step));
        let pattern = Pattern { context, source: Some(PeerId(from as u32)), tag: Some(tag) };
        Receive::new(pattern, into.into())
    }

    /// Ends it with the result of its messages.
    pub fn finish<R>(mut self, result: Result<R>) -> Result<R> {
        let result = result.map_err(|error| match error {
            Error::Truncated { message, .. } => Self::mismatch(message.source()),
            error => error,
        });
        self.outcome = Some(result.as_ref().map(drop).map_err(Error::clone));
        result
    }

    pub fn mismatch(rank: usize) -> Error {
        Error::Collective { rank, cause: "is in another collective" }
    }
}

impl Drop for Collective<'_> {
    fn drop(&mut self) {
        let mut state = self.world.collectives.lock();
        state.is_running = false;
        let error = match self.outcome.take() {
            Some(Ok(())) => return,
            Some(Err(error)) => error,
            None => Error::CollectiveAbandoned { rank: self.world.rank() },
        };
        state.broken = Some(error.clone());
        drop(state);
        let context = self.world.context.internal();
        self.world
            .shared
            .endpoint
            .tidy(|core| core.break_collectives(context, self.first_tag, &error));
    }
}
