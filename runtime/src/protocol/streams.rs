//! The end of a byte stream: telling its writer, and discarding what nobody will read.
//!
//! A stream's bytes are ordinary messages with its tag. Whoever drops a stream sends a last, empty one, whose
//! signature marks it as that. So the streams of one tag pair up in order, and each side can tell from which of
//! the other's a message comes.

use foldhash::HashMap;
use telpher_datatype::Signature;

use super::Core;
use super::envelope::{Context, Envelope};
use super::frame::Control;

/// How a stream has been dropped.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum StreamEnd {
    Dropped,
    Panicked,
}

impl StreamEnd {
    /// No elements have it.
    pub const fn signature(self) -> Signature {
        Signature::from_bits(0x7fff_fffe | self as u32)
    }

    #[inline]
    pub fn of(signature: Signature) -> Option<Self> {
        [Self::Dropped, Self::Panicked].into_iter().find(|end| end.signature() == signature)
    }
}

/// The streams of one link, by context and tag. Only this side's own calls add to it.
#[derive(Default)]
pub(super) struct Streams {
    open: HashMap<(Context, u64), Open>,
    /// How many this side has dropped whose other ends have not been.
    dropped: HashMap<(Context, u64), usize>,
}

#[derive(Default)]
struct Open {
    /// How many this side has. An assignment makes the next before it drops the last.
    count: usize,
    /// The peer has dropped its end of the oldest.
    is_broken: bool,
}

impl Streams {
    #[inline]
    pub fn discards_any(&self) -> bool {
        !self.dropped.is_empty()
    }

    /// For a link on which nothing more can come.
    pub fn forget_dropped(&mut self) {
        self.dropped = HashMap::default();
    }
}

impl Core {
    /// Starts a stream that reads the messages with `envelope`.
    pub fn open_stream(&mut self, envelope: Envelope) {
        self.engage(envelope.source);
        self.rematch_displaced();
        let is_broken = self.has_queued_end(envelope);
        let streams = self.links[envelope.source.index()].streams.get_or_insert_default();
        let open = streams.open.entry((envelope.context, envelope.tag));
        open.or_insert(Open { count: 0, is_broken }).count += 1;
    }

    fn has_queued_end(&self, envelope: Envelope) -> bool {
        let is_last = |slot: usize| StreamEnd::of(self.messages[slot].status.signature()).is_some();
        self.unexpected.slots(envelope).any(is_last)
    }

    /// Whether the peer has dropped its end of an open stream.
    pub fn is_stream_broken(&self, Envelope { context, source, tag }: Envelope) -> bool {
        let streams = self.links[source.index()].streams.as_ref();
        streams.is_some_and(|streams| {
            streams.open.get(&(context, tag)).is_some_and(|open| open.is_broken)
        })
    }

    /// Discards the rest of a stream, as far as it has arrived and as it arrives. `has_read_last` says that its
    /// last message has been received.
    pub fn close_stream(&mut self, envelope: Envelope, mut has_read_last: bool) {
        let Envelope { context, source, tag } = envelope;
        self.rematch_displaced();
        while !has_read_last && let Some(slot) = self.first_unexpected(envelope.pattern(0)) {
            has_read_last = StreamEnd::of(self.messages[slot].status.signature()).is_some();
            self.unqueue_message(slot);
            if let Some(send) = self.free_message(slot) {
                self.queue_after_reads(source, Control::Ack { send });
            }
        }
        let streams = self.links[source.index()].streams.get_or_insert_default();
        let Open { count, is_broken } = streams.open.remove(&(context, tag)).unwrap_or_default();
        let next = (count > 1)
            .then(|| Open { count: count - 1, is_broken: self.has_queued_end(envelope) });
        let link = &mut self.links[source.index()];
        let streams = link.streams.get_or_insert_default();
        streams.open.extend(next.map(|next| ((context, tag), next)));
        if !is_broken && !link.is_silent {
            *streams.dropped.entry((context, tag)).or_default() += 1;
        }
    }

    /// Notes a message that has arrived on a link with streams. Returns `false` if it is of one that this side has
    /// dropped.
    #[inline(never)]
    pub(super) fn screen_for_streams(&mut self, envelope: Envelope, signature: Signature) -> bool {
        let (name, is_last) =
            ((envelope.context, envelope.tag), StreamEnd::of(signature).is_some());
        let Some(streams) = &mut self.links[envelope.source.index()].streams else { return true };
        if let Some(count) = streams.dropped.get_mut(&name) {
            *count -= usize::from(is_last);
            if *count == 0 {
                streams.dropped.remove(&name);
            }
            return false;
        }
        if is_last && let Some(open) = streams.open.get_mut(&name) {
            open.is_broken = true;
            self.notify_watchers(envelope.source);
        }
        true
    }
}
