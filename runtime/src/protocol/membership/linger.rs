//! Links that are slow to close, because a live peer does not take what has been sent to it.
//!
//! A rank waits for as long as that lasts, and warns of it. So does a connection whose `close` is being awaited. A
//! connection that has merely been dropped *lingers*: it gives up, with a warning, once its peer has taken nothing for
//! the link time-out.

use std::collections::BTreeMap;
use std::time::Duration;

use super::TICK;
use crate::peer::PeerId;
use crate::protocol::cx::{Alarm, Cx};

/// How long an endpoint closes before it warns of the peers that it is waiting for.
const WARNING_TICKS: u32 = (Duration::from_secs(5).as_millis() / TICK.as_millis()) as u32;

pub(crate) struct Linger {
    timeout: Duration,
    /// How long the endpoint has been closing, up to the warning about that.
    closing_ticks: u32,
    /// The connections that this side has hung up, until they are disconnected.
    hanging_up: Vec<PeerId>,
    lingering: BTreeMap<PeerId, Lingering>,
}

#[derive(Default)]
struct Lingering {
    /// The value of `progress` at the last [tick](Linger::tick).
    progress: (u64, usize),
    /// The fewest bytes that the transport has had left to deliver, since this side said `Goodbye`.
    least_backlog: Option<usize>,
    idle_ticks: u32,
}

impl Linger {
    pub fn new(timeout: Duration) -> Self {
        Self { timeout, closing_ticks: 0, hanging_up: Vec::new(), lingering: BTreeMap::new() }
    }

    pub fn on_hang_up(&mut self, peer: PeerId) {
        self.hanging_up.push(peer);
    }

    pub fn hanging_up(&self) -> &[PeerId] {
        &self.hanging_up
    }

    /// Lets a connection that is closing give up on a stuck peer.
    pub fn start(&mut self, cx: &mut Cx, peer: PeerId) {
        if cx.links[peer].is_connection() && !cx.links[peer].has_ended() {
            self.lingering.entry(peer).or_default();
            cx.waiters.raise(Alarm::Ticks);
        }
    }

    pub fn on_link_ended(&mut self, peer: PeerId) {
        self.lingering.remove(&peer);
    }

    pub fn on_disconnected(&mut self, peer: PeerId) {
        self.hanging_up.retain(|&other| other != peer);
    }

    pub fn needs_ticks(&self, cx: &Cx) -> bool {
        self.is_warning_ahead(cx) || !self.lingering.is_empty()
    }

    fn is_warning_ahead(&self, cx: &Cx) -> bool {
        cx.links.closing().is_some() && self.closing_ticks < WARNING_TICKS
    }

    /// Returns the connections to give up on. `progress` changes whenever a peer takes some of what was sent to it.
    pub fn tick(&mut self, cx: &mut Cx, progress: impl Fn(PeerId) -> (u64, usize)) -> Vec<PeerId> {
        if self.is_warning_ahead(cx) {
            self.closing_ticks += 1;
            let is_late =
                |&peer: &_| self.closing_ticks == WARNING_TICKS && !cx.links[peer].has_ended();
            let late: Vec<_> = cx.links.peers().filter(is_late).collect();
            if !late.is_empty() {
                let peers = cx.links.name(&late);
                cx.effects
                    .warn(format!("closing is waiting for {peers} to take what has been sent"));
            }
        }
        let mut stuck = Vec::new();
        for (&peer, state) in &mut self.lingering {
            let (progress, backlog) = (progress(peer), cx.links.backlog(peer));
            let has_drained =
                backlog.is_some_and(|now| state.least_backlog.is_none_or(|least| now < least));
            if has_drained {
                state.least_backlog = backlog;
            }
            let has_moved = std::mem::replace(&mut state.progress, progress) != progress;
            state.idle_ticks = if has_moved || has_drained { 0 } else { state.idle_ticks + 1 };
            if state.idle_ticks * TICK >= self.timeout {
                cx.effects.warn(format!(
                    "gave up on {}, which has taken nothing for {}: what was sent to it may be lost \
                     (await `close` to wait longer, or raise TELPHER_LINK_TIMEOUT)",
                    cx.links.name(&[peer]),
                    humantime::format_duration(self.timeout)
                ));
                stuck.push(peer);
            }
        }
        stuck
    }
}
