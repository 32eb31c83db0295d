//! What messages are matched on.

use std::fmt;

use serde::{Deserialize, Serialize};
use telpher_datatype::Signature;

use super::{CollectiveTag, WindowId};
use crate::TagMask;
use crate::peer::PeerId;

/// What a sender says of a message, apart from its length.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct MatchHeader {
    pub context: ContextId,
    pub tag: u64,
    #[serde(with = "super::frame::signature_bits")]
    pub signature: Signature,
    /// For a message of a collective, the length in its [`CollectiveTag`], of 48 bits. Otherwise 0.
    pub total: u64,
}

impl MatchHeader {
    #[inline]
    pub fn collective_tag(self) -> CollectiveTag {
        CollectiveTag { tag: self.tag, len: self.total, elements: self.signature }
    }
}

/// A matching space, as its receiver numbers it. A receive never sees another context's messages.
///
/// The two low bits are the [`Lane`].
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize,
)]
pub(crate) struct ContextId(#[serde(with = "postcard::fixint::le")] pub u32);

impl ContextId {
    pub const WORLD: Self = Self(0);

    /// The distance from one communicator's id to the next.
    pub const STEP: u32 = 4;

    /// The context of the next communicator.
    pub fn next(self) -> Self {
        Self(self.0.wrapping_add(Self::STEP))
    }

    /// The context of this communicator's collectives.
    #[inline]
    pub fn collectives(self) -> Self {
        Self(self.0 | 1)
    }

    /// For a context of collectives, that of their communicator. Any other context is its own base.
    #[inline]
    pub fn base(self) -> Self {
        Self(self.0 & !1)
    }

    /// The context of the notifications to a part of a window.
    pub fn notifications(part: WindowId) -> Self {
        Self((part.0 << 2 | 2) as u32)
    }

    #[inline]
    pub fn lane(self) -> Lane {
        static LANES: [Lane; 4] =
            [Lane::User, Lane::Collectives, Lane::Notifications, Lane::Notifications];
        LANES[self.0 as usize & 3]
    }
}

/// Names a communicator throughout the job: its rank 0, and the context in which that rank receives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct CommunicatorId(PeerId, ContextId);

impl CommunicatorId {
    /// For a group that belongs to no communicator.
    pub const NONE: Self = Self(PeerId(u32::MAX), ContextId::WORLD);

    pub const WORLD: Self = Self(PeerId(0), ContextId::WORLD);
}

impl From<(PeerId, ContextId)> for CommunicatorId {
    fn from((first, context): (PeerId, ContextId)) -> Self {
        Self(first, context)
    }
}

impl fmt::Display for CommunicatorId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::WORLD => f.write_str("the world"),
            Self(first, context) => {
                write!(f, "communicator {}.{}", first.0, context.0 / ContextId::STEP)
            }
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Revocation {
    pub communicator: CommunicatorId,
    /// One of the ranks that have revoked it.
    pub by: PeerId,
}

/// Consecutive contexts of one rank. The range may wrap round.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct ContextRange {
    pub first: ContextId,
    pub last: ContextId,
}

impl ContextRange {
    pub fn contains(self, context: ContextId) -> bool {
        context.0.wrapping_sub(self.first.0) <= self.last.0.wrapping_sub(self.first.0)
    }
}

/// A class of traffic that has its own credit and send queue on every link. Collectives and notifications
/// therefore never wait behind messages that the user has not received.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Lane {
    User,
    Collectives,
    Notifications,
}

impl Lane {
    pub const ALL: [Self; 3] = [Self::User, Self::Collectives, Self::Notifications];
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Envelope {
    pub context: ContextId,
    pub source: PeerId,
    pub tag: u64,
}

/// The envelopes that a receive accepts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Pattern {
    pub context: ContextId,
    /// `None` is a wildcard.
    pub source: Option<PeerId>,
    pub tags: TagMask,
}

/// Which parts of an envelope a pattern ignores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Wildcards {
    pub any_source: bool,
    /// The bits of the tag that it does not ignore.
    pub tag_mask: u64,
}

impl Wildcards {
    pub const NONE: Self = Self { any_source: false, tag_mask: u64::MAX };
}

impl Envelope {
    /// The one pattern with these wildcards that accepts this envelope.
    #[inline]
    pub fn pattern(self, Wildcards { any_source, tag_mask }: Wildcards) -> Pattern {
        let source = (!any_source).then_some(self.source);
        Pattern { context: self.context, source, tags: TagMask::new(self.tag, tag_mask) }
    }
}

impl Pattern {
    /// Copies field by field. A plain copy uses wider loads, which stall if the fields have only just been stored.
    #[inline(always)]
    pub fn by_fields(&self) -> Self {
        let tags = TagMask { mask: self.tags.mask, bits: self.tags.bits };
        Self { context: self.context, source: self.source, tags }
    }

    #[inline]
    pub fn wildcards(self) -> Wildcards {
        Wildcards { any_source: self.source.is_none(), tag_mask: self.tags.mask }
    }

    #[inline]
    pub fn accepts(self, envelope: Envelope) -> bool {
        self.context == envelope.context
            && self.source.is_none_or(|source| source == envelope.source)
            && self.tags.accepts(envelope.tag)
    }

    /// A hash key, which is unique among the patterns with the same wildcards.
    #[inline]
    pub fn to_bits(self) -> u128 {
        let source = self.source.map_or(0, |source| source.0);
        let high = u64::from(self.context.0) << 32 | u64::from(source);
        u128::from(high) << 64 | u128::from(self.tags.bits)
    }
}

/// How a byte stream was dropped. The stream's last message is empty, and has this as its signature.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum StreamEnd {
    Dropped,
    Panicked,
}

impl StreamEnd {
    /// A signature that no element type has.
    pub const fn signature(self) -> Signature {
        Signature::from_bits(0x7fff_fffe | self as u32)
    }

    #[inline]
    pub fn of(signature: Signature) -> Option<Self> {
        [Self::Dropped, Self::Panicked].into_iter().find(|end| end.signature() == signature)
    }
}
