//! The frames that endpoints exchange.
//!
//! A header is three words. The first holds the frame's kind in bits 0 to 7, flags in bits 8 to 15 and one 32-bit
//! field at the top. A [`Data`] frame is described by its header alone, so that its body can be filled in place.
//! A [`Control`] frame is a postcard value in the body, but for the [three](Control::encode) that every long message needs.
//!
//! The order of [`Control`]'s variants is part of the wire format, so a new frame goes at the end. It also needs an arm
//! in `Core::on_control`, which calls its component.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use telpher_auth::codec;
use telpher_datatype::Signature;
use telpher_memory::{GrantId, RemoteMemory};

use super::{
    AbortCause, ContextId, ContextRange, Credit, Lane, LayoutSlot, MatchHeader, PacketSummary,
    Revocation,
};
use crate::protocol::table::OpId;
use crate::transport::{Header, Remote};

const EAGER: u8 = 1;
const SEGMENT: u8 = 2;
const REQUEST: u8 = 3;
const RESPONSE: u8 = 4;
const REJECTION: u8 = 5;
const GOSSIP: u8 = 6;
const CONTROL: u8 = 7;
const RTS: u8 = 8;
const CTS: u8 = 9;
const FIN: u8 = 10;
const AGREEMENT: u8 = 11;
#[cfg(any(test, fuzzing))]
pub(crate) const HIGHEST_KIND: u8 = AGREEMENT;

/// The longest body of a control frame. Every link can carry this much.
const MAX_CONTROL: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Frame {
    Data(Data),
    Control(Control),
}

/// The header of a frame whose body has any length.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Data {
    /// A whole message.
    Eager(MatchHeader),
    /// Part of a rendezvous message.
    Segment { send: OpId, offset: usize },
    /// An RMA request. The target applies a link's requests in order.
    Request { window: WindowId, command: Command },
    /// Bytes that the oldest unanswered request has fetched. After them, `done` requests are complete.
    Response { done: u32 },
    /// Fails the oldest unanswered request, which was for a revoked region or went beyond what was exposed.
    Rejection,
    /// A list of ranks that have gone, and how.
    Gossip,
    /// Part of a message of an agreement.
    Agreement { is_last: bool },
}

/// A small frame that needs no credit. In the usual case each fits one cache line with its header.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Control {
    /// The first frame on a link. It gives the receiver its initial credit for the user's messages.
    Hello { credit: Credit },
    /// Request to send: the header of a message whose payload stays with the sender until a receive asks for it.
    Rts { header: MatchHeader, send: OpId, len: usize, buffer: Option<RemoteBuffer> },
    /// The buffer of a send that had none when its RTS left.
    LateBuffer { send: OpId, buffer: RemoteBuffer },
    /// Clear to send: asks for segments up to `end`, after seeking to `resume`.
    Cts { send: OpId, resume: Option<usize>, end: usize },
    /// The receiver has finished with the message, and with the sender's memory.
    Fin { send: OpId },
    /// As `Fin`, but the message was discarded because its communicator has been dropped or revoked.
    Decline { send: OpId },
    /// The send was dropped. If it had exposed its buffer, it needs a `Fin` before it frees that.
    Cancel { send: OpId, needs_fin: bool },
    /// Returns credit for messages that have been matched.
    Credit { lane: Lane, credit: Credit },
    /// Grants the window lock that the frame's receiver asked for.
    LockGranted { lock: OpId },
    /// The sender has released an accumulate lock that the frame's receiver had reserved.
    AccumulateLockReleased,
    /// The collective that has `tag` cannot finish, nor can any after it.
    Abort {
        context: ContextId,
        #[serde(with = "postcard::fixint::le")]
        tag: u64,
        cause: AbortCause,
    },
    /// The sender has dropped its communicators in these contexts, and sent nothing over this link in their
    /// collectives.
    Dropped(ContextRange),
    /// The sender takes no more messages, but still has some to deliver. Once it `has_stopped_sending`, no
    /// further eager message or RTS follows.
    Closing { has_stopped_sending: bool },
    /// The last frame on a link.
    Goodbye,
    /// The receiver has failed to read the send's buffer, and needs segments.
    Unreadable { send: OpId },
    /// A communicator has been revoked. The frame's receiver passes that on, even if it is no member.
    Revoke(Revocation),
}

/// What an RMA request asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Command {
    /// The body is a [packet](super::Packet) of accesses.
    Apply(PacketSummary),
    /// The body is an atomic for the target's device to do.
    DeviceAtomic { at: usize },
    /// The body is part of an encoded layout, for the target to cache.
    DefineLayout { slot: LayoutSlot, is_last: bool },
    /// Asks for [`Control::LockGranted`].
    Lock { lock: OpId, is_exclusive: bool },
    /// Releases a lock, or withdraws the request for it.
    Unlock { lock: OpId },
    /// Releases all of the sender's locks, on every window.
    UnlockAll,
    /// The sender will not touch the window again.
    Release,
    /// Does nothing. Its response shows that all earlier requests are complete.
    Flush,
}

