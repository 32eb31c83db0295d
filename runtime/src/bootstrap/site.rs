//! Where a rank runs.

use std::fs;
use std::os::unix::ffi::OsStringExt;

use serde::{Deserialize, Serialize};

use crate::transport::Transport;

/// What a rank knows of the machine that it runs on. Tests substitute their own.
pub(crate) struct LocalMachine {
    pub site: Site,
    pub rdma_device: Option<String>,
    pub address_of: Box<AddressOf>,
}

/// Gives the address at which other ranks are told to reach a transport.
type AddressOf = dyn Fn(&dyn Transport) -> Vec<u8> + Send + Sync;

impl LocalMachine {
    pub fn of_this_process() -> Self {
        // Without /proc, the host's name is the best that there is.
        let name = |_| rustix::system::uname().nodename().to_bytes().to_vec();
        let machine = fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_else(name);
        let namespace = fs::read_link("/proc/thread-self/ns/net").unwrap_or_default();
        let site = Site { machine, namespace: namespace.into_os_string().into_vec() };
        let address_of = Box::new(|transport: &dyn Transport| transport.address());
        Self { site, rdma_device: rdma_device(), address_of }
    }
}

/// Ranks whose sites differ cannot share memory. Equal sites are confirmed by a [`beacon`](super::beacon).
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Site {
    /// The same for all ranks under one kernel.
    pub machine: Vec<u8>,
    /// The same for all ranks of a machine that are in one network namespace. The two fields together name a *host*.
    pub namespace: Vec<u8>,
}

/// The name of an RDMA device of this machine that has an active port. It opens nothing, and needs no library.
fn rdma_device() -> Option<String> {
    let list = |path: std::path::PathBuf| fs::read_dir(path).into_iter().flatten().flatten();
    let is_active = |port: fs::DirEntry| {
        fs::read_to_string(port.path().join("state")).is_ok_and(|state| state.contains("ACTIVE"))
    };
    let devices = list("/sys/class/infiniband".into());
    let active = devices.filter(|device| list(device.path().join("ports")).any(is_active));
    active.map(|device| device.file_name().to_string_lossy().into_owned()).min()
}
