//! Making a link when a pair first needs one.
//!
//! A rank that needs a peer tries its transports in turn, the best first. The peer may be doing the same, with
//! different failures, so a pair can end up connected on several transports. The lower rank chooses one:
//!
//! ```text
//! lower rank                         higher rank
//! Hello, on one connection    ->     keeps that one and disconnects the others; the link is up
//! disconnects the others; up  <-     Hello
//! ```
//!
//! Until then, a connection that ends is only a failed attempt. So no message leaves before the other side knows of
//! the link, and gossip about a peer that has not been sent a `Hello` can be believed.

mod route;
#[cfg(test)]
mod tests;

use std::os::fd::OwnedFd;

use foldhash::{HashMap, HashSet};
use telpher_auth::tie_break;

use super::cx::{Alarm, Cx, log};
use super::wire::{Checked, Control, Credit, Frame, Violation};
use crate::TransportKind;
use crate::peer::PeerId;
use crate::transport::directory::Directory;

/// Transports are named by their index, and sets of them by a bit for each.
pub(crate) struct Connector {
    directory: Directory,
    pending: HashMap<PeerId, PendingLink>,
    /// The transports on which each peer could not be reached, and why.
    failures: HashMap<PeerId, Vec<(usize, String)>>,
    /// The peers that had not answered this side's `Hello` when it closed. They may disconnect without a `Goodbye`.
    unconfirmed: HashSet<PeerId>,
    /// Whether to warn about the next link that falls back from RDMA.
    warns_of_fallback: bool,
}

/// How the making of a link has ended.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum ConnectEvent {
    /// Both sides have agreed on a transport, and the peer has granted this credit.
    Agreed {
        transport: usize,
        credit: Credit,
    },
    /// Every transport has been tried, and has failed.
    Unreachable,
    PeerClosed,
}

#[derive(Default)]
struct PendingLink {
    /// This side needs the link. Otherwise it only answers the peer.
    is_wanted: bool,
    /// The directory's next column to try.
    next: usize,
    /// The transport on which this side's attempt is under way.
    attempt: Option<usize>,
    connected: u32,
    /// The transport that carries the lower rank's `Hello`.
    chosen: Option<usize>,
    /// At the higher rank, the credit that this `Hello` has granted.
    credit: Option<Credit>,
}

impl PendingLink {
    /// The transport on which this side's `Hello` awaits its answer. The peer may think that the link is up.
    fn unanswered_hello(&self) -> Option<usize> {
        self.chosen.filter(|_| self.credit.is_none())
    }

    fn transports(&self) -> u32 {
        self.connected | self.attempt.map_or(0, |index| 1 << index)
    }
}

impl Connector {
    pub fn new(directory: Directory) -> Self {
        let (pending, failures, unconfirmed) = Default::default();
        Self { directory, pending, failures, unconfirmed, warns_of_fallback: false }
    }

    /// The number of links that are being made.
    pub fn pending(&self) -> usize {
        self.pending.len()
    }

    pub fn is_unconfirmed(&self, peer: PeerId) -> bool {
        self.unconfirmed.contains(&peer)
    }

    /// Makes sure that `peer` has a link, which is up, is being made, or has ended.
    #[inline]
    pub fn connect(&mut self, cx: &mut Cx, peer: PeerId) {
        if !cx.links.has_connected(peer) {
            self.start(cx, peer);
        }
    }

    #[cold]
    fn start(&mut self, cx: &mut Cx, peer: PeerId) {
        if let Some(pending) = self.pending_link(cx, peer)
            && !std::mem::replace(&mut pending.is_wanted, true)
        {
            cx.links.schedule(peer);
        }
    }

    /// Gives TCP a socket that is to carry the link. It counts as an attempt that is under way, so that the failure of
    /// another transport is not the last.
    pub fn adopt(&mut self, cx: &mut Cx, peer: PeerId, socket: OwnedFd) {
        let tcp = cx.links.transports().iter().position(|it| it.kind() == TransportKind::Tcp);
        if let Some(tcp) = tcp
            && let Some(pending) = self.pending_link(cx, peer)
        {
            pending.attempt = Some(tcp);
            cx.links.transports_mut()[tcp].adopt(peer, socket);
        }
    }

    /// Gives `peer` a link if it has none. Returns `None` if that has come up or has ended.
    fn pending_link(&mut self, cx: &mut Cx, peer: PeerId) -> Option<&mut PendingLink> {
        if cx.links.get(peer).is_none() {
            cx.links.add(peer, peer.0, None);
        }
        if cx.links[peer].has_connected() || cx.links[peer].has_ended() {
            return None;
        }
        cx.waiters.raise(Alarm::Progress);
        Some(self.pending.entry(peer).or_default())
    }

