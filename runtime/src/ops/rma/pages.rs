//! Lists of owned buffers. The transport moves them in place if it can, and otherwise each is an ordinary access.

use futures::TryStreamExt;
use futures::future::{Either, select};
use futures::stream::FuturesUnordered;
use telpher_datatype::{Plain, View};
use telpher_memory::{Direction, Page, RemoteMemory, Span};

use super::list_order::ListTicket;
use super::{NO_DATA, PartView, WindowPart, nowhere};
use crate::Result;
use crate::driver::{Boxed, OpFuture, Operation, outline_operations};
use crate::memory::{Location, Opcode, Owned, Plan, Shape};
use crate::peer::PeerId;
use crate::protocol::{AccessDescriptor, Core, Method, OpId, PartPath, Recipient, WaiterId};
use crate::trace::Label;

/// The pages that are under way at once as ordinary accesses: enough to fill a link with pages of 4 KiB.
const PAGES_AT_ONCE: usize = 256;

/// A transfer can fail because another grant has been revoked. It is tried this often before it goes by frames.
const ATTEMPTS: usize = 2;

fn opcode(direction: Direction) -> Opcode {
    if direction == Direction::Read { Opcode::Get } else { Opcode::Put }
}

impl<T: Plain> PartView<'_, T> {
    /// Checks every page, and turns its offset into one in bytes.
    pub fn check_pages(
        self,
        direction: Direction,
        offsets: &mut [usize],
        buffers: &[Owned],
    ) -> Result<()> {
        for (at, buffer) in offsets.iter_mut().zip(buffers) {
            let (found, len) = (buffer.shape().signature, buffer.bytes().len());
            *at = self.check(at, opcode(direction), found, len, 1)?.location.at;
        }
        Ok(())
    }
}

