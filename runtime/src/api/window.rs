//! Windows, and how the ranks make one together.

use std::marker::PhantomData;
use std::sync::Arc;
use std::{fmt, io};

use bytes::{Buf, BufMut};
use telpher_datatype::{Plain, Signature, View, ViewMut};
use telpher_shm::Mapping;

use super::collective::Collective;
use super::shared::Shared;
use super::{Communicator, Target, target};
use crate::driver::Driven;
use crate::memory::{Pages, Rights};
use crate::protocol::{Reach, WindowId};
use crate::transport::{PeerId, Remote};
use crate::{Error, Result};

/// Pinning more than this takes over 100 µs, and is done off the runtime's threads.
const PINNED_IN_PLACE: usize = 1 << 20;

/// Memory on every rank that the others write and read without its owner taking part, from
/// [`Communicator::window`].
///
/// Offsets count values of `T`. Accesses that overlap at the same time may leave or see any mixture
/// of their bytes, so order them with a [barrier](Communicator::barrier) or a message.
///
/// Clones are cheap. A rank's part lives until every rank has dropped the window, or its owner
/// closes.
///
/// ```
/// # #[tokio::main] async fn main() -> telpher::Result<()> {
/// let ranks = telpher::in_process(2)?;
/// let (zero, one) = tokio::try_join!(ranks[0].window::<f64>(0), ranks[1].window::<f64>(100))?;
///
/// zero.on(1)?.put(10, &[1.5, 2.5]).await?;
///
/// let mut values = [0.0; 3];
/// one.read(9, &mut values)?;
/// assert_eq!(values, [0.0, 1.5, 2.5]);
/// # Ok(()) }
/// ```
pub struct Window<T> {
    parts: Arc<Parts>,
    memory: Arc<Mapping>,
    element: PhantomData<T>,
}

/// Dropping it lets go of every rank's part.
struct Parts {
    shared: Arc<Shared>,
    /// By rank. It is `None` only while the window is being made.
    parts: Vec<Option<Part>>,
}

/// One rank's part of a window.
pub(super) struct Part {
    pub peer: PeerId,
    pub id: WindowId,
    /// In values.
    pub len: usize,
    pub reach: Reach,
}

/// What a rank tells another of its part.
struct Card {
    id: WindowId,
    len: usize,
    element: Signature,
    remote: Option<Remote>,
}

impl Card {
    const BYTES: usize = 32;

    /// A rank that has no part sends zeros.
    fn encode(&self) -> [u8; Self::BYTES] {
        let remote = self.remote.unwrap_or(Remote { address: 0, key: 0 });
        let mut bytes = [0; Self::BYTES];
        let mut out = &mut bytes[..];
        out.put_u32_le(1 + u32::from(self.remote.is_some()));
        out.put_u32_le(self.id.0);
        out.put_u64_le(self.len as u64);
        out.put_u32_le(self.element.to_bits());
        out.put_u32_le(remote.key);
        out.put_u64_le(remote.address);
        bytes
    }

    fn decode(bytes: &[u8; Self::BYTES]) -> Option<Self> {
        let mut bytes = &bytes[..];
        let (state, id) = (bytes.get_u32_le(), WindowId(bytes.get_u32_le()));
        let len = isize::try_from(bytes.get_u64_le()).ok()?.cast_unsigned();
        let element = Signature::from_bits(bytes.get_u32_le());
        let remote = Remote { key: bytes.get_u32_le(), address: bytes.get_u64_le() };
        (state != 0).then_some(Self { id, len, element, remote: (state == 2).then_some(remote) })
    }
}

impl Communicator {
    /// Makes a [`Window`] together with every other rank. This rank's part has `len` zeroed values,
    /// and the parts may differ in length.
    ///
    /// # Errors
    /// [`Error::System`] if this rank cannot have the memory, and [`Error::Collective`] if another
    /// cannot or names another type. Otherwise as [`barrier`](Self::barrier).
    ///
    /// # Cancel safety
    /// Not cancel safe, as [`barrier`](Self::barrier).
    pub async fn window<T: Plain>(&self, len: usize) -> Result<Window<T>> {
        let collective = Collective::start(self)?;
        let mut parts = Parts { shared: self.shared.clone(), parts: Vec::new() };
        parts.parts.resize_with(self.size(), || None);
        let pages = allocate(&self.shared, len, size_of::<T>()).await;
        let memory = pages.map(|pages| parts.expose(pages, len, size_of::<T>()));

        // A rank without memory still takes part, so that all fail alike and stay in step.
        let mut refusal = None;
        let exchanged = parts.exchange::<T>(&collective, &mut refusal).await;
        collective.finish(exchanged)?;
        let memory = memory?;
        refusal.map_or(Ok(Window { parts: Arc::new(parts), memory, element: PhantomData }), Err)
    }
}

