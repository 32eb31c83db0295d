//! What a timeline is made of.

use crate::peer::PeerId;

/// Nanoseconds since the recorder was made.
pub(super) type Time = u64;

/// The rows of a rank's timeline. Slices on one row must nest, so whatever overlaps takes another row.
pub(super) type Row = u8;

/// How many operations are drawn at once. Any more are only counted.
pub(super) const OPERATION_ROWS: Row = 16;

/// The rows of phases come first. Nested phases take one each.
pub(super) const PHASE_ROWS: Row = 8;

/// For the messages that leave or arrive while no operation is being drawn.
pub(super) const BACKGROUND: Row = PHASE_ROWS + OPERATION_ROWS;

/// What a span of time is spent on.
#[derive(Clone, Copy)]
pub(crate) struct Label {
    pub name: &'static str,
    pub(super) kind: SpanKind,
    pub(super) peer: Option<PeerId>,
    /// The tag of a message, or the root of a collective.
    pub(super) detail: Option<u64>,
    pub(super) bytes: Option<u64>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum SpanKind {
    Messages,
    Collective,
    /// It waits for its peer from start to end, and has no messages.
    RoundTrip,
    Phase,
}

impl Label {
    fn new(name: &'static str, kind: SpanKind) -> Self {
        Self { name, kind, peer: None, detail: None, bytes: None }
    }

    /// An operation that sends or receives the user's messages.
    pub fn messages(name: &'static str, peer: Option<PeerId>, tag: Option<u64>) -> Self {
        Self { peer, detail: tag, ..Self::new(name, SpanKind::Messages) }
    }

    pub fn collective(name: &'static str, root: Option<usize>) -> Self {
        Self { detail: root.map(|root| root as u64), ..Self::new(name, SpanKind::Collective) }
    }

    pub fn one_sided(name: &'static str, target: PeerId) -> Self {
        Self { peer: Some(target), ..Self::new(name, SpanKind::RoundTrip) }
    }

    pub fn phase(name: &'static str) -> Self {
        Self::new(name, SpanKind::Phase)
    }

    pub fn with_bytes(self, bytes: usize) -> Self {
        Self { bytes: Some(bytes as u64), ..self }
    }
}

/// One end of a message. Both ends count the messages on their link, which names it without a field on the wire.
#[derive(Clone, Copy)]
pub(crate) struct Message {
    pub peer: PeerId,
    pub number: u64,
    pub is_collective: bool,
}

#[derive(Clone, Copy)]
pub(super) struct Event {
    pub at: Time,
    pub row: Row,
    pub kind: EventKind,
}

#[derive(Clone, Copy)]
pub(super) enum EventKind {
    /// A whole span, with its duration.
    Span(Label, Time),
    /// The start of a span that has been written before its end is known.
    Begin(Label),
    End,
    Wait(PeerId, Time),
    Sent(Message),
    Received(Message),
}
