//! What every collective has: a serial number, a tag for its messages, and the effect of its failure on later ones.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use telpher_datatype::Signature;

use super::Comm;
use crate::peer::PeerId;
use crate::protocol::{CollectiveArgs, CollectiveTag};
use crate::trace::{Label, SpanId};
use crate::{Error, Result};

/// The sequence of a communicator's collectives.
#[derive(Default)]
pub(super) struct CollectiveSequence {
    started: AtomicU64,
    /// Counts the ended collectives that started while no other was in progress. Only one such collective runs at a
    /// time, so this counter needs no locked instruction.
    ended_exclusive: AtomicU64,
    ended_overlapping: AtomicU64,
    /// Why a collective did not finish. From then on the ranks no longer agree on their position in the sequence.
    broken: OnceLock<Box<Error>>,
    /// This rank's tag and another rank's for a block on which they disagree, if one has been found.
    mismatch: OnceLock<Box<(CollectiveTag, (PeerId, CollectiveTag))>>,
}

impl CollectiveSequence {
    /// A tag with the next serial number, unless the other ranks have been told that no collective will follow.
    pub fn next(&mut self) -> Option<CollectiveTag> {
        self.broken.get().is_none().then(|| CollectiveTag::numbered(*self.started.get_mut() + 1))
    }
}

/// A collective that is under way. Dropping it unfinished breaks the communicator's later collectives, here
/// and on every other rank.
pub(super) struct Collective<'a> {
    pub comm: &'a Comm,
    pub tag: CollectiveTag,
    sequence: &'a CollectiveSequence,
    pub serial: u64,
    /// Every earlier collective had ended when this one started.
    pub is_alone: bool,
    has_succeeded: bool,
    span: Option<SpanId>,
}

/// Why no collective can start. If `start` returned an [`Error`] instead, the new collective would be copied through
/// the stack, which costs a barrier a tenth of its time.
pub(super) struct Broken<'a>(&'a Error);

impl From<Broken<'_>> for Error {
    #[cold]
    fn from(Broken(error): Broken<'_>) -> Self {
        error.clone()
    }
}

impl<'a> Collective<'a> {
    /// Takes the next serial number. A public future calls this in its first poll.
    #[inline(always)]
    pub fn start(comm: &'a Comm, args: impl Into<CollectiveArgs>) -> Result<Self, Broken<'a>> {
        let sequence = &comm.state.sequence;
        if let Some(error) = sequence.broken.get() {
            return Err(Broken(error));
        }
        // `started` is read last, since a collective that starts later may end sooner.
        let ended = sequence.ended_exclusive.load(Ordering::Acquire)
            + sequence.ended_overlapping.load(Ordering::Acquire);
        let serial = sequence.started.fetch_add(1, Ordering::Relaxed) + 1;
        let (tag, is_alone) = (CollectiveTag::new(serial, args.into()), serial == ended + 1);
        let span =
            comm.shared.endpoint.begin_span(|| Some(Label::collective(tag.name(), tag.root())));
        Ok(Self { comm, tag, sequence, serial, is_alone, has_succeeded: false, span })
    }

    /// Ends the collective's span in a trace, for one that goes on while the program computes.
    #[inline]
    pub fn end_span(&mut self) {
        self.span.take().inspect(|&span| self.comm.shared.endpoint.end_span(span));
    }

    /// Makes the ranks check that they move the same element type.
    #[inline]
    pub fn with_elements(mut self, elements: Signature) -> Self {
        self.tag.elements = elements;
        self
    }

    /// Ends the collective with `result`.
    #[inline(always)]
    pub fn finish<R>(mut self, result: Result<R>) -> Result<R> {
        self.set_result(result)
    }

    /// As [`finish`](Self::finish), for a collective that is dropped later.
    #[inline(always)]
    pub fn set_result<R>(&mut self, result: Result<R>) -> Result<R> {
        let output = result.map_err(|error| self.fail(error))?;
        self.succeed();
        Ok(output)
    }

    #[inline(always)]
    pub fn succeed(&mut self) {
        self.has_succeeded = true;
    }

    #[cold]
    pub fn fail(&self, error: Error) -> Error {
        _ = self.sequence.broken.set(Box::new(error.clone()));
        error
    }

    /// The error for a `rank` whose arguments disagree with those of this rank.
    pub fn disagreement(&self, rank: usize, cause: impl Into<String>) -> Error {
        Error::Collective { rank: self.comm.peer(rank).index(), cause: cause.into() }
    }

    #[cold]
    pub fn wrong_length(&self, rank: usize, theirs: usize, ours: usize) -> Error {
        let with_len =
            |len| CollectiveTag { len: len as u64, elements: Signature::BYTES, ..self.tag };
        self.note_mismatch(with_len(ours), rank, with_len(theirs));
        let name = self.tag.name();
        let cause =
            format!("has a block of {theirs} bytes in `{name}`, where this rank has {ours}");
        self.disagreement(rank, cause)
    }

    #[cold]
    pub fn wrong_elements(&self, rank: usize, theirs: Signature) -> Error {
        self.note_mismatch(self.tag, rank, CollectiveTag { elements: theirs, ..self.tag });
        let (name, ours) = (self.tag.name(), self.tag.elements);
        self.disagreement(rank, format!("has {theirs} in `{name}`, where this rank has {ours}"))
    }

    /// Keeps both sides of a disagreement, to report them to the other ranks.
    fn note_mismatch(&self, ours: CollectiveTag, rank: usize, theirs: CollectiveTag) {
        let peer = self.comm.peer(rank);
        _ = self.sequence.mismatch.set(Box::new((ours, (peer, theirs))));
    }

    /// Fails unless `holds`, which is a condition on this rank's own arguments.
    #[inline]
    pub fn require(&self, holds: bool, cause: impl FnOnce() -> String) -> Result<()> {
        if holds {
            return Ok(());
        }
        Err(Error::Arguments { collective: self.tag.name(), cause: cause() })
    }

    /// Fails this and all later collectives of the communicator, on every rank.
    #[cold]
    pub fn abort(&self) {
        let (comm, tag) = (self.comm, self.tag);
        let abandoned = || Box::new(Error::CollectiveAbandoned { rank: comm.shared.me.index() });
        let error = self.sequence.broken.get_or_init(abandoned);
        comm.shared.endpoint.with_unless_forked(|core| {
            if let Some(&(ours, theirs)) = self.sequence.mismatch.get().map(Box::as_ref) {
                core.note_mismatch(comm.context, ours, theirs);
            }
            core.abort_collectives(comm.context, tag, error);
        });
    }

    #[inline(never)]
    fn leave(&self) {
        let Comm { shared, context, .. } = self.comm;
        shared.endpoint.with_unless_forked(|core| core.leave_collective(*context, self.tag));
        self.sequence.ended_overlapping.fetch_add(1, Ordering::Release);
    }
}

impl Drop for Collective<'_> {
    #[inline]
    fn drop(&mut self) {
        if !self.has_succeeded {
            self.abort();
        }
        self.end_span();
        if self.is_alone {
            let ended = &self.sequence.ended_exclusive;
            ended.store(ended.load(Ordering::Relaxed) + 1, Ordering::Release);
        } else {
            self.leave();
        }
    }
}
