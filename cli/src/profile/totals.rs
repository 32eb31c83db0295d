//! Reads each rank's totals from a trace.
//!
//! A trace can have millions of events, so they are parsed one at a time. Each instant event named `profile` has the
//! totals of one world of one rank so far.

use std::collections::BTreeMap;
use std::fmt;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::de::{SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

/// The arguments of an event. Times are in nanoseconds.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Totals {
    /// Only the first event has it.
    job: Option<String>,
    world: u32,
    #[serde(rename = "elapsed_ns")]
    pub elapsed: f64,
    /// The time in which some operation was under way.
    #[serde(rename = "busy_ns")]
    pub busy: f64,
    #[serde(rename = "waiting_ns")]
    pub waiting: f64,
    pub operations: BTreeMap<String, Total>,
    pub phases: BTreeMap<String, Total>,
    /// By the rank that this one has waited for.
    #[serde(rename = "waits_ns")]
    pub waits: BTreeMap<u32, f64>,
    /// The operations that were under way.
    pub unfinished: u64,
}

#[derive(Default, Deserialize)]
pub struct Total {
    pub ns: f64,
}

impl Totals {
    fn add(&mut self, other: Self) {
        self.elapsed += other.elapsed;
        self.busy += other.busy;
        self.unfinished = self.unfinished.max(other.unfinished);
        self.waiting += other.waiting;
        let lists = [(&mut self.operations, other.operations), (&mut self.phases, other.phases)];
        for (sums, more) in lists {
            more.into_iter().for_each(|(name, it)| sums.entry(name).or_default().ns += it.ns);
        }
        other.waits.into_iter().for_each(|(rank, ns)| *self.waits.entry(rank).or_default() += ns);
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Event {
    ph: char,
    pid: u32,
    name: String,
    args: Totals,
}

/// Passes each event to a function, until that returns `false`.
struct EachEvent<F>(F);

impl<'de, F: FnMut(Event) -> bool> Visitor<'de> for EachEvent<F> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of events")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut events: A) -> Result<(), A::Error> {
        while events.next_element()?.is_some_and(&mut self.0) {}
        Ok(())
    }
}

fn visit(path: &Path, visit: impl FnMut(Event) -> bool) -> Result<()> {
    let mut file = BufReader::new(File::open(path)?);
    if file.fill_buf()?.starts_with("\u{feff}".as_bytes()) {
        file.consume(3);
    }
    match serde_json::Deserializer::from_reader(file).deserialize_seq(EachEvent(visit)) {
        // A rank may have been killed as it wrote, or be writing now.
        Err(error) if error.is_eof() => Ok(()),
        result => result.context("it is not a trace"),
    }
}

/// The job whose trace the file holds, if it is a trace.
pub fn job(path: &Path) -> Option<String> {
    let mut job = None;
    // Opening a pipe would block.
    if path.is_file() {
        _ = visit(path, |first| {
            job = first.args.job;
            false
        });
    }
    job
}

pub fn read(path: &Path) -> Result<BTreeMap<u32, Totals>> {
    let mut worlds = BTreeMap::new();
    visit(path, |Event { ph, pid, name, args }| {
        if ph == 'i' && name == "profile" {
            worlds.insert((pid, args.world), args);
        }
        true
    })?;
    ensure!(!worlds.is_empty(), "no rank of a Telpher job has written its totals to it");
    let mut ranks = BTreeMap::<u32, Totals>::new();
    worlds.into_iter().for_each(|((rank, _), totals)| ranks.entry(rank).or_default().add(totals));
    Ok(ranks)
}
