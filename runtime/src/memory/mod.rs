//! Memory that the runtime owns, and that peers and devices may therefore touch.

mod buffer;
mod exposed;
mod heap;
mod latch;
mod owned;
mod pages;
mod pool;
mod verb;

pub use buffer::Buffer;
pub(crate) use exposed::{Exposed, zeroed};
pub(crate) use latch::Latch;
pub use owned::OwnedBuffer;
pub(crate) use owned::{Owned, Shape};
#[cfg(feature = "rdma")]
pub(crate) use pages::Registration;
pub(crate) use pages::{Pages, Registrar, Rights};
pub(crate) use pool::Pool;
pub(crate) use verb::{Site, Verb};
