//! The futures behind the public handles, and the state that those handles wrap.

pub(crate) mod rma;
pub(crate) mod shared;
