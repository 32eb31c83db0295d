//! Memory that the runtime owns, and that peers and devices may therefore touch.

mod accessible;
mod accumulate_lock;
mod address;
mod buffer;
mod exposed;
mod heap;
mod loan;
mod opcode;
mod owned;
mod pages;
mod pool;

pub(crate) use accessible::Accessible;
pub(crate) use accumulate_lock::AccumulateLock;
pub(crate) use address::Address;
pub use buffer::Buffer;
pub(crate) use exposed::{Exposed, zeroed};
pub(crate) use loan::Loan;
pub(crate) use opcode::{Location, Opcode};
pub(crate) use owned::{Owned, Shape};
pub use owned::{OwnedBuffer, OwnedBufferMut};
pub(crate) use pages::{Pages, Registrar, Registration, Rights};
pub(crate) use pool::Pool;
