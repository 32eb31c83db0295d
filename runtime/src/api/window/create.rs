//! How the ranks make a window together.

use std::io;
use std::sync::Arc;

use bytes::{Buf, BufMut};
use telpher_datatype::{Plain, Signature};

use super::turn::Turn;
use super::{Part, Parts, Window};
use crate::api::Communicator;
use crate::api::collectives::Collective;
use crate::driver::Boxed;
use crate::memory::{Exposed, Pages, Rights};
use crate::ops::shared::Shared;
use crate::peer::PeerId;
use crate::protocol::{CollectiveKind, PartAccess, WindowId};
use crate::transport::Remote;
use crate::{Error, Result};

/// Pinning more than this takes over 100 µs, and is done off the runtime's threads.
const PINNED_IN_PLACE: usize = 1 << 20;

/// The size and the signature of a window's values.
type Element = (usize, Signature);

/// What a rank tells another of its part.
#[derive(Clone, Copy)]
struct Card {
    id: WindowId,
    len: usize,
    element: Element,
    is_counters: bool,
    is_counted_by_device: bool,
    remote: Option<Remote>,
}

impl Card {
    const BYTES: usize = 44;

    /// A rank that has no part sends zeros.
    fn encode(&self) -> [u8; Self::BYTES] {
        let remote = self.remote.unwrap_or(Remote { address: 0, key: 0 });
        let flags = [true, self.remote.is_some(), self.is_counters, self.is_counted_by_device];
        let mut bytes = [0; Self::BYTES];
        let mut out = &mut bytes[..];
        out.put_slice(&flags.map(u8::from));
        out.put_u64_le(self.id.0);
        out.put_u64_le(self.len as u64);
        out.put_u64_le(self.element.0 as u64);
        out.put_u32_le(self.element.1.to_bits());
        out.put_u32_le(remote.key);
        out.put_u64_le(remote.address);
        bytes
    }

    fn decode(bytes: &[u8; Self::BYTES]) -> Option<Self> {
        let mut bytes = &bytes[..];
        let [exists, has_remote, is_counters, is_counted_by_device] =
            [(); 4].map(|()| bytes.get_u8() != 0);
        let id = WindowId(bytes.get_u64_le());
        let len = isize::try_from(bytes.get_u64_le()).ok()?.cast_unsigned();
        let element = (bytes.get_u64_le() as usize, Signature::from_bits(bytes.get_u32_le()));
        let remote = Remote { key: bytes.get_u32_le(), address: bytes.get_u64_le() };
        let remote = has_remote.then_some(remote);
        exists.then_some(Self { id, len, element, is_counters, is_counted_by_device, remote })
    }

    fn part(self, rank: usize, peer: PeerId, reach: PartAccess) -> Part {
        let Self { id, len, is_counted_by_device, .. } = self;
        Part {
            rank,
            peer,
            id,
            len,
            reach,
            is_counted_by_device,
            is_writable: true,
            turn: Turn::default(),
        }
    }
}

impl Communicator {
    /// Makes a [`Window`] together with every other rank. This rank's part has `len` zeroed values,
    /// and the parts may differ in length.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// # let world = telpher::in_process(1)?.remove(0);
    /// let window = world.window::<f64>(if world.rank() == 0 { 100 } else { 0 }).await?;
    /// assert_eq!(window.on(0)?.len(), 100);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// [`Error::System`] if this rank cannot have the memory, and [`Error::Collective`] if another
    /// cannot or names another type. Otherwise as [`barrier`](Self::barrier).
    ///
    /// # Cancel safety
    /// Not cancel safe, as [`barrier`](Self::barrier). Dropping it frees this rank's part, once every rank that got
    /// the window has dropped that.
    pub async fn window<T: Plain>(&self, len: usize) -> Result<Window<T>> {
        create(self, len, Rights::ReadWrite).await
    }
}

pub(super) async fn create<T: Plain>(
    world: &Communicator,
    len: usize,
    rights: Rights,
) -> Result<Window<T>> {
    let parts = create_parts(world, len, (size_of::<T>(), Signature::of::<T>()), rights).await?;
    Ok(Window::new(Arc::new(parts), 0))
}

/// This rank's part has `len` values of `size` bytes.
fn create_parts(
    world: &Communicator,
    len: usize,
    element @ (size, _): Element,
    rights: Rights,
) -> Boxed<'_, Result<Parts>> {
    Box::pin(async move {
        let collective = Collective::start(world, CollectiveKind::Window)?;
        let (serial, is_lent) = (collective.serial(), false);
        let mut parts = Parts { world: world.clone(), parts: Vec::new(), serial, is_lent };
        parts.parts.resize_with(world.size(), || None);
        let pages = allocate(&world.shared, len, size, rights).await;
        let card = pages.and_then(|pages| parts.expose(pages, len * size, element, rights));

        // A rank without memory still takes part, so that all fail alike and stay in step.
        let mut refusal = None;
        let exchanged = parts.exchange(&collective, card.as_ref().ok(), &mut refusal).await;
        collective.finish(exchanged)?;
        card?;
        refusal.map_or(Ok(parts), Err)
    })
}

