//! How much a poll pays to hear of a frame sooner than the descriptor would tell.
//!
//! Only a system call can look at a socket, and a caller that spins may be waiting for another
//! transport. So recent traffic decides what a look does:
//!
//! | Traffic | A look |
//! | --- | --- |
//! | none for [`WARMTH`] looks | does nothing: the descriptor tells of the next frame |
//! | with several peers | asks epoll, if the caller is spinning |
//! | with one peer, [`STREAK`] times | reads that socket, which meanwhile wakes nobody |

/// The looks that follow any traffic. They take about as long as a caller spins before it sleeps.
const WARMTH: u32 = 256;

/// Focusing and giving it up take three system calls, which this many reads and writes make up for.
const STREAK: u32 = 16;

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Look {
    Nowhere,
    Everywhere,
    At(u32),
    /// The same, and from now on this peer's frames are not to make the descriptor readable.
    Focus(u32),
    /// They are to again.
    Release(u32),
}

#[derive(Default)]
pub(crate) struct Attention {
    /// The peer of the last traffic.
    peer: u32,
    streak: u32,
    warmth: u32,
    is_focused: bool,
}

impl Attention {
    /// Notes a read or a write. Returns the peer that has lost the focus by it, if one has.
    #[inline]
    pub fn note(&mut self, peer: u32) -> Option<u32> {
        let released = if peer == self.peer { None } else { self.release() };
        (self.peer, self.streak, self.warmth) = (peer, self.streak.saturating_add(1), WARMTH);
        released
    }

    /// Gives up the focus, and returns the peer that had it.
    pub fn release(&mut self) -> Option<u32> {
        self.streak = 0;
        std::mem::take(&mut self.is_focused).then_some(self.peer)
    }

    #[inline]
    pub fn look(&mut self, is_spinning: bool) -> Look {
        if self.warmth == 0 || !is_spinning && !self.is_focused {
            return Look::Nowhere;
        }
        self.warmth -= 1;
        if self.warmth == 0 {
            self.release().map_or(Look::Nowhere, Look::Release)
        } else if self.streak < STREAK {
            Look::Everywhere
        } else if std::mem::replace(&mut self.is_focused, true) {
            Look::At(self.peer)
        } else {
            Look::Focus(self.peer)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn focused_on(peer: u32) -> Attention {
        let mut attention = Attention::default();
        (0..STREAK).for_each(|_| assert_eq!(attention.note(peer), None));
        assert_eq!(attention.look(false), Look::Nowhere);
        assert_eq!(attention.look(true), Look::Focus(peer));
        attention
    }

    #[test]
    fn idle_links_soon_cost_no_system_call() {
        assert_eq!(Attention::default().look(true), Look::Nowhere);
        let mut attention = focused_on(3);
        (2..WARMTH).for_each(|_| assert_eq!(attention.look(false), Look::At(3)));
        assert_eq!(attention.look(true), Look::Release(3));
        (0..10_000).for_each(|_| assert_eq!(attention.look(true), Look::Nowhere));
    }

    #[test]
    fn traffic_with_another_peer_ends_the_focus() {
        let mut attention = focused_on(3);
        assert_eq!(attention.note(4), Some(3));
        assert_eq!(attention.look(true), Look::Everywhere);
        assert_eq!(attention.look(false), Look::Nowhere);
    }
}