    pub fn on_connected(&mut self, cx: &mut Cx, peer: PeerId, transport: usize) {
        if let Some(pending) = self.pending_link(cx, peer) {
            pending.attempt.take_if(|attempt| *attempt == transport);
            pending.connected |= 1 << transport;
        } else {
            cx.links[peer].mark_unwanted(1 << transport);
        }
        cx.links.schedule(peer);
    }

    /// Handles a failed attempt, or a connection that ended before the link was agreed. Returns whether that has
    /// left a pending link with neither.
    pub fn on_lost(&mut self, cx: &mut Cx, peer: PeerId, transport: usize, cause: &str) -> bool {
        let Some(pending) = self.pending.get_mut(&peer) else { return false };
        pending.connected &= !(1 << transport);
        pending.attempt.take_if(|attempt| *attempt == transport);
        if pending.chosen.take_if(|chosen| *chosen == transport).is_some() {
            pending.credit = None;
        }
        log!(cx, DEBUG, peer = cx.links.number_of(peer), cause = cause.to_owned(); "attempt failed");
        let failures = self.failures.entry(peer).or_default();
        failures.retain(|(other, _)| *other != transport);
        failures.push((transport, cause.to_owned()));
        cx.links.schedule(peer);
        pending.transports() == 0
    }

    pub fn is_pending(&self, peer: PeerId) -> bool {
        self.pending.contains_key(&peer)
    }

    /// Handles a frame that has come before the link is up.
    pub fn on_frame(
        &mut self,
        cx: &mut Cx,
        peer: PeerId,
        transport: usize,
        frame: Frame,
    ) -> Checked<Option<ConnectEvent>> {
        let Some(pending) = self.pending.get_mut(&peer) else { return Ok(None) };
        match frame {
            Frame::Control(Control::Hello { credit }) if !chooses(cx, peer) => {
                (pending.chosen, pending.credit) = (Some(transport), Some(credit));
                cx.links.schedule(peer);
                Ok(None)
            }
            Frame::Control(Control::Hello { credit }) if pending.chosen == Some(transport) => {
                Ok(Some(ConnectEvent::Agreed { transport, credit }))
            }
            // The peer has closed between its `Hello` and the answer.
            Frame::Control(Control::Goodbye) => Ok(Some(ConnectEvent::PeerClosed)),
            _ => Err(Violation("a frame before the link was agreed")),
        }
    }

    /// Takes the next step in making a link. Unlike the event handlers above, it calls the transports.
    pub fn advance(&mut self, cx: &mut Cx, peer: PeerId) -> Option<ConnectEvent> {
        let pending = self.pending.get_mut(&peer).filter(|it| it.unanswered_hello().is_none())?;
        if cx.links.has_closed(peer) {
            return Some(ConnectEvent::PeerClosed);
        } else if let (Some(transport), Some(credit)) = (pending.chosen, pending.credit) {
            let agreed = ConnectEvent::Agreed { transport, credit };
            return cx.links.send_hello(peer, transport).then_some(agreed);
        } else if pending.connected != 0 {
            let best = pending.connected.trailing_zeros() as usize;
            pending.chosen = (chooses(cx, peer) && cx.links.send_hello(peer, best)).then_some(best);
        } else if !pending.is_wanted {
            self.pending.remove(&peer);
        } else if pending.attempt.is_none() {
            while pending.next < self.directory.columns.len() {
                pending.next += 1;
                if let Ok((transport, address)) = self.directory.look_up(pending.next - 1, peer) {
                    pending.attempt = Some(transport);
                    cx.links.transport_to_submit(transport).connect(peer, address);
                    return None;
                }
            }
            return Some(ConnectEvent::Unreachable);
        }
        None
    }

    /// Stops making a link that is coming up or has ended, and tells the futures that wait for it.
    pub fn finish(&mut self, cx: &mut Cx, peer: PeerId) {
        let transports = self.pending.remove(&peer).map_or(0, |pending| pending.transports());
        cx.links[peer].mark_unwanted(transports);
        cx.waiters.notify_watchers(peer);
    }

    /// For an endpoint that is closing: the transport on which a pending link must still come up, if any.
    ///
    /// A peer that has been sent a `Hello` would take a disconnection for a death, so it needs a `Goodbye`.
    pub fn close(&mut self, peer: PeerId) -> Option<usize> {
        self.pending.get(&peer)?.unanswered_hello().inspect(|_| _ = self.unconfirmed.insert(peer))
    }

    /// Forgets a connection whose id is to be used again.
    pub fn forget(&mut self, peer: PeerId) {
        self.failures.remove(&peer);
    }
}

/// Whether this side chooses among the pair's connections.
fn chooses(cx: &Cx, peer: PeerId) -> bool {
    tie_break::decides(cx.links.me().0, peer.0)
}
