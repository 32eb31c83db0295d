//! The frames that endpoints exchange, and their encoding.
//!
//! A header is three words. The first holds the kind in bits 0 to 7, flags in bits 8 to 15 and one
//! 32-bit field at the top. Six kinds are [`Data`], whose body has any length. The rest are [`Control`] frames,
//! whose body is a few more little-endian words. All but a `Break` have at most four, and so fit one cache line.

use arrayvec::ArrayVec;
use telpher_datatype::Signature;

use super::bundle::Summary;
use super::credit::Credit;
use super::envelope::{Context, Lane};
use super::layouts::Slot;
use super::table::OpId;
use super::untold::Run;
use super::{CollectiveTag, Fault, WindowId};
use crate::peer::PeerId;
use crate::transport::{Header, Remote};

const EAGER: u8 = 1;
const SEGMENT: u8 = 2;
const ORDER: u8 = 3;
const ANSWER: u8 = 4;
const ANNOUNCE: u8 = 5;
const OFFER: u8 = 6;
const GRANT: u8 = 7;
const ACK: u8 = 8;
const CANCEL: u8 = 9;
const CREDIT: u8 = 10;
const GRANTED: u8 = 11;
const UNLATCHED: u8 = 12;
const BREAK: u8 = 13;
const CLOSING: u8 = 14;
const GOODBYE: u8 = 15;
const HELLO: u8 = 16;
const NEWS: u8 = 17;
const REFUSAL: u8 = 18;
const DROPPED: u8 = 19;

/// What a sender says of a message, apart from its length.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct MatchHeader {
    pub context: Context,
    pub tag: u64,
    pub signature: Signature,
    /// For a message of a collective, the length in its [`CollectiveTag`], of 48 bits. Otherwise 0.
    pub total: u64,
}

/// A sender's leave to read a message straight from its memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Offer {
    pub at: Remote,
    /// Ordinary memory, which the receiver may turn out not to be allowed to read.
    pub heap: bool,
}

/// The header of a frame whose body is data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Data {
    /// A whole message.
    Eager(MatchHeader),
    /// Part of an announced message.
    Segment { send: OpId, offset: usize },
    /// Something for a target to do, after the link's earlier orders.
    Order { window: WindowId, command: Command },
    /// Bytes that the oldest order has fetched, after which this many orders are complete.
    Answer { done: u32 },
    /// In place of the answer to the oldest order, which was about a [region](super::regions).
    Refusal,
    /// Ranks that have [gone](super::roll).
    News,
}

