//! What crosses a link, and its encoding.

mod agreement;
mod collective_tag;
mod credit;
mod envelope;
mod frame;
mod layouts;
mod packet;

pub(crate) use self::agreement::{
    AgreementCall, AgreementId, AgreementStep, Ballot, Joiner, Proposal,
};
pub(crate) use self::collective_tag::{AbortCause, CollectiveArgs, CollectiveKind, CollectiveTag};
pub(crate) use self::credit::{Credit, INLINE_PAYLOAD};
pub(crate) use self::envelope::{
    CommunicatorId, ContextId, ContextRange, Envelope, Lane, MatchHeader, Pattern, Revocation,
    StreamEnd, Wildcards,
};
#[cfg(any(test, fuzzing))]
pub(crate) use self::frame::HIGHEST_KIND;
pub(crate) use self::frame::{
    Checked, Command, Control, Data, Frame, RemoteBuffer, Violation, WindowId, decode, encode,
};
pub(crate) use self::layouts::{LayoutCache, LayoutSlot, SentLayouts};
pub(crate) use self::packet::{
    AccessDescriptor, MAX_UNANSWERED, OUTSIDE, Packet, PacketBuilder, PacketSummary, REQUEST_COST,
    SinglePiece,
};
