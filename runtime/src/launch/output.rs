//! Merges the ranks' output a line at a time.
//!
//! A terminal is handed to the ranks as it is, so that colours, prompts and progress bars work.
//! A file or pipe is not: programs write to those in blocks, which end in the middle of a line.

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

/// How long an unfinished line, such as a prompt, waits for its end.
const LINE_PATIENCE: Duration = Duration::from_secs(1);
/// The longest line that is kept whole.
const LONGEST_LINE: usize = 1 << 20;

/// The pipes that lead to the launcher's standard output and error. `None` is inherited.
pub(super) struct Output {
    out: Option<Vec<Source>>,
    err: Option<Vec<Source>>,
    /// Both are one file, as after `2>&1`. One pipe then keeps each rank's lines in order.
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
        let pipe_into = |sources: &mut Vec<Source>| {
            let (pipe, inlet) = io::pipe()?;
            sources.push(Source { pipe: Some(pipe), unfinished: vec![], due: None });
            io::Result::Ok(inlet)
        };
        if let Some(sources) = &mut self.out {
            let inlet = pipe_into(sources)?;
            if self.joined {
                command.stderr(inlet.try_clone()?);
            }
            command.stdout(inlet);
        }
        if let Some(sources) = &mut self.err {
            command.stderr(pipe_into(sources)?);
        }
        Ok(())
    }

    /// Starts to pass the output on. Poll the future only when the job is over: it resolves once all
    /// that was written until then has been passed on. It does not wait for the pipes to close,
    /// since a process that has escaped the job may hold one for ever.
    ///
    /// Each stream has a thread, so that a slow reader holds up only those who write to it.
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
            // After `| head` the ranks find their own pipes closed, as they would without us.
            let matters = |error: &io::Error| error.kind() != io::ErrorKind::BrokenPipe;
            results.into_iter().filter_map(Result::err).find(matters).map_or(Ok(()), Err)
        })
    }
}

/// One stream of one rank.
struct Source {
    /// `None` once it has ended.
    pipe: Option<PipeReader>,
    unfinished: Vec<u8>,
    /// When `unfinished` goes out as it is.
    due: Option<Instant>,
}

/// Runs until the sources have ended, or `end` has.
fn relay(mut sources: Vec<Source>, sink: BorrowedFd<'_>, end: &PipeReader) -> io::Result<()> {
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
            source.due = (!source.unfinished.is_empty()).then(|| {
                let same_line = source.due.filter(|_| finished == 0);
                same_line.unwrap_or_else(|| Instant::now() + LINE_PATIENCE)
            });
        }
        sources.retain(|source| source.pipe.is_some());
    }
    Ok(())
}

impl Source {
    /// Reads what has come, and returns how much of `unfinished` can now go out.
    fn read(&mut self, chunk: &mut [u8]) -> io::Result<usize> {
        let len = self.pipe.as_ref().map_or(Ok(0), |mut pipe| pipe.read(chunk))?;
        let before = self.unfinished.len();
        self.unfinished.extend(&chunk[..len]);
        if len == 0 {
            self.pipe = None;
        }
        Ok(match chunk[..len].iter().rposition(|&byte| byte == b'\n') {
            Some(newline) => before + newline + 1,
            None if len == 0 || before + len > LONGEST_LINE => before + len,
            None => 0,
        })
    }

    /// All that has come and not yet gone out.
    fn rest(mut self) -> io::Result<Vec<u8>> {
        if let Some(pipe) = &self.pipe {
            pipe.take(ioctl_fionread(pipe)?).read_to_end(&mut self.unfinished)?;
        }
        Ok(self.unfinished)
    }
}

/// Sleeps until a source is readable or a line is due, and says which sources are readable.
/// `None` means that `end` has closed.
fn wait_for(sources: &[Source], end: &PipeReader) -> io::Result<Option<Vec<bool>>> {
    let pipes = sources.iter().filter_map(|source| source.pipe.as_ref()).chain([end]);
    let mut pipes: Vec<_> = pipes.map(|pipe| PollFd::new(pipe, PollFlags::IN)).collect();
    let due = sources.iter().filter_map(|source| source.due).min();
    let patience = due.map(|due| due.saturating_duration_since(Instant::now()));
    let patience = patience.and_then(|patience| Timespec::try_from(patience).ok());
    rustix::io::retry_on_intr(|| poll(&mut pipes, patience.as_ref()))?;
    let mut readable: Vec<_> = pipes.iter().map(|pipe| !pipe.revents().is_empty()).collect();
    Ok((readable.pop() == Some(false)).then_some(readable))
}

/// Whoever shares the sink with us may have made it non-blocking.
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
