//! What sysfs says of the RDMA devices, and of how far they are from each CPU.

#![forbid(unsafe_code)]

use std::fs;
use std::path::{Path, PathBuf};

/// The NUMA distance from a node to itself, which also stands for one that is unknown.
pub(crate) const LOCAL: u32 = 10;

pub(crate) struct Topology {
    sysfs: PathBuf,
}

impl Topology {
    pub fn of_this_machine() -> Self {
        Self { sysfs: "/sys".into() }
    }

    /// The devices that the kernel has, whether or not libibverbs has a provider for them.
    pub fn devices(&self) -> Vec<String> {
        names(&self.sysfs.join("class/infiniband"))
    }

    /// A port's speed in Mb/s, or zero if it is unknown. Unlike `active_speed`, the file covers every generation.
    pub fn speed(&self, device: &str, port: u8) -> u32 {
        let rate = self.of_device(device, &format!("ports/{port}/rate"));
        let gigabits = rate.split(' ').next().and_then(|number| number.parse::<f32>().ok());
        (gigabits.unwrap_or_default() * 1000.0) as u32
    }

    /// The NUMA node that a device is attached to, if the machine says.
    pub fn node(&self, device: &str) -> Option<usize> {
        self.of_device(device, "device/numa_node").parse().ok()
    }

    /// The NUMA distance from a device to each CPU, by the CPU's number. It is empty if the device has no node.
    pub fn distances(&self, device: &str) -> Vec<u32> {
        let Some(own) = self.node(device) else { return Vec::new() };
        let of_nodes = |file: String| read(&self.sysfs.join("devices/system/node").join(file));
        // The row has a column for each node that is online, and their numbers may have gaps.
        let (nodes, row) = (of_nodes("online".into()), of_nodes(format!("node{own}/distance")));
        let mut by_cpu = Vec::new();
        for (node, distance) in numbers(&nodes).zip(row.split(' ')) {
            for cpu in numbers(&of_nodes(format!("node{node}/cpulist"))) {
                by_cpu.resize(by_cpu.len().max(cpu + 1), LOCAL);
                by_cpu[cpu] = distance.parse().unwrap_or(LOCAL);
            }
        }
        by_cpu
    }

    /// Why no IP address leads to a usable port of `device`, and what to do about it.
    pub fn why_unusable(&self, device: &str) -> String {
        let ports = names(&self.sysfs.join("class/infiniband").join(device).join("ports"));
        let of_port = |port: &String, file| self.of_device(device, &format!("ports/{port}/{file}"));
        let active = ports.iter().find(|port| of_port(port, "state").ends_with(": ACTIVE"));
        let kind = self.of_device(device, "node_type");
        match (kind.split_once(": ").map_or("CA", |(_, name)| name), active) {
            ("RNIC", _) => format!(
                "{device} speaks iWARP, which is not supported (switch it to RoCE if it has that mode, or use TCP)"
            ),
            ("CA", None) => format!(
                "{device} has no active port (see `rdma link`, and check the cable, and on InfiniBand the subnet manager)"
            ),
            ("CA", Some(port)) if of_port(port, "link_layer") == "InfiniBand" => format!(
                "{device} has no IPoIB interface that is up and has an address (`modprobe ib_ipoib` makes the interface)"
            ),
            ("CA", Some(_)) => format!(
                "no IP address belongs to {device} (give its network interface one, and see `ip address` and `rdma link`)"
            ),
            _ => format!(
                "{device} has no reliable-connected queue pairs, as EFA and usNIC have none (use TCP)"
            ),
        }
    }

    fn of_device(&self, device: &str, file: &str) -> String {
        read(&self.sysfs.join("class/infiniband").join(device).join(file))
    }
}

/// A file's text, or none if it cannot be read.
fn read(file: &Path) -> String {
    fs::read_to_string(file).unwrap_or_default().trim().into()
}

fn names(directory: &Path) -> Vec<String> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut names: Vec<String> =
        entries.map(|entry| entry.file_name().to_string_lossy().into()).collect();
    names.sort();
    names
}

/// The numbers in a list such as `0-3,8`.
fn numbers(list: &str) -> impl Iterator<Item = usize> {
    let range = |item: &str| {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        Some(first.parse().ok()?..=last.parse().ok()?)
    };
    list.split(',').filter_map(range).flatten()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs `test` on a sysfs that has these files.
    fn with_files(files: &[(&str, &str)], test: impl FnOnce(&Topology)) {
        let name = format!("telpher-sysfs-{}-{:p}", std::process::id(), &files);
        let topology = Topology { sysfs: std::env::temp_dir().join(name) };
        for (file, text) in files {
            let file = topology.sysfs.join(file);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, format!("{text}\n")).unwrap();
        }
        test(&topology);
        fs::remove_dir_all(topology.sysfs).unwrap();
    }

    #[test]
    fn speed_and_distances_are_read_as_the_kernel_writes_them() {
        let files = [
            ("class/infiniband/mlx5_0/ports/1/rate", "400 Gb/sec (4X NDR)"),
            ("class/infiniband/mlx5_0/device/numa_node", "2"),
            ("class/infiniband/rxe0/ports/1/rate", "2.5 Gb/sec (1X SDR)"),
            ("class/infiniband/rxe0/device/numa_node", "-1"),
            ("devices/system/node/online", "0,2-3"),
            ("devices/system/node/node0/cpulist", "0-1,4"),
            ("devices/system/node/node2/cpulist", "2-3,5"),
            ("devices/system/node/node2/distance", "32 10 12"),
            ("devices/system/node/node3/cpulist", ""),
        ];
        with_files(&files, |topology| {
            assert_eq!(topology.devices(), ["mlx5_0", "rxe0"]);
            let speeds = ["mlx5_0", "rxe0", "none"].map(|device| topology.speed(device, 1));
            assert_eq!(speeds, [400_000, 2500, 0]);
            assert_eq!(topology.distances("mlx5_0"), [32, 32, 10, 10, 32, 10]);
            assert_eq!(topology.distances("rxe0"), []);
        });
    }

    #[test]
    fn each_kind_of_unusable_device_gets_its_own_advice() {
        for (kind, state, layer, advice) in [
            ("4: RNIC", "4: ACTIVE", "Ethernet", "speaks iWARP"),
            ("7: unspecified", "4: ACTIVE", "Unknown", "no reliable-connected queue pairs"),
            ("1: CA", "2: INIT", "InfiniBand", "subnet manager"),
            ("1: CA", "4: ACTIVE", "InfiniBand", "ib_ipoib"),
            ("1: CA", "4: ACTIVE", "Ethernet", "give its network interface one"),
        ] {
            let files = [
                ("class/infiniband/card/node_type", kind),
                ("class/infiniband/card/ports/1/state", state),
                ("class/infiniband/card/ports/1/link_layer", layer),
            ];
            with_files(&files, |topology| {
                let why = topology.why_unusable("card");
                assert!(why.contains(advice), "{why}");
            });
        }
    }
}
