//! Macros that instantiate a test for each transport or fabric.

/// For each `module: argument`, defines a module with a `#[test]` that calls `run(argument, test)` for each test.
#[macro_export]
macro_rules! variants {
    (@tests $run:expr, $argument:expr, [$($test:ident),* $(,)?]) => {$(
        #[test]
        fn $test() {
            $run($argument, super::$test);
        }
    )*};
    ($run:expr, {$($(#[$attribute:meta])* $module:ident: $argument:expr),* $(,)?}, $tests:tt) => {$(
        $(#[$attribute])*
        mod $module {
            use super::*;
            $crate::variants!(@tests $run, $argument, $tests);
        }
    )*};
}

/// Runs each `async fn(&Fabric)` between ranks, on every transport. The tests after `pairs:` take their peers from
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
        $crate::variants!($crate::fabric::Fabric::run, {
            $module: $crate::fabric::Fabric::$ends($crate::fabric::Links::$links, $crate::fabric::Variant::$variant)
        }, [$($test),*]);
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

/// Runs each `async fn(&Fabric)` on connections, over every transport.
#[macro_export]
macro_rules! service {
    ($($test:ident),* $(,)?) => {
        $crate::conformance!(@between of_connections: $($test)*);
    };
}
