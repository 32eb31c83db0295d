//! Reads each rank's totals from a trace.
//!
//! A trace has one event on each line, and can have millions. Only those named `profile` are parsed. Each has the
//! totals of one world of one rank so far.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

/// Far above the longest line that Telpher writes.
const MAX_LINE: u64 = 4 << 20;

/// Times are in nanoseconds.
#[derive(Default, Deserialize)]
pub struct Totals {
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
}

#[derive(Default, Deserialize)]
pub struct Total {
    pub ns: f64,
}

impl Totals {
    fn add(&mut self, other: Self) {
        self.elapsed += other.elapsed;
        self.busy += other.busy;
        self.waiting += other.waiting;
        let lists = [(&mut self.operations, other.operations), (&mut self.phases, other.phases)];
        for (sums, more) in lists {
            more.into_iter().for_each(|(name, it)| sums.entry(name).or_default().ns += it.ns);
        }
        other.waits.into_iter().for_each(|(rank, ns)| *self.waits.entry(rank).or_default() += ns);
    }
}

#[derive(Deserialize)]
struct Event<A> {
    pid: u32,
    name: String,
    args: A,
}

#[derive(Deserialize)]
struct Header {
    job: String,
}

struct Lines {
    file: BufReader<File>,
    line: Vec<u8>,
}

impl Lines {
    /// Also returns the name of the job, which is on the first line.
    fn open(path: &Path) -> Result<(Self, String)> {
        let mut lines = Self { file: BufReader::new(File::open(path)?), line: Vec::new() };
        match lines.next()?.map(|first| serde_json::from_str::<Event<Header>>(&first)) {
            Some(Ok(first)) if first.name == "telpher" => Ok((lines, first.args.job)),
            Some(_) => bail!("it is not a trace as Telpher writes it, with one event on each line"),
            None => bail!("it is empty"),
        }
    }

    /// The next line that is not blank, without the punctuation before its event.
    fn next(&mut self) -> Result<Option<std::borrow::Cow<'_, str>>> {
        self.line.clear();
        while self.line.trim_ascii().is_empty() {
            self.line.clear();
            if self.file.by_ref().take(MAX_LINE).read_until(b'\n', &mut self.line)? == 0 {
                return Ok(None);
            }
        }
        let start = self.line.iter().position(|&byte| byte == b'{').unwrap_or(0);
        Ok(Some(String::from_utf8_lossy(self.line[start..].trim_ascii_end())))
    }
}

/// The job whose trace the file holds, if it is a trace.
pub fn job(path: &Path) -> Option<String> {
    // Opening a pipe would block.
    path.is_file().then(|| Lines::open(path).ok()).flatten().map(|(_, job)| job)
}

pub fn read(path: &Path) -> Result<BTreeMap<u32, Totals>> {
    let (mut lines, _) = Lines::open(path)?;
    let (mut worlds, mut is_cut) = (BTreeMap::new(), false);
    while let Some(line) = lines.next()? {
        ensure!(!is_cut, "a `profile` event in it is cut short");
        if line.contains(r#""name":"profile","s""#) {
            match serde_json::from_str::<Event<Totals>>(&line) {
                // A rank may have been killed as it wrote the last line.
                Err(error) if error.is_eof() => is_cut = true,
                event => {
                    let event = event.context("a `profile` event in it is damaged")?;
                    worlds.insert((event.pid, event.args.world), event.args);
                }
            }
        }
    }
    ensure!(!worlds.is_empty(), "no rank has written its totals yet");
    let mut ranks = BTreeMap::<u32, Totals>::new();
    worlds.into_iter().for_each(|((rank, _), totals)| ranks.entry(rank).or_default().add(totals));
    Ok(ranks)
}
