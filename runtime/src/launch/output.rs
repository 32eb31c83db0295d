//! Merges the ranks' output a line at a time.
//!
//! Ranks inherit a terminal directly, so that colours, prompts and progress bars work. Output to a file or pipe is
//! relayed instead, because programs buffer it in blocks that end in the middle of a line.

#![forbid(unsafe_code)]

use std::io::{self, PipeReader, Read};
use std::os::fd::BorrowedFd;
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use futures::future::try_join_all;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{FileType, fstat};
use rustix::io::{Errno, ioctl_fionread};
use rustix::stdio::{stderr, stdout};
use tokio::sync::oneshot;

/// How long an unfinished line, such as a prompt, is held back for its newline.
const LINE_TIMEOUT: Duration = Duration::from_secs(1);
/// The longest line that is kept whole.
const MAX_LINE_LEN: usize = 1 << 20;

/// The ranks' pipes to the launcher's standard output and error. `None` means that ranks inherit the stream.
pub(super) struct Output {
    out: Option<Vec<RankStream>>,
    err: Option<Vec<RankStream>>,
    /// Output and error are the same file, as after `2>&1`. A rank then gets one pipe for both, to keep its lines in
    /// order.
    joined: bool,
}

impl Output {
    pub fn new(ranks: usize) -> Self {
        let [out, err] = [stdout(), stderr()].map(|stream| {
            let file = fstat(stream).ok().filter(|_| ranks > 1)?;
            let is_device = FileType::from_raw_mode(file.st_mode) == FileType::CharacterDevice;
            (!is_device).then_some((file.st_dev, file.st_ino))
        });
        let joined = out.is_some() && out == err;
        Self { out: out.map(|_| vec![]), err: err.filter(|_| !joined).map(|_| vec![]), joined }
    }

    /// Gives the next rank its output streams.
    pub fn attach(&mut self, command: &mut Command) -> io::Result<()> {
        let pipe_into = |sources: &mut Vec<RankStream>| {
            let (pipe, writer) = io::pipe()?;
            sources.push(RankStream { pipe, has_ended: false, unfinished: vec![], due: None });
            io::Result::Ok(writer)
        };
        if let Some(sources) = &mut self.out {
            let writer = pipe_into(sources)?;
            if self.joined {
                command.stderr(writer.try_clone()?);
            }
            command.stdout(writer);
        }
        if let Some(sources) = &mut self.err {
            command.stderr(pipe_into(sources)?);
        }
        Ok(())
    }

    /// Starts relaying. Poll the returned future only when the job is over: it resolves once everything written so far
    /// has been relayed. It does not wait for the pipes to close, since a process that has escaped the job may hold a
    /// pipe open for ever.
    ///
    /// Each stream has its own thread, so that a slow reader blocks only the writers of that stream.
    pub fn relay(self) -> io::Result<impl Future<Output = io::Result<()>>> {
        let mut results = vec![];
        let (end, running) = io::pipe()?;
        for (sources, sink) in [(self.out, stdout()), (self.err, stderr())] {
            let Some(sources) = sources else { continue };
            let (done, result) = oneshot::channel();
            let end = end.try_clone()?;
            let relay = move || _ = done.send(relay(sources, sink, &end));
            thread::Builder::new().name("telpher-output".into()).spawn(relay)?;
            results.push(result);
        }
        Ok(async {
            drop(running);
            let results = try_join_all(results).await.map_err(io::Error::other)?;
            // A closed reader, as after `| head`, is not our error: the ranks get `EPIPE` as they would without the
            // relay.
            let matters = |error: &io::Error| error.kind() != io::ErrorKind::BrokenPipe;
            results.into_iter().filter_map(Result::err).find(matters).map_or(Ok(()), Err)
        })
    }
}

/// One stream of one rank.
struct RankStream {
    pipe: PipeReader,
    has_ended: bool,
    unfinished: Vec<u8>,
    /// When `unfinished` is written even without a newline.
    due: Option<Instant>,
}

/// Copies whole lines from `sources` to `sink`, until every source reaches end of file or `end` closes.
fn relay(mut sources: Vec<RankStream>, sink: BorrowedFd<'_>, end: &PipeReader) -> io::Result<()> {
    let mut chunk = vec![0; 64 << 10];
    while !sources.is_empty() {
        let Some(readable) = wait_for(&sources, end)? else {
            return sources.into_iter().try_for_each(|source| write_all(sink, &source.rest()?));
        };
        let now = Instant::now();
        for (source, readable) in sources.iter_mut().zip(readable) {
            let finished = if readable {
                source.read(&mut chunk)?
            } else if source.due.is_some_and(|due| due <= now) {
                source.unfinished.len()
            } else {
                0
            };
            write_all(sink, &source.unfinished[..finished])?;
            source.unfinished.drain(..finished);
            let same_line = source.due.filter(|_| finished == 0);
            let due = || same_line.unwrap_or_else(|| Instant::now() + LINE_TIMEOUT);
            source.due = (!source.unfinished.is_empty()).then(due);
        }
        sources.retain(|source| !source.has_ended);
    }
    Ok(())
}

impl RankStream {
    /// Reads once from the pipe, and returns how many bytes of `unfinished` are ready to be written.
    fn read(&mut self, chunk: &mut [u8]) -> io::Result<usize> {
        let len = self.pipe.read(chunk)?;
        let before = self.unfinished.len();
        self.unfinished.extend(&chunk[..len]);
        self.has_ended = len == 0;
        Ok(match chunk[..len].iter().rposition(|&byte| byte == b'\n') {
            Some(newline) => before + newline + 1,
            None if len == 0 || before + len > MAX_LINE_LEN => before + len,
            None => 0,
        })
    }

    /// Everything that the rank has written and that has not been relayed, including what is still in the pipe.
    fn rest(mut self) -> io::Result<Vec<u8>> {
        let waiting = ioctl_fionread(&self.pipe)?;
        self.pipe.take(waiting).read_to_end(&mut self.unfinished)?;
        Ok(self.unfinished)
    }
}

/// Sleeps until a source is readable or a line is due, and says which sources are readable.
/// `None` means that `end` has closed.
fn wait_for(sources: &[RankStream], end: &PipeReader) -> io::Result<Option<Vec<bool>>> {
    let pipes = sources.iter().map(|source| &source.pipe).chain([end]);
    let mut pipes: Vec<_> = pipes.map(|pipe| PollFd::new(pipe, PollFlags::IN)).collect();
    let due = sources.iter().filter_map(|source| source.due).min();
    let timeout = due.map(|due| due.saturating_duration_since(Instant::now()));
    let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
    rustix::io::retry_on_intr(|| poll(&mut pipes, timeout.as_ref()))?;
    let mut readable: Vec<_> = pipes.iter().map(|pipe| !pipe.revents().is_empty()).collect();
    Ok((readable.pop() == Some(false)).then_some(readable))
}

/// Writes all of `bytes`, even if another process that shares `sink` has made it non-blocking.
fn write_all(sink: BorrowedFd<'_>, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match rustix::io::write(sink, bytes) {
            Ok(len) => bytes = &bytes[len..],
            Err(Errno::AGAIN) => _ = poll(&mut [PollFd::new(&sink, PollFlags::OUT)], None),
            Err(Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}
