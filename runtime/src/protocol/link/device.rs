//! Operations that a device does on a peer's memory.
//!
//! A device that reads freed memory breaks the connection. So each link counts its reads, and a frame that lets the
//! peer free memory waits for the reads that started before it.

use std::ops::Range;

use super::{Link, Links};
use crate::peer::PeerId;
use crate::protocol::table::OpId;
use crate::protocol::wire::Control;
use crate::transport::{Offload, Remote, Token};

/// What a device's read is for.
#[derive(Clone, Copy, Debug)]
pub(crate) enum ReadFor {
    /// Part of the rendezvous message that has this id at its sender.
    Message(OpId),
    Access(OpId),
}

impl ReadFor {
    /// Offsets leave the top bit free.
    const ACCESS: u64 = 1 << 63;

    pub fn token(self, offset: usize) -> Token {
        match self {
            Self::Message(send) => Token([send.to_bits(), offset as u64]),
            Self::Access(access) => Token([access.to_bits(), offset as u64 | Self::ACCESS]),
        }
    }

    pub fn from_token(Token([id, offset]): Token) -> (Self, usize) {
        let kind = if offset & Self::ACCESS == 0 { Self::Message } else { Self::Access };
        (kind(OpId::from_bits(id)), (offset & !Self::ACCESS) as usize)
    }
}

impl Link {
    /// How many reads have started. They end in that order.
    pub fn reads_started(&self) -> u64 {
        self.reads_started
    }

    pub fn have_reads_ended(&self, count: u64) -> bool {
        self.reads_ended >= count
    }
}

impl Links {
    /// Starts an operation that no event reports. Like `start`, it returns `false` if there is no room.
    pub fn offload(&mut self, peer: PeerId, start: impl FnOnce(&mut dyn Offload) -> bool) -> bool {
        self.with_room(peer, |transport| transport.offload().is_some_and(start))
    }

    /// As [`offload`](Self::offload), for a read, an atomic or a flush. Each of those ends with an event.
    pub fn offload_read(
        &mut self,
        peer: PeerId,
        start: impl FnOnce(&mut dyn Offload) -> bool,
    ) -> bool {
        let is_started = self.offload(peer, start);
        self[peer].reads_started += u64::from(is_started);
        is_started
    }

    /// Has the device read `range` of the message that starts at `from`. Returns how far there was room for.
    pub fn read_message(
        &mut self,
        peer: PeerId,
        send: OpId,
        from: Remote,
        range: Range<usize>,
    ) -> usize {
        let max_body = self[peer].max_body;
        let is_refused = |&offset: &usize| {
            let (len, token) =
                (max_body.min(range.end - offset), ReadFor::Message(send).token(offset));
            !self.offload_read(peer, |device| device.read(peer, from.at(offset), len, token))
        };
        range.clone().step_by(max_body).find(is_refused).unwrap_or(range.end)
    }

    /// Queues a frame that lets the peer free memory, once the reads that are under way have ended.
    pub fn queue_after_reads(&mut self, peer: PeerId, control: Control) {
        let link = &mut self[peer];
        if link.reads_ended == link.reads_started {
            self.queue_control(peer, control);
        } else if !link.has_ended() {
            link.after_reads.push_back((link.reads_started, control));
        }
    }

    pub fn on_read_ended(&mut self, peer: PeerId) {
        self[peer].reads_ended += 1;
        let ended = self[peer].reads_ended;
        while let Some((_, control)) = self[peer].after_reads.pop_front_if(|it| it.0 <= ended) {
            self.queue_control(peer, control);
        }
    }
}
