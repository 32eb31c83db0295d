//! Memory layouts, packers and vectorised reductions: MPI's datatypes for Rust, with no I/O and no runtime.
//!
//! A [`Datatype`] says which bytes of a buffer make up a message. Joined to a buffer it gives a [`View`] to pack or a
//! [`ViewMut`] to unpack into, in segments of any size and in any order. The two sides need the same elements, but not
//! the same layout.
//!
//! ```
//! use telpher_datatype::{Datatype, Order};
//!
//! // Copy the last column of one 3 by 3 matrix to the first row of another.
//! let (from, mut into) = ([1, 2, 3, 4, 5, 6, 7, 8, 9], [0; 9]);
//! let column = Datatype::of::<i32>().subarray(&[3, 3], &[3, 1], &[0, 2], Order::C)?;
//! let row = Datatype::of::<i32>().contiguous(3)?;
//!
//! let packed = column.view(&from)?.to_vec();
//! row.view_mut(&mut into)?.unpack(0, &packed);
//! assert_eq!(into, [3, 6, 9, 0, 0, 0, 0, 0, 0]);
//! # Ok::<(), telpher_datatype::Error>(())
//! ```
//!
//! | To | Use |
//! | --- | --- |
//! | send your own structs | `#[derive(`[`Plain`]`)]`, or `#[derive(`[`Element`]`)]` if they have padding |
//! | read and write several parts of one array at once | [`Disjoint`] |
//! | check that two sides agree on types | [`Signature`], [`ViewMut::accepts`] |
//! | stream a message | [`Segments`], [`Pack`], [`StreamPacker`] |
//! | tell a peer about a layout | [`Datatype::encode`], [`Datatype::decode`] |
//! | list the bytes that a layout covers | [`Datatype::runs`] |
//! | combine arrays | [`reduce`], [`reduce_with`], [`Reduction`] |
//! | combine while unpacking | [`Reducer`] |
//!
//! # Features
//! - `ndarray`: any array or array view converts into a [`View`] or [`ViewMut`].
//! - `half`: `f16` and `bf16` can be sent and reduced.
//! - `num-complex`: `Complex` can be sent, and reduced if its parts are `f32` or `f64`.

mod copy;
mod element;
mod error;
mod isa;
mod layout;
mod pack;
mod plan;
mod primitive;
mod reduce;
mod segments;
mod sequence;
mod signature;
mod view;

pub use element::{Element, Plain, Receivable, bytes_of, bytes_of_mut};
pub use error::Error;
pub use isa::Isa;
pub use layout::{Datatype, Distribution, Order, Runs};
pub use pack::{Pack, StreamPacker};
pub use primitive::Primitive;
pub use reduce::{Located, Op, Operand, Reducible, Reduction, Scalar, reduce, reduce_with};
pub use segments::{Segment, Segments};
pub use signature::Signature;
pub use telpher_derive::{Element, Plain};
pub use view::{Disjoint, Reducer, View, ViewMut};
// Only the runtime needs these. They are not part of the API.
#[doc(hidden)]
pub use {
    element::blank_vec, element::zeroed_vec, signature::fits, signature::packed_size,
    view::SharedBytes,
};

#[cfg(doctest)]
#[doc = include_str!("../tests/derives.md")]
struct Derives;

/// What the derive macros expand to, and what only the runtime needs. Not part of the API.
#[doc(hidden)]
pub mod derived {
    pub use crate::element::{Field, Fields, values_of};
    pub use crate::reduce::reduce_bytes_with;
    pub use crate::sequence::Sequence;
}
