//! One entry of a send queue.

use std::mem;

use telpher_memory::{Atomic, Remote, Span};
use telpher_rdma_sys::{self as sys, ibv_send_flags as Flags, ibv_wr_opcode as opcode};

use super::{MemoryRegion, Slot};

#[derive(Clone, Copy)]
pub(crate) enum Operation {
    Send {
        immediate: u32,
    },
    Write(Remote),
    Read(Remote),
    /// A read whose bytes do not matter, so that later writes need not wait for it.
    Flush(Remote),
    Atomic(Remote, Atomic),
}

/// The local side of a request.
pub(crate) enum Buffer {
    /// The request is empty, or its bytes went inline.
    None,
    Slot(Slot),
    /// A span, and the region that it lies in. It is lent if the request is a read.
    Span(Box<(MemoryRegion, Span)>),
}

impl Buffer {
    #[inline]
    pub fn into_slot(self) -> Option<Slot> {
        match self {
            Self::Slot(slot) => Some(slot),
            _ => None,
        }
    }
}

impl From<Option<Slot>> for Buffer {
    #[inline]
    fn from(slot: Option<Slot>) -> Self {
        slot.map_or(Self::None, Self::Slot)
    }
}

pub(crate) struct Request<T> {
    pub operation: Operation,
    pub buffer: Buffer,
    pub len: usize,
    /// What the completion means, if anybody waits for it. Such a request is always signalled.
    pub awaited: Option<T>,
}

impl<T> Request<T> {
    /// A write of nothing, which the peer's device acknowledges without troubling its process.
    pub fn probe(awaited: T) -> Self {
        let operation = Operation::Write(Remote::default());
        Self { operation, buffer: Buffer::None, len: 0, awaited: Some(awaited) }
    }

    /// A message that has nothing but its immediate data.
    pub fn empty_send(immediate: u32) -> Self {
        Self {
            operation: Operation::Send { immediate },
            buffer: Buffer::None,
            len: 0,
            awaited: None,
        }
    }

    /// Whether posting copies the bytes, so that the slot is free at once.
    #[inline]
    pub(super) fn is_inline(&self, limit: usize) -> bool {
        self.len <= limit && matches!(self.buffer, Buffer::Slot(_)) && !self.is_read()
    }

    /// Whether the peer answers with data. Such requests share the read depth.
    #[inline]
    pub fn is_read(&self) -> bool {
        matches!(self.operation, Operation::Read(_) | Operation::Flush(_) | Operation::Atomic(..))
    }

    #[inline]
    pub(super) fn is_flush(&self) -> bool {
        matches!(self.operation, Operation::Flush(_))
    }

    #[inline]
    pub(super) fn is_atomic(&self) -> bool {
        matches!(self.operation, Operation::Atomic(..))
    }

    #[inline]
    pub fn entry(&self) -> sys::ibv_sge {
        match &self.buffer {
            Buffer::None => sys::ibv_sge { addr: 0, length: 0, lkey: 0 },
            Buffer::Slot(slot) => slot.entry(self.len),
            Buffer::Span(held) => held.0.entry(held.1.as_ptr(), self.len as u32),
        }
    }

    /// The work request, less the pointers to its entry and to the next request.
    #[inline]
    pub fn encode(&self, sequence: u32, flags: Flags) -> sys::ibv_send_wr {
        // SAFETY: it holds only numbers and raw pointers.
        let mut request: sys::ibv_send_wr = unsafe { mem::zeroed() };
        request.wr_id = sequence.into();
        request.send_flags = flags.0;
        // Some cards take an entry of length zero to mean 2 GiB.
        request.num_sge = (self.len != 0).into();
        let target = |remote: Remote| sys::rdma_t { remote_addr: remote.address, rkey: remote.key };
        match self.operation {
            Operation::Send { immediate } => {
                request.opcode = opcode::IBV_WR_SEND_WITH_IMM;
                request.imm_data_invalidated_rkey_union.imm_data = immediate.to_be();
            }
            Operation::Write(to) => {
                request.opcode = opcode::IBV_WR_RDMA_WRITE;
                request.wr.rdma = target(to);
            }
            Operation::Read(from) | Operation::Flush(from) => {
                request.opcode = opcode::IBV_WR_RDMA_READ;
                request.wr.rdma = target(from);
            }
            Operation::Atomic(Remote { address: remote_addr, key: rkey }, atomic) => {
                let (opcode, compare_add, swap) = match atomic {
                    Atomic::Add(value) => (opcode::IBV_WR_ATOMIC_FETCH_AND_ADD, value, 0),
                    Atomic::CompareAndSwap { expected, new } => {
                        (opcode::IBV_WR_ATOMIC_CMP_AND_SWP, expected, new)
                    }
                };
                request.opcode = opcode;
                request.wr.atomic = sys::atomic_t { remote_addr, compare_add, swap, rkey };
            }
        }
        request
    }
}