/// A target's name for its part of a window, or for a region. No id is used twice.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct WindowId(pub u64);

impl WindowId {
    /// For requests that concern no window.
    pub const NONE: Self = Self(u64::MAX);
}

impl From<WindowId> for GrantId {
    /// A region's grant has the region's id.
    fn from(id: WindowId) -> Self {
        Self(id.0)
    }
}

/// Where a receiver may read a message straight from its sender's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum RemoteBuffer {
    /// In a rank's pool.
    Pool(Remote),
    /// In ordinary memory, which the kernel may refuse to let the receiver read.
    Heap(Remote),
    Granted(GrantId),
}

impl RemoteBuffer {
    pub fn start(self) -> RemoteMemory {
        match self {
            Self::Pool(at) | Self::Heap(at) => at.into(),
            Self::Granted(id) => RemoteMemory::Granted(id, 0),
        }
    }

    #[inline]
    fn encode(self) -> [u64; 2] {
        match self {
            Self::Pool(at) => [at.address, at.key.into()],
            Self::Heap(at) => [at.address, 1 << 32 | u64::from(at.key)],
            Self::Granted(id) => [id.0, 2 << 32],
        }
    }

    #[inline]
    fn decode([address, key]: [u64; 2]) -> Checked<Self> {
        let at = Remote { address, key: key as u32 };
        let kinds = [Self::Pool(at), Self::Heap(at), Self::Granted(GrantId(address))];
        kinds.get((key >> 32) as usize).copied().ok_or(MALFORMED)
    }
}

/// How a peer has broken the protocol. It ends the link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Violation(pub &'static str);

/// The result of handling something that a peer has sent.
pub(crate) type Checked<T = ()> = Result<T, Violation>;

const MALFORMED: Violation = Violation("a malformed frame");

/// Encodes a small value as the body of a frame.
#[inline]
pub(crate) fn encode<'a>(value: &impl Serialize, buffer: &'a mut [u8; MAX_CONTROL]) -> &'a [u8] {
    codec::encode_into(value, buffer).expect("every control message fits the smallest frame")
}

/// Decodes a value that takes up the whole of `body`.
#[inline]
pub(crate) fn decode<T: DeserializeOwned>(body: &[u8]) -> Checked<T> {
    codec::decode(body).map_err(|_| MALFORMED)
}

impl Frame {
    #[inline]
    pub fn decode(header: Header, body: &[u8]) -> Checked<Self> {
        let [first, second, third] = header;
        let send = OpId::from_bits(second);
        Ok(match first as u8 {
            EAGER => Self::Data(Data::Eager(MatchHeader::decode(header))),
            SEGMENT => Self::Data(Data::Segment { send, offset: size(third)? }),
            REQUEST => Self::Data(Data::Request {
                window: WindowId(third >> 32 << 32 | first >> 32),
                command: Command::decode((first >> 8) as u8, second, third as u32 != 0)?,
            }),
            RESPONSE => Self::Data(Data::Response { done: (first >> 32) as u32 }),
            REJECTION => Self::Data(Data::Rejection),
            GOSSIP => Self::Data(Data::Gossip),
            AGREEMENT => Self::Data(Data::Agreement { is_last: second != 0 }),
            CONTROL => match decode(body)? {
                Control::Rts { len, .. } if size(len as u64).is_err() => return Err(MALFORMED),
                control => Self::Control(control),
            },
            RTS if let ([send, len, buffer @ ..], []) = body.as_chunks() => {
                let word = u64::from_le_bytes;
                let buffer = match *buffer {
                    [] => None,
                    [address, key] => Some(RemoteBuffer::decode([address, key].map(word))?),
                    _ => return Err(MALFORMED),
                };
                let (header, send) = (MatchHeader::decode(header), OpId::from_bits(word(*send)));
                Self::Control(Control::Rts { header, send, len: size(word(*len))?, buffer })
            }
            CTS => Self::Control(Control::Cts { send, resume: None, end: size(third)? }),
            FIN => Self::Control(Control::Fin { send }),
            _ => return Err(MALFORMED),
        })
    }
}

impl Control {
    pub const HEADER: Header = [CONTROL as u64, 0, 0];

