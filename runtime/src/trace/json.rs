//! Events in the JSON form of the Chrome trace format, one on each line. Each line begins with its comma.
//!
//! It does not use serde_json, whose comparisons with integers would break type inference in the programs of users.

use std::fmt::{self, Display, Write};

use super::Batch;
use super::event::{BACKGROUND, Event, EventKind, Label, Message, PHASE_ROWS, Row, SpanKind, Time};
use super::totals::{Total, Totals};

/// A profile names the ranks that a rank has waited for longest, up to this many.
const MAX_WAITS: usize = 64;

/// Writes the events of one rank, which is a process in the trace.
pub(super) struct Encoder {
    rank: u32,
    /// Counts the worlds of this process, each of which has rows of its own.
    world: u32,
    /// A bit for each row that has been given its name.
    named: u32,
}

/// Most events are written with these two, since `write!` would take five times as long.
fn push_number(out: &mut String, before: &str, number: u64) {
    out.push_str(before);
    out.push_str(itoa::Buffer::new().format(number));
}

/// The format counts microseconds.
fn push_time(out: &mut String, before: &str, time: Time) {
    push_number(out, before, time / 1000);
    out.push('.');
    out.push_str(&itoa::Buffer::new().format(1000 + time % 1000)[1..]);
}

/// A user's text, as a JSON string.
struct Quoted<'a>(&'a str);

impl Display for Quoted<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_char('"')?;
        self.0.chars().try_for_each(|it| match it {
            '"' | '\\' | ..' ' => write!(f, "\\u{:04x}", u32::from(it)),
            _ => f.write_char(it),
        })?;
        f.write_char('"')
    }
}

impl Encoder {
    pub fn new(rank: u32, world: u32) -> Self {
        Self { rank, world, named: 0 }
    }

    /// The recorder's clock started at `offset` on that of the file.
    pub fn encode(&mut self, out: &mut String, batch: &Batch, offset: Time) -> fmt::Result {
        let on_file = |time| offset + batch.scale.apply(time);
        for &Event { at, row, mut kind } in &batch.events {
            if let EventKind::Span(_, duration) | EventKind::Wait(_, duration) = &mut kind {
                *duration = on_file(at + *duration) - on_file(at);
            }
            self.event(out, Event { at: on_file(at), row, kind })?;
        }
        let Some(totals) = &batch.totals else { return Ok(()) };
        self.start(out, 'i', on_file(batch.now), BACKGROUND)?;
        self.profile(out, totals, batch)
    }

