//! The libraries as `rdma-sys` links them.

pub use rdma_sys::*;

/// Does nothing, since a program that lacks the libraries does not start.
///
/// # Errors
/// Never.
pub fn load() -> Result<(), &'static str> {
    Ok(())
}
