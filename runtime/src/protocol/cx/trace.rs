//! Telling the trace of each message that leaves or is received.

use super::Cx;
use crate::peer::PeerId;
use crate::protocol::wire::{ContextId, Envelope, Lane};
use crate::trace::Message;

fn is_collective(context: ContextId) -> bool {
    context.lane() == Lane::Collectives
}

impl Cx {
    #[inline(always)]
    pub fn trace_sending(&mut self) {
        if let Some(recorder) = &mut self.recorder {
            recorder.on_sending();
        }
    }

    /// The message is the last that the link has counted as sent.
    #[inline(always)]
    pub fn trace_sent(&mut self, peer: PeerId, context: ContextId) {
        if let Some(recorder) = &mut self.recorder {
            let number = self.links[peer].stats_mut().messages_sent;
            recorder.on_sent(Message { peer, number, is_collective: is_collective(context) });
        }
    }

    #[inline]
    pub fn trace_answer(&mut self, peer: PeerId, context: ContextId) {
        if let Some(recorder) = &mut self.recorder {
            recorder.on_answer(peer, is_collective(context));
        }
    }

    /// A receive has taken the last message that the link has counted as received.
    #[inline(always)]
    pub fn trace_received(&mut self, peer: PeerId, context: ContextId) {
        if let Some(recorder) = &mut self.recorder {
            let number = self.links[peer].stats_mut().messages_received;
            recorder.on_received(Message { peer, number, is_collective: is_collective(context) });
        }
    }

    /// That message waits in `slot` instead, unless it is an old one that has been put back.
    #[inline(always)]
    pub fn trace_kept(&mut self, slot: usize, peer: PeerId, is_new: bool) {
        if let Some(recorder) = &mut self.recorder {
            let number = if is_new { self.links[peer].stats_mut().messages_received } else { 0 };
            recorder.on_kept(slot, number);
        }
    }

    #[inline(always)]
    pub fn trace_taken(&mut self, slot: usize, Envelope { source, context, .. }: Envelope) {
        if let Some(recorder) = &mut self.recorder {
            recorder.on_taken(slot, source, is_collective(context));
        }
    }
}
