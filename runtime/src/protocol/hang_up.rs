//! Closing one of a listener's connections while the others go on.
//!
//! The link takes the steps that all take when an endpoint [closes](super::close).

use super::Core;
use super::link::Phase;
use crate::peer::PeerId;
use crate::{Error, Result};

impl Core {
    /// Starts to close a connection. What it has sent and nobody has matched is dropped.
    pub fn hang_up(&mut self, peer: PeerId) {
        self.dequeue(peer);
        if self.closing.is_some() || self.links[peer.index()].is_hung_up {
            return;
        }
        self.has_had_trouble = true;
        for key in self.sends.select(|send| send.owner.is_some() && send.parcel.peer == peer) {
            self.fail_send(key, Error::Closed);
        }
        for key in self.receives.select(|r| r.pattern.source == Some(peer) && r.stage.is_open()) {
            self.fail_receive(key, Error::Closed);
        }
        self.drop_messages_from(peer);

        let link = &self.links[peer.index()];
        if !link.is_made() {
            self.end_link(peer, &Error::Closed);
        } else if !link.has_ended() {
            self.warn_of_close(peer);
            self.hanging_up.push(peer);
        }
        self.refuse(peer, &Error::Closed);
        let link = &mut self.links[peer.index()];
        (link.is_hung_up, link.is_silent) = (true, true);
        self.schedule(peer);
    }

    /// Takes the link as far towards its end as it can go.
    #[cold]
    pub(super) fn advance_hang_up(&mut self, peer: PeerId) {
        self.say_last_word(peer);
        self.submit();
        self.end_if_drained(peer, &Error::Closed);
    }

    /// The result of [hanging up](Self::hang_up), once the link has ended.
    pub fn step_hang_up(&mut self, peer: PeerId) -> Option<Result<()>> {
        (self.links[peer.index()].phase == Phase::Disconnected).then(|| {
            let undelivered = self.connection(peer).and_then(|c| c.undelivered.take());
            undelivered.map_or(Ok(()), |lost| Err(Error::undelivered(lost)))
        })
    }
}
