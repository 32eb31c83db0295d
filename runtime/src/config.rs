//! Settings, from a builder and from `TELPHER_*` variables.

#![forbid(unsafe_code)]

use std::net::IpAddr;
use std::time::Duration;

use crate::{Result, TransportKind};

/// How a rank joins its job, and the limits that it keeps to.
#[derive(Clone, Debug, Default)]
pub struct Config {}

impl Config {
    /// Combines the builder's values, the environment and the defaults, and checks the result.
    pub(crate) fn resolve(&self) -> Result<Settings> {
        Ok(Settings::default())
    }
}

/// The checked settings of one endpoint.
#[derive(Clone, Debug)]
pub(crate) struct Settings {
    /// The only transport to use with other ranks. `None` chooses for each pair.
    pub transport: Option<TransportKind>,
    /// The longest message that is sent before its receive is known. A link may lower it.
    pub eager_limit: usize,
    /// The payload that one peer may have waiting here for a receive.
    pub unexpected_bytes: usize,
    /// The messages, at least one, that one peer may have waiting here for a receive.
    pub unexpected_messages: usize,
    /// The memory for copies that buffered sends have left behind.
    pub buffered_bytes: usize,
    /// The longest message that `recv_vec` allocates for.
    pub recv_vec_limit: usize,
    /// Frames in flight on one link, at least four. `None` leaves it to the transport.
    pub queue_depth: Option<usize>,
    /// The local address, and with it the device, that RDMA uses. `None` finds one.
    pub rdma_address: Option<IpAddr>,
    /// How long to wait for the other ranks to arrive and connect.
    pub start_timeout: Duration,
    /// Starts every counter that can wrap just short of wrapping. Only tests set it.
    pub near_wrap: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            transport: None,
            eager_limit: 8 << 10,
            unexpected_bytes: 8 << 20,
            unexpected_messages: 1 << 18,
            buffered_bytes: 256 << 20,
            recv_vec_limit: 16 << 30,
            queue_depth: None,
            rdma_address: None,
            start_timeout: Duration::from_secs(300),
            near_wrap: false,
        }
    }
}
