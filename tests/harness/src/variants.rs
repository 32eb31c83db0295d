//! Macros that make one test of an `async fn(&Fabric)` for each fabric.

/// Runs these between ranks, on every transport. Those after `pairs:` take their peers from
/// `Fabric::pair` or `Fabric::ends`, and also run between a listener and its client.
#[macro_export]
macro_rules! conformance {
    (pairs: $($pair:ident),* $(,)?) => {
        $crate::conformance!(; pairs: $($pair),*);
    };
    ($($test:ident),* $(,)? $(; pairs: $($pair:ident),* $(,)?)?) => {
        $crate::conformance!(@ranks $($test)* $($($pair)*)?);
        $(
            $crate::conformance!(@on connection_shm, of_connections, Shm, Default: $($pair)*);
            $crate::conformance!(@on connection_tcp_tiny, of_connections, Tcp, Tiny: $($pair)*);
            #[cfg(feature = "rdma")]
            $crate::conformance!(@on connection_rdma, of_connections, Rdma, Default: $($pair)*);
        )?
    };
    (@ranks $($test:ident)*) => {
        $crate::conformance!(@on in_process, of_ranks, InProcess, Default: $($test)*);
        $crate::conformance!(@on in_process_tiny, of_ranks, InProcess, Tiny: $($test)*);
        $crate::conformance!(@between of_ranks: $($test)*);
    };
    (@between $ends:ident: $($test:ident)*) => {
        $crate::conformance!(@on shm, $ends, Shm, Default: $($test)*);
        $crate::conformance!(@on shm_threads, $ends, Shm, Threads: $($test)*);
        $crate::conformance!(@on shm_tiny, $ends, Shm, Tiny: $($test)*);
        $crate::conformance!(@on tcp, $ends, Tcp, Default: $($test)*);
        $crate::conformance!(@on tcp_tiny, $ends, Tcp, Tiny: $($test)*);
        #[cfg(feature = "rdma")]
        $crate::conformance!(@on rdma, $ends, Rdma, Default: $($test)*);
        #[cfg(feature = "rdma")]
        $crate::conformance!(@on rdma_tiny, $ends, Rdma, Tiny: $($test)*);
    };
    (@on $module:ident, $ends:ident, $links:ident, $variant:ident: $($test:ident)*) => {
        mod $module {
            use $crate::fabric::{Fabric, Links, Variant};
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
#[macro_export]
macro_rules! one_sided {
    ($($test:ident),* $(,)?) => {
        $crate::conformance!($($test),*);
        $crate::conformance!(@on shm_and_tcp, of_ranks, ShmAndTcp, Threads: $($test)*);
        #[cfg(feature = "rdma")]
        $crate::conformance!(@on mixed, of_ranks, Mixed, Threads: $($test)*);
    };
}

/// Runs these on connections, over every transport.
#[macro_export]
macro_rules! service {
    ($($test:ident),* $(,)?) => {
        $crate::conformance!(@between of_connections: $($test)*);
    };
}
