//! The bytes of one request that have yet to cross the socket, as spans and an offset.

use std::collections::VecDeque;

use telpher_memory::Span;

use crate::vectored::{Gather, Scatter};

/// What is sent in place of memory that has been revoked.
static ZEROS: [u8; 4096] = [0; 4096];

#[derive(Default)]
pub(super) struct Payload {
    /// Empty once the payload is finished or [detached](Self::detach).
    spans: VecDeque<Span>,
    /// How much of the first span has crossed.
    offset: usize,
    len: usize,
}

impl Payload {
    /// A payload with no memory. It is sent as zeros, and discarded when it is received.
    pub fn detached(len: usize) -> Self {
        Self { len, ..Self::default() }
    }

    pub fn push(&mut self, span: Span) {
        self.len += span.len();
        self.spans.push_back(span);
    }

    /// The bytes that are left.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Drops the spans. The length stays, since the other side has been told of it.
    pub fn detach(&mut self) {
        *self = Self::detached(self.len);
    }

    /// The bytes that are left and have no memory.
    pub fn detached_len(&self) -> usize {
        if self.spans.is_empty() { self.len } else { 0 }
    }

    /// Each span, with the offset at which its remaining bytes start.
    fn parts(&self) -> impl Iterator<Item = (&Span, usize)> {
        self.spans.iter().zip([self.offset].into_iter().chain(std::iter::repeat(0)))
    }

    pub fn gather<'a>(&'a self, list: &mut Gather<'a>) {
        self.parts().for_each(|(span, offset)| list.push_span(span, offset));
        let zeros = self.detached_len();
        for start in (0..zeros).step_by(ZEROS.len()) {
            list.push(&ZEROS[..ZEROS.len().min(zeros - start)]);
        }
    }

    pub fn scatter<'a>(&'a self, list: &mut Scatter<'a>) {
        self.parts().for_each(|(span, offset)| list.push_span(span, offset));
    }

    /// Takes bytes that have been read to somewhere else. Returns how many it had to copy.
    pub fn copy_from(&mut self, bytes: &[u8]) -> usize {
        let mut rest = bytes;
        for (span, offset) in self.parts() {
            if rest.is_empty() {
                break;
            }
            let (part, later) = rest.split_at(rest.len().min(span.len() - offset));
            span.write(offset, part);
            rest = later;
        }
        self.advance(bytes.len());
        bytes.len() - rest.len()
    }

    /// Notes that `len` bytes have crossed, and drops the spans that are finished.
    pub fn advance(&mut self, len: usize) {
        self.len -= len;
        self.offset += len;
        while let Some(span) = self.spans.pop_front_if(|span| span.len() <= self.offset) {
            self.offset -= span.len();
        }
    }
}
