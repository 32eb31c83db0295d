//! How long a rank goes on looking for an answer before it sleeps.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

/// How often a waiting future offers its core to other ranks. With no taker, that lasts about as long
/// as a spin.
const OFFERS: u32 = 32;

/// Ranks that only wait give a core back well within this. Whoever keeps it longer is computing, and a
/// sleeper would have been woken sooner.
const LONG_ABSENCE: Duration = Duration::from_micros(500);

/// After such an absence the rank sleeps instead for up to this many times as long, which bounds its loss.
const ABSTINENCE: u32 = 16;

/// How many offers that are soon returned make up for one that is not.
const FORGIVENESS: u32 = 16;

#[derive(Clone, Copy)]
pub(crate) struct WaitPolicy {
    /// How long to go on looking after the last event. Zero where that would only hold up the peer.
    pub(super) spin: Duration,
    /// Whether to look again each time the core's other ranks have had a turn.
    pub(super) shares_core: bool,
    abstains_until: Option<Instant>,
    /// Long absences, in units of offers. The first two cost nothing: making a link causes one.
    grudge: u32,
}

impl WaitPolicy {
    /// How long a rank with a core of its own looks for an answer before it sleeps. A sleep and its
    /// wake-up cost about as much.
    pub const SPIN: Duration = Duration::from_micros(50);

    /// For a rank whose peers, if it has any, run on its own runtime.
    pub const SLEEPING: Self = Self::spinning(Duration::ZERO);

    /// For a rank that has to share its core. A switch of processes costs a fifth of a sleep and its wake-up.
    pub const SHARING: Self = Self { shares_core: true, ..Self::SLEEPING };

    /// For a listener or a client, which knows nothing of who else runs.
    pub fn of_service() -> Self {
        static HAS_CORES: LazyLock<bool> = LazyLock::new(|| {
            std::thread::available_parallelism().is_ok_and(|cores| cores.get() > 1)
        });
        if *HAS_CORES { Self::spinning(Self::SPIN) } else { Self::SHARING }
    }

    pub const fn spinning(spin: Duration) -> Self {
        Self { spin, shares_core: false, abstains_until: None, grudge: 0 }
    }

    /// Whether a future that has made so many `offers` in vain should make another.
    pub(super) fn allows_offer(&mut self, offers: u32) -> bool {
        self.abstains_until.take_if(|until| *until <= Instant::now());
        self.grudge = self.grudge.saturating_sub(self.abstains_until.is_none().into());
        offers < OFFERS && self.abstains_until.is_none()
    }

    pub(super) fn abstain(&mut self, absence: Duration) {
        let factor = (1 << (self.grudge / FORGIVENESS)) / 2;
        self.grudge += if factor < ABSTINENCE { FORGIVENESS } else { 0 };
        self.abstains_until = Some(Instant::now() + factor * absence.min(20 * LONG_ABSENCE));
    }
}

/// Lets other processes have this core. Returns how long they kept it, if that was too long.
pub(super) fn offer_core() -> Option<Duration> {
    let start = Instant::now();
    std::thread::yield_now();
    Some(start.elapsed()).filter(|&absence| absence > LONG_ABSENCE)
}
