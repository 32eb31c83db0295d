//! Memory layouts, packers and vectorised reductions.

mod datatype;
mod error;
mod pack;
mod plain;
mod signature;
mod view;

pub use datatype::{Datatype, Order};
pub use error::Error;
pub use pack::{Pack, Segments, StreamPacker};
pub use plain::{Plain, bytes_of, bytes_of_mut, zeroed_vec};
pub use signature::{Signature, fits};
pub use view::{View, ViewMut};
