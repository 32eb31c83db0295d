//! What the core leaves for its caller to do once no lock is held.

use std::fmt;
use std::task::Waker;
use std::time::Duration;

use arrayvec::ArrayVec;

use super::{Core, Credit};
use crate::Error;
use crate::memory::{Exposed, Owned, Pages};
use crate::peer::PeerId;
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

/// Has a `tracing` event emitted once the lock is released, since a subscriber may use the rank.
macro_rules! log {
    ($core:ident, $level:ident, $($field:ident = $value:expr),*; $message:literal) => {
        if tracing::Level::$level <= tracing::level_filters::LevelFilter::current() {
            let ($($field,)*) = ($($value,)*);
            $core.notices.push($crate::protocol::Notice::Event(Box::new(move || {
                tracing::event!(target: "telpher", tracing::Level::$level, $($field,)* $message);
            })));
        }
    };
}

pub(super) use log;

/// Something to be told.
pub(crate) enum Notice {
    /// To the user.
    Warning(Warning),
    /// To the user too, of messages that are lost with a client. A busy server may have many.
    Loss(String),
    /// To the subscriber.
    Event(Box<dyn FnOnce() + Send>),
    /// To the launcher: this rank has seen that one leave.
    Departure(PeerId),
}

pub(crate) enum Warning {
    /// Each names the peer.
    MessageLimit(String),
    NotificationLimit(String),
    BufferedBudget(usize),
    LostBatch(Error),
    UnusedDevice(String),
    Transport(String),
    /// These name the peers.
    SlowClose(String),
    GaveUp(String, Duration),
}

impl fmt::Display for Warning {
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
            Self::SlowClose(peers) => {
                write!(f, "closing is waiting for {peers} to take what has been sent")
            }
            Self::GaveUp(peer, time) => write!(
                f,
                "gave up on {peer}, which has taken nothing for {}: what was sent to it may be lost \
                 (await `close` to wait longer, or raise TELPHER_LINK_TIMEOUT)",
                humantime::format_duration(*time)
            ),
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
    pub(super) fn warn(&mut self, warning: Warning) {
        self.notices.push(Notice::Warning(warning));
    }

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
