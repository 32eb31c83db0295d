//! Taking events from the transports, and handing each to the step of the protocol that it is for.

use std::ops::ControlFlow;

use super::data::Recipient;
use super::frame::{Control, Data, Frame, MatchHeader, Violation};
use super::table::OpId;
use super::{CollectiveTag, Core, Reading};
use crate::Error;
use crate::peer::PeerId;
use crate::transport::{Event, Handler, Header, Transport};

/// How many turns in a row one transport may end before the others are looked at.
const STREAK: u8 = 8;

impl Core {
    /// Handles a bounded number of events, and returns whether there were any.
    ///
    /// It stops at news for the future that is being polled. What follows that news is often for an
    /// operation that the same task is about to post, which can then take it without a copy.
    #[inline]
    pub fn drain(&mut self, sink: &mut impl Recipient) -> bool {
        self.drain_by(|transport, handler| transport.poll(handler), sink)
    }

    /// As [`drain`](Self::drain), for a caller that is spinning.
    #[inline]
    pub fn drain_patiently(&mut self, sink: &mut impl Recipient) -> bool {
        self.drain_by(|transport, handler| transport.poll_spinning(handler), sink)
    }

    #[inline(always)]
    fn drain_by(
        &mut self,
        poll: impl Fn(&mut dyn Transport, Handler<'_>) -> bool,
        sink: &mut impl Recipient,
    ) -> bool {
        // Handlers need all of `self`, and never use a transport.
        let mut transports = std::mem::take(&mut self.transports);
        let (mut any, count) = (false, transports.len());
        for turn in 0..count {
            let index = self.first_transport + turn;
            let index = if index < count { index } else { index - count };
            any |= poll(&mut *transports[index], &mut |event| {
                self.on_event(index, event, sink);
                if self.must_pause() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
            });
            if any && self.must_pause() {
                // A busy transport goes first, but not always, so that it starves none.
                self.streak = self.streak.wrapping_add(1);
                let next = index + usize::from(self.streak.is_multiple_of(STREAK));
                self.first_transport = if next < count { next } else { 0 };
                break;
            }
        }
        std::mem::forget(std::mem::replace(&mut self.transports, transports));
        if any && self.awaits_itself {
            self.end_wildcards();
        }
        any
    }

    #[inline]
    fn must_pause(&self) -> bool {
        self.waiters.is_stirred() || self.should_give_way || !self.has_fuel()
    }

    #[inline(always)]
    fn is_up(&self, peer: PeerId, transport: usize) -> bool {
        self.links.get(peer).is_some_and(|link| link.transport == transport && !link.has_ended())
    }

    /// A short message is taken in line, and all else out of line.
    #[inline(always)]
    fn on_event(&mut self, transport: usize, event: Event<'_>, sink: &mut impl Recipient) {
        if let Event::Frame { peer, header, body } = event
            && let Some(label) = MatchHeader::of_eager(header)
            && self.is_up(peer, transport)
        {
            std::mem::forget(event);
            self.burn(body.len());
            if let Err(violation) = self.on_eager(peer, label, body, sink) {
                self.expel(peer, violation);
            }
        } else {
            self.on_other_event(transport, event, sink);
        }
    }

    #[inline(never)]
    fn on_other_event(&mut self, transport: usize, event: Event<'_>, sink: &mut dyn Recipient) {
        let is_up = |core: &Self, peer| core.is_up(peer, transport);
        match event {
            Event::Frame { peer, header, body } if is_up(self, peer) => {
                self.burn(body.len());
                if let Err(violation) = self.on_frame(peer, header, body, sink) {
                    self.expel(peer, violation);
                }
            }
            Event::Room(peer) if is_up(self, peer) => self.on_room(peer),
            Event::Read { peer, token, bytes } if is_up(self, peer) => {
                self.burn(bytes.len());
                self.on_read_ended(peer);
                match Reading::from_token(token) {
                    (Reading::Message(send), at) => self.on_segment(peer, send, at, bytes, sink),
                    (Reading::Access(key), at) => self.on_fetched(peer, key, Some(at), bytes, sink),
                }
            }
            Event::ReadInto { peer, token, pages, complete } => {
                self.on_read_into(peer, token, pages, complete);
            }
            Event::Flushed { peer, token } if is_up(self, peer) => {
                self.on_read_ended(peer);
                self.on_confirmed(peer, OpId::from_bits(token.0[0]));
            }
            Event::OwnAtomic { token, old } => self.on_counted(token, old),
            Event::Lost { peer, cause } if is_up(self, peer) => self.on_lost(peer, cause),
            event => self.on_dial_event(transport, event),
        }
    }

    #[inline]
    fn on_frame(
        &mut self,
        peer: PeerId,
        header: Header,
        body: &[u8],
        sink: &mut dyn Recipient,
    ) -> Result<(), Violation> {
        let data = match Frame::decode(header, body)? {
            Frame::Data(data) => data,
            Frame::Control(control) => return self.on_control(peer, control),
        };
        match data {
            Data::Eager(label) => self.on_eager(peer, label, body, sink)?,
            Data::Segment { send, offset } => self.on_segment(peer, send, offset, body, sink),
            Data::Order { window, command } => self.on_order(peer, window, command, body)?,
            Data::Answer { done } => self.on_answer(peer, done, body, sink)?,
            Data::Refusal => self.on_refusal(peer)?,
            Data::News => self.on_news(peer, body)?,
        }
        Ok(())
    }

    fn on_control(&mut self, peer: PeerId, control: Control) -> Result<(), Violation> {
        match control {
            // This side has closed without waiting for the answer to its own.
            Control::Hello { .. } if self.closing.is_some() => {}
            Control::Hello { .. } => return Err(Violation("a second greeting")),
            Control::Announce { label, send, len, offer } => {
                self.on_announce(peer, label, send, len, offer)?;
            }
            Control::Offer { send, offer } => self.on_offer(peer, send, offer),
            Control::Grant { send, resume, end } => self.on_grant(peer, send, resume, end)?,
            Control::Ack { send } => self.on_ack(peer, send, Ok(())),
            Control::Decline { send } => {
                self.note_departure(peer);
                self.on_ack(
                    peer,
                    send,
                    Err(Error::CommunicatorDropped { rank: self.number_of(peer) }),
                );
            }
            Control::Cancel { send, needs_ack } => self.on_cancel(peer, send, needs_ack),
            Control::Credit { lane, credit } => {
                self.links[peer.index()].lane(lane).credit.add(credit);
                self.schedule(peer);
            }
            Control::Granted { lock } => self.on_confirmed(peer, lock),
            Control::Unlatched => self.on_unlatched(),
            Control::Break { .. } | Control::Dropped(_) if !self.is_job() => {
                return Err(Violation("news of a collective"));
            }
            Control::Break { context, tag, fault } => {
                self.release_unmade(peer, context, CollectiveTag::of_tag(tag));
                self.on_told_of_break(context, CollectiveTag::of_tag(tag), fault);
            }
            Control::Dropped(run) => self.on_dropped(peer, run),
            Control::Closing { is_silent } => self.on_closing(peer, is_silent),
            Control::Goodbye => self.end_link(peer, &self.closed_error(peer)),
        }
        Ok(())
    }

    /// Ends the link to a peer that has broken the protocol.
    #[cold]
    pub(super) fn expel(&mut self, peer: PeerId, Violation(what): Violation) {
        self.on_lost(peer, format!("it broke the protocol with {what}"));
    }

    #[cold]
    fn on_lost(&mut self, peer: PeerId, cause: String) {
        self.end_link(peer, &self.lost_error(peer, cause));
    }
}