    /// Writes the fields that every event has.
    fn start(&mut self, out: &mut String, phase: char, at: Time, row: Row) -> fmt::Result {
        let (rank, thread) = (self.rank, 100 * self.world + u32::from(row) + 1);
        if self.named >> row & 1 == 0 {
            let mut describe = |what: &str, args: fmt::Arguments<'_>| {
                let start = format_args!(r#",{{"ph":"M","pid":{rank},"tid":{thread}"#);
                writeln!(out, r#"{start},"name":"{what}","args":{{{args}}}}}"#)
            };
            if self.named == 0 {
                describe("process_name", format_args!(r#""name":"rank {rank}""#))?;
                describe("process_sort_index", format_args!(r#""sort_index":{rank}"#))?;
            }
            let name = match row {
                ..PHASE_ROWS => "phases",
                BACKGROUND => "between operations",
                _ => "operations",
            };
            describe("thread_name", format_args!(r#""name":"{name}""#))?;
            self.named |= 1 << row;
        }
        out.push_str(r#",{"ph":""#);
        out.push(phase);
        push_number(out, r#"","pid":"#, rank.into());
        push_number(out, r#","tid":"#, thread.into());
        push_time(out, r#","ts":"#, at);
        out.write_char(',')
    }

    fn event(&mut self, out: &mut String, Event { at, row, kind }: Event) -> fmt::Result {
        match kind {
            EventKind::Span(label, duration) => {
                self.start(out, 'X', at, row)?;
                push_time(out, r#""dur":"#, duration);
                out.push(',');
                write_label(out, label)
            }
            EventKind::Begin(label) => {
                self.start(out, 'B', at, row).and_then(|()| write_label(out, label))
            }
            EventKind::End => {
                self.start(out, 'E', at, row)?;
                writeln!(out, r#""args":{{}}}}"#)
            }
            EventKind::Wait(peer, duration) => {
                self.start(out, 'X', at, row)?;
                push_time(out, r#""dur":"#, duration);
                push_number(out, r#","cat":"wait","name":"wait for rank "#, peer.0.into());
                out.write_str("\"}\n")
            }
            EventKind::Sent(message) => self.arrow(out, 's', at, row, message),
            EventKind::Received(message) => self.arrow(out, 'f', at, row, message),
        }
    }

    /// One end of an arrow, which binds to the slice around it.
    fn arrow(
        &mut self,
        out: &mut String,
        phase: char,
        at: Time,
        row: Row,
        message: Message,
    ) -> fmt::Result {
        if row == BACKGROUND {
            self.start(out, 'X', at, row)?;
            writeln!(out, r#""dur":0.001,"name":"message"}}"#)?;
        }
        let (Message { peer, number, .. }, rank, world) = (message, self.rank, self.world);
        let (from, to) = if phase == 's' { (rank, peer.0) } else { (peer.0, rank) };
        // An id is a number of 64 bits. The name and the category count too.
        let id = u64::from(from) << 44 | u64::from(to) << 24 | number & 0xff_ffff;
        self.start(out, phase, at, row)?;
        push_number(out, r#""bp":"e","cat":"world "#, world.into());
        writeln!(out, r#"","name":"message","id":"{id:#x}"}}"#)
    }

    /// Writes the rest of the event that `telpher profile` reads.
    fn profile(&self, out: &mut String, totals: &Totals, batch: &Batch) -> fmt::Result {
        let Batch { now: elapsed, unfinished, .. } = batch;
        let entry = |name, Total { count, time }| {
            format!(r#"{}:{{"count":{count},"ns":{time}}}"#, Quoted(name))
        };
        let operations = totals.operations.iter().map(|&(name, total)| entry(name, total));
        let phases = totals.phases.iter().map(|(name, total)| entry(name, *total));
        let mut waits =
            Vec::from_iter(totals.waits.iter().enumerate().filter(|(_, time)| **time > 0));
        waits.sort_unstable_by_key(|&(_, time)| std::cmp::Reverse(time));
        let waits = waits.iter().take(MAX_WAITS).map(|(rank, time)| format!(r#""{rank}":{time}"#));
        let [operations, phases, waits] =
            [Vec::from_iter(operations), phases.collect(), waits.collect()].map(|it| it.join(","));
        let (world, busy, waiting) = (self.world, totals.busy, totals.waits.iter().sum::<Time>());
        write!(
            out,
            r#""name":"profile","s":"t","args":{{"world":{world},"elapsed_ns":{elapsed},"#
        )?;
        write!(out, r#""busy_ns":{busy},"waiting_ns":{waiting},"operations":{{{operations}}},"#)?;
        writeln!(
            out,
            r#""phases":{{{phases}}},"waits_ns":{{{waits}}},"unfinished":{unfinished}}}}}"#
        )
    }
}

/// Writes the rest of a slice.
fn write_label(out: &mut String, Label { name, kind, peer, detail, bytes }: Label) -> fmt::Result {
    if kind == SpanKind::Phase {
        return writeln!(out, r#""cat":"phase","name":{}}}"#, Quoted(name));
    }
    out.extend([r#""cat":"operation","name":""#, name, r#"","args":{"#]);
    let detail_name = if kind == SpanKind::Collective { r#""root":"# } else { r#""tag":"# };
    let args =
        [(r#""peer":"#, peer.map(|it| it.0.into())), (detail_name, detail), (r#""bytes":"#, bytes)];
    for (nth, (name, value)) in args.iter().filter_map(|&(name, it)| Some((name, it?))).enumerate()
    {
        out.extend((nth > 0).then_some(','));
        push_number(out, name, value);
    }
    out.write_str("}}\n")
}
