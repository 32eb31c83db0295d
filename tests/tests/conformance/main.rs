//! The promises of the API, checked on every transport with the default limits and with tiny ones.
//!
//! A test's path is its subject, its fabric and its behaviour: `order::shm_tiny::…`. After each, the
//! harness checks that descriptors, credits, records and buffers have all come back.

/// Runs each of these `async fn(&Fabric)` on every fabric.
macro_rules! conformance {
    ($($test:ident),* $(,)?) => {
        conformance!(@on in_process, InProcess, Default: $($test)*);
        conformance!(@on in_process_tiny, InProcess, Tiny: $($test)*);
        conformance!(@on shm, Shm, Default: $($test)*);
        conformance!(@on shm_threads, Shm, Threads: $($test)*);
        conformance!(@on shm_tiny, Shm, Tiny: $($test)*);
        conformance!(@on tcp, Tcp, Default: $($test)*);
        conformance!(@on tcp_tiny, Tcp, Tiny: $($test)*);
        #[cfg(feature = "rdma")]
        conformance!(@on rdma, Rdma, Default: $($test)*);
        #[cfg(feature = "rdma")]
        conformance!(@on rdma_tiny, Rdma, Tiny: $($test)*);
    };
    (@on $module:ident, $links:ident, $variant:ident: $($test:ident)*) => {
        mod $module {
            use crate::fabric::{Fabric, Links, Variant};
            $(
                #[test]
                fn $test() {
                    Fabric::run(Links::$links, Variant::$variant, super::$test);
                }
            )*
        }
    };
}

/// As [`conformance!`], and also on a mix of shared memory and each network.
macro_rules! one_sided {
    ($($test:ident),* $(,)?) => {
        conformance!($($test),*);
        conformance!(@on shm_and_tcp, ShmAndTcp, Threads: $($test)*);
        #[cfg(feature = "rdma")]
        conformance!(@on mixed, Mixed, Threads: $($test)*);
    };
}

mod atomics;
mod batches;
mod cancellation;
mod choice;
mod closing;
mod collectives;
mod communicators;
mod fabric;
mod halos;
mod layouts;
mod limits;
mod links;
mod matching;
mod messages;
mod order;
mod packers;
mod payload;
mod places;
mod progress;
mod reference;
mod requests;
mod synchronisation;
mod warnings;
mod windows;
