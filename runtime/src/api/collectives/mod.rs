//! Collectives, built on sends and receives in their communicator's internal context.
//!
//! This file has what they all share: their place in the order, their stamp, and what a failure does to later ones.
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
use crate::peer::PeerId;
use crate::protocol::{CollectiveArgs, CollectiveTag};
use crate::{Error, Result};

/// A communicator's collectives.
#[derive(Default)]
pub(super) struct Collectives {
    started: AtomicU64,
    /// How many have ended of those that started alone, and of the others. Only one of the first kind is under way at
    /// a time, so counting it takes no locked instruction.
    ended_alone: AtomicU64,
    ended_otherwise: AtomicU64,
    /// Why one did not finish. The ranks no longer agree on where they are.
    broken: OnceLock<Box<Error>>,
    /// What this rank and another have for a block that does not fit, once one has been found.
    misfit: OnceLock<Box<(CollectiveTag, (PeerId, CollectiveTag))>>,
}

impl Collectives {
    /// A stamp of the next one, unless the other ranks have been told that there will be none.
    pub fn next(&mut self) -> Option<CollectiveTag> {
        self.broken.get().is_none().then(|| CollectiveTag::numbered(*self.started.get_mut() + 1))
    }
}

/// A collective that is under way. Dropping it unfinished breaks the communicator's later collectives, here
/// and on every other rank.
pub(super) struct Collective<'a> {
    pub world: &'a Communicator,
    pub stamp: CollectiveTag,
    state: &'a Collectives,
    serial: u64,
    /// All earlier ones had ended when it started.
    pub is_alone: bool,
    has_succeeded: bool,
}

/// Why no collective can start. With an [`Error`] in its place, a new collective is copied through the stack, which
/// costs a barrier a tenth of its time.
pub(super) struct Broken<'a>(&'a Error);

impl From<Broken<'_>> for Error {
    #[cold]
    fn from(Broken(error): Broken<'_>) -> Self {
        error.clone()
    }
}

impl<'a> Collective<'a> {
    /// Takes the next place in the order. A public future calls it in its first poll.
    #[inline(always)]
    pub fn start(
        world: &'a Communicator,
        terms: impl Into<CollectiveArgs>,
    ) -> Result<Self, Broken<'a>> {
        let state = &world.membership.collectives;
        if let Some(error) = state.broken.get() {
            return Err(Broken(error));
        }
        // In this order, since one that starts later may end sooner.
        let ended = state.ended_alone.load(Ordering::Acquire)
            + state.ended_otherwise.load(Ordering::Acquire);
        let serial = state.started.fetch_add(1, Ordering::Relaxed) + 1;
        let (stamp, is_alone) = (CollectiveTag::new(serial, terms.into()), serial == ended + 1);
        Ok(Self { world, stamp, state, serial, is_alone, has_succeeded: false })
    }

    /// Has the ranks check that they move the same elements.
    #[inline]
    fn of(mut self, elements: Signature) -> Self {
        self.stamp.elements = elements;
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

    #[cold]
    fn wrong_length(&self, rank: usize, theirs: usize, ours: usize) -> Error {
        let with_len =
            |len| CollectiveTag { len: len as u64, elements: Signature::BYTES, ..self.stamp };
        self.note_misfit(with_len(ours), rank, with_len(theirs));
        let name = self.stamp.name();
        let cause =
            format!("has a block of {theirs} bytes in `{name}`, where this rank has {ours}");
        self.disagreement(rank, cause)
    }

    #[cold]
    fn wrong_elements(&self, rank: usize, theirs: Signature) -> Error {
        self.note_misfit(self.stamp, rank, CollectiveTag { elements: theirs, ..self.stamp });
        let (name, ours) = (self.stamp.name(), self.stamp.elements);
        self.disagreement(rank, format!("has {theirs} in `{name}`, where this rank has {ours}"))
    }

    /// Keeps the two sides of a disagreement, to tell the other ranks.
    fn note_misfit(&self, ours: CollectiveTag, rank: usize, theirs: CollectiveTag) {
        let peer = self.world.membership.group.member(rank).peer;
        _ = self.state.misfit.set(Box::new((ours, (peer, theirs))));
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
        world.shared.endpoint.tidy(|core| {
            if let Some(&(ours, theirs)) = self.state.misfit.get().map(Box::as_ref) {
                core.note_misfit(world.context, ours, theirs);
            }
            core.break_collectives(world.context, stamp, error);
        });
    }

    #[inline(never)]
    fn leave(&self) {
        self.world
            .shared
            .endpoint
            .tidy(|core| core.leave_collective(self.world.context, self.stamp));
        self.state.ended_otherwise.fetch_add(1, Ordering::Release);
    }
}

impl Drop for Collective<'_> {
    #[inline]
    fn drop(&mut self) {
        if !self.has_succeeded {
            self.give_up();
        }
        if self.is_alone {
            let ended = &self.state.ended_alone;
            ended.store(ended.load(Ordering::Relaxed) + 1, Ordering::Release);
        } else {
            self.leave();
        }
    }
}