/// Commits this rank to keeping its part for the others. None has the window before all have done so, and by then
/// each has every card.
async fn share(collective: &Collective<'_>, own: Option<&Card>) -> Result<()> {
    let Communicator { shared, context, .. } = collective.world;
    let Some(&Card { id, .. }) = own else { return collective.barrier().await };
    shared.endpoint.with(|core| core.share(id, *context, collective.stamp))?;
    collective.barrier().await?;
    shared.endpoint.with(|core| core.finish_making(id));
    Ok(())
}

async fn allocate(shared: &Shared, len: usize, size: usize, rights: Rights) -> Result<Pages> {
    let pool = shared.pool.clone();
    let is_slow = pool.pins() && len.saturating_mul(size) > PINNED_IN_PLACE;
    let allocate = move || pool.allocate(len, size, rights);
    if !is_slow {
        return allocate();
    }
    let pages = tokio::task::spawn_blocking(allocate).await;
    pages.map_err(|cause| Error::system("register a window", io::Error::from(cause)))?
}

impl Parts {
    fn expose(
        &mut self,
        pages: Pages,
        len: usize,
        element: Element,
        rights: Rights,
    ) -> Result<Card> {
        let Shared { endpoint, me, .. } = &*self.world.shared;
        let memory = Exposed::new(pages.block.mapping().clone(), len);
        let is_counters = rights == Rights::Atomic;
        let (id, is_counted_by_device, reach) = endpoint.with(|core| {
            core.refusal(*me)?;
            let id = core.expose(pages, memory.clone(), self.world.membership.group.clone());
            let is_counted_by_device = is_counters && core.count_by_device(id);
            Ok::<_, Error>((id, is_counted_by_device, core.reach_mapped(*me, id, memory)))
        })?;
        let rank = self.world.rank();
        let card = Card { id, len, element, is_counters, is_counted_by_device, remote: None };
        self.parts[rank] = Some(card.part(rank, *me, reach));
        endpoint
            .start_progress_thread()
            .inspect_err(|_| endpoint.with(|core| core.withdraw(id)))?;
        Ok(card)
    }

    /// Swaps cards with every other rank, and then [`share`]s. `refusal` gets the first that is no good.
    async fn exchange(
        &mut self,
        collective: &Collective<'_>,
        own: Option<&Card>,
        refusal: &mut Option<Error>,
    ) -> Result<()> {
        let (endpoint, me, size) =
            (&self.world.shared.endpoint, self.world.rank(), self.world.size());
        for rank in (1..size).map(|distance| (me + distance) % size) {
            let peer = self.world.member(rank)?.peer;
            // The address depends on the transport.
            self.world.shared.link(peer).await?;
            let card = own.map_or([0; Card::BYTES], |card| {
                let remote = endpoint.with(|core| core.window_address(card.id, peer));
                Card { remote, ..*card }.encode()
            });
            collective.send(rank, &card[..], 0..Card::BYTES).await?;
        }
        for rank in (1..size).map(|distance| (me + size - distance) % size) {
            let mut bytes = [0; Card::BYTES];
            collective.receive(rank, &mut bytes[..], 0..Card::BYTES).await?;
            let mut refuse =
                |cause: &str| _ = refusal.get_or_insert(collective.disagreement(rank, cause));
            let Some(card) = Card::decode(&bytes) else {
                refuse("has no memory for its part");
                continue;
            };
            if own.is_some_and(|own| own.is_counters != card.is_counters) {
                refuse("makes another kind of window");
            } else if own.is_some_and(|own| own.element != card.element) {
                refuse("names another element type");
            }
            let peer = self.world.member(rank)?.peer;
            let reach = endpoint.with(|core| {
                let remote =
                    card.remote.filter(|_| !card.is_counted_by_device || core.counts_at(peer));
                core.reach(peer, card.id, remote, card.len)
            });
            self.parts[rank] = Some(card.part(rank, peer, reach));
        }
        share(collective, own).await
    }
}

impl Drop for Parts {
    fn drop(&mut self) {
        self.world.shared.endpoint.tidy(|core| {
            self.parts.iter().flatten().for_each(|part| core.release(part.peer, part.id));
        });
    }
}
