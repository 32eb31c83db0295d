//! What the core leaves for its caller to do once no lock is held.

use std::fmt;
use std::task::Waker;

use arrayvec::ArrayVec;

use super::{Core, Credit};
use crate::Error;
use crate::memory::{Exposed, Owned, Pages};
use crate::transport::Transport;
use crate::warning::unused_device;

/// Something that may take system calls to free.
pub(crate) enum Garbage {
    Buffer(Owned),
    Pages(Pages),
    /// Pages whose contents must outlive this side's use of them.
    Abandoned(Pages),
    Mapping(Exposed),
    Transport(Box<dyn Transport>),
}

impl Garbage {
    pub fn free(self) {
        match self {
            Self::Buffer(buffer) => drop(buffer),
            Self::Pages(pages) => drop(pages),
            Self::Abandoned(pages) => pages.abandon(),
            Self::Mapping(memory) => drop(memory),
            Self::Transport(transport) => drop(transport),
        }
    }
}

/// A warning for the user. Each is given once.
pub(crate) enum Notice {
    /// Each names the peer.
    MessageLimit(String),
    NotificationLimit(String),
    BufferedBudget(usize),
    LostBatch(Error),
    UnusedDevice(String),
    Transport(String),
}

impl fmt::Display for Notice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::MessageLimit(peer) => write!(
                f,
                "sends to {peer} are waiting: it holds as many messages from this side as it \
                 will without receiving them (its limit is TELPHER_UNEXPECTED_MESSAGES)"
            ),
            Self::NotificationLimit(peer) => write!(
                f,
                "notifying puts to {peer} are waiting: it holds {} notifications from this \
                 side that it has not awaited",
                Credit::NOTIFICATIONS.messages
            ),
            Self::BufferedBudget(budget) => write!(
                f,
                "a buffered send is waiting like an ordinary one: its copy does not fit the budget \
                 of {budget} bytes (raise TELPHER_BUFFERED_BYTES)"
            ),
            Self::LostBatch(cause) => {
                write!(f, "a batch that was dropped unfinished has lost operations: {cause}")
            }
            Self::UnusedDevice(why) => f.write_str(&unused_device(why)),
            Self::Transport(warning) => f.write_str(warning),
        }
    }
}

/// Who is to be woken, once, by something rare that no event of a transport may follow.
#[derive(Default)]
pub(crate) struct Alarms {
    /// A link is being made, or the endpoint closes.
    pub linking: Option<Waker>,
    /// The core needs [ticks](Core::tick).
    pub ticks: Option<Waker>,
}

pub(crate) struct Effects {
    /// A batch, so that taking it allocates nothing.
    pub wakers: ArrayVec<Waker, 32>,
    pub garbage: Vec<Garbage>,
    pub notices: Vec<Notice>,
}

impl Core {
    pub(super) fn discard(&mut self, buffer: Option<Owned>) {
        self.garbage.extend(buffer.map(Garbage::Buffer));
    }

    #[inline]
    pub fn has_effects(&self) -> bool {
        !self.waiters.due.is_empty() || !self.garbage.is_empty() || !self.notices.is_empty()
    }

    /// There may be more afterwards.
    pub fn take_effects(&mut self) -> Effects {
        let mut wakers = ArrayVec::new();
        let count = self.waiters.due.len().min(wakers.capacity());
        wakers.extend(self.waiters.due.drain(..count));
        let (garbage, notices) = (&mut self.garbage, &mut self.notices);
        Effects { wakers, garbage: std::mem::take(garbage), notices: std::mem::take(notices) }
    }
}
