//! The maker of this processor, which decides the best size of a ring and the fastest way to fill it.

#![forbid(unsafe_code)]

use std::sync::LazyLock;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Vendor {
    Intel,
    Amd,
    Other,
}

/// Asked once, since in a virtual machine the question goes to the hypervisor.
pub(crate) static VENDOR: LazyLock<Vendor> = LazyLock::new(|| {
    #[cfg(target_arch = "x86_64")]
    let name = std::arch::x86_64::__cpuid(0).ebx.to_le_bytes();
    #[cfg(not(target_arch = "x86_64"))]
    let name = [0; 4];
    match &name {
        b"Genu" => Vendor::Intel,
        b"Auth" => Vendor::Amd,
        _ => Vendor::Other,
    }
});
