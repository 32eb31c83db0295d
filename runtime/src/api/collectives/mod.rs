//! Collectives, built on sends and receives in their communicator's internal context.
//!
//! This file has what they all share: their turn, their stamp, and what a failure does to later ones.
//! The algorithms run on a [`Team`](team::Team), so that those for several hosts are made of those for one.

mod allgather;
mod alltoall;
mod barrier;
mod blocks;
mod broadcast;
mod buffers;
mod combine;
mod exchange;
mod funnel;
mod gather;
mod memory;
mod records;
mod reduce;
mod reduce_scatter;
mod reductions;
mod scan;
mod team;
mod tree;

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use telpher_datatype::Signature;

pub(super) use self::blocks::{Blocks, digest};
pub use self::combine::Combine;
pub(super) use self::memory::copy;
pub(super) use self::team::Hosts;
use super::Communicator;
use crate::protocol::{Kind, Stamp, Terms};
use crate::{Error, Result};

/// A communicator's collectives, of which one runs at a time.
#[derive(Default)]
pub(super) struct Collectives {
    /// Twice the number of those that have ended, and one more while another is running.
    turns: AtomicU64,
    /// Why an earlier one did not finish. The ranks no longer agree on where they are.
    broken: OnceLock<Box<Error>>,
}

impl Collectives {
    /// A stamp of the next one, unless the other ranks have been told that there will be none.
    pub fn next(&mut self) -> Option<Stamp> {
        let started = self.turns.get_mut().div_ceil(2);
        self.broken.get().is_none().then(|| Stamp::new(started + 1, Kind::Barrier.into()))
    }
}

/// A collective that is running. Dropping it unfinished breaks the communicator's collectives, here
/// and on every other rank.
pub(super) struct Collective<'a> {
    pub world: &'a Communicator,
    pub stamp: Stamp,
    /// Of the elements that it moves.
    signature: Signature,
    state: &'a Collectives,
    serial: u64,
    has_succeeded: bool,
}

impl<'a> Collective<'a> {
    #[inline]
    pub fn start(world: &'a Communicator, terms: impl Into<Terms>) -> Result<Self> {
        let state = &world.membership.collectives;
        let turns = state.turns.fetch_or(1, Ordering::Acquire);
        if turns & 1 != 0 {
            return Err(Error::CollectiveBusy);
        }
        if let Some(error) = state.broken.get() {
            state.turns.store(turns, Ordering::Release);
            return Err(Error::clone(error));
        }
        let (serial, signature) = (turns / 2 + 1, Signature::BYTES);
        let stamp = Stamp::new(serial, terms.into());
        Ok(Self { world, stamp, signature, state, serial, has_succeeded: false })
    }

    /// Has the ranks check that they move the same elements.
    #[inline]
    fn of(mut self, signature: Signature) -> Self {
        self.signature = signature;
        self
    }

    /// Its number among the communicator's collectives.
    pub fn serial(&self) -> u64 {
        self.serial
    }

    /// Ends it with its result.
    #[inline(always)]
    pub fn finish<R>(mut self, result: Result<R>) -> Result<R> {
        let output = result.map_err(|error| self.fail(error))?;
        self.has_succeeded = true;
        Ok(output)
    }

    #[cold]
    fn fail(&self, error: Error) -> Error {
        _ = self.state.broken.set(Box::new(error.clone()));
        error
    }

    /// Records the result with which it is to end.
    #[inline]
    pub fn note<R>(&mut self, result: &Result<R>) {
        match result {
            Ok(_) => self.has_succeeded = true,
            Err(error) => _ = self.fail(error.clone()),
        }
    }

    /// The error for a `rank` that has asked for something else than this one.
    pub fn disagreement(&self, rank: usize, cause: impl Into<String>) -> Error {
        Error::Collective { rank: self.world.world_rank_of(rank), cause: cause.into() }
    }

    fn wrong_length(&self, rank: usize, theirs: usize, ours: usize) -> Error {
        let name = self.stamp.name();
        let cause =
            format!("has a block of {theirs} bytes in `{name}`, where this rank has {ours}");
        self.disagreement(rank, cause)
    }

    /// Fails unless this rank's own arguments are as they must be.
    #[inline]
    pub fn require(&self, holds: bool, cause: impl FnOnce() -> String) -> Result<()> {
        if holds {
            return Ok(());
        }
        Err(Error::Arguments { collective: self.stamp.name(), cause: cause() })
    }

    #[cold]
    fn give_up(&self) {
        let (world, stamp) = (self.world, self.stamp);
        let abandoned = || Box::new(Error::CollectiveAbandoned { rank: world.shared.me.index() });
        let error = self.state.broken.get_or_init(abandoned);
        world.shared.endpoint.tidy(|core| core.break_collectives(world.context, stamp, error));
    }
}

impl Drop for Collective<'_> {
    #[inline]
    fn drop(&mut self) {
        if !self.has_succeeded {
            self.give_up();
        }
        self.state.turns.store(2 * self.serial, Ordering::Release);
    }
}
