//! What an endpoint has found and chosen, for people to read.

use super::Endpoint;
use crate::error::{Bytes, locked_memory_limit};
use crate::verbs::device_names;
use crate::{Result, address};

impl Endpoint {
    /// The machine's devices and addresses, and this endpoint's limits, as names and values.
    ///
    /// # Errors
    /// If the network interfaces cannot be listed.
    pub fn describe(&self) -> Result<Vec<(&'static str, String)>> {
        let mut facts = vec![("devices", device_names().join(", "))];
        for bound in address::usable(&self.channel)? {
            let address::Bound { address, port, .. } = bound?;
            let kind = if port.ethernet { "RoCE" } else { "InfiniBand" };
            let (ip, mtu) = (address.ip(), 128 << port.mtu);
            let chosen = if ip == self.address.ip() { ", in use" } else { "" };
            let (name, number) = (port.name, port.number);
            let fact = format!("{ip} on {name} port {number}, {kind}, MTU {mtu}{chosen}");
            facts.push(("address", fact));
        }
        let (sizes, limits) = (self.sizes, self.device.limits());
        let locked = match locked_memory_limit() {
            usize::MAX => "unlimited".into(),
            limit => Bytes(limit).to_string(),
        };
        let (bytes, slot) = (Bytes(sizes.pool_bytes()), Bytes(sizes.slot_bytes));
        facts.extend([
            ("locked-memory limit", locked),
            ("pools", format!("{bytes} in slots of {slot}, for {} ranks", sizes.peers + 1)),
            ("room for queues", Bytes(sizes.queue_bytes()).to_string()),
            ("messages in flight", format!("{} for each peer", sizes.credits)),
            ("reads in flight", format!("{} for each peer", limits.read_depth)),
            ("atomics", if limits.has_atomics { "yes" } else { "no" }.into()),
            ("longest work request", Bytes(limits.message).to_string()),
        ]);
        Ok(facts)
    }
}
