//! Notes what one rank does, in bounded memory.
//!
//! A timeline has every event from the start of the run until its budget is spent. From then on it has only spans and
//! waits that are long, and the bar doubles each time they have taken a further share. The latest events of any length
//! wait in a ring, which is written at the end, or when the rank has stood still.
//!
//! A *wait* is the time from the last thing that the rank did in Telpher until the arrival of a message that it then
//! takes. So operations that overlap count no time twice, and a message that was there already costs none.

use std::collections::VecDeque;
use std::time::Duration;

use slab::Slab;

use super::clock::{Clock, Scale};
use super::event::{
    BACKGROUND, Event, EventKind, Label, Message, OPERATION_ROWS, PHASE_ROWS, Row, SpanKind, Time,
};
use super::totals::Totals;
use crate::peer::PeerId;

/// The events that the ranks of a job write in full between them. Perfetto opens so many in a few seconds.
const JOB_BUDGET: usize = 1_000_000;
const RANK_BUDGET: std::ops::RangeInclusive<usize> = 2_000..=50_000;

/// The ring, and each share of long events, holds this fraction of the budget.
const SHARE: usize = 8;

/// The first bar for long events.
const FIRST_BAR: Time = 100_000;

/// A shorter wait is the ordinary latency of a message. It is counted, and not drawn.
const SHORTEST_WAIT: Time = 2_000;

/// After this long without an event a rank may be hanging. It doubles each time.
const FIRST_STANDSTILL: Time = 500_000_000;

#[derive(Clone, Copy)]
pub(crate) struct SpanId(u32);

struct Span {
    label: Label,
    start: Time,
    row: Option<Row>,
    /// Its start has been written.
    is_begun: bool,
}

pub(crate) struct Recorder {
    clock: Clock,
    spans: Slab<Span>,
    /// The open spans that have a row, the latest last, and a bit for each of those rows.
    drawn: Vec<SpanId>,
    rows: u32,
    operations: usize,
    /// Since when some operation has been under way.
    busy_since: Time,
    last_event: Time,
    /// By the slot of each message that waits for its receive: its number, and when it came.
    arrivals: Vec<(u64, Time)>,
    totals: Totals,

    kept: Vec<Event>,
    recent: VecDeque<Event>,
    /// An event that is shorter than this goes to `recent`.
    bar: Time,
    share: usize,
    /// How many more events are kept before the bar rises.
    left: usize,
    standstill: Time,
    /// The last event before the last standstill.
    stood_still_at: Option<Time>,
    next_totals: Time,
}

/// What is to be written now.
pub(crate) struct Batch {
    pub(super) scale: Scale,
    pub(super) now: Time,
    pub(super) events: Vec<Event>,
    pub(super) totals: Option<Totals>,
    /// The operations that are under way.
    pub(super) unfinished: usize,
}

impl Recorder {
    /// For one of so many `ranks`.
    pub fn new(ranks: usize) -> Self {
        let budget = (JOB_BUDGET / ranks).clamp(*RANK_BUDGET.start(), *RANK_BUDGET.end());
        Self {
            clock: Clock::new(),
            spans: Slab::new(),
            drawn: Vec::new(),
            rows: 0,
            operations: 0,
            busy_since: 0,
            last_event: 0,
            arrivals: Vec::new(),
            totals: Totals::default(),
            kept: Vec::new(),
            recent: VecDeque::new(),
            bar: 0,
            share: budget / SHARE,
            left: budget,
            standstill: FIRST_STANDSTILL,
            stood_still_at: None,
            next_totals: 0,
        }
    }

    #[inline]
    fn now(&self) -> Time {
        self.last_event.max(self.clock.now())
    }

    pub fn begin(&mut self, label: Label) -> SpanId {
        let start = self.now();
        let mut rows = 0..PHASE_ROWS;
        if label.kind != SpanKind::Phase {
            rows = PHASE_ROWS..PHASE_ROWS + OPERATION_ROWS;
            self.busy_since = if self.operations == 0 { start } else { self.busy_since };
            self.operations += 1;
        }
        let row = rows.find(|row| self.rows >> row & 1 == 0);
        let id = SpanId(self.spans.insert(Span { label, start, row, is_begun: false }) as u32);
        if let Some(row) = row {
            self.rows |= 1 << row;
            self.drawn.push(id);
        }
        self.last_event = start;
        id
    }