    /// The usual RTS, CTS and FIN are packed by hand. The codec would add 6% to the latency of a 64 KiB message.
    #[inline]
    pub fn encode<'a>(&self, buffer: &'a mut [u8; MAX_CONTROL]) -> (Header, &'a [u8]) {
        match *self {
            Self::Rts { header, send, len, buffer: remote } => {
                let [address, key] = remote.map_or([0; 2], RemoteBuffer::encode);
                let words = [send.to_bits(), len as u64, address, key].map(u64::to_le_bytes);
                buffer[..size_of_val(&words)].copy_from_slice(words.as_flattened());
                (header.encode(RTS), &buffer[..if remote.is_some() { 32 } else { 16 }])
            }
            Self::Cts { send, resume: None, end } => {
                ([CTS.into(), send.to_bits(), end as u64], &[])
            }
            Self::Fin { send } => ([FIN.into(), send.to_bits(), 0], &[]),
            _ => (Self::HEADER, encode(self, buffer)),
        }
    }
}

impl Data {
    #[inline]
    pub fn encode(self) -> Header {
        match self {
            Self::Eager(header) => header.encode(EAGER),
            Self::Segment { send, offset } => [SEGMENT.into(), send.to_bits(), offset as u64],
            Self::Request { window, command } => {
                let (kind, operand, flag) = command.encode();
                let third = window.0 >> 32 << 32 | u64::from(flag);
                [first_word(REQUEST, kind, window.0 as u32), operand, third]
            }
            Self::Response { done } => [first_word(RESPONSE, 0, done), 0, 0],
            Self::Rejection => [REJECTION.into(), 0, 0],
            Self::Gossip => [GOSSIP.into(), 0, 0],
            Self::Agreement { is_last } => [AGREEMENT.into(), is_last.into(), 0],
        }
    }
}

impl MatchHeader {
    /// The fast path of [`Data::encode`], for an eager message.
    #[inline(always)]
    pub fn to_eager(self) -> Header {
        self.encode(EAGER)
    }

    /// The fast path of [`Frame::decode`], for an eager message.
    #[inline]
    pub fn of_eager(header: Header) -> Option<Self> {
        (header[0] as u8 == EAGER).then(|| Self::decode(header))
    }

    /// The low 16 bits of the collective's length go above the flags, and the rest above the signature.
    #[inline]
    fn encode(self, kind: u8) -> Header {
        let Self { context, tag, signature, total } = self;
        let third = total >> 16 << 32 | u64::from(signature.to_bits());
        [first_word(kind, 0, context.0) | (total & 0xffff) << 16, tag, third]
    }

    #[inline]
    fn decode([first, tag, third]: Header) -> Self {
        let signature = Signature::from_bits(third as u32);
        let total = third >> 32 << 16 | first >> 16 & 0xffff;
        Self { context: ContextId((first >> 32) as u32), tag, signature, total }
    }
}

impl Command {
    fn encode(self) -> (u8, u64, bool) {
        match self {
            Self::Apply(PacketSummary { data, fetched, is_atomic }) => {
                (0, (fetched as u64) << 32 | data as u64, is_atomic)
            }
            Self::DeviceAtomic { at } => (1, at as u64, false),
            Self::DefineLayout { slot, is_last } => (2, slot.0.into(), is_last),
            Self::Lock { lock, is_exclusive } => (3, lock.to_bits(), is_exclusive),
            Self::Unlock { lock } => (4, lock.to_bits(), false),
            Self::Release => (5, 0, false),
            Self::Flush => (6, 0, false),
            Self::UnlockAll => (7, 0, false),
        }
    }

    fn decode(kind: u8, operand: u64, flag: bool) -> Checked<Self> {
        Ok(match kind {
            0 => Self::Apply(PacketSummary {
                data: operand as u32 as usize,
                fetched: (operand >> 32) as usize,
                is_atomic: flag,
            }),
            1 => Self::DeviceAtomic { at: size(operand)? },
            2 => Self::DefineLayout { slot: LayoutSlot(operand as u8), is_last: flag },
            3 => Self::Lock { lock: OpId::from_bits(operand), is_exclusive: flag },
            4 => Self::Unlock { lock: OpId::from_bits(operand) },
            5 => Self::Release,
            6 => Self::Flush,
            7 => Self::UnlockAll,
            _ => return Err(MALFORMED),
        })
    }
}

#[inline]
fn first_word(kind: u8, flags: u8, field: u32) -> u64 {
    u64::from(kind) | u64::from(flags) << 8 | u64::from(field) << 32
}

/// Checks a length or an offset. None may exceed `isize::MAX`, so the sum of two cannot overflow.
#[inline]
fn size(word: u64) -> Checked<usize> {
    isize::try_from(word).map(isize::cast_unsigned).map_err(|_| MALFORMED)
}

/// Encodes a [`Signature`] as its four bytes.
pub(super) mod signature_bits {
    use postcard::fixint::le;
    use serde::{Deserializer, Serializer};
    use telpher_datatype::Signature;

    pub fn serialize<S: Serializer>(signature: &Signature, to: S) -> Result<S::Ok, S::Error> {
        le::serialize(&signature.to_bits(), to)
    }

