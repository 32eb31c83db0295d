//! A server and its clients as real processes: floods, churn, idle peers, deaths and pauses.
//!
//! The test is the server. Counts are a hundredth where the device is emulated. `--nocapture` prints
//! the figures.

/// Runs each of these `fn(TransportKind)` over every transport.
macro_rules! on_every_transport {
    ($($test:ident),* $(,)?) => {
        on_every_transport!(@on shm, Shm: $($test)*);
        on_every_transport!(@on tcp, Tcp: $($test)*);
        #[cfg(feature = "rdma")]
        on_every_transport!(@on rdma, Rdma: $($test)*);
    };
    (@on $module:ident, $kind:ident: $($test:ident)*) => {
        mod $module {
            $(
                #[test]
                fn $test() {
                    super::$test(telpher::TransportKind::$kind);
                }
            )*
        }
    };
}

mod cast;
mod failures;
mod load;
mod loopback;
