//! Making a link when a pair first needs one.
//!
//! A rank that needs a peer tries its transports in turn, the best first. The peer may be doing the
//! same and failing otherwise, so a pair can come to be connected on several. The lower rank settles
//! it:
//!
//! ```text
//! lower rank                         higher rank
//! Hello, on one connection    ->     takes that one and hangs up the others; the link is up
//! hangs up the others; up     <-     Hello
//! ```
//!
//! Until then a connection that ends is only an attempt that has failed. So no message leaves before
//! the other side knows of the link, and news of a peer that this side has not greeted can be believed.

use tracing::field::display;

use super::effects::{Warning, log};
use super::frame::{Control, Frame, Violation};
use super::link::{Link, Phase};
use super::roll::Fate;
use super::{Core, Credit};
use crate::peer::PeerId;
use crate::transport::Event;
use crate::{Error, Result, TransportKind};

/// A link that is being made. Transports are named by their index, and in sets by a bit each.
#[derive(Default)]
pub(super) struct Dial {
    /// This side needs the link. Otherwise it only answers the peer's call.
    is_wanted: bool,
    /// The directory's next column to try.
    next: usize,
    /// The transport on which this side's attempt is under way.
    calling: Option<usize>,
    connected: u32,
    /// Where the lower rank's `Hello` has gone.
    chosen: Option<usize>,
    /// What that has granted, at the higher rank.
    allowance: Option<Credit>,
    /// Once every attempt has failed, the ticks that have been spent waiting for news of the peer.
    pub missed_for: Option<u32>,
}

impl Dial {
    /// Whether the peer may think that the link is up.
    pub fn has_greeted(&self) -> bool {
        self.chosen.is_some() && self.allowance.is_none()
    }

    pub fn transports(&self) -> u32 {
        self.connected | self.calling.map_or(0, |index| 1 << index)
    }
}

impl Core {
    /// Sees to it that `peer` has a link, which is up, on its way, or ended.
    #[inline]
    pub fn engage(&mut self, peer: PeerId) {
        if !self.links.get(peer).is_some_and(Link::is_made) {
            self.want(peer);
        }
    }

    #[cold]
    fn want(&mut self, peer: PeerId) {
        if let Some(dial) = self.dial(peer)
            && !std::mem::replace(&mut dial.is_wanted, true)
        {
            self.schedule(peer);
        }
    }

    /// Counts `transport` as an attempt that is under way, so that another's failure is not the last.
    pub(super) fn expect_link(&mut self, peer: PeerId, transport: usize) {
        self.dial(peer).into_iter().for_each(|dial| dial.calling = Some(transport));
    }

    /// Gives `peer` a link if it has none. Returns its dial, unless it has been made or has ended.
    fn dial(&mut self, peer: PeerId) -> Option<&mut Dial> {
        if self.links.get(peer).is_none() {
            let mut link = Link::new(peer.0, self.limits.eager, self.limits.allowance);
            if let Err(error) = self.refusal(peer) {
                (link.refusal, link.is_silent) = (Some(Box::new(error)), true);
                link.phase = Phase::Disconnected;
                self.ended_links += 1;
            }
            self.links.insert(peer, link);
        }
        let link = &self.links[peer.index()];
        if link.is_made() || link.has_ended() {
            return None;
        }
        self.alert_linking();
        Some(self.dials.entry(peer).or_default())
    }

