//! Parts whose atomics are their owner's device's.
//!
//! A device's atomics are not atomic against a CPU's. So a rank that cannot ask that device itself,
//! the owner among them, sends an order, and the owner asks it.

use bytes::{Buf, BufMut};

use super::bundle::OUTSIDE;
use super::frame::Violation;
use super::{Core, WindowId};
use crate::peer::PeerId;
use crate::transport::{Atomic, Token};
use crate::{Error, TransportKind};

impl Atomic {
    /// The length of the body of its order.
    pub(super) fn len(self) -> usize {
        match self {
            Self::Add(_) => 8,
            Self::CompareAndSwap { .. } => 16,
        }
    }

    pub(super) fn write(self, mut body: &mut [u8]) {
        match self {
            Self::Add(value) => body.put_u64_le(value),
            Self::CompareAndSwap { expected, new } => {
                body.put_u64_le(expected);
                body.put_u64_le(new);
            }
        }
    }

    fn parse(mut body: &[u8]) -> Option<Self> {
        match body.len() {
            8 => Some(Self::Add(body.get_u64_le())),
            16 => {
                Some(Self::CompareAndSwap { expected: body.get_u64_le(), new: body.get_u64_le() })
            }
            _ => None,
        }
    }
}

impl Core {
    /// Hands the atomics of a part to a device, if one has it registered. Returns whether one has.
    pub fn count_by_device(&mut self, window: WindowId) -> bool {
        let Some(part) = self.parts.get_mut(&window) else { return false };
        part.device = self.transports.iter_mut().enumerate().find_map(|(index, transport)| {
            transport.offload().filter(|offload| offload.has_atomics())?;
            Some((index, transport.expose(self.me, part.window()?.0)?))
        });
        part.device.is_some()
    }

    /// Whether this rank's device can ask `peer`'s for atomics.
    pub fn counts_at(&mut self, peer: PeerId) -> bool {
        self.refusal(peer).is_ok()
            && self.transport(peer).offload().is_some_and(|o| o.has_atomics())
    }

    pub(super) fn start_count(
        &mut self,
        peer: PeerId,
        window: WindowId,
        at: usize,
        body: &[u8],
    ) -> Result<(), Violation> {
        let part = self.parts.get_mut(&window).filter(|part| part.admits(peer)).ok_or(OUTSIDE)?;
        let is_word =
            at.is_multiple_of(8) && part.window().is_some_and(|(_, memory)| at + 8 <= memory.len());
        let (index, start) = part.device.filter(|_| is_word).ok_or(OUTSIDE)?;
        let atomic = Atomic::parse(body).ok_or(Violation("a malformed atomic"))?;
        if let Some(offload) = self.transports[index].offload() {
            offload.own_atomic(start.at(at), atomic, Token([peer.0.into(), window.0]));
            part.counting += 1;
            self.unsubmitted |= 1 << index;
        }
        Ok(())
    }

    pub(super) fn on_counted(&mut self, Token([peer, window]): Token, old: Result<u64, String>) {
        let (peer, window) = (PeerId(peer as u32), WindowId(window));
        if let Some(part) = self.parts.get_mut(&window) {
            part.counting -= 1;
            self.free_if_unused(window);
        }
        match old {
            Ok(old) => self.finish_count(peer, old),
            Err(cause) => {
                self.end_link(peer, &Error::Transport { transport: TransportKind::Rdma, cause });
            }
        }
    }
}
