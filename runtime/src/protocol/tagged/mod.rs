//! Tagged messages.
//!
//! A short message is *eager*: it goes as one frame. A long or synchronous message goes by *rendezvous*:
//!
//! ```text
//! sender::rendezvous               receiver::transfer
//! RTS, and the first 64 KiB   ->   matches; drops those bytes unless its receive has asked for them
//!                             <-   CTS, up to 512 KiB ahead of the data, from the receive's own poll
//! Segment ...                 ->   unpacked as they come
//!                             <-   FIN, from the receive's last poll
//! ```
//!
//! A send that owns its buffer also names the buffer in the RTS, and a receiver that can reach it may read it instead.

pub(crate) mod receiver;
pub(crate) mod sender;