    pub fn end(&mut self, SpanId(id): SpanId) {
        let (now, Span { label, start, row, is_begun }) =
            (self.now(), self.spans.remove(id as usize));
        if let (SpanKind::RoundTrip, Some(target)) = (label.kind, label.peer) {
            self.totals.add_wait(target, now - self.last_event);
        }
        self.last_event = now;
        self.totals.add_span(label, now - start);
        if label.kind != SpanKind::Phase {
            self.operations -= 1;
            self.totals.busy += if self.operations == 0 { now - self.busy_since } else { 0 };
        }
        let Some(row) = row else { return };
        self.rows &= !(1 << row);
        self.drawn.retain(|other| other.0 != id);
        match is_begun {
            true => self.keep(Event { at: now, row, kind: EventKind::End }),
            false => {
                let kind = EventKind::Span(label, now - start);
                self.add(Event { at: start, row, kind }, now - start);
            }
        }
    }

    /// Notes that a message may be about to leave. Within an operation, the time of the last event is close enough.
    #[inline(never)]
    pub fn on_sending(&mut self) {
        if self.operations == 0 {
            self.last_event = self.now();
        }
    }

    /// Notes that a message, or the header of a long one, has left. It may have been received by now, and Perfetto draws
    /// no arrow that goes back in time.
    #[inline(never)]
    pub fn on_sent(&mut self, message: Message) {
        self.last_event += 1;
        let (at, row) = (self.last_event, self.row_of(message.peer, message.is_collective));
        self.add(Event { at, row, kind: EventKind::Sent(message) }, 0);
    }

    /// Notes that the receiver of a long message has first answered, which is what its send was waiting for.
    #[inline(never)]
    pub fn on_answer(&mut self, peer: PeerId, is_collective: bool) {
        let (now, row) = (self.now(), self.row_of(peer, is_collective));
        // Otherwise no future is waiting for the send.
        if row != BACKGROUND {
            self.note_wait(peer, row, now);
            self.last_event = now;
        }
    }

    /// Notes that a message waits in `slot` for its receive to take it.
    #[inline(never)]
    pub fn on_kept(&mut self, slot: usize, number: u64) {
        self.arrivals.resize(self.arrivals.len().max(slot + 1), (0, 0));
        self.arrivals[slot] = (number, self.now());
    }

    /// Notes that a receive takes the message that has waited in `slot`. Only the first call for each counts.
    #[inline(never)]
    pub fn on_taken(&mut self, slot: usize, peer: PeerId, is_collective: bool) {
        if let (number @ 1.., arrived) = std::mem::take(&mut self.arrivals[slot]) {
            self.receive(Message { peer, number, is_collective }, arrived, self.now());
        }
    }

    /// Notes that a receive has taken a message as it arrived.
    #[inline(never)]
    pub fn on_received(&mut self, message: Message) {
        let now = self.now();
        self.receive(message, now, now);
    }

    fn receive(&mut self, message: Message, arrived: Time, now: Time) {
        let row = self.row_of(message.peer, message.is_collective);
        if self.operations > 0 {
            self.note_wait(message.peer, row, arrived);
        }
        self.last_event = now;
        self.add(Event { at: now, row, kind: EventKind::Received(message) }, 0);
    }

    fn note_wait(&mut self, peer: PeerId, row: Row, until: Time) {
        let (at, time) = (self.last_event, until.saturating_sub(self.last_event));
        self.totals.add_wait(peer, time);
        if time >= SHORTEST_WAIT {
            self.add(Event { at, row, kind: EventKind::Wait(peer, time) }, time);
        }
    }

    /// The row of the latest operation that a message to or from `peer` can belong to.
    #[inline]
    fn row_of(&self, peer: PeerId, is_collective: bool) -> Row {
        let kind = if is_collective { SpanKind::Collective } else { SpanKind::Messages };
        let mut spans = self.drawn.iter().rev().map(|id| &self.spans[id.0 as usize]);
        let span =
            spans.find(|it| it.label.kind == kind && it.label.peer.is_none_or(|it| it == peer));
        span.and_then(|span| span.row).unwrap_or(BACKGROUND)
    }