/// What an order asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Command {
    /// The pieces of a [bundle](super::bundle).
    Apply(Summary),
    /// An atomic of the target's device. The body has its operands.
    Count { at: usize },
    /// Part of the wire form of a layout.
    Define { slot: Slot, is_last: bool },
    /// Asks for [`Control::Granted`].
    Lock { lock: OpId, is_exclusive: bool },
    /// Ends a lock, or the request for it.
    Unlock { lock: OpId },
    /// Ends all of the sender's locks, on every window.
    UnlockAll,
    /// The sender will not touch the window again.
    Release,
    /// Nothing but the answer.
    Flush,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Control {
    /// The sender's first frame, with what it lets the receiver have waiting.
    Hello {
        allowance: Credit,
    },
    /// A message whose payload stays with the sender until a receive asks for it.
    Announce {
        label: MatchHeader,
        send: OpId,
        len: usize,
        offer: Option<Offer>,
    },
    /// An offer that could not yet be made in the announcement.
    Offer {
        send: OpId,
        offer: Offer,
    },
    /// Asks for segments up to `end`, after going back or forward to `resume`.
    Grant {
        send: OpId,
        resume: Option<usize>,
        end: usize,
    },
    /// The receiver has finished with the message, and with the sender's memory.
    Ack {
        send: OpId,
    },
    /// As `Ack`, from a receiver that has dropped the message's communicator.
    Decline {
        send: OpId,
    },
    /// The send was dropped. One that made an offer needs an `Ack` before it frees its buffer.
    Cancel {
        send: OpId,
        needs_ack: bool,
    },
    Credit {
        lane: Lane,
        credit: Credit,
    },
    /// The receiver of this frame holds the lock that it asked for.
    Granted {
        lock: OpId,
    },
    /// The sender has released a latch that the receiver had reserved.
    Unlatched,
    /// The collective that has `tag` cannot finish, nor can any after it.
    Break {
        context: Context,
        tag: u64,
        fault: Fault,
    },
    /// The sender has no communicator in these contexts of its own, and sent this side nothing in their collectives.
    Dropped(Run),
    /// The sender takes no more messages, but still has some to deliver.
    Closing {
        /// All of those have been announced.
        is_silent: bool,
    },
    /// The sender's last frame.
    Goodbye,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Frame {
    Data(Data),
    Control(Control),
}

/// How a peer has broken the protocol. It ends the link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Violation(pub &'static str);

const MALFORMED: Violation = Violation("a malformed frame");

#[inline]
fn first_word(kind: u8, flags: u8, field: u32) -> u64 {
    u64::from(kind) | u64::from(flags) << 8 | u64::from(field) << 32
}

impl MatchHeader {
    /// The short cut through [`Frame::decode`] for the commonest frame.
    #[inline]
    pub(super) fn of_eager(header: Header) -> Option<Self> {
        (header[0] as u8 == EAGER).then(|| Self::decode(header))
    }

    #[inline]
    pub fn stamp(self) -> CollectiveTag {
        CollectiveTag { tag: self.tag, len: self.total, elements: self.signature }
    }

    /// The total's low 16 bits are above the flags, and the rest above the signature.
    #[inline]
    fn encode(self, kind: u8, flags: u8) -> Header {
        let first = first_word(kind, flags, self.context.0) | (self.total & 0xffff) << 16;
        [first, self.tag, self.total >> 16 << 32 | u64::from(self.signature.to_bits())]
    }

    #[inline]
    fn decode([first, tag, third]: Header) -> Self {
        let signature = Signature::from_bits(third as u32);
        let total = third >> 32 << 16 | first >> 16 & 0xffff;
        Self { context: Context((first >> 32) as u32), tag, signature, total }
    }
}

impl Offer {
    fn flags(self) -> u8 {
        1 + u8::from(self.heap)
    }

    fn decode(flags: u8, address: u64, key: u64) -> Self {
        Self { at: Remote { address, key: key as u32 }, heap: flags == 2 }
    }
}

impl Data {
    #[inline]
    pub fn encode(self) -> Header {
        match self {
            Self::Eager(label) => label.encode(EAGER, 0),
            Self::Segment { send, offset } => [SEGMENT.into(), send.to_bits(), offset as u64],
            Self::Order { window, command } => {
                let (kind, operand, flag) = command.encode();
                let third = window.0 >> 32 << 32 | u64::from(flag);
                [first_word(ORDER, kind, window.0 as u32), operand, third]
            }
            Self::Answer { done } => [first_word(ANSWER, 0, done), 0, 0],
            Self::Refusal => [REFUSAL.into(), 0, 0],
            Self::News => [NEWS.into(), 0, 0],
        }
    }
}

impl Command {
    fn encode(self) -> (u8, u64, bool) {
        match self {
            Self::Apply(Summary { data, fetched, is_atomic }) => {
                (0, (fetched as u64) << 32 | data as u64, is_atomic)
            }
            Self::Count { at } => (1, at as u64, false),
            Self::Define { slot, is_last } => (2, slot.0.into(), is_last),
            Self::Lock { lock, is_exclusive } => (3, lock.to_bits(), is_exclusive),
            Self::Unlock { lock } => (4, lock.to_bits(), false),
            Self::Release => (5, 0, false),
            Self::Flush => (6, 0, false),
            Self::UnlockAll => (7, 0, false),
        }
    }

    fn decode(kind: u8, operand: u64, flag: bool) -> Result<Self, Violation> {
        Ok(match kind {
            0 => Self::Apply(Summary {
                data: operand as u32 as usize,
                fetched: (operand >> 32) as usize,
                is_atomic: flag,
            }),
            1 => Self::Count { at: size(operand)? },
            2 => Self::Define { slot: Slot(operand as u8), is_last: flag },
            3 => Self::Lock { lock: OpId::from_bits(operand), is_exclusive: flag },
            4 => Self::Unlock { lock: OpId::from_bits(operand) },
            5 => Self::Release,
            6 => Self::Flush,
            7 => Self::UnlockAll,
            _ => return Err(MALFORMED),
        })
    }
}

impl Control {
    pub fn encode(self) -> (Header, ArrayVec<u64, 6>) {
        let mut body = ArrayVec::new();
        let header = match self {
            Self::Hello { allowance } => {
                [HELLO.into(), allowance.messages as u64, allowance.bytes as u64]
            }
            Self::Announce { label, send, len, offer } => {
                body.extend([send.to_bits(), len as u64]);
                body.extend(offer.iter().flat_map(|o| [o.at.address, o.at.key.into()]));
                label.encode(ANNOUNCE, offer.map_or(0, Offer::flags))
            }
            Self::Offer { send, offer } => {
                [first_word(OFFER, offer.flags(), offer.at.key), send.to_bits(), offer.at.address]
            }
            Self::Grant { send, resume, end } => {
                body.extend(resume.map(|resume| resume as u64));
                [GRANT.into(), send.to_bits(), end as u64]
            }
            Self::Ack { send } => [ACK.into(), send.to_bits(), 0],
            Self::Decline { send } => [first_word(ACK, 1, 0), send.to_bits(), 0],
            Self::Cancel { send, needs_ack } => {
                [first_word(CANCEL, needs_ack.into(), 0), send.to_bits(), 0]
            }
            Self::Credit { lane, credit } => {
                [first_word(CREDIT, lane as u8, 0), credit.messages as u64, credit.bytes as u64]
            }
            Self::Granted { lock } => [GRANTED.into(), lock.to_bits(), 0],
            Self::Unlatched => [UNLATCHED.into(), 0, 0],
            Self::Break { context, tag, fault } => {
                let (kind, rank) = match fault {
                    Fault::Left(rank) => (0, rank),
                    Fault::Closed(rank) => (1, rank),
                    Fault::Lost(rank) => (2, rank),
                    Fault::Disagreed(parties) => {
                        for (rank, CollectiveTag { tag, len, elements }) in parties {
                            let who = u64::from(rank.0) << 32 | u64::from(elements.to_bits());
                            body.extend([who, tag, len]);
                        }
                        (3, PeerId(0))
                    }
                };
                [first_word(BREAK, kind, context.0), tag, rank.0.into()]
            }
            Self::Dropped(Run { first, last }) => {
                [first_word(DROPPED, 0, first.0), last.0.into(), 0]
            }
            Self::Closing { is_silent } => [first_word(CLOSING, is_silent.into(), 0), 0, 0],
            Self::Goodbye => [GOODBYE.into(), 0, 0],
        };
        (header, body)
    }

    fn decode(header: Header, body: &[u8]) -> Result<Self, Violation> {
        let [first, second, third] = header;
        let (flags, field) = ((first >> 8) as u8, (first >> 32) as u32);
        let key = OpId::from_bits(second);
        let (words, []) = body.as_chunks() else { return Err(MALFORMED) };
        let word = |index: usize| u64::from_le_bytes(words[index]);
        Ok(match (first as u8, flags, words.len()) {
            (HELLO, 0, 0) => {
                Self::Hello { allowance: Credit { messages: size(second)?, bytes: size(third)? } }
            }
            (ANNOUNCE, 0, 2) | (ANNOUNCE, 1 | 2, 4) => Self::Announce {
                label: MatchHeader::decode(header),
                send: OpId::from_bits(word(0)),
                len: size(word(1))?,
                offer: (flags != 0).then(|| Offer::decode(flags, word(2), word(3))),
            },
            (OFFER, 1 | 2, 0) => {
                Self::Offer { send: key, offer: Offer::decode(flags, third, field.into()) }
            }
            (GRANT, 0, 0) => Self::Grant { send: key, resume: None, end: size(third)? },
            (GRANT, 0, 1) => {
                Self::Grant { send: key, resume: Some(size(word(0))?), end: size(third)? }
            }
            (ACK, 0, 0) => Self::Ack { send: key },
            (ACK, 1, 0) => Self::Decline { send: key },
            (CANCEL, 0 | 1, 0) => Self::Cancel { send: key, needs_ack: flags == 1 },
            (CREDIT, _, 0) => Self::Credit {
                lane: *Lane::ALL.get(usize::from(flags)).ok_or(MALFORMED)?,
                credit: Credit { messages: size(second)?, bytes: size(third)? },
            },
            (GRANTED, 0, 0) => Self::Granted { lock: key },
            (UNLATCHED, 0, 0) => Self::Unlatched,
            (BREAK, 0..3, 0) | (BREAK, 3, 6) => {
                let rank = PeerId(third as u32);
                let fault = match flags {
                    0 => Fault::Left(rank),
                    1 => Fault::Closed(rank),
                    2 => Fault::Lost(rank),
                    _ => Fault::Disagreed([0, 3].map(|at| {
                        let elements = Signature::from_bits(word(at) as u32);
                        let stamp =
                            CollectiveTag { tag: word(at + 1), len: word(at + 2), elements };
                        (PeerId((word(at) >> 32) as u32), stamp)
                    })),
                };
                Self::Break { context: Context(field), tag: second, fault }
            }
            (DROPPED, 0, 0) => {
                Self::Dropped(Run { first: Context(field), last: Context(second as u32) })
            }
            (CLOSING, 0 | 1, 0) => Self::Closing { is_silent: flags == 1 },
            (GOODBYE, 0, 0) => Self::Goodbye,
            _ => return Err(MALFORMED),
        })
    }
}

impl Frame {
    #[inline]
    pub fn decode(header: Header, body: &[u8]) -> Result<Self, Violation> {
        let [first, second, third] = header;
        let key = OpId::from_bits(second);
        Ok(Self::Data(match first as u8 {
            EAGER => Data::Eager(MatchHeader::decode(header)),
            SEGMENT => Data::Segment { send: key, offset: size(third)? },
            ORDER => Data::Order {
                window: WindowId(third >> 32 << 32 | first >> 32),
                command: Command::decode((first >> 8) as u8, second, third as u32 != 0)?,
            },
            ANSWER => Data::Answer { done: (first >> 32) as u32 },
            REFUSAL => Data::Refusal,
            NEWS => Data::News,
            _ => return Control::decode(header, body).map(Self::Control),
        }))
    }
}

/// A length or offset. None is above `isize::MAX`, so the sum of two cannot overflow.
#[inline]
fn size(word: u64) -> Result<usize, Violation> {
    isize::try_from(word).map(isize::cast_unsigned).map_err(|_| MALFORMED)
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::protocol::seeded;

    fn round_trip(frame: Frame) -> Result<Frame, Violation> {
        let (header, words) = match frame {
            Frame::Data(data) => (data.encode(), ArrayVec::new()),
            Frame::Control(control) => control.encode(),
        };
        Frame::decode(header, &words.iter().flat_map(|w| w.to_le_bytes()).collect::<Vec<_>>())
    }

    #[test]
    fn every_kind_survives_its_encoding() {
        let (send, lock) = (OpId::from_bits(u64::MAX - 1), OpId::from_bits(1 << 40 | 2));
        let (context, window) = (Context(u32::MAX), WindowId(u64::MAX - (1 << 40)));
        let (signature, total) = (Signature::of::<f64>(), 0xfedc_ba98_7654);
        let label = MatchHeader { context, tag: u64::MAX, signature, total };
        let offer = |heap| Offer { at: Remote { address: u64::MAX - 4, key: u32::MAX }, heap };
        let (at, offset, end) = (5 << 32, 6 << 32, 7 << 32);
        let data = [
            Data::Eager(label),
            Data::Segment { send, offset },
            Data::Answer { done: u32::MAX },
            Data::Refusal,
            Data::News,
        ];
        let commands = [
            Command::Apply(Summary { data: 5, fetched: 6, is_atomic: true }),
            Command::Count { at },
            Command::Define { slot: Slot(31), is_last: true },
            Command::Lock { lock, is_exclusive: true },
            Command::Unlock { lock },
            Command::UnlockAll,
            Command::Release,
            Command::Flush,
        ];
        let data = data.into_iter().chain(commands.map(|command| Data::Order { window, command }));
        let control = [
            Control::Hello { allowance: Credit { messages: at, bytes: end } },
            Control::Announce { label, send, len: end, offer: None },
            Control::Announce { label, send, len: end, offer: Some(offer(false)) },
            Control::Offer { send, offer: offer(true) },
            Control::Grant { send, resume: None, end },
            Control::Grant { send, resume: Some(offset), end },
            Control::Ack { send },
            Control::Decline { send },
            Control::Cancel { send, needs_ack: true },
            Control::Credit { lane: Lane::Internal, credit: Credit { messages: at, bytes: end } },
            Control::Granted { lock },
            Control::Unlatched,
            Control::Dropped(Run { first: context, last: Context(4) }),
            Control::Closing { is_silent: true },
            Control::Goodbye,
        ];
        let rank = PeerId(9);
        let disagreed =
            Fault::Disagreed([(rank, CollectiveTag::of_tag(7)), (PeerId(6), label.stamp())]);
        let breaks = [Fault::Left(rank), Fault::Closed(rank), Fault::Lost(rank), disagreed]
            .map(|fault| Control::Break { context, tag: 8, fault });
        let control = control.into_iter().chain(breaks).map(Frame::Control);
        for frame in control.chain(data.map(Frame::Data)) {
            assert_eq!(round_trip(frame), Ok(frame));
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn whatever_decodes_means_the_same_when_encoded_again(
            (kind, flags) in (0..21u8, 0..9u8),
            (field, second, third) in any::<(u32, u64, u64)>(),
            body in (0..8usize).prop_flat_map(|words| vec(any::<u8>(), 8 * words..=8 * words + 1)),
        ) {
            if let Ok(frame) = Frame::decode([first_word(kind, flags, field), second, third], &body) {
                prop_assert_eq!(round_trip(frame), Ok(frame));
            }
        }
    }
}
