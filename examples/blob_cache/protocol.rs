//! What a client and the server say to each other.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use telpher::RegionHandle;

pub const REQUEST: u64 = 0;
pub const REPLY: u64 = 1;

/// The longest value.
pub const MAX_VALUE_LEN: usize = 1 << 20;

/// How long either side gives the other to finish one request.
pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// The region holds the value.
    Store { key: u64, from: RegionHandle },
    /// The region has room for the value.
    Fetch { key: u64, into: RegionHandle },
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    Stored,
    Found { len: usize },
    Missing,
    Refused(String),
}
