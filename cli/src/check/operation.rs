//! The kinds of operation that a check tries.

use anyhow::Result;

use super::Checker;

/// Lists each operation once: its variant, its name, and the method of [`Checker`] that tries it.
macro_rules! operations {
    ($($variant:ident $name:literal $method:ident,)*) => {
        #[derive(Clone, Copy, PartialEq, PartialOrd)]
        pub enum Operation {
            $($variant,)*
        }

        impl Operation {
            pub const ALL: [Self; [$($name),*].len()] = [$(Self::$variant),*];

            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }

            pub async fn run(self, checker: &Checker) -> Result<()> {
                match self {
                    $(Self::$variant => checker.$method().await,)*
                }
            }
        }
    };
}

operations! {
    Send "send" send,
    Synchronous "synchronous send" synchronous,
    Buffered "buffered send" buffered,
    SendRecv "sendrecv" sendrecv,
    RecvVec "recv_vec" recv_vec,
    Wildcards "wildcard receive" wildcards,
    Short "receive that is too short" short,
    Probe "probe" probe,
    Claim "claim" claim,
    Requests "request set" requests,
    OwnedVec "owned Vec" owned_vec,
    PoolBuffer "pool buffer" pool_buffer,
    Packer "async packer" packer,
    Datatypes "datatypes" datatypes,
    Put "put" put,
    Get "get" get,
    Strided "strided put and get" strided,
    Notify "notifying put" notify,
    Accumulate "accumulate" accumulate,
    Atomics "atomics" atomics,
    Counters "counters" counters,
    Lock "lock" lock,
    Batch "batch" batch,
    Barrier "barrier" barrier,
    Broadcast "broadcast" broadcast,
    Reductions "reductions" reductions,
    Gathers "gather and scatter" gathers,
    Alltoall "alltoall" alltoall,
    Communicators "communicators" communicators,
    Halo "halo plan" halo,
}

impl Operation {
    /// Whether it involves all ranks alike, and so need not be tried for each distance.
    pub fn is_collective(self) -> bool {
        self > Self::Barrier
    }
}
