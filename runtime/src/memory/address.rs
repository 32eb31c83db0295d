//! Reading a borrowed send's bytes while its future is not being polled.
//!
//! The future may have been forgotten, and its bytes freed or changed. So no Rust code reads them: the kernel does, as
//! it would for another process. It gives whatever bytes are there now, or `EFAULT`.

#![allow(unsafe_code)]

use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;

use rustix::pipe::{PipeFlags, pipe_with};
use telpher_datatype::{Datatype, View};

/// Runs that are no further apart are read together with their gap, which costs less than a further span does. It is
/// less than a page, so such a gap is mapped if both runs are.
const MAX_GAP: usize = 256;

/// A further span takes the kernel about as long as copying this many bytes.
const SPAN_COST: usize = 2048;

/// The most spans that the kernel takes in one call.
const IOV_MAX: usize = 1024;

/// Where the bytes of a view are, or were. It borrows nothing.
pub(crate) struct Address {
    origin: usize,
    /// `None` if the bytes are contiguous.
    layout: Option<Datatype>,
}

impl Address {
    pub fn of(view: &View<'_>) -> Self {
        let (origin, layout) = view.locate();
        Self { origin, layout: layout.cloned() }
    }

    #[cfg(any(test, fuzzing))]
    pub fn starting_at(origin: usize) -> Self {
        Self { origin, layout: None }
    }

    /// The address of the first byte, if the others follow it.
    pub fn contiguous(&self) -> Option<usize> {
        self.layout.is_none().then_some(self.origin)
    }

    /// Roughly how many times as long reading takes as it would without gaps.
    pub fn slowdown(&self) -> usize {
        let Some(layout) = &self.layout else { return 1 };
        let (size, runs) = (layout.size().max(1), layout.runs().max_count().max(1));
        let gap = layout.true_extent().saturating_sub(size) / runs;
        1 + runs.saturating_mul(if gap <= MAX_GAP { gap } else { SPAN_COST }) / size
    }

    /// Fills `out` with the packed bytes from `offset` on.
    pub fn read(&self, offset: usize, out: &mut [u8]) -> io::Result<()> {
        self.read_with(read_spans, offset, out)
    }

    fn read_with(&self, read: ReadSpans, offset: usize, out: &mut [u8]) -> io::Result<()> {
        let Some(layout) = &self.layout else {
            let start = self.origin + offset;
            return read(std::slice::from_ref(&(start..start + out.len())), out);
        };
        // Each run is noted by where it will be among the bytes of all spans.
        let (mut spans, mut runs, mut total) = (Vec::<Range<usize>>::new(), Vec::new(), 0);
        layout.runs().for_each_in(offset..offset + out.len(), |at, len| {
            let start = self.origin.wrapping_add_signed(at);
            match spans.last_mut().filter(|span| start.wrapping_sub(span.end) <= MAX_GAP) {
                Some(span) => (total, span.end) = (total + start - span.end, start + len),
                None => spans.push(start..start + len),
            }
            runs.push(total..total + len);
            total += len;
        });
        if total == out.len() {
            return read(&spans, out);
        }
        let (mut with_gaps, mut filled) = (vec![0; total], 0);
        read(&spans, &mut with_gaps)?;
        for run in runs {
            out[filled..][..run.len()].copy_from_slice(&with_gaps[run.clone()]);
            filled += run.len();
        }
        Ok(())
    }
}

/// Fills a buffer with the bytes at some addresses of this process, of which there are just as many.
type ReadSpans = fn(&[Range<usize>], &mut [u8]) -> io::Result<()>;

/// A seccomp filter may deny `process_vm_readv`, but every process can write to a pipe.
fn read_spans(spans: &[Range<usize>], out: &mut [u8]) -> io::Result<()> {
    read_as_process(spans, out).or_else(|_| read_through_pipe(spans, out))
}

fn read_as_process(spans: &[Range<usize>], mut out: &mut [u8]) -> io::Result<()> {
    for spans in spans.chunks(IOV_MAX) {
        let iovec = |span: &Range<usize>| libc::iovec {
            iov_base: std::ptr::with_exposed_provenance_mut(span.start),
            iov_len: span.len(),
        };
        let remote: Vec<_> = spans.iter().map(iovec).collect();
        let into;
        (into, out) = out.split_at_mut(spans.iter().map(Range::len).sum());
        let local = libc::iovec { iov_base: into.as_mut_ptr().cast(), iov_len: into.len() };
        let (pid, count) = (std::process::id().cast_signed(), remote.len() as _);
        // SAFETY: the kernel writes only to `into`, which is borrowed exclusively, and it checks the other addresses.
        let read = unsafe { libc::process_vm_readv(pid, &local, 1, remote.as_ptr(), count, 0) };
        if usize::try_from(read) != Ok(into.len()) {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    Ok(())
}

fn read_through_pipe(spans: &[Range<usize>], mut out: &mut [u8]) -> io::Result<()> {
    let (reader, writer) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
    let mut reader = io::PipeReader::from(reader);
    for mut span in spans.iter().cloned() {
        while !span.is_empty() {
            let from = std::ptr::with_exposed_provenance(span.start);
            // SAFETY: the kernel checks the addresses, and only reads them.
            let written = unsafe { libc::write(writer.as_raw_fd(), from, span.len()) };
            let written = usize::try_from(written).map_err(|_| io::Error::last_os_error())?;
            let into;
            (into, out) = out.split_at_mut(written);
            io::Read::read_exact(&mut reader, into)?;
            span.start += written;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_ways_of_reading_give_what_packing_does() {
        let values: Vec<u32> = (0..400_000).collect();
        let element = Datatype::of::<u32>();
        let layouts = [
            element.contiguous(50_000),
            element.vector(5000, 3, 5),
            element.vector(3000, 1, 100),
            element.vector(3000, 2, -3),
            element.indexed(&[40_000, 1, 7, 7], &[100, 0, 2, 4]),
        ];
        for layout in layouts.map(Result::unwrap) {
            let view = layout.view_at(&values, 10_000).unwrap();
            let (packed, address) = (view.to_vec(), Address::of(&view));
            for (read, offset) in [(read_as_process as ReadSpans, 0), (read_through_pipe, 4099)] {
                let mut out = vec![0; packed.len() - offset - 1];
                address.read_with(read, offset, &mut out).unwrap();
                assert!(out == packed[offset..packed.len() - 1], "{layout:?}");
            }
        }
    }

    #[test]
    fn slowdown_counts_short_gaps_as_bytes_and_long_ones_as_spans() {
        let values = vec![0u8; 1 << 20];
        let slowdown = |block, stride| {
            let layout = Datatype::of::<u8>().vector(100, block, stride).unwrap();
            Address::of(&layout.view(&values).unwrap()).slowdown()
        };
        assert_eq!([slowdown(8, 8), slowdown(1, 101), slowdown(8, 8000)], [1, 100, 257]);
    }

    #[test]
    fn memory_that_is_not_mapped_is_an_error() {
        let error = Address::starting_at(8).read(0, &mut [0; 8]).unwrap_err();
        assert_eq!(error.raw_os_error(), Some(libc::EFAULT));
    }
}
