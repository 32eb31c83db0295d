//! The file of a job's timeline, to which every rank appends under a lock.
//!
//! It is one JSON array. Its first line names the job and the time that the others count from, and its last closes the
//! array. Each append replaces that last line, or else the part of a line that a rank left as it was killed.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use super::Batch;
use super::clock::read_with_instant;
use super::json::Encoder;
use crate::{Error, Result};

/// The first line, up to the name of the job.
const START: &str = r#"[{"ph":"M","pid":0,"name":"telpher","args":{"job":""#;
const END: &str = "]\n";

pub(crate) struct TraceFile {
    path: PathBuf,
    /// One moment, by this process's clock and on the file's.
    anchor: (Instant, Duration),
    encoder: Encoder,
}

impl TraceFile {
    /// Empties the file, unless another rank of `job` has. `world` counts the worlds that this process has joined.
    pub fn open(path: &Path, job: &str, rank: u32, world: u32) -> Result<Self> {
        let open = || {
            let path = std::path::absolute(path)?;
            let file =
                File::options().read(true).write(true).create(true).truncate(false).open(&path)?;
            let start = start_of_job(&file, job)?;
            let (now, time) = read_with_instant(since_1970);
            let anchor = (now, time.saturating_sub(start));
            Ok::<_, io::Error>(Self { path, anchor, encoder: Encoder::new(rank, world) })
        };
        open().map_err(|cause| cannot_write(path, cause))
    }

    pub fn append(&mut self, batch: &Batch) -> Result<()> {
        let (now, time) = self.anchor;
        let offset = (time + batch.scale.origin.duration_since(now))
            .saturating_sub(now.duration_since(batch.scale.origin));
        let mut text = String::new();
        self.encoder
            .encode(&mut text, batch, offset.as_nanos() as u64)
            .expect("a string takes any text");
        if text.is_empty() {
            return Ok(());
        }
        // Opening it anew makes NFS show what other hosts have written.
        let append = || {
            let file = File::options().read(true).write(true).open(&self.path)?;
            file.lock()?;
            let (end, text) = (end_of_events(&file)?, text + END);
            let written = file.write_all_at(text.as_bytes(), end);
            if written.is_err() {
                _ = file.write_all_at(END.as_bytes(), end);
            }
            file.set_len(end + if written.is_ok() { text.len() } else { END.len() } as u64)
                .and(written)
        };
        append().map_err(|cause| cannot_write(&self.path, cause))
    }
}

fn cannot_write(path: &Path, cause: io::Error) -> Error {
    Error::system(format!("write the trace to `{}`", path.display()), cause)
}

fn since_1970() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// The time in the file's first line. If that is another job's, the file starts again.
fn start_of_job(file: &File, job: &str) -> io::Result<Duration> {
    file.lock()?;
    let mut line = Vec::new();
    BufReader::new(file.take(1 << 10)).read_until(b'\n', &mut line)?;
    if !line.is_empty() && !line.starts_with(START.as_bytes()) {
        return Err(io::Error::other("it holds something other than a trace, which would be lost"));
    }
    let (line, ours) = (String::from_utf8_lossy(&line), format!(r#"{START}{job}","start_us":"#));
    let start = line.strip_prefix(&ours).and_then(|rest| rest.strip_suffix("}}\n")?.parse().ok());
    if let Some(start) = start {
        return Ok(Duration::from_micros(start));
    }
    let start = since_1970().as_micros() as u64;
    file.set_len(0)?;
    file.write_all_at(format!("{ours}{start}}}}}\n{END}").as_bytes(), 0)?;
    Ok(Duration::from_micros(start))
}

/// The offset after the last whole line that is an event.
fn end_of_events(file: &File) -> io::Result<u64> {
    let mut end = file.metadata()?.len();
    loop {
        let start = end.saturating_sub(4 << 10);
        let mut tail = vec![0; (end - start) as usize];
        file.read_exact_at(&mut tail, start)?;
        match tail.array_windows().rposition(|pair| pair == b"}\n") {
            Some(at) => return Ok(start + at as u64 + 2),
            None if start == 0 => return Err(io::Error::other("something else has emptied it")),
            None => end = start + 1,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::trace::{Label, Recorder};

    #[test]
    fn ranks_share_one_valid_file_even_after_one_was_killed_as_it_wrote() {
        let path = std::env::temp_dir().join(format!("telpher-trace-{}", std::process::id()));
        let add = |job, rank, name| {
            let (mut file, mut recorder) =
                (TraceFile::open(&path, job, rank, 0).unwrap(), Recorder::new(2));
            let phase = recorder.begin(Label::phase(name));
            recorder.end(phase);
            file.append(&recorder.take_batch(Duration::ZERO, true)).unwrap();
        };
        add("old", 0, "stale");
        add("new", 0, "quote \" and }\n");
        let whole = std::fs::read_to_string(&path).unwrap();
        std::fs::write(&path, whole.replace(END, &format!(",{{\"name\":\"{}", "cut".repeat(3000))))
            .unwrap();
        add("new", 1, "last");

        let events: Vec<serde_json::Value> =
            serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
        std::fs::remove_file(path).unwrap();
        let phases = events.iter().filter(|event| event["cat"] == "phase").map(|it| &it["name"]);
        assert_eq!(Vec::from_iter(phases), ["quote \" and }\n", "last"]);
    }
}
