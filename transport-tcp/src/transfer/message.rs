//! A request or an answer on its way to the socket.

use telpher_memory::GrantId;

use super::payload::Payload;
use super::wire::{Record, Request};
use crate::vectored::Gather;

/// The three parts are written in order, with no frame between them. Each holds only what is left to write.
pub(super) struct Message {
    head: Vec<u8>,
    payload: Payload,
    /// An answer's status. A request has none.
    tail: Vec<u8>,
    /// The grant whose memory the payload is in, if it answers a read.
    grant: Option<GrantId>,
    is_started: bool,
    pub is_request: bool,
}

impl Message {
    pub fn request(request: Request, payload: Payload) -> Self {
        let head = Record::Request(request).encode();
        Self { head, payload, tail: Vec::new(), grant: None, is_started: false, is_request: true }
    }

    /// An answer with no data.
    pub fn status(is_done: bool) -> Self {
        Self {
            head: Vec::new(),
            payload: Payload::default(),
            tail: Record::Status { is_done }.encode(),
            grant: None,
            is_started: false,
            is_request: false,
        }
    }

    /// The answer to a read of `grant`.
    pub fn data(grant: GrantId, payload: Payload) -> Self {
        let head = Record::Data(payload.len() as u64).encode();
        Self { head, payload, grant: Some(grant), ..Self::status(true) }
    }

    /// Turns the message into a refusal, if it still has bytes to take from `grant`.
    pub fn revoke(&mut self, grant: GrantId) {
        if self.grant != Some(grant) || self.payload.len() == 0 {
            return;
        }
        if self.is_started {
            self.payload.detach();
            self.tail = Record::Status { is_done: false }.encode();
        } else {
            *self = Self::status(false);
        }
    }

    /// The bytes that are left.
    pub fn len(&self) -> usize {
        self.head.len() + self.payload.len() + self.tail.len()
    }

    pub fn gather<'a>(&'a self, list: &mut Gather<'a>) {
        list.push(&self.head);
        self.payload.gather(list);
        list.push(&self.tail);
    }

    /// Takes as many of the `written` bytes as are this message's. Returns how many of those were payload.
    pub fn advance(&mut self, written: &mut usize) -> usize {
        self.is_started |= *written != 0;
        let [head, payload, tail] =
            [self.head.len(), self.payload.len(), self.tail.len()].map(|len| {
                let taken = len.min(*written);
                *written -= taken;
                taken
            });
        self.head.drain(..head);
        self.payload.advance(payload);
        self.tail.drain(..tail);
        payload
    }
}
