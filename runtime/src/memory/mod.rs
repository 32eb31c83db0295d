//! Memory that the runtime owns, and that peers and devices may therefore touch.

mod buffer;
mod heap;
mod owned;
mod pages;
mod pool;

pub use buffer::Buffer;
pub use owned::OwnedBuffer;
pub(crate) use owned::{Owned, Shape};
#[cfg(feature = "rdma")]
pub(crate) use pages::Registration;
pub(crate) use pages::{Pages, Registrar, Rights};
pub(crate) use pool::Pool;
