//! The protocol: matching, eager and rendezvous messages, credits, one-sided operations and frames.
//!
//! It is a state machine with no thread, and no clock but that of a trace. It does I/O only through the transport traits, and runs none of
//! the user's code. Whatever must happen outside the endpoint's lock, such as a wake-up, it leaves to its caller.
//!
//! Each *component* owns its state, and works on the links and other shared resources in [`cx::Cx`]. Components do
//! not call each other. They return events to [`Core`], which owns them all and passes each event on.
//!
//! | Component | Owns |
//! | --- | --- |
//! | [`tagged`] | sends, receives, and the messages that have arrived |
//! | [`rma`] | one-sided operations at their origin, and windows and regions at their target |
//! | [`context`] | communicators, and the checks and aborts of their collectives |
//! | [`agreement`] | the calls with which the survivors of a failure agree, and form new communicators |
//! | [`connect`] | links that are being made |
//! | [`membership`] | which ranks of a job have gone, or which clients a listener has |

#![forbid(unsafe_code)]

mod agreement;
mod budget;
mod connect;
mod context;
mod core;
mod cx;
mod data;
mod group;
mod link;
mod membership;
mod report;
mod rma;
mod table;
mod tagged;
#[cfg(any(test, fuzzing))]
pub(crate) mod tests;
mod wire;

pub(crate) use self::agreement::{Agreed, AgreementRequest};
#[cfg(any(test, feature = "test-hooks"))]
pub use self::core::Audit;
pub(crate) use self::core::{Core, PeerPoll};
#[cfg(any(test, doc))]
pub(crate) use self::cx::Waiters;
pub(crate) use self::cx::{
    Alarm, LONGEST_UNORDERED, Notice, Queued, Receipt, Recipient, Ticket, Waiter, WaiterId,
};
pub(crate) use self::data::{
    AnyDestination, AnyReceiveBuffer, AnySource, Destination, ReceiveBuffer, Source, check_fit,
};
pub(crate) use self::group::{Group, Member};
pub(crate) use self::link::{LISTENER, Method};
pub(crate) use self::membership::{Session, TICK};
pub(crate) use self::rma::origin::{AccessPath, AccessProgress, BatchPause, PartPath};
pub(crate) use self::table::{OpId, OpRef};
pub(crate) use self::tagged::receiver::{ReceiveKind, ReceiveMemory};
pub(crate) use self::tagged::sender::SendDescriptor;
pub(crate) use self::wire::{
    AccessDescriptor, AgreementCall, CollectiveArgs, CollectiveKind, CollectiveTag, ContextId,
    Envelope, MatchHeader, Pattern, StreamEnd, WindowId,
};
