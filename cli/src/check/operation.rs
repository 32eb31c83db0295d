//! The kinds of operation that a check tries.

use anyhow::Result;
use telpher::{Communicator, Counters, Peer, Window};

use super::payload::payload;

/// One operation as one rank sees it. All ranks run it at once, each towards the rank a fixed distance ahead, so every
/// rank is both an origin and a target.
pub struct Exchange<'a> {
    pub world: &'a Communicator,
    pub window: &'a Window<u8>,
    pub counters: &'a Counters,
    pub to: Peer,
    pub from: Peer,
    /// No other exchange has this tag.
    pub tag: u64,
    pub len: usize,
    pub seed: u64,
}

impl Exchange<'_> {
    /// The data that `rank` provides.
    pub fn data_of(&self, rank: usize) -> Vec<u8> {
        payload([self.seed, self.tag, rank as u64], self.len)
    }

    pub fn outgoing(&self) -> Vec<u8> {
        self.data_of(self.world.rank())
    }

    pub fn incoming(&self) -> Vec<u8> {
        self.data_of(self.from.rank())
    }
}

/// Lists each operation once: its variant, its name, and the method of [`Exchange`] that tries it.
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

            pub async fn run(self, exchange: &Exchange<'_>) -> Result<()> {
                match self {
                    $(Self::$variant => exchange.$method().await,)*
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
