//! Macros that make one test of an `async fn(&Fabric)` for each fabric.

/// Runs these between ranks, on every transport. Those after `pairs:` take their peers from
/// `Fabric::pair` or `Fabric::ends`, and also run between a listener and its client.
macro_rules! conformance {
    (pairs: $($pair:ident),* $(,)?) => {
        conformance!(; pairs: $($pair),*);
    };
    ($($test:ident),* $(,)? $(; pairs: $($pair:ident),* $(,)?)?) => {
        conformance!(@ranks $($test)* $($($pair)*)?);
        $(
            conformance!(@on connection_shm, of_connections, Shm, Default: $($pair)*);
            conformance!(@on connection_tcp_tiny, of_connections, Tcp, Tiny: $($pair)*);
            #[cfg(feature = "rdma")]
            conformance!(@on connection_rdma, of_connections, Rdma, Default: $($pair)*);
        )?
    };
    (@ranks $($test:ident)*) => {
        conformance!(@on in_process, of_ranks, InProcess, Default: $($test)*);
        conformance!(@on in_process_tiny, of_ranks, InProcess, Tiny: $($test)*);
        conformance!(@between of_ranks: $($test)*);
    };
    (@between $ends:ident: $($test:ident)*) => {
        conformance!(@on shm, $ends, Shm, Default: $($test)*);
        conformance!(@on shm_threads, $ends, Shm, Threads: $($test)*);
        conformance!(@on shm_tiny, $ends, Shm, Tiny: $($test)*);
        conformance!(@on tcp, $ends, Tcp, Default: $($test)*);
        conformance!(@on tcp_tiny, $ends, Tcp, Tiny: $($test)*);
        #[cfg(feature = "rdma")]
        conformance!(@on rdma, $ends, Rdma, Default: $($test)*);
        #[cfg(feature = "rdma")]
        conformance!(@on rdma_tiny, $ends, Rdma, Tiny: $($test)*);
    };
    (@on $module:ident, $ends:ident, $links:ident, $variant:ident: $($test:ident)*) => {
        mod $module {
            use crate::fabric::{Fabric, Links, Variant};
            $(
                #[test]
                fn $test() {
                    Fabric::$ends(Links::$links, Variant::$variant).run(super::$test);
                }
            )*
        }
    };
}

/// As [`conformance!`], and also on a mix of shared memory and each network.
macro_rules! one_sided {
    ($($test:ident),* $(,)?) => {
        conformance!($($test),*);
        conformance!(@on shm_and_tcp, of_ranks, ShmAndTcp, Threads: $($test)*);
        #[cfg(feature = "rdma")]
        conformance!(@on mixed, of_ranks, Mixed, Threads: $($test)*);
    };
}

/// Runs these on connections, over every transport.
#[allow(unused_macros, reason = "the tests of services use it")]
macro_rules! service {
    ($($test:ident),* $(,)?) => {
        conformance!(@between of_connections: $($test)*);
    };
}
