//! Where windows and buffers get their pages.

#![forbid(unsafe_code)]

use std::io;
use std::sync::{Arc, Once};

use telpher_memory::Arena;

use super::{Exposed, Pages, Registrar, Rights};
use crate::warning::warn;
use crate::{Error, Result};

pub(crate) struct Pool {
    arena: Arena,
    registrars: Vec<Arc<dyn Registrar>>,
    warning: Once,
}

impl Pool {
    pub fn new(arena: Arena, registrars: Vec<Arc<dyn Registrar>>) -> Self {
        Self { arena, registrars, warning: Once::new() }
    }

    /// Whether allocating pins pages, which takes time in proportion to their number.
    pub fn pins(&self) -> bool {
        !self.registrars.is_empty()
    }

    /// Zeroed pages for `count` values of `size` bytes. Pages that a device will not register are
    /// still good for frames, so that is only a warning.
    pub fn allocate(&self, count: usize, size: usize, rights: Rights) -> Result<Pages> {
        // Only a window is written by others, and it has an accumulate lock as well.
        let footprint = |len| if rights == Rights::Read { len } else { Exposed::footprint(len) };
        let block = count.checked_mul(size).map(footprint).ok_or(io::ErrorKind::OutOfMemory.into());
        let block = block.and_then(|len| self.arena.allocate(len)).map_err(|cause| {
            Error::system(format!("allocate {count} values of {size} byte(s)"), cause)
        })?;
        let mut registrations = Vec::new();
        for registrar in self.registrars.iter().filter(|_| !block.is_empty()) {
            match registrar.register(block.mapping().clone(), rights) {
                Ok(registration) => registrations.push(registration),
                Err(cause) => self.warning.call_once(|| {
                    warn(format_args!("{cause}; such memory is reached by messages instead"));
                }),
            }
        }
        Ok(Pages { registrations, block })
    }
}
