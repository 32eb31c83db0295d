//! Puts and gets at their origin, where the target's memory is not mapped.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use telpher_shm::Mapping;

use super::data::{Destination, Sink, Source};
use super::frame::{Control, Data};
use super::inflow::Inflow;
use super::link::unqueue;
use super::table::Key;
use super::waiters::Owner;
use super::{Core, Job, WindowId};
use crate::transport::{PeerId, Remote, Token};
use crate::{Error, Result};

/// A range of a peer's window. It is not empty, and has been checked against the window's length.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Span {
    pub peer: PeerId,
    pub window: WindowId,
    /// The start of the window, if a device can reach it. Otherwise the access goes by frames.
    pub remote: Option<Remote>,
    pub at: usize,
    pub len: usize,
}

/// The best way to a peer's window.
pub(crate) enum Reach {
    /// The flag is cleared when the peer closes or is lost.
    Mapped(Arc<Mapping>, Arc<AtomicBool>),
    Device(Remote),
    Frames,
}

pub(super) struct Access {
    pub span: Span,
    pub owner: Owner,
    pub result: Option<Result<()>>,
    pub stalled: bool,
    /// A put's bytes that have left.
    sent: usize,
    /// A put has asked for its confirmation.
    confirming: bool,
    /// A get's bytes.
    inflow: Inflow,
}

/// What a device's read is for.
#[derive(Clone, Copy, Debug)]
pub(super) enum Reading {
    /// Part of the message that the sender calls this.
    Message(Key),
    Get(Key),
}

impl Reading {
    /// Offsets leave the top bit free.
    const GET: u64 = 1 << 63;

    fn token(self, offset: usize) -> Token {
        match self {
            Self::Message(send) => Token([send.to_bits(), offset as u64]),
            Self::Get(access) => Token([access.to_bits(), offset as u64 | Self::GET]),
        }
    }

    pub fn from_token(Token([key, offset]): Token) -> (Self, usize) {
        let kind = if offset & Self::GET == 0 { Self::Message } else { Self::Get };
        (kind(Key::from_bits(key)), (offset & !Self::GET) as usize)
    }
}

impl Core {
    /// Chooses how to reach `len` bytes that `peer` has exposed, at `remote` if at all.
    pub fn reach(&mut self, peer: PeerId, remote: Option<Remote>, len: usize) -> Reach {
        let Some(remote) = remote.filter(|_| self.refusal(peer).is_ok()) else {
            return Reach::Frames;
        };
        let transport = self.transport(peer);
        if transport.offload().is_some() {
            return Reach::Device(remote);
        }
        match transport.direct().and_then(|direct| direct.map(peer, remote, len).ok()) {
            Some(mapping) => Reach::Mapped(Arc::new(mapping), self.open_flag(peer)),
            None => Reach::Frames,
        }
    }

    /// A flag that stays set for as long as [`refusal`](Self::refusal) is `Ok`.
    pub fn open_flag(&mut self, peer: PeerId) -> Arc<AtomicBool> {
        let link = &mut self.links[peer.index()];
        let is_open = link.refusal.is_none();
        link.open_flag.get_or_insert_with(|| Arc::new(AtomicBool::new(is_open))).clone()
    }

    pub fn post_access(&mut self, span: Span, owner: Owner) -> Key {
        let result = self.refusal(span.peer).err().map(Err);
        let inflow = Inflow::new(span.len);
        let access =
            Access { span, owner, result, stalled: false, sent: 0, confirming: false, inflow };
        self.accesses.insert(access)
    }

    /// Lets a put go on. Its record is gone once this returns its result.
    pub fn step_put(&mut self, key: Key, source: &impl Source) -> Option<Result<()>> {
        loop {
            let Access { span, sent, confirming, ref result, .. } = self.accesses[key];
            if result.is_some() {
                return self.remove_access(key);
            }
            if confirming {
                return None;
            }
            if !self.has_fuel() {
                self.rouse(Job::Access(key));
                return None;
            }
            let len = (span.len - sent).min(self.links[span.peer.index()].max_body);
            if !self.put_piece(key, span, sent, len, source) {
                self.stall(span.peer, Job::Access(key));
                return None;
            }
            let access = &mut self.accesses[key];
            access.sent += len;
            // A frame carries the request with the last piece. A device takes it as one more step.
            access.confirming =
                if span.remote.is_some() { len == 0 } else { access.sent == span.len };
        }
    }

