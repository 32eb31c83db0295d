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

/// Runs each `async fn(&Fabric)` after the colon on the fabrics that are named before it:
///
/// - `conformance`: between ranks, on every transport. The tests after `pairs:` also run on connections.
/// - `one_sided`: as `conformance`, and also on a mix of shared memory and each network.
/// - `service`: on connections, over every transport.
/// - `module = constructor(links, variant)`: on that one fabric.
///
/// [`tests_below!`](crate::tests_below) calls it with the tests of a file.
#[macro_export]
macro_rules! suite {
    (conformance: $($test:ident),*; pairs: $($pair:ident),*) => {
        $crate::suite!(conformance: $($test,)* $($pair),*);
        $crate::suite!(connection_shm = of_connections(Shm, Default): $($pair),*);
        $crate::suite!(connection_tcp_tiny = of_connections(Tcp, Tiny): $($pair),*);
        #[cfg(feature = "rdma")]
        $crate::suite!(connection_rdma = of_connections(Rdma, Default): $($pair),*);
    };
    (conformance: $($test:ident),*) => {
        $crate::suite!(in_process = of_ranks(InProcess, Default): $($test),*);
        $crate::suite!(in_process_tiny = of_ranks(InProcess, Tiny): $($test),*);
        $crate::suite!(@transports of_ranks: $($test),*);
    };
    (one_sided: $($test:ident),*) => {
        $crate::suite!(conformance: $($test),*);
        $crate::suite!(shm_and_tcp = of_ranks(ShmAndTcp, Threads): $($test),*);
        #[cfg(feature = "rdma")]
        $crate::suite!(mixed = of_ranks(Mixed, Threads): $($test),*);
    };
    (service: $($test:ident),*) => {
        $crate::suite!(@transports of_connections: $($test),*);
    };
    (@transports $ends:ident: $($test:ident),*) => {
        $crate::suite!(shm = $ends(Shm, Default): $($test),*);
        $crate::suite!(shm_threads = $ends(Shm, Threads): $($test),*);
        $crate::suite!(shm_tiny = $ends(Shm, Tiny): $($test),*);
        $crate::suite!(tcp = $ends(Tcp, Default): $($test),*);
        $crate::suite!(tcp_tiny = $ends(Tcp, Tiny): $($test),*);
        #[cfg(feature = "rdma")]
        $crate::suite!(rdma = $ends(Rdma, Default): $($test),*);
        #[cfg(feature = "rdma")]
        $crate::suite!(rdma_tiny = $ends(Rdma, Tiny): $($test),*);
    };
    ($module:ident = $ends:ident($links:ident, $variant:ident): $($test:ident),+ $(,)?) => {
        $crate::variants!($crate::fabric::Fabric::run, {
            $module: $crate::fabric::Fabric::$ends($crate::fabric::Links::$links, $crate::fabric::Variant::$variant)
        }, [$($test),*]);
    };
}
