//! A pair of virtual interfaces, `wire0` and `wire1`, with a soft-RoCE device on each.

use std::env;
use std::mem::ManuallyDrop;
use std::process::Command;
use std::time::{Duration, Instant};

use crate::harness::{Node, alone, this_test_again};

pub const ADDRESSES: [&str; 2] = ["198.51.100.1", "198.51.100.2"];
pub const DEVICES: [&str; 2] = ["rxe_wire0", "rxe_wire1"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Packets {
    /// All RoCE packets, and no others.
    Roce,
    /// Only those of reliable connections.
    Connected,
    /// Those of reliable connections that lack this traffic class.
    NotOfClass(u8),
}

pub struct Cable(());

#[track_caller]
pub fn run(script: &str) {
    assert!(Command::new("sh").args(["-ec", script]).status().unwrap().success(), "{script}");
}

/// Waits until `address` can be used: the kernel fills GID tables in the background.
pub fn await_address(address: &str) {
    let started = Instant::now();
    while let Err(error) = Node::try_open(crate::at(0, address)) {
        assert!(started.elapsed() < Duration::from_secs(30), "{error}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

impl Cable {
    /// Lays a cable with these MTUs, and runs `test` on it.
    ///
    /// A device cannot be removed while a process that has used it lives, since librdmacm never
    /// closes it. So the calling test is run again in a child, and only that one gets to `test`.
    pub fn with(mtus: [u32; 2], test: impl FnOnce(&Self)) {
        const LAID: &str = "TELPHER_TEST_CABLE";
        if env::var_os(LAID).is_some() {
            ADDRESSES.into_iter().for_each(await_address);
            return test(&ManuallyDrop::new(Self(())));
        }
        let _alone = alone();
        let _cable = Self::lay(mtus);
        let output = this_test_again().env(LAID, "1").output().unwrap();
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        assert!(output.status.success() && text.contains("1 passed"), "{text}");
    }

    fn lay([first, second]: [u32; 2]) -> Self {
        run(&format!("ip link add wire0 mtu {first} type veth peer name wire1 mtu {second}"));
        let cable = Self(());
        for (end, (address, device)) in ADDRESSES.into_iter().zip(DEVICES).enumerate() {
            run(&format!(
                "echo 1 >/proc/sys/net/ipv4/conf/wire{end}/accept_local
                 ip address add {address}/24 dev wire{end}; ip link set wire{end} up
                 tc qdisc add dev wire{end} clsact
                 rdma link add {device} type rxe netdev wire{end}"
            ));
        }
        cable
    }

    pub fn block(&self, packets: Packets) {
        // The opcode follows the IP and UDP headers, and its top three bits name the transport.
        let only = if packets == Packets::Roce { "" } else { "match u8 0 0xe0 at 28" };
        let add = |filter: String| {
            run(&format!("for end in 0 1; do tc filter add dev wire$end ingress {filter}; done"));
        };
        if let Packets::NotOfClass(class) = packets {
            add(format!("protocol ip prio 1 u32 match ip dsfield {class:#x} 0xfc action pass"));
        }
        add(format!("protocol ip prio 2 u32 match ip dport 4791 0xffff {only} action drop"));
    }

    pub fn unblock(&self) {
        run("for end in 0 1; do tc filter del dev wire$end ingress; done");
    }
}

impl Drop for Cable {
    fn drop(&mut self) {
        // The devices go with their interfaces, but in the background.
        let script = "rdma link delete rxe_wire0; rdma link delete rxe_wire1; ip link delete wire0";
        let _ = Command::new("sh").args(["-c", script]).output();
    }
}
