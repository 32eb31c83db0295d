//! Sends whose bytes come from a user's packer.
//!
//! The packer is the user's code, so it runs without the endpoint's lock. It fills a staging buffer of one segment,
//! from which the core copies.

use std::future::poll_fn;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use telpher_datatype::Pack;

use super::{Channel, SendOp};
use crate::driver::{OpFuture, Operation, outline_operations};
use crate::protocol::{Core, Recipient, Source, WaiterId};
use crate::trace::Label;
use crate::{Error, Result};

const STAGING_BYTES: usize = 32 << 10;

impl Channel {
    pub async fn send_packed(&self, tag: u64, mut packer: impl Pack) -> Result<()> {
        let shared = &self.shared;
        let mut desc = self.descriptor(tag, packer.signature(), packer.len());
        desc.replayable = packer.can_replay();
        let send = SendOp::new(desc, Staging { range: 0..0, bytes: shared.spare_staging.take() });
        let operation = SendPacked { send, wanted: Some(0), is_finished: false };
        let mut future = OpFuture::new(&shared.endpoint, operation);
        let result = poll_fn(|cx| {
            loop {
                let SendPacked { send, wanted, .. } = &mut future.operation;
                if let Some(offset) = *wanted {
                    let filled = send.source.poll_fill(cx, &mut packer, offset, desc.len);
                    if filled.map_err(|cause| Error::Packer { cause: Arc::new(cause) })?.is_ready()
                    {
                        *wanted = None;
                    }
                }
                if let Some(result) = ready!(future.poll_output(cx)) {
                    return Poll::Ready(result);
                }
            }
        });
        let result = result.await;
        shared.spare_staging.give(std::mem::take(&mut future.operation.send.source.bytes));
        result
    }
}

/// The range of the message that the packer has produced most recently.
struct Staging {
    range: Range<usize>,
    bytes: Vec<u8>,
}

impl Staging {
    /// Fills the buffer with as much as the packer has ready, from `offset` in a message of `len` bytes.
    fn poll_fill(
        &mut self,
        cx: &mut Context<'_>,
        packer: &mut impl Pack,
        offset: usize,
        len: usize,
    ) -> Poll<io::Result<()>> {
        self.range = offset..offset;
        let room = STAGING_BYTES.min(len - offset);
        if self.bytes.len() < room {
            self.bytes.resize(room, 0);
        }
        while self.range.len() < room {
            let out = &mut self.bytes[self.range.len()..room];
            match packer.poll_pack(cx, self.range.end, out)? {
                Poll::Ready(count) if (1..=out.len()).contains(&count) => self.range.end += count,
                Poll::Ready(count) => {
                    let what = format!("it gave {count} bytes when asked for 1 to {}", out.len());
                    return Poll::Ready(Err(io::Error::new(io::ErrorKind::InvalidData, what)));
                }
                Poll::Pending if self.range.is_empty() => return Poll::Pending,
                Poll::Pending => break,
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl Source for Staging {
    fn ready(&self, offset: usize) -> usize {
        if self.range.contains(&offset) { self.range.end - offset } else { 0 }
    }

    fn pack(&self, offset: usize, out: &mut [u8]) {
        out.copy_from_slice(&self.bytes[offset - self.range.start..][..out.len()]);
    }
}

struct SendPacked {
    send: SendOp<Staging>,
    /// The offset from which the staging buffer must be filled next.
    wanted: Option<usize>,
    is_finished: bool,
}

impl Recipient for SendPacked {}

outline_operations!(SendPacked);

impl Operation for SendPacked {
    /// `None` says that `wanted` has changed.
    type Output = Option<Result<()>>;

    fn label(&self) -> Option<Label> {
        self.send.label()
    }

    fn attempt(&mut self, core: &mut Core) -> Option<Self::Output> {
        self.send.attempt(core).map(Some)
    }

    fn post(&mut self, core: &mut Core, waiter: WaiterId) {
        self.send.post(core, waiter);
    }

    fn step(&mut self, core: &mut Core) -> Option<Self::Output> {
        if let Some(result) = self.send.step(core) {
            self.is_finished = true;
            return Some(Some(result));
        }
        let wanted = core.wanted_offset(self.send.id)?;
        let is_new = self.send.source.ready(wanted) == 0 && self.wanted != Some(wanted);
        is_new.then(|| self.wanted = Some(wanted)).map(|()| None)
    }

    fn stays_posted(&self) -> bool {
        !self.is_finished
    }

    fn cancel(&mut self, core: &mut Core) {
        self.send.cancel(core);
    }
}
