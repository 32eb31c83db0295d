//! Sends whose bytes come from a user's packer.
//!
//! The packer is the user's code, so it runs without the endpoint's lock and fills a stage of one
//! segment, from which the core copies.

use std::future::poll_fn;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use telpher_datatype::Pack;

use super::sending::Send;
use crate::driver::{Driven, Operation, outline_operations};
use crate::ops::shared::Shared;
use crate::protocol::{Core, Recipient, SendDescriptor, Source, WaiterId};
use crate::{Error, Result};

const STAGE_BYTES: usize = 32 << 10;

/// The bytes of the message that are at hand.
struct Stage {
    range: Range<usize>,
    bytes: Vec<u8>,
}

impl Stage {
    /// Fills the stage from `offset` with all that the packer has ready, of a message of `len` bytes.
    fn poll_fill(
        &mut self,
        cx: &mut Context<'_>,
        packer: &mut impl Pack,
        offset: usize,
        len: usize,
    ) -> Poll<io::Result<()>> {
        self.range = offset..offset;
        let room = STAGE_BYTES.min(len - offset);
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

impl Source for Stage {
    fn ready(&self, offset: usize) -> usize {
        if self.range.contains(&offset) { self.range.end - offset } else { 0 }
    }

    fn pack(&self, offset: usize, out: &mut [u8]) {
        out.copy_from_slice(&self.bytes[offset - self.range.start..][..out.len()]);
    }
}

struct SendPacked {
    send: Send<Stage>,
    /// The offset that the stage must be filled from next.
    wanted: Option<usize>,
    is_finished: bool,
}

impl Recipient for SendPacked {}

outline_operations!(SendPacked);

impl Operation for SendPacked {
    /// `None` says that `wanted` has changed.
    type Output = Option<Result<()>>;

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
        let wanted = core.wanted_offset(self.send.key)?;
        let is_news = self.send.source.ready(wanted) == 0 && self.wanted != Some(wanted);
        is_news.then(|| self.wanted = Some(wanted)).map(|()| None)
    }

    fn goes_on(&self) -> bool {
        !self.is_finished
    }

    fn cancel(&mut self, core: &mut Core) {
        self.send.cancel(core);
    }
}

pub(super) async fn send_packed(
    shared: &Shared,
    parcel: SendDescriptor,
    mut packer: impl Pack,
) -> Result<()> {
    let send = Send::new(parcel, Stage { range: 0..0, bytes: shared.spare_stages.take() });
    let operation = SendPacked { send, wanted: Some(0), is_finished: false };
    let mut driven = Driven::new(&shared.endpoint, operation);
    let result = poll_fn(|cx| {
        loop {
            let SendPacked { send, wanted, .. } = &mut driven.operation;
            if let Some(offset) = *wanted {
                let filled = send.source.poll_fill(cx, &mut packer, offset, parcel.len);
                if filled.map_err(|cause| Error::Packer { cause: Arc::new(cause) })?.is_ready() {
                    *wanted = None;
                }
            }
            if let Some(result) = ready!(driven.poll_output(cx)) {
                return Poll::Ready(result);
            }
        }
    });
    let result = result.await;
    shared.spare_stages.give(std::mem::take(&mut driven.operation.send.source.bytes));
    result
}
