//! Whole pages that peers can map and devices can reach.

#![forbid(unsafe_code)]

use std::any::Any;
use std::io;
use std::sync::Arc;

use telpher_memory::{Block, Mapping};

/// What peers may do to registered memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Rights {
    Read,
    ReadWrite,
    /// The device's own atomics, where it has any, and reads.
    Atomic,
}

/// A transport's record of registered memory. Dropping it ends all access by the device.
pub(crate) type Registration = Box<dyn Any + Send + Sync>;

/// Registers memory with a transport's devices. It may be slow, so no lock is held meanwhile.
pub(crate) trait Registrar: Send + Sync {
    /// The registration keeps `memory`, which is never empty, mapped.
    fn register(&self, memory: Arc<Mapping>, rights: Rights) -> io::Result<Registration>;
}

/// A block of the endpoint's arena, with the registrations that belong to it.
pub(crate) struct Pages {
    // Declared first, so that devices lose their access before the block is freed.
    pub registrations: Vec<Registration>,
    pub block: Block,
}

impl Pages {
    /// Lets go of the pages without clearing them, since peers may still have them mapped.
    pub fn abandon(self) {
        drop(self.registrations);
        self.block.abandon();
    }

    /// The registration of type `R`, if these pages have one.
    pub fn registration<R: Any>(&self) -> Option<&R> {
        self.registrations.iter().find_map(|registration| registration.downcast_ref())
    }
}
