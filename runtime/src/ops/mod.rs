//! The futures behind the public handles, and the state that those handles wrap.
//!
//! Most are an [`Operation`](crate::driver::Operation): a few calls on the protocol core, which
//! [`OpFuture`](crate::driver::OpFuture) makes under the endpoint's lock until they give an output. A send starts in
//! [`send`], a receive in [`recv`], and a one-sided access in [`rma`].

#![forbid(unsafe_code)]

mod byte_stream;
mod channel;
mod claim;
mod mailbox;
mod recv;
mod recv_vec;
mod request_set;
pub(crate) mod rma;
mod send;
mod send_packed;
mod sendrecv;
pub(crate) mod shared;

pub(crate) use self::byte_stream::StreamState;
pub(crate) use self::channel::{Channel, ChannelFuture, ChannelHold};
pub(crate) use self::claim::ClaimedMessage;
pub(crate) use self::mailbox::Mailbox;
#[cfg(feature = "serde")]
pub(crate) use self::mailbox::decode_message;
pub(crate) use self::recv::{ProbeOp, RecvOp, RecvOwned};
pub(crate) use self::recv_vec::{FittedVec, RecvVecState};
pub(crate) use self::request_set::{RequestSet, SpareSlots, TakenBuffer};
pub(crate) use self::send::{SendOp, descriptor, fault_in};
pub(crate) use self::shared::{ConnectionGuard, Shared, Spares};