impl<'a> PartView<'a, u8> {
    /// Moves pages that have been checked. If the future completes, `buffers` are as they were.
    pub fn move_pages(
        self,
        direction: Direction,
        offsets: &'a [usize],
        buffers: &'a mut Vec<Owned>,
        notify: Option<u64>,
    ) -> Boxed<'a, Result<()>> {
        Box::pin(async move {
            // A listener may have deferred the requests of a dropped list, and other frames would then pass them.
            let peer = self.part.peer;
            if self.shared.endpoint.with(|core| core.has_dropped_writes(peer)) {
                self.shared.flush(peer).await?;
            }
            let (method, start) = self.method(direction);
            let is_moved = match start.filter(|_| method == Method::InPlace) {
                Some(start) => self.move_in_place(start, direction, offsets, buffers).await?,
                None => false,
            };
            if !is_moved {
                // The pages and the notification must not overtake a list that has been dropped.
                if let Some(start) = start.filter(|_| method != Method::CpuCopy) {
                    self.transfer_pages(start, direction, Vec::new()).await?;
                }
                self.copy_pages(method, direction, offsets, buffers).await?;
            }
            let Some(tag) = notify else { return Ok(()) };
            if method == Method::InPlace && buffers.iter().all(|buffer| buffer.bytes().is_empty()) {
                self.flush_grant().await;
            }
            self.notify(tag).await
        })
    }

    /// Waits for the writes that a device still has for a region, if dropped puts have left any. A frame could overtake
    /// them, whereas a read, like any page of a later list, cannot.
    async fn flush_grant(self) {
        let WindowPart { peer, len, ref path, .. } = *self.part;
        let has_device = self.shared.endpoint.with(|core| core.registrar(peer).is_some());
        if has_device && len > 0 && matches!(path, PartPath::Granted) {
            // Nothing lands in a region that has been revoked, and the notification reports a link that has ended.
            _ = self.copy_page(Direction::Read, 0, &mut Owned::new(vec![0u8])).await;
        }
    }

    /// How pages reach the part, and where its transport finds the part, if it does.
    fn method(self, direction: Direction) -> (Method, Option<RemoteMemory>) {
        let WindowPart { peer, id, len, ref path, .. } = *self.part;
        let start = match *path {
            PartPath::Device(start) => RemoteMemory::Exposed(start),
            PartPath::Granted => RemoteMemory::Granted(id.into(), 0),
            PartPath::Mapped(..) => return (Method::CpuCopy, None),
            PartPath::Requests => return (Method::Accesses, None),
        };
        (self.shared.endpoint.with(|core| core.method(peer, start, len, direction)), Some(start))
    }

    /// Returns whether that could be done.
    async fn move_in_place(
        self,
        start: RemoteMemory,
        direction: Direction,
        offsets: &[usize],
        buffers: &mut Vec<Owned>,
    ) -> Result<bool> {
        if !self.register(buffers) {
            return Ok(false);
        }
        let lent: Vec<_> = match direction {
            Direction::Read => buffers.drain(..).map(Owned::lend).collect(),
            Direction::Write => Vec::new(),
        };
        let mut result = Ok(false);
        for _ in 0..ATTEMPTS {
            result = self.transfer_pages(start, direction, pages(offsets, &lent, buffers)).await;
            if !matches!(result, Ok(false)) {
                break;
            }
        }
        buffers.extend(lent.into_iter().map(|(span, shape)| Owned::reclaim(span, shape)));
        result
    }

    fn transfer_pages(
        self,
        start: RemoteMemory,
        direction: Direction,
        pages: Vec<Page>,
    ) -> OpFuture<'a, TransferOp> {
        let transfer =
            TransferOp { peer: self.part.peer, start, direction, pages, id: OpId::UNSET };
        OpFuture::new(&self.shared.endpoint, transfer)
    }

    /// Registers the buffers where that pays. Returns whether there are bytes to move, and all can be moved in place.
    fn register(self, buffers: &mut [Owned]) -> bool {
        let registrar = self.shared.endpoint.with(|core| core.registrar(self.part.peer));
        let mut wanted = buffers.iter_mut().filter(|buffer| !buffer.bytes().is_empty()).peekable();
        let is_usable = |buffer: &mut Owned| {
            let keeps = buffer.shape().keeps_registration;
            match Plan::of(buffer.make_span(), keeps, registrar.as_ref()) {
                Plan::Ready => true,
                Plan::Pin(pinning) => pinning.run(),
                Plan::Copy => false,
            }
        };
        wanted.peek().is_some() && wanted.all(is_usable)
    }

    async fn copy_pages(
        self,
        method: Method,
        direction: Direction,
        offsets: &[usize],
        buffers: &mut [Owned],
    ) -> Result<()> {
        let mut copies = FuturesUnordered::new();
        // A mapped part is plain memory, and takes nothing from the link.
        let ordered = if self.mapped().is_some() { &[][..] } else { &*buffers };
        let mut ticket = ListTicket::new(&self.shared.endpoint, self.part.peer, direction, ordered);
        for (&at, buffer) in offsets.iter().zip(buffers) {
            if let Some(mut lead) = ticket.before_page(buffer.bytes().len()) {
                // The pages that have begun go on meanwhile.
                while let Either::Right((copied, _)) = select(&mut lead, copies.try_next()).await {
                    if copied?.is_none() {
                        lead.await;
                        break;
                    }
                }
            }
            // Pages that are under way together would only share the work budget, and each be polled many times.
            if method == Method::CpuCopy {
                self.copy_page(direction, at, buffer).await?;
                continue;
            }
            if copies.len() == PAGES_AT_ONCE {
                copies.try_next().await?;
            }
            copies.push(self.copy_page(direction, at, buffer));
        }
        drop(ticket);
        copies.try_collect().await
    }

    async fn copy_page(self, direction: Direction, at: usize, buffer: &mut Owned) -> Result<()> {
        let access = &AccessDescriptor {
            peer: self.part.peer,
            window: self.part.id,
            opcode: opcode(direction),
            location: Location { at, layout: None },
            len: buffer.bytes().len(),
            element_size: 1,
        };
        match direction {
            Direction::Read => self.transfer(access, &NO_DATA, &mut buffer.bytes_mut()).await,
            Direction::Write => {
                self.transfer(access, &View::from(buffer.bytes()), &mut nowhere()).await
            }
        }
    }
}

/// The pages that are not empty. Their buffers have all been lent, or else none has.
fn pages(offsets: &[usize], lent: &[(Span, Shape)], kept: &[Owned]) -> Vec<Page> {
    let spans = lent.iter().map(|it| Some(&it.0)).chain(kept.iter().map(Owned::span));
    let page = |(&offset, span): (_, Option<&Span>)| {
        Some(Page { offset, local: span.filter(|span| !span.is_empty())?.clone() })
    };
    offsets.iter().zip(spans).filter_map(page).collect()
}

struct TransferOp {
    peer: PeerId,
    start: RemoteMemory,
    direction: Direction,
    pages: Vec<Page>,
    id: OpId,
}

impl Recipient for TransferOp {}

outline_operations!(TransferOp);

impl Operation for TransferOp {
    /// Whether the transfer is complete. If not, it can be done again in another way.
    type Output = Result<bool>;

    fn label(&self) -> Option<Label> {
        let name = if self.direction == Direction::Read { "get" } else { "put" };
        Some(Label::one_sided(name, self.peer))
    }

    fn post(&mut self, core: &mut Core, waiter: WaiterId) {
        let pages = std::mem::take(&mut self.pages);
        self.id = core.post_transfer(self.peer, self.start, self.direction, pages, waiter.into());
    }

    fn step(&mut self, core: &mut Core) -> Option<Result<bool>> {
        core.step_transfer(self.id)
    }

    fn cancel(&mut self, core: &mut Core) {
        core.cancel_transfer(self.id);
    }
}