async fn allocate(shared: &Shared, len: usize, size: usize) -> Result<Pages> {
    let pool = shared.pool.clone();
    let is_slow = pool.pins() && len.saturating_mul(size) > PINNED_IN_PLACE;
    let allocate = move || pool.allocate(len, size, Rights::ReadWrite);
    if !is_slow {
        return allocate();
    }
    let pages = tokio::task::spawn_blocking(allocate).await;
    pages.map_err(|cause| Error::system("register a window", io::Error::from(cause)))?
}

impl Parts {
    fn expose(&mut self, pages: Pages, len: usize, size: usize) -> Arc<Mapping> {
        let (memory, peer) = (pages.block.mapping().clone(), self.shared.me);
        self.parts[peer.index()] = Some(self.shared.endpoint.with(|core| {
            let id = core.expose(pages, memory.clone(), len * size);
            Part { peer, id, len, reach: Reach::Mapped(memory.clone(), core.open_flag(peer)) }
        }));
        memory
    }

    /// Swaps cards with every other rank. `refusal` gets the first that is no good.
    async fn exchange<T: Plain>(
        &mut self,
        collective: &Collective<'_>,
        refusal: &mut Option<Error>,
    ) -> Result<()> {
        let (endpoint, me, size) =
            (&self.shared.endpoint, self.shared.me.index(), self.parts.len());
        let own = self.parts[me].as_ref().map(|part| (part.id, part.len * size_of::<T>()));
        let element = Signature::of::<T>();
        for rank in (1..size).map(|distance| (me + distance) % size) {
            let card = own.map_or([0; Card::BYTES], |(id, len)| {
                let remote = endpoint.with(|core| core.window_address(id, PeerId(rank as u32)));
                Card { id, len, element, remote }.encode()
            });
            Driven::new(endpoint, collective.send(rank, 0, &card)).await?;
        }
        for rank in (1..size).map(|distance| (me + size - distance) % size) {
            let mut bytes = [0; Card::BYTES];
            let status = Driven::new(endpoint, collective.receive(rank, 0, &mut bytes)).await?;
            if status.len() != Card::BYTES {
                return Err(Collective::mismatch(rank));
            }
            let Some(card) = Card::decode(&bytes) else {
                refusal
                    .get_or_insert(Error::Collective { rank, cause: "has no memory for its part" });
                continue;
            };
            if card.element != element {
                refusal
                    .get_or_insert(Error::Collective { rank, cause: "names another element type" });
            }
            let (peer, len) = (PeerId(rank as u32), card.len.checked_div(size_of::<T>()));
            let reach = endpoint.with(|core| core.reach(peer, card.remote, card.len));
            self.parts[rank] = Some(Part { peer, id: card.id, len: len.unwrap_or(0), reach });
        }
        Ok(())
    }
}

impl Drop for Parts {
    fn drop(&mut self) {
        self.shared.endpoint.with(|core| {
            self.parts.iter().flatten().for_each(|part| core.release(part.peer, part.id));
        });
    }
}

impl<T: Plain> Window<T> {
    /// The part that `rank` holds, which may be this rank.
    ///
    /// # Errors
    /// [`Error::NoSuchRank`] if there is no such rank.
    #[inline]
    pub fn on(&self, rank: usize) -> Result<Target<'_, T>> {
        let Parts { shared, parts } = &*self.parts;
        match parts.get(rank) {
            Some(Some(part)) => Ok(Target::new(&shared.endpoint, part)),
            _ => Err(Error::NoSuchRank { rank, size: parts.len() }),
        }
    }

    /// The number of values in this rank's part.
    pub fn len(&self) -> usize {
        self.local().len()
    }

    /// Whether this rank's part has no values.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Copies values out of this rank's part, from offset `at`.
    ///
    /// # Errors
    /// As [`Target::get`], but it still works after the rank has closed.
    pub fn read<'a>(&self, at: usize, into: impl Into<ViewMut<'a>>) -> Result<()> {
        let mut into = into.into();
        let (start, len) = (self.local().check(at, into.signature(), into.len())?, into.len());
        target::read(&self.memory, start, &mut into, 0..len);
        Ok(())
    }

    /// Copies values into this rank's part, from offset `at`.
    ///
    /// # Errors
    /// As [`Target::put`], but it still works after the rank has closed.
    pub fn write<'a>(&self, at: usize, data: impl Into<View<'a>>) -> Result<()> {
        let data = data.into();
        let start = self.local().check(at, data.signature(), data.len())?;
        target::write(&self.memory, start, &data, 0..data.len());
        Ok(())
    }

    fn local(&self) -> Target<'_, T> {
        self.on(self.parts.shared.me.index()).expect("a window has this rank's part")
    }
}

impl<T> Clone for Window<T> {
    fn clone(&self) -> Self {
        Self { parts: self.parts.clone(), memory: self.memory.clone(), element: PhantomData }
    }
}

impl<T: Plain> fmt::Debug for Window<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Window").field("len", &self.len()).finish_non_exhaustive()
    }
}
