//! Frames and one-sided transfers over TCP connections that prove a key, for Telpher.
//!
//! An [`Endpoint`] carries frames to a fixed set of peers, over one connection for each pair. Either side may make that
//! connection at any time, or adopt a socket of its own. No call blocks, and no particular executor is needed.
//!
//! An endpoint has one buffer for writing and one for reading, whatever the number of its links. A
//! link holds bytes only while its socket has refused them, or a frame has arrived in part.
//!
//! A peer can also [read and write](Endpoint::transfer) memory that has been [granted](Endpoint::grant) to it. Those
//! bytes go between the memory and the socket directly, past both buffers.

mod busy_poll;
mod dial;
mod endpoint;
mod frame;
mod handshake;
mod kernel;
mod link;
mod listener;
mod poller;
mod socket;
mod transfer;
mod vectored;

pub use endpoint::{Endpoint, Event, Handler, Options};
pub use frame::{Header, MAX_BODY};
