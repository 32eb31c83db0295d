//! The records that carry transfers. They share a link's stream with frames, and start with a prefix of the same size.
//!
//! ```text
//! prefix  kind × 2⁵⁶ + bytes of extents: u64 | 3 × u64
//! extent  offset in the grant: u64 | length: u64
//!
//! read    0x81 | grant, 0, 0    | extents
//! write   0x82 | grant, more, 0 | extents | the bytes of the extents
//! data    0x83 | length, 0, 0   | the bytes of the extents
//! status  0x84 | done, 0, 0
//! ```
//!
//! Numbers are little-endian, and nothing is padded. A frame is a record of kind 0.
//!
//! `read` and `write` are requests. The owner answers each with a `status`, in order, so they need no numbers. `done`
//! is 1, or 0 for a refusal. A read's `data` comes just before its status, because the grant may be revoked midway: the
//! rest of the data is then zeros, and the status is a refusal. A read that is refused sooner has no `data`.
//!
//! `more` is 1 if another write will follow. The owner then reads no further than the next prefix until it has come.

use std::ops::Range;

use telpher_memory::{Direction, GrantId};

use crate::frame::{Header, KIND_SHIFT, PREFIX};

/// The most bytes that one request moves. A system call's own cost is a few percent of the time to copy this many.
pub(crate) const CHUNK: usize = 256 << 10;

/// The most extents of one request. Pages of 1 KiB still fill a chunk.
pub(crate) const MAX_EXTENTS: usize = 256;

/// The most requests that an origin leaves unanswered. With whole chunks, that is 16 MiB.
pub(crate) const WINDOW: usize = 64;

const EXTENT: usize = 16;

const READ: u8 = 0x81;
const WRITE: u8 = 0x82;
const DATA: u8 = 0x83;
const STATUS: u8 = 0x84;

#[derive(Debug)]
pub(crate) enum Record {
    Request(Request),
    /// This many bytes follow, for the oldest unanswered request.
    Data(u64),
    Status {
        is_done: bool,
    },
}

#[derive(Debug)]
pub(crate) struct Request {
    pub direction: Direction,
    pub grant: GrantId,
    /// None is empty or overflows, and together they have at most [`CHUNK`] bytes.
    pub extents: Vec<Range<usize>>,
    /// Whether this is a write, and another will follow.
    pub has_more: bool,
}

/// What a peer has done that no endpoint does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Violation {
    #[error("it sent a malformed record of a transfer")]
    Malformed,
    #[error("it asked for a range that is empty or overflows")]
    Extent,
    #[error("it asked for more than {CHUNK} bytes in one request")]
    TooLong,
    #[error("it has more than {WINDOW} requests unanswered")]
    TooMany,
    #[error("it sent data that was not asked for")]
    UnaskedData,
    #[error("it answered a request that was not made")]
    UnaskedStatus,
    #[error("it reported a read as done without sending the data")]
    MissingData,
}

/// The bytes of extents in the record that starts with `word`, unless no record of a transfer starts so.
pub(crate) fn body_len(word: u64) -> Option<usize> {
    let len = usize::try_from(word & ((1 << KIND_SHIFT) - 1)).ok()?;
    let is_valid = match (word >> KIND_SHIFT) as u8 {
        READ | WRITE => len <= MAX_EXTENTS * EXTENT && len.is_multiple_of(EXTENT),
        DATA | STATUS => len == 0,
        _ => false,
    };
    is_valid.then_some(len)
}

/// Whether a payload follows the record that starts with `word`.
pub(crate) fn has_payload(word: u64) -> bool {
    matches!((word >> KIND_SHIFT) as u8, WRITE | DATA)
}

impl Record {
    pub fn encode(&self) -> Vec<u8> {
        let (kind, header, extents) = match self {
            Self::Request(Request { direction, grant, extents, has_more }) => {
                let kind = if *direction == Direction::Read { READ } else { WRITE };
                (kind, [grant.0, (*has_more).into(), 0], &extents[..])
            }
            Self::Data(len) => (DATA, [*len, 0, 0], &[][..]),
            Self::Status { is_done } => (STATUS, [(*is_done).into(), 0, 0], &[][..]),
        };
        let len = extents.len() * EXTENT;
        let first = u64::from(kind) << KIND_SHIFT | len as u64;
        let extents = extents.iter().flat_map(|it| [it.start as u64, it.len() as u64]);
        let mut bytes = Vec::with_capacity(PREFIX + len);
        for word in [first].into_iter().chain(header).chain(extents) {
            bytes.extend_from_slice(&word.to_le_bytes());
        }
        bytes
    }

    pub fn decode(kind: u8, header: Header, body: &[u8]) -> Result<Self, Violation> {
        let (direction, grant, has_more) = match (kind, header) {
            (READ, [grant, 0, 0]) => (Direction::Read, grant, false),
            (WRITE, [grant, more @ (0 | 1), 0]) => (Direction::Write, grant, more == 1),
            (DATA, [len, 0, 0]) => return Ok(Self::Data(len)),
            (STATUS, [done @ (0 | 1), 0, 0]) => return Ok(Self::Status { is_done: done == 1 }),
            _ => return Err(Violation::Malformed),
        };
        let (mut extents, mut room) = (Vec::with_capacity(body.len() / EXTENT), CHUNK);
        for &[offset, len] in body.as_chunks().0.as_chunks().0 {
            let extent = extent(u64::from_le_bytes(offset), u64::from_le_bytes(len));
            let extent = extent.ok_or(Violation::Extent)?;
            room = room.checked_sub(extent.len()).ok_or(Violation::TooLong)?;
            extents.push(extent);
        }
        Ok(Self::Request(Request { direction, grant: GrantId(grant), extents, has_more }))
    }
}

fn extent(offset: u64, len: u64) -> Option<Range<usize>> {
    let end = offset.checked_add(len).filter(|_| len != 0)?;
    Some(offset.try_into().ok()?..end.try_into().ok()?)
}
