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

/// The format counts microseconds.
struct Micros(Time);

impl Display for Micros {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{:03}", self.0 / 1000, self.0 % 1000)
    }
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
        for event in &batch.events {
            self.event(out, Event { at: offset + event.at, ..*event })?;
        }
        let Some(totals) = &batch.totals else { return Ok(()) };
        self.start(out, 'i', offset + batch.now, BACKGROUND)?;
        self.profile(out, totals, batch.now)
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
        write!(out, r#",{{"ph":"{phase}","pid":{rank},"tid":{thread},"ts":{},"#, Micros(at))
    }

    fn event(&mut self, out: &mut String, Event { at, row, kind }: Event) -> fmt::Result {
        match kind {
            EventKind::Span(label, duration) => {
                self.start(out, 'X', at, row)?;
                write!(out, r#""dur":{},"#, Micros(duration))?;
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
                let (duration, peer) = (Micros(duration), peer.0);
                writeln!(out, r#""dur":{duration},"cat":"wait","name":"wait for rank {peer}"}}"#)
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
        writeln!(out, r#""bp":"e","cat":"world {world}","name":"message","id":"{id:#x}"}}"#)
    }

    /// Writes the rest of the event that `telpher profile` reads.
    fn profile(&self, out: &mut String, totals: &Totals, elapsed: Time) -> fmt::Result {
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
        writeln!(out, r#""phases":{{{phases}}},"waits_ns":{{{waits}}}}}}}"#)
    }
}

/// Writes the rest of a slice.
fn write_label(out: &mut String, Label { name, kind, peer, detail, bytes }: Label) -> fmt::Result {
    if kind == SpanKind::Phase {
        return writeln!(out, r#""cat":"phase","name":{}}}"#, Quoted(name));
    }
    write!(out, r#""cat":"operation","name":"{name}","args":{{"#)?;
    let detail_name = if kind == SpanKind::Collective { "root" } else { "tag" };
    let args = [("peer", peer.map(|it| it.0.into())), (detail_name, detail), ("bytes", bytes)];
    for (nth, (name, value)) in args.iter().filter_map(|&(name, it)| Some((name, it?))).enumerate()
    {
        write!(out, r#"{}"{name}":{value}"#, if nth > 0 { "," } else { "" })?;
    }
    writeln!(out, "}}}}")
}
