//! An in-process transport on which one peer's frames are late.

use std::collections::VecDeque;
use std::ops::ControlFlow::Continue;
use std::task::Waker;

use crate::TransportKind;
use crate::peer::PeerId;
use crate::transport::in_process::InProcess;
use crate::transport::{Connecting, DataPath, Event, Fill, Handler, Header, Waking};

/// The turns of the runtime that a frame is late by: many more than a message to a third rank and that rank's
/// get take together.
const DELAY: u64 = 20;

pub(super) struct Delayed {
    inner: InProcess,
    slow_peer: PeerId,
    /// What has come from that peer, and the turn at which each is due.
    held: VecDeque<(u64, Late)>,
    turns: u64,
}

enum Late {
    Frame(Header, Vec<u8>),
    Lost(String),
}

impl Delayed {
    pub fn new(inner: InProcess, slow_peer: PeerId) -> Self {
        Self { inner, slow_peer, held: VecDeque::new(), turns: 0 }
    }
}

impl DataPath for Delayed {
    fn max_body(&self, peer: PeerId) -> usize {
        self.inner.max_body(peer)
    }

    fn send(&mut self, peer: PeerId, header: Header, len: usize, fill: Fill<'_>) -> bool {
        self.inner.send(peer, header, len, fill)
    }

    fn poll(&mut self, handler: Handler<'_>) -> bool {
        let (slow, due) = (self.slow_peer, self.turns + DELAY);
        if let Some((_, late)) = self.held.pop_front_if(|(due, _)| *due <= self.turns) {
            _ = match late {
                Late::Frame(header, body) => {
                    handler(Event::Frame { peer: slow, header, body: &body })
                }
                Late::Lost(cause) => handler(Event::Lost { peer: slow, cause }),
            };
            return true;
        }
        self.inner.poll(&mut |event| {
            let late = match event {
                Event::Frame { peer, header, body } if peer == slow => {
                    Late::Frame(header, body.into())
                }
                Event::Lost { peer, cause } if peer == slow => Late::Lost(cause),
                event => return handler(event),
            };
            self.held.push_back((due, late));
            Continue(())
        })
    }
}

impl Connecting for Delayed {
    fn kind(&self) -> TransportKind {
        self.inner.kind()
    }

    fn address(&self) -> Vec<u8> {
        self.inner.address()
    }

    fn connect(&mut self, peer: PeerId, address: &[u8]) {
        self.inner.connect(peer, address);
    }

    fn disconnect(&mut self, peer: PeerId) {
        self.inner.disconnect(peer);
    }
}

impl Waking for Delayed {
    /// Each attempt to sleep is a turn, and fails while anything is held.
    fn arm(&mut self, waker: &Waker) {
        self.turns += 1;
        self.inner.arm(waker);
        if !self.held.is_empty() {
            waker.wake_by_ref();
        }
    }

    fn disarm(&mut self) {
        self.inner.disarm();
    }
}
