//! The end of a byte stream: telling its writer, and discarding what nobody will read.
//!
//! A stream's bytes are ordinary messages with its tag. Whoever drops a stream sends a last, empty message whose
//! signature is a [`StreamEnd`]. So the two sides' streams with one tag pair up in order, and each side can tell which
//! of them a message belongs to.

use foldhash::HashMap;

use super::{Arrival, Receiver};
use crate::peer::PeerId;
use crate::protocol::cx::Cx;
use crate::protocol::wire::{ContextId, Control, Envelope, StreamEnd, Wildcards};

/// The streams of one link, by context and tag. Only this side's own calls add entries.
#[derive(Default)]
pub(super) struct Streams {
    open: HashMap<(ContextId, u64), OpenStreams>,
    /// How many streams this side has dropped whose other ends are still open. Their messages are discarded.
    pub dropped: HashMap<(ContextId, u64), usize>,
}

#[derive(Default)]
struct OpenStreams {
    /// It can be two, since an assignment opens the next stream before it drops the last.
    count: usize,
    /// The peer has dropped its end of the oldest.
    is_broken: bool,
}

impl Receiver {
    /// Starts a stream that reads the messages with `envelope`.
    pub fn open_stream(&mut self, cx: &mut Cx, envelope: Envelope) {
        self.rematch_displaced(cx);
        let is_broken = self.has_queued_end(envelope);
        let streams = self.streams.or_default(envelope.source);
        let open = streams.open.entry((envelope.context, envelope.tag));
        open.or_insert(OpenStreams { count: 0, is_broken }).count += 1;
    }

    fn has_queued_end(&self, envelope: Envelope) -> bool {
        self.unexpected
            .slots(envelope.pattern(Wildcards::NONE))
            .any(|slot| self.is_stream_end(slot))
    }

    fn is_stream_end(&self, slot: usize) -> bool {
        StreamEnd::of(self.messages[slot].status.signature()).is_some()
    }

    /// Whether the peer has dropped its end of an open stream.
    pub fn is_stream_broken(&self, Envelope { context, source, tag }: Envelope) -> bool {
        let open = self.streams.get(source).and_then(|streams| streams.open.get(&(context, tag)));
        open.is_some_and(|open| open.is_broken)
    }

    /// Discards the rest of a stream, both what has arrived and what arrives later. `has_read_last` says that the
    /// stream's last message has been received.
    pub fn close_stream(&mut self, cx: &mut Cx, envelope: Envelope, mut has_read_last: bool) {
        let (source, name) = (envelope.source, (envelope.context, envelope.tag));
        self.rematch_displaced(cx);
        while !has_read_last
            && let Some(slot) = self.first_unexpected(envelope.pattern(Wildcards::NONE))
        {
            has_read_last = self.is_stream_end(slot);
            if let Some(send) = self.drop_unexpected(cx, slot) {
                cx.links.queue_after_reads(source, Control::Fin { send });
            }
        }
        let open = self.streams.get_mut(source).and_then(|streams| streams.open.remove(&name));
        let OpenStreams { count, is_broken } = open.unwrap_or_default();
        let next = (count > 1)
            .then(|| OpenStreams { count: count - 1, is_broken: self.has_queued_end(envelope) });
        let streams = self.streams.or_default(source);
        streams.open.extend(next.map(|next| (name, next)));
        if !is_broken && !cx.links.has_stopped_sending(source) && !cx.is_revoked(name.0) {
            *streams.dropped.entry(name).or_default() += 1;
        }
    }

    /// Notes a message that has arrived. Returns `false` if it is for a stream that this side has dropped.
    #[inline(never)]
    pub(super) fn screen_for_streams(&mut self, cx: &mut Cx, arrival: Arrival) -> bool {
        let Arrival { envelope, status } = arrival;
        let name = (envelope.context, envelope.tag);
        let is_last = StreamEnd::of(status.signature()).is_some();
        let Some(streams) = self.streams.get_mut(envelope.source) else { return true };
        if let Some(count) = streams.dropped.get_mut(&name) {
            *count -= usize::from(is_last);
            if *count == 0 {
                streams.dropped.remove(&name);
            }
            return false;
        }
        if is_last && let Some(open) = streams.open.get_mut(&name) {
            open.is_broken = true;
            cx.waiters.notify_watchers(envelope.source);
        }
        true
    }

    /// Forgets a connection whose id is to be used again.
    pub fn forget(&mut self, peer: PeerId) {
        self.streams.remove(peer);
    }
}
