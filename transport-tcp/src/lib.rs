//! Frames over TCP connections that prove a key, for Telpher.
//!
//! An [`Endpoint`] carries frames to a fixed set of peers, over one connection for each pair. Either
//! side may make it, at any time, or hand over a socket of its own. No call blocks, and no particular executor is needed.
//!
//! An endpoint has one buffer for writing and one for reading, whatever the number of its links. A
//! link holds bytes only while its socket has refused them, or a frame has arrived in part.

mod attention;
mod dial;
mod endpoint;
mod frame;
mod greeting;
mod kernel;
mod link;
mod lobby;
mod socket;
mod watch;

pub use endpoint::{Endpoint, Event, Options};
pub use frame::{Header, MAX_BODY};