    /// Takes an event of a transport that does not carry the link to its peer.
    #[cold]
    pub(super) fn on_dial_event(&mut self, transport: usize, event: Event<'_>) {
        self.burn(0);
        match event {
            Event::Warning(warning) => self.warn(Warning::Transport(warning)),
            Event::Connected(peer) => {
                match self.dial(peer) {
                    Some(dial) => {
                        dial.calling.take_if(|calling| *calling == transport);
                        (dial.connected, dial.missed_for) = (dial.connected | 1 << transport, None);
                    }
                    None => self.links[peer.index()].strays |= 1 << transport,
                }
                self.schedule(peer);
            }
            Event::Lost { peer, cause } if let Some(dial) = self.dials.get_mut(&peer) => {
                dial.connected &= !(1 << transport);
                dial.calling.take_if(|calling| *calling == transport);
                if dial.chosen.take_if(|chosen| *chosen == transport).is_some() {
                    dial.allowance = None;
                }
                log!(self, DEBUG, peer = self.number_of(peer), cause = cause.clone(); "attempt failed");
                let setbacks = &mut self.links[peer.index()].setbacks;
                setbacks.retain(|(other, _)| *other != transport);
                setbacks.push((transport, cause.clone()));
                self.on_setback(peer, &cause);
                self.schedule(peer);
            }
            Event::Room(peer) if self.dials.contains_key(&peer) => self.schedule(peer),
            Event::Frame { peer, header, body } if self.dials.contains_key(&peer) => {
                let frame = Frame::decode(header, body);
                if let Err(violation) = frame.and_then(|f| self.on_early(peer, transport, f)) {
                    self.expel(peer, violation);
                }
            }
            _ => {}
        }
    }

    fn on_early(&mut self, peer: PeerId, transport: usize, frame: Frame) -> Result<(), Violation> {
        let Some(dial) = self.dials.get_mut(&peer) else { return Ok(()) };
        match frame {
            Frame::Control(Control::Hello { allowance }) if peer < self.me => {
                (dial.chosen, dial.allowance) = (Some(transport), Some(allowance));
                self.schedule(peer);
            }
            Frame::Control(Control::Hello { allowance }) if dial.chosen == Some(transport) => {
                self.bring_up(peer, transport, allowance);
            }
            // The peer has closed between its `Hello` and the answer.
            Frame::Control(Control::Goodbye) => {
                self.record_fate(peer, Fate::Closed);
                self.end_link(peer, &self.closed_error(peer));
            }
            _ => return Err(Violation("a frame before the link was agreed")),
        }
        Ok(())
    }

    /// Makes the calls to transports that a new link needs. Returns whether it is up or has ended.
    #[cold]
    pub(super) fn settle_link(&mut self, peer: PeerId) -> bool {
        // Still as scheduled, since whatever that gives the link to do is done in this pass.
        self.advance_dial(peer);
        self.hang_up_strays(peer);
        let link = &mut self.links[peer.index()];
        link.scheduled = false;
        link.is_made() || link.has_ended()
    }

    fn advance_dial(&mut self, peer: PeerId) {
        let Some(dial) = self.dials.get(&peer).filter(|dial| !dial.has_greeted()) else { return };
        if self.roll.fate(peer) == Some(Fate::Closed) {
            self.end_link(peer, &self.closed_error(peer));
        } else if let (Some(transport), Some(allowance)) = (dial.chosen, dial.allowance) {
            if self.greet(peer, transport) {
                self.bring_up(peer, transport, allowance);
            }
        } else if dial.connected != 0 {
            let best = dial.connected.trailing_zeros() as usize;
            if self.me < peer && self.greet(peer, best) {
                self.dials.entry(peer).and_modify(|dial| dial.chosen = Some(best));
            }
        } else if !dial.is_wanted {
            self.dials.remove(&peer);
        } else if dial.calling.is_none() {
            self.call(peer);
        }
    }

    /// Tries the next transport that the pair has in common.
    fn call(&mut self, peer: PeerId) {
        let Some(dial) = self.dials.get_mut(&peer) else { return };
        while dial.next < self.directory.columns.len() {
            dial.next += 1;
            if let Ok((transport, address)) = self.directory.look_up(dial.next - 1, peer) {
                dial.calling = Some(transport);
                self.unsubmitted |= 1 << transport;
                return self.transports[transport].connect(peer, address);
            }
        }
        dial.missed_for.get_or_insert(0);
        self.on_missing(peer);
    }