    pub fn deserialize<'a, D: Deserializer<'a>>(from: D) -> Result<Signature, D::Error> {
        le::deserialize(from).map(Signature::from_bits)
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::peer::PeerId;
    use crate::protocol::tests::seeded;
    use crate::protocol::wire::CollectiveTag;

    fn round_trip(frame: Frame) -> Checked<Frame> {
        match frame {
            Frame::Data(data) => Frame::decode(data.encode(), &[]),
            Frame::Control(control) => {
                let buffer = &mut [0; _];
                let (header, body) = control.encode(buffer);
                Frame::decode(header, body)
            }
        }
    }

    const SEND: OpId = OpId::from_bits(u64::MAX - 1);

    fn widest_header() -> MatchHeader {
        let (context, signature) = (ContextId(u32::MAX), Signature::of::<f64>());
        MatchHeader { context, tag: u64::MAX, signature, total: 0xfedc_ba98_7654 }
    }

    #[test]
    fn every_data_frame_survives_its_encoding() {
        let (lock, window) = (OpId::from_bits(1 << 40 | 2), WindowId(u64::MAX - (1 << 40)));
        let commands = [
            Command::Apply(PacketSummary { data: 5, fetched: 6, is_atomic: true }),
            Command::DeviceAtomic { at: 5 << 32 },
            Command::DefineLayout { slot: LayoutSlot(31), is_last: true },
            Command::Lock { lock, is_exclusive: true },
            Command::Unlock { lock },
            Command::UnlockAll,
            Command::Release,
            Command::Flush,
        ];
        let others = [
            Data::Eager(widest_header()),
            Data::Segment { send: SEND, offset: 6 << 32 },
            Data::Response { done: u32::MAX },
            Data::Rejection,
            Data::Gossip,
            Data::Agreement { is_last: true },
        ];
        let requests = commands.map(|command| Data::Request { window, command });
        for frame in others.into_iter().chain(requests).map(Frame::Data) {
            assert_eq!(round_trip(frame), Ok(frame));
        }
    }

    #[test]
    fn rendezvous_frames_survive_with_and_without_their_options() {
        let (header, len) = (widest_header(), isize::MAX as usize);
        let at = Remote { address: 5, key: 6 };
        let buffers =
            [RemoteBuffer::Pool(at), RemoteBuffer::Heap(at), RemoteBuffer::Granted(GrantId(!0))];
        let buffers = buffers.map(Some).into_iter().chain([None]);
        let rts = buffers.map(|buffer| Control::Rts { header, send: SEND, len, buffer });
        let cts = [None, Some(7)].map(|resume| Control::Cts { send: SEND, resume, end: len });
        for frame in rts.chain(cts).chain([Control::Fin { send: SEND }]).map(Frame::Control) {
            assert_eq!(round_trip(frame), Ok(frame));
        }
    }

    #[test]
    fn longest_control_frames_fit_the_smallest_body() {
        let (header, len) = (widest_header(), isize::MAX as usize);
        let at = Remote { address: u64::MAX, key: u32::MAX };
        let party = (PeerId(u32::MAX), CollectiveTag { len: u64::MAX, ..header.collective_tag() });
        let cause = AbortCause::Disagreed([party; 2]);
        for control in [
            Control::Rts { header, send: SEND, len, buffer: Some(RemoteBuffer::Heap(at)) },
            Control::Abort { context: header.context, tag: u64::MAX, cause },
        ] {
            let frame = Frame::decode(Control::HEADER, encode(&control, &mut [0; _]));
            assert_eq!(frame, Ok(Frame::Control(control)));
        }
    }

    #[test]
    fn absurd_length_and_trailing_bytes_are_malformed() {
        let rts = Control::Rts { header: widest_header(), send: SEND, len: 1 << 63, buffer: None };
        assert_eq!(round_trip(Frame::Control(rts)), Err(MALFORMED));
        assert_eq!(Frame::decode(Control::HEADER, &codec::encode(&rts)), Err(MALFORMED));
        for len in [0, 15, 17, 24] {
            assert_eq!(Frame::decode([RTS.into(), 0, 0], &vec![0; len]), Err(MALFORMED));
        }
        let body = [encode(&Control::Goodbye, &mut [0; _]), &[0]].concat();
        assert_eq!(Frame::decode(Control::HEADER, &body), Err(MALFORMED));
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn whatever_decodes_means_the_same_when_encoded_again(
            (kind, flags) in (0..HIGHEST_KIND + 2, 0..9u8),
            (field, second, third) in any::<(u32, u64, u64)>(),
            body in vec(0..16u8, 0..5),
        ) {
            if let Ok(frame) = Frame::decode([first_word(kind, flags, field), second, third], &body) {
                prop_assert_eq!(round_trip(frame), Ok(frame));
            }
        }
    }
}
