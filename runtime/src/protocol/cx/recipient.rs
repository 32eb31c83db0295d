//! Delivering data straight to the future that is being polled.

use std::ops::ControlFlow;

use crate::Status;
use crate::protocol::data::Destination;
use crate::protocol::wire::{MatchHeader, Pattern, StreamEnd};

/// The future that is being polled. Data for it goes straight into its memory, without a copy in between.
pub(crate) trait Recipient {
    /// The pattern of its receive, while that has not been posted and has no message.
    #[inline]
    fn unposted(&self) -> Option<Pattern> {
        None
    }

    /// Shows that receive the short message that it would match if it were posted. Returns whether it has consumed it.
    #[inline]
    fn intercept(&mut self, _status: Status, _payload: &[u8]) -> bool {
        false
    }

    /// Whether the fast path, which bypasses the checks of streams and collectives, may intercept this message.
    #[inline(always)]
    fn may_intercept(&self, header: MatchHeader) -> bool {
        StreamEnd::of(header.signature).is_none()
    }

    /// The memory of the operation with this index.
    #[inline]
    fn destination(&mut self, _index: u32) -> Option<&mut dyn Destination> {
        None
    }

    /// Takes the result of a receive whose destination has been filled, in place of a later step.
    /// It breaks if the future has something to report, and continues if it waits for other receives first.
    #[inline]
    fn received(&mut self, _index: u32, _receipt: Receipt) -> ControlFlow<()> {
        unreachable!("a recipient that has destinations takes their results")
    }
}

/// A message that a receive has consumed, and that its future has yet to report.
#[derive(Clone, Copy)]
pub(crate) struct Receipt {
    pub status: Status,
    /// The message's place among all arrivals.
    pub order: u64,
}

impl Recipient for () {}
