//! When a poll makes a system call, to find a frame sooner than the descriptor would report it.
//!
//! Only a system call can check a socket, and a caller that spins may be waiting for another transport. So recent
//! traffic decides:
//!
//! | Traffic | A poll |
//! | --- | --- |
//! | none for [`WINDOW`] polls | does nothing: the descriptor tells of the next frame |
//! | with several peers | asks epoll, if the caller is spinning |
//! | with one peer, [`STREAK`] times | reads that socket, which is muted meanwhile (the *focus*) |

/// The busy polls that follow any traffic. They take about as long as a caller spins before it sleeps.
const WINDOW: u32 = 4096;

/// Focusing and giving it up take three system calls, which this many reads and writes make up for.
const STREAK: u32 = 16;

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum PollAction {
    Skip,
    Epoll,
    Read(u32),
    /// Reads this peer's socket, and mutes it in the epoll set.
    Focus(u32),
    /// Unmutes this peer's socket.
    Release(u32),
}

#[derive(Default)]
pub(crate) struct BusyPoll {
    /// The peer of the last traffic.
    peer: u32,
    streak: u32,
    polls_left: u32,
    is_focused: bool,
}

impl BusyPoll {
    /// Notes a read or a write. Returns the peer that thereby loses the focus, if there is one.
    #[inline]
    pub fn note(&mut self, peer: u32) -> Option<u32> {
        let released = if peer == self.peer { None } else { self.release() };
        (self.peer, self.streak, self.polls_left) = (peer, self.streak.saturating_add(1), WINDOW);
        released
    }

    /// Gives up the focus, and returns the peer that had it.
    pub fn release(&mut self) -> Option<u32> {
        self.streak = 0;
        std::mem::take(&mut self.is_focused).then_some(self.peer)
    }

    #[inline]
    pub fn next_action(&mut self, is_spinning: bool) -> PollAction {
        if self.polls_left == 0 || !is_spinning && !self.is_focused {
            return PollAction::Skip;
        }
        self.polls_left -= 1;
        if self.polls_left == 0 {
            self.release().map_or(PollAction::Skip, PollAction::Release)
        } else if self.streak < STREAK {
            PollAction::Epoll
        } else if std::mem::replace(&mut self.is_focused, true) {
            PollAction::Read(self.peer)
        } else {
            PollAction::Focus(self.peer)
        }
    }

    /// Whether every poll is skipped until there is traffic again.
    #[inline]
    pub fn has_ended(&self) -> bool {
        self.polls_left == 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn focused_on(peer: u32) -> BusyPoll {
        let mut busy_poll = BusyPoll::default();
        (0..STREAK).for_each(|_| assert_eq!(busy_poll.note(peer), None));
        assert_eq!(busy_poll.next_action(false), PollAction::Skip);
        assert_eq!(busy_poll.next_action(true), PollAction::Focus(peer));
        busy_poll
    }

    #[test]
    fn idle_links_soon_cost_no_system_call() {
        assert_eq!(BusyPoll::default().next_action(true), PollAction::Skip);
        let mut busy_poll = focused_on(3);
        (2..WINDOW).for_each(|_| assert_eq!(busy_poll.next_action(false), PollAction::Read(3)));
        assert_eq!(busy_poll.next_action(true), PollAction::Release(3));
        (0..10_000).for_each(|_| assert_eq!(busy_poll.next_action(true), PollAction::Skip));
    }

    #[test]
    fn traffic_with_another_peer_ends_the_focus() {
        let mut busy_poll = focused_on(3);
        assert_eq!(busy_poll.note(4), Some(3));
        assert_eq!(busy_poll.next_action(true), PollAction::Epoll);
        assert_eq!(busy_poll.next_action(false), PollAction::Skip);
    }
}
