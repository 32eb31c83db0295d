//! Memory that the runtime owns, and that peers and devices may therefore touch.

mod accessible;
mod buffer;
mod exposed;
mod heap;
mod latch;
mod loan;
mod owned;
mod pages;
mod pool;
mod verb;

pub(crate) use accessible::Accessible;
pub use buffer::Buffer;
pub(crate) use exposed::{Exposed, zeroed};
pub(crate) use latch::Latch;
pub(crate) use loan::Loan;
pub(crate) use owned::{Owned, Shape};
pub use owned::{OwnedBuffer, OwnedBufferMut};
#[cfg(feature = "rdma")]
pub(crate) use pages::Registration;
pub(crate) use pages::{Pages, Registrar, Rights};
pub(crate) use pool::Pool;
pub(crate) use verb::{Site, Verb};
