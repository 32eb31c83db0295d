//! Carries the messages of agreements over links, in frames. They need no credit: a rank sends few, and only to ranks
//! that take them at once.

use std::collections::VecDeque;

use foldhash::HashMap;
use telpher_auth::codec;

use crate::peer::PeerId;
use crate::protocol::cx::Cx;
use crate::protocol::wire::{AgreementId, AgreementStep, Checked, Data, decode};

#[derive(Default)]
pub(super) struct Channels {
    /// What has yet to leave of each message.
    outgoing: HashMap<PeerId, VecDeque<VecDeque<u8>>>,
    /// The start of a message whose last frame has yet to come.
    incoming: HashMap<PeerId, Vec<u8>>,
}

impl Channels {
    /// `peer` must have a link, which need not be up.
    pub fn queue(&mut self, cx: &mut Cx, peer: PeerId, id: AgreementId, step: &AgreementStep) {
        if !cx.links[peer].has_ended() {
            self.outgoing.entry(peer).or_default().push_back(codec::encode(&(id, step)).into());
            cx.links.schedule(peer);
        }
    }

    /// Sends what is queued for a link that is up. Returns `false` if room ran out.
    #[inline]
    pub fn send_queued(&mut self, cx: &mut Cx, peer: PeerId) -> bool {
        self.outgoing.is_empty() || self.send_frames(cx, peer)
    }

    #[cold]
    fn send_frames(&mut self, cx: &mut Cx, peer: PeerId) -> bool {
        let Some(queue) = self.outgoing.get_mut(&peer) else { return true };
        while let Some(message) = queue.front_mut() {
            let len = message.len().min(cx.links[peer].max_body());
            let header = Data::Agreement { is_last: len == message.len() }.encode();
            let body = &message.make_contiguous()[..len];
            if !cx.links.send_bytes(&mut cx.budget, peer, header, body) {
                return false;
            }
            message.drain(..len);
            queue.pop_front_if(|message| message.is_empty());
        }
        self.outgoing.remove(&peer);
        true
    }

    /// Returns the message that this frame completes, if any.
    pub fn on_frame(
        &mut self,
        peer: PeerId,
        body: &[u8],
        is_last: bool,
    ) -> Checked<Option<(AgreementId, AgreementStep)>> {
        self.incoming.entry(peer).or_default().extend_from_slice(body);
        let message = is_last.then(|| self.incoming.remove(&peer)).flatten();
        message.map(|bytes| decode(&bytes)).transpose()
    }

    pub fn on_link_ended(&mut self, peer: PeerId) {
        self.outgoing.remove(&peer);
        self.incoming.remove(&peer);
    }

    pub fn is_idle(&self) -> bool {
        self.outgoing.is_empty()
    }
}