    fn put_piece(
        &mut self,
        key: Key,
        span: Span,
        offset: usize,
        len: usize,
        source: &impl Source,
    ) -> bool {
        let (peer, at) = (span.peer, span.at + offset);
        let mut fill = |out: &mut [u8]| source.pack(offset, out);
        let Some(remote) = span.remote else {
            let last_of = (offset + len == span.len).then_some(key);
            let header = Data::Put { window: span.window, at, last_of }.encode();
            return self.transmit(peer, header, len, &mut fill);
        };
        let started = self.attempt(peer, |transport| {
            transport.offload().is_some_and(|offload| match len {
                0 => offload.flush(peer, remote.at(at - 1), Token([key.to_bits(), 0])),
                _ => offload.write(peer, remote.at(at), len, &mut fill),
            })
        });
        if started {
            self.burn(len);
            self.links[peer.index()].reads_started += u64::from(len == 0);
        }
        started
    }

    /// Lets a get go on. Its record is gone once this returns its result.
    pub fn step_get(&mut self, key: Key, into: &mut dyn Destination) -> Option<Result<()>> {
        let access = &mut self.accesses[key];
        self.fuel -= access.inflow.deliver(into, &mut self.scratch).cast_signed();
        if access.inflow.is_complete() {
            access.result = Some(Ok(()));
        }
        if access.result.is_some() {
            return self.remove_access(key);
        }
        let (offset, end) = (access.inflow.requested(), access.inflow.next_end(&mut self.scratch)?);
        let Span { peer, window, remote, at, .. } = access.span;
        let reached = match remote {
            Some(remote) => self.start_reads(peer, remote.at(at), offset..end, Reading::Get(key)),
            None => {
                let get = Control::Get { access: key, window, at, offset, end };
                if self.transmit_control(peer, get) { end } else { offset }
            }
        };
        self.accesses[key].inflow.request(reached);
        if reached < end {
            self.stall(peer, Job::Access(key));
        }
        None
    }

    /// Has the device read `range` of what starts at `from`. Returns how far there was room for.
    pub(super) fn start_reads(
        &mut self,
        peer: PeerId,
        from: Remote,
        range: Range<usize>,
        reading: Reading,
    ) -> usize {
        let max_body = self.links[peer.index()].max_body;
        for offset in range.clone().step_by(max_body) {
            let (len, token) = (max_body.min(range.end - offset), reading.token(offset));
            if !self.attempt(peer, |transport| {
                transport.offload().is_some_and(|o| o.read(peer, from.at(offset), len, token))
            }) {
                return offset;
            }
            self.links[peer.index()].reads_started += 1;
        }
        range.end
    }

    /// Removes an access, and returns its result if it has one. What has left still takes effect.
    pub fn remove_access(&mut self, key: Key) -> Option<Result<()>> {
        let mut access = self.accesses.remove(key);
        access.inflow.restart(&mut self.scratch);
        if access.stalled {
            unqueue(&mut self.links[access.span.peer.index()].stalled, &Job::Access(key));
        }
        access.result
    }

    pub(super) fn on_reply(
        &mut self,
        peer: PeerId,
        key: Key,
        offset: usize,
        bytes: &[u8],
        sink: &mut impl Sink,
    ) {
        let Some(access) = self.accesses.get_mut(key).filter(|a| a.span.peer == peer) else {
            return;
        };
        let owner = access.owner;
        let into =
            if self.waiters.is_current(owner) { sink.destination(owner.member) } else { None };
        self.should_give_way |= into.is_none();
        access.inflow.accept(offset, bytes, into, &mut self.scratch);
        self.waiters.notify(owner);
    }

    pub(super) fn on_applied(&mut self, peer: PeerId, key: Key) {
        if let Some(access) = self.accesses.get_mut(key)
            && access.span.peer == peer
            && access.confirming
        {
            access.result = Some(Ok(()));
            self.waiters.notify(access.owner);
        }
    }

    pub(super) fn fail_accesses(&mut self, peer: PeerId, error: &Error) {
        for key in self.accesses.select(|a| a.span.peer == peer && a.result.is_none()) {
            self.accesses[key].result = Some(Err(error.clone()));
            self.waiters.notify(self.accesses[key].owner);
        }
    }
}
