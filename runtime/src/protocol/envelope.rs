//! What messages are matched on.

use super::WindowId;
use crate::peer::PeerId;

/// A matching space, as its receiver numbers it. A receive never sees another context's messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Context(pub u32);

impl Context {
    pub const WORLD: Self = Self(0);

    /// From one communicator's to the next. The bits below it are the lane.
    pub(super) const STEP: u32 = 4;

    /// The context of the next communicator.
    pub(super) fn next(self) -> Self {
        Self(self.0.wrapping_add(Self::STEP))
    }

    /// The context under which this one's [`Scope`](super::Scope) is kept.
    #[inline]
    pub(super) fn scope(self) -> Self {
        Self(self.0 & !1)
    }

    /// The context of the collectives that go with this one.
    #[inline]
    pub fn internal(self) -> Self {
        Self(self.0 | 1)
    }

    /// The context of the notifications to a part.
    pub fn notifications(part: WindowId) -> Self {
        Self((part.0 << 2 | 2) as u32)
    }

    #[inline]
    pub(super) fn lane(self) -> Lane {
        match self.0 & 3 {
            0 => Lane::User,
            1 => Lane::Internal,
            _ => Lane::Notifications,
        }
    }
}

/// Each lane of a link has credits and a queue of its own, so that neither collectives nor
/// notifications wait behind what the user has not received of another kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Lane {
    User,
    Internal,
    Notifications,
}

impl Lane {
    pub const ALL: [Self; 3] = [Self::User, Self::Internal, Self::Notifications];
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Envelope {
    pub context: Context,
    pub source: PeerId,
    pub tag: u64,
}

/// The envelopes that a receive accepts. `None` is a wildcard.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Pattern {
    pub context: Context,
    pub source: Option<PeerId>,
    pub tag: Option<u64>,
}

/// Which of a pattern's fields are wildcards: 1 for the source, plus 2 for the tag.
pub(super) type Shape = usize;

pub(super) const SHAPES: usize = 4;

impl Envelope {
    /// The one pattern of that shape which accepts this envelope.
    #[inline]
    pub(super) fn pattern(self, shape: Shape) -> Pattern {
        Pattern {
            context: self.context,
            source: (shape & 1 == 0).then_some(self.source),
            tag: (shape & 2 == 0).then_some(self.tag),
        }
    }
}

impl Pattern {
    /// A copy that reads each field as it was written. A plain one reads across fields, and so has to wait
    /// if they have only just been written.
    #[inline(always)]
    pub(super) fn by_fields(&self) -> Self {
        Self { context: self.context, source: self.source, tag: self.tag }
    }

    #[inline]
    pub(super) fn shape(self) -> Shape {
        usize::from(self.source.is_none()) | usize::from(self.tag.is_none()) << 1
    }

    #[inline]
    pub fn accepts(self, envelope: Envelope) -> bool {
        self.context == envelope.context
            && self.source.is_none_or(|source| source == envelope.source)
            && self.tag.is_none_or(|tag| tag == envelope.tag)
    }

    /// Tells it from every other pattern of its shape.
    #[inline]
    pub(super) fn to_bits(self) -> u128 {
        let source = self.source.map_or(0, |source| source.0);
        let high = u64::from(self.context.0) << 32 | u64::from(source);
        u128::from(high) << 64 | u128::from(self.tag.unwrap_or(0))
    }
}