    #[inline]
    fn add(&mut self, event: Event, duration: Time) {
        if duration >= self.bar {
            return self.keep(event);
        } else if self.recent.len() == self.share {
            self.recent.pop_front();
        }
        self.recent.push_back(event);
    }

    fn keep(&mut self, event: Event) {
        self.kept.push(event);
        self.left -= 1;
        if self.left == 0 {
            (self.bar, self.left) = (self.bar.saturating_mul(2).max(FIRST_BAR), self.share);
        }
    }

    /// What is new since the last call, with the start of each span that has been open for `long`.
    pub fn take_batch(&mut self, long: Duration, is_last: bool) -> Batch {
        let now = self.now();
        let stands_still = now - self.last_event >= self.standstill
            && self.stood_still_at.replace(self.last_event) != Some(self.last_event);
        if stands_still {
            self.standstill = self.standstill.saturating_mul(2);
        }
        let takes_all = is_last || stands_still;
        let oldest = if takes_all { 0 } else { self.bar.max(long.as_nanos() as Time) };
        for id in self.drawn.clone() {
            let span = &mut self.spans[id.0 as usize];
            if let Span { label, start: at, row: Some(row), is_begun: false } = *span
                && now - at >= oldest
            {
                span.is_begun = true;
                self.keep(Event { at, row, kind: EventKind::Begin(label) });
            }
        }
        let mut events = std::mem::take(&mut self.kept);
        events.extend(self.recent.drain(..if takes_all { self.recent.len() } else { 0 }));
        // A job that is killed leaves totals that cover nine tenths of its time.
        let totals = (takes_all || now >= self.next_totals).then(|| {
            self.next_totals = now + now / 10;
            self.totals_at(now)
        });
        Batch { scale: self.clock.scale(), now, events, totals, unfinished: self.operations }
    }

    /// The totals, as if everything that is under way ended `now`.
    fn totals_at(&self, now: Time) -> Totals {
        let mut totals = self.totals.clone();
        self.spans.iter().for_each(|(_, span)| totals.add_span(span.label, now - span.start));
        totals.busy += if self.operations > 0 { now - self.busy_since } else { 0 };
        totals
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PEER: PeerId = PeerId(1);

    #[test]
    fn millions_of_events_leave_a_bounded_timeline_with_its_start_its_long_spans_and_its_end() {
        let mut recorder = Recorder::new(1000);
        for number in 1..=1_000_000 {
            let span = recorder.begin(Label::messages("send", Some(PEER), Some(number)));
            recorder.on_sent(Message { peer: PEER, number, is_collective: false });
            if number == 500_000 {
                recorder.clock.skipped += Duration::from_secs(60);
            }
            recorder.end(span);
        }
        let Batch { events, totals, .. } = recorder.take_batch(Duration::ZERO, true);
        let has = |tag| {
            events
                .iter()
                .any(|it| matches!(it.kind, EventKind::Span(it, _) if it.detail == Some(tag)))
        };
        assert!(events.len() < 10_000 && has(1) && has(500_000) && has(1_000_000));
        assert_eq!(totals.unwrap().operations[0].1.count, 1_000_000);
    }

    #[test]
    fn time_after_a_message_has_come_is_no_wait_and_overlapping_receives_count_once() {
        let (mut recorder, second) = (Recorder::new(2), Duration::from_secs(1));
        let spans = [(); 40].map(|()| recorder.begin(Label::messages("recv", None, None)));
        recorder.clock.skipped += 10 * second;
        (0..40).for_each(|slot| recorder.on_kept(slot, slot as u64 + 1));
        recorder.clock.skipped += 100 * second;
        for (slot, span) in spans.into_iter().enumerate() {
            recorder.on_taken(slot, PEER, false);
            recorder.end(span);
        }
        let totals = recorder.take_batch(second, true).totals.unwrap();
        assert!((10..20).contains(&Duration::from_nanos(totals.waits[1]).as_secs()));
        assert!((110..120).contains(&Duration::from_nanos(totals.busy).as_secs()));
    }
}
