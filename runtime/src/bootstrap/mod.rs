//! How the ranks of a job find each other, and a client its [`service`].
//!
//! Ranks find each other at a *meeting*: a bootstrap [`server`], to which each rank is a [`client`]. The server runs in
//! Telpher's launcher, or else in [`rank_0`]. Launchers differ only in how the clients learn the server's address and
//! key. Through the server, ranks then exchange what they need to [make links](mesh).

#![forbid(unsafe_code)]

mod beacon;
mod by_address;
mod client;
mod endpoint_info;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod handshakes;
pub(crate) mod in_process;
pub(crate) mod join;
pub(crate) mod mesh;
mod pmi;
mod rank_0;
mod selection;
pub(crate) mod server;
pub(crate) mod service;
pub(crate) mod site;
pub(crate) mod slots;
mod socket;
mod stream;
#[cfg(test)]
mod tests;
pub(crate) mod wire;
mod world;

use std::net::IpAddr;
use std::time::Duration;

use async_trait::async_trait;

pub(crate) use self::world::World;
use crate::Result;
use crate::transport::Identity;

/// A slow channel among all ranks that exists before any link does.
#[async_trait]
pub(crate) trait Meeting: Send {
    fn identity(&self) -> Identity;

    /// An allgather: gives `contribution` to every rank, and returns every rank's, in rank order.
    ///
    /// It fails, naming the rank, if one leaves without taking part or does not come in time.
    async fn exchange(&mut self, contribution: Vec<u8>) -> Result<Vec<Vec<u8>>>;

    /// This rank's address and the server's, if the two have met across a network.
    fn addresses(&self) -> Vec<IpAddr> {
        Vec::new()
    }
}

/// The cause of a time-out. `missing` is in order, and not empty.
fn describe_missing(missing: impl IntoIterator<Item = u32>, waited: Duration) -> String {
    const NAMED: usize = 16;
    let mut missing = missing.into_iter();
    let named: Vec<_> = missing.by_ref().take(NAMED).map(|rank| rank.to_string()).collect();
    let noun = if named.len() == 1 { "rank" } else { "ranks" };
    let mut who = format!("{noun} {}", named.join(", "));
    if let more @ 1.. = missing.count() {
        who += &format!(" and {more} more");
    }
    let waited = humantime::format_duration(waited);
    format!("{who} did not join within {waited} (TELPHER_START_TIMEOUT sets the limit)")
}

fn hex(bytes: [u8; 16]) -> String {
    format!("{:032x}", u128::from_le_bytes(bytes))
}
