//! An in-process transport on which one peer's frames are late.

use std::collections::VecDeque;
use std::ops::ControlFlow::Continue;
use std::task::Waker;

use delegate::delegate;

use crate::TransportKind;
use crate::peer::PeerId;
use crate::transport::in_process::InProcess;
use crate::transport::{Connecting, DataPath, Event, Fill, Handler, Header, Waking};

/// How many attempts to sleep a frame is late by: many more than a message to a third rank and that rank's get take
/// together.
const DELAY: u64 = 20;

pub(super) struct Delayed {
    inner: InProcess,
    slow_peer: PeerId,
    /// The events from `slow_peer`, each with the value of `ticks` at which it is due.
    held: VecDeque<(u64, LateEvent)>,
    ticks: u64,
}

enum LateEvent {
    Frame(Header, Vec<u8>),
    Lost(String),
}

impl Delayed {
    pub fn new(inner: InProcess, slow_peer: PeerId) -> Self {
        Self { inner, slow_peer, held: VecDeque::new(), ticks: 0 }
    }
}

impl DataPath for Delayed {
    delegate! {
        to self.inner {
            fn max_body(&self, peer: PeerId) -> usize;
            fn send(&mut self, peer: PeerId, header: Header, len: usize, fill: Fill<'_>) -> bool;
        }
    }

    fn poll(&mut self, handler: Handler<'_>) -> bool {
        let (slow, due) = (self.slow_peer, self.ticks + DELAY);
        if let Some((_, late)) = self.held.pop_front_if(|(due, _)| *due <= self.ticks) {
            _ = match late {
                LateEvent::Frame(header, body) => {
                    handler(Event::Frame { peer: slow, header, body: &body })
                }
                LateEvent::Lost(cause) => handler(Event::Lost { peer: slow, cause }),
            };
            return true;
        }
        self.inner.poll(&mut |event| {
            let late = match event {
                Event::Frame { peer, header, body } if peer == slow => {
                    LateEvent::Frame(header, body.into())
                }
                Event::Lost { peer, cause } if peer == slow => LateEvent::Lost(cause),
                event => return handler(event),
            };
            self.held.push_back((due, late));
            Continue(())
        })
    }
}

impl Connecting for Delayed {
    delegate! {
        to self.inner {
            fn kind(&self) -> TransportKind;
            fn address(&self) -> Vec<u8>;
            fn connect(&mut self, peer: PeerId, address: &[u8]);
            fn disconnect(&mut self, peer: PeerId);
        }
    }
}

impl Waking for Delayed {
    /// Each attempt to sleep is a tick, and fails while any event is held.
    fn arm(&mut self, waker: &Waker) {
        self.ticks += 1;
        self.inner.arm(waker);
        if !self.held.is_empty() {
            waker.wake_by_ref();
        }
    }

    fn disarm(&mut self) {
        self.inner.disarm();
    }
}