    fn greet(&mut self, peer: PeerId, transport: usize) -> bool {
        self.links[peer.index()].measure(&*self.transports[transport], peer);
        self.unsubmitted |= 1 << transport;
        let (header, _) = Control::Hello { allowance: self.limits.allowance }.encode();
        let is_sent = self.transports[transport].send(peer, header, 0, &mut |_| {});
        self.refused |= !is_sent;
        is_sent
    }

    /// Opens the link to traffic. It uses no transport, since an event handler may call it.
    pub(super) fn bring_up(&mut self, peer: PeerId, transport: usize, allowance: Credit) {
        self.end_dial(peer);
        let link = &mut self.links[peer.index()];
        (link.transport, link.strays) = (transport, link.strays & !(1 << transport));
        self.made_links += 1;
        self.has_tcp_links |= self.transport_kind(peer) == Some(TransportKind::Tcp);
        self.reprice_queued_sends(peer, allowance);
        self.tell_of_breaks(peer);
        self.consider_relay(peer);
        self.schedule(peer);
        self.on_connected(peer);
        if peer != self.me {
            log!(self, DEBUG, peer = self.number_of(peer), route = self.route(peer).map(display); "link made");
        }
        if self.warns_of_fallback
            && let Some(why) = self.why_rdma_failed(peer)
        {
            self.warns_of_fallback = false;
            self.warn(Warning::UnusedDevice(why));
        }
    }

    /// Leaves the dial's connections to be hung up, and tells those that wait for the link.
    pub(super) fn end_dial(&mut self, peer: PeerId) {
        let transports = self.dials.remove(&peer).map_or(0, |dial| dial.transports());
        self.links[peer.index()].strays |= transports;
        self.notify_watchers(peer);
    }

    /// Gives up a link that has not been made, as this endpoint closes.
    pub(super) fn close_dial(&mut self, peer: PeerId, reason: &Error) {
        match self.dials.get(&peer).filter(|dial| dial.has_greeted()).and_then(|dial| dial.chosen) {
            // The peer would take a hang-up for a death, so it gets a `Goodbye` like any other.
            Some(transport) => {
                self.links[peer.index()].is_unconfirmed = true;
                self.bring_up(peer, transport, self.limits.allowance);
            }
            None => self.end_link(peer, reason),
        }
    }

    /// Hangs up the connections to `peer` that do not carry its link.
    pub(super) fn hang_up_strays(&mut self, peer: PeerId) {
        let strays = std::mem::take(&mut self.links[peer.index()].strays);
        for (index, transport) in self.transports.iter_mut().enumerate() {
            if strays >> index & 1 != 0 {
                transport.disconnect(peer);
            }
        }
    }

    /// Lets a transport attend to its descriptor. Returns whether that may still be readable.
    pub fn service(&mut self, transport: usize) -> bool {
        let Some(transport) = self.transports.get_mut(transport) else { return false };
        let has_more = transport.service();
        if self.alarms.linking.is_some() && transport.is_handshaking() {
            self.alert_linking();
        }
        // No event says that a socket has drained.
        (0..self.hanging_up.len()).for_each(|index| self.schedule(self.hanging_up[index]));
        has_more
    }

    pub fn service_all(&mut self) {
        (0..self.transports.len()).for_each(|transport| _ = self.service(transport));
    }

    /// Whether a link is being made, which a peer may be waiting for.
    pub fn is_linking(&self) -> bool {
        !self.dials.is_empty() || self.transports.iter().any(|t| t.is_handshaking())
    }

    /// Whether a rank that has had no link to this one may yet ask for one.
    pub fn expects_calls(&self) -> bool {
        self.closing.is_none() && self.is_job() && self.made_links < self.links.ranks()
    }

    /// Whether a deputy with nothing to do may yet have something. Starting one for each of a service's
    /// regions would cost more than the access.
    pub fn may_need_deputy(&self) -> bool {
        self.expects_calls() || self.closing.is_none() && !self.is_job()
    }

    pub fn alert_linking(&mut self) {
        self.waiters.due.extend(self.alarms.linking.take());
    }
}
