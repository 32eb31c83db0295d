//! The endpoint on one soft-RoCE device, unprivileged and under a locked-memory limit of 8 MiB.

#![allow(unsafe_code)]

mod atomics;
mod busy_links;
mod cards;
mod connections;
mod flow;
mod frames;
mod grants;
mod handshake;
#[path = "../harness/mod.rs"]
mod harness;
mod memory;
mod one_sided;
mod peers;
mod teardown;

use std::fs;

use harness::{Node, config, mesh};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use telpher_rdma::Config;

fn pair() -> Vec<Node> {
    mesh([config(0, 2), config(1, 2)])
}

fn tiny(rank: u32, ranks: u32) -> Config {
    Config { queue_depth: Some(4), ..config(rank, ranks) }
}

/// Lowers the locked-memory limit until it is dropped.
struct Limit(Rlimit);

impl Limit {
    fn of(bytes: u64) -> Self {
        let old = getrlimit(Resource::Memlock);
        setrlimit(Resource::Memlock, Rlimit { current: Some(bytes), ..old }).unwrap();
        Self(old)
    }
}

impl Drop for Limit {
    fn drop(&mut self) {
        setrlimit(Resource::Memlock, self.0).unwrap();
    }
}

/// The bytes that this process has pinned.
fn pinned() -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find(|line| line.starts_with("VmPin:")).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap() << 10
}

/// How often the node's device has found no receive posted, as sender or receiver.
fn receiver_not_ready(node: &Node) -> u64 {
    let directory =
        format!("/sys/class/infiniband/{}/ports/1/hw_counters", node.endpoint.device().name());
    let read = |name| {
        fs::read_to_string(format!("{directory}/{name}")).unwrap().trim().parse::<u64>().unwrap()
    };
    read("rcvd_rnr_err") + read("send_rnr_err")
}
