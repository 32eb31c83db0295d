//! Rank 0 with a part, and rank 1 to send it frames.

use super::actor::turn;
use super::network::{Capability, Network, expose, expose_unshared};
use crate::config::Settings;
use crate::memory::Exposed;
use crate::protocol::{Core, WindowId};

/// The bytes of the part.
pub const LEN: usize = 64;

pub struct Pair {
    network: Network,
    pub cores: Vec<Core>,
    pub window: WindowId,
}

impl Pair {
    pub fn new() -> Self {
        Self::with(expose)
    }

    /// The part's window is still being made.
    pub fn unshared() -> Self {
        Self::with(expose_unshared)
    }

    fn with(expose: fn(&mut Core, usize) -> (WindowId, Exposed)) -> Self {
        let network = Network::new(2, 8);
        let mut cores = network.cores(Capability::Frames, &Settings::default());
        let (window, _) = expose(&mut cores[0], LEN);
        Self { network, cores, window }
    }

    /// Has rank 0 take the next frame of rank 1's.
    pub fn deliver(&mut self) {
        assert!(self.network.lock().deliver(1, 0));
        turn(&mut self.cores[0], |core| core.drain(&mut ()));
    }

    /// Has rank 0 take every frame that rank 1 has sent.
    pub fn deliver_all(&mut self) {
        while self.network.lock().deliver(1, 0) {
            turn(&mut self.cores[0], |core| core.drain(&mut ()));
        }
    }
}
