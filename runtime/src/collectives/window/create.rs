//! How the ranks make a window: each allocates its part, sends every other rank a description of it, and passes a
//! barrier.

use telpher_datatype::{Plain, Signature, bytes_of, bytes_of_mut};

use super::WindowState;
use crate::collectives::{Collective, Comm};
use crate::driver::Boxed;
use crate::memory::{Exposed, Pages, Rights};
use crate::ops::Shared;
use crate::ops::rma::WindowPart;
use crate::protocol::{CollectiveKind, Core, PartPath, WindowId};
use crate::transport::Remote;
use crate::{Error, Result};

/// What a rank tells another about its part. A rank that has no part sends the default. The `u16`s are booleans.
#[derive(Clone, Copy, Default, Plain)]
#[repr(C)]
struct PartInfo {
    id: u64,
    len: u64,
    element_size: u64,
    /// With `key`, where the receiver's RDMA device finds the part, if `has_remote`.
    address: u64,
    key: u32,
    signature: u32,
    exists: u16,
    has_remote: u16,
    is_counters: u16,
    has_device_atomics: u16,
}

impl WindowState {
    /// This rank's part has `len` values, of the size and signature in `element`.
    pub fn create(
        comm: &Comm,
        len: usize,
        element: (usize, Signature),
        rights: Rights,
    ) -> Boxed<'_, Result<Self>> {
        Box::pin(async move {
            let collective = Collective::start(comm, CollectiveKind::Window)?;
            let (parts, serial) = ((0..comm.size()).map(|_| None).collect(), collective.serial);
            let mut state = Self { comm: comm.clone(), parts, serial, is_lent: false };
            let pages = comm.shared.window_pages(len, element.0, rights).await;
            let own = pages.and_then(|pages| state.expose(pages, len * element.0, element, rights));

            // A rank without memory still takes part, so that all fail alike and later collectives still pair up.
            let mut refusal = None;
            let exchanged = state.exchange(&collective, own.as_ref().ok(), &mut refusal).await;
            collective.finish(exchanged)?;
            own?;
            refusal.map_or(Ok(state), Err)
        })
    }

    /// Makes the first `len` bytes of `pages` this rank's part.
    fn expose(
        &mut self,
        pages: Pages,
        len: usize,
        (element_size, signature): (usize, Signature),
        rights: Rights,
    ) -> Result<PartInfo> {
        let Shared { endpoint, me, .. } = &*self.comm.shared;
        let memory = Exposed::new(pages.block.mapping().clone(), len);
        let is_counters = rights == Rights::Atomic;
        let (id, has_device_atomics, path) = endpoint.with(|core| {
            core.check_open(*me)?;
            let id = core.expose_part(pages, memory.clone(), self.comm.state.group.clone());
            let has_device_atomics = is_counters && core.use_device_atomics(id);
            Ok::<_, Error>((id, has_device_atomics, core.map_part(*me, id, memory)))
        })?;
        let info = PartInfo {
            id: id.0,
            len: len as u64,
            element_size: element_size as u64,
            signature: signature.to_bits(),
            exists: true.into(),
            is_counters: is_counters.into(),
            has_device_atomics: has_device_atomics.into(),
            ..PartInfo::default()
        };
        self.add_part(self.comm.rank(), &info, path);
        let endpoint = &self.comm.shared.endpoint;
        endpoint
            .start_progress_thread()
            .inspect_err(|_| endpoint.with(|core| core.free_part(id)))?;
        Ok(info)
    }

    fn add_part(&mut self, rank: usize, info: &PartInfo, path: PartPath) {
        let (peer, id) = (self.comm.peer(rank), WindowId(info.id));
        let part = WindowPart::new(rank, peer, id, info.len as usize, path);
        self.parts[rank] =
            Some(WindowPart { has_device_atomics: info.has_device_atomics != 0, ..part });
    }

    /// Swaps descriptions with every other rank, and passes the barrier. `refusal` gets the first mismatch.
    async fn exchange(
        &mut self,
        collective: &Collective<'_>,
        own: Option<&PartInfo>,
        refusal: &mut Option<Error>,
    ) -> Result<()> {
        let (comm, all) = (collective.comm, 0..size_of::<PartInfo>());
        let (endpoint, me, size) = (&comm.shared.endpoint, comm.rank(), comm.size());
        for rank in (1..size).map(|distance| (me + distance) % size) {
            // The remote address depends on the link's transport.
            comm.shared.link(comm.peer(rank)).await?;
            let mut info = own.copied().unwrap_or_default();
            let find = |core: &mut Core| core.part_address(WindowId(info.id), comm.peer(rank));
            if let Some(Remote { address, key }) = own.and_then(|_| endpoint.with(find)) {
                (info.address, info.key, info.has_remote) = (address, key, true.into());
            }
            collective.send(rank, bytes_of(&[info]), all.clone()).await?;
        }
        for rank in (1..size).map(|distance| (me + size - distance) % size) {
            let mut received = [PartInfo::default()];
            collective.receive(rank, bytes_of_mut(&mut received), all.clone()).await?;
            let ([info], peer) = (received, comm.peer(rank));
            let mut refuse =
                |cause| _ = refusal.get_or_insert(collective.disagreement(rank, cause));
            let element = |info: &PartInfo| (info.element_size, info.signature);
            if info.exists == 0 || isize::try_from(info.len).is_err() {
                refuse("has no memory for its part");
                continue;
            } else if own.is_some_and(|own| own.is_counters != info.is_counters) {
                refuse("makes another kind of window");
            } else if own.is_some_and(|own| element(own) != element(&info)) {
                refuse("names another element type");
            }
            let path = endpoint.with(|core| {
                let is_usable = info.has_remote != 0
                    && (info.has_device_atomics == 0 || core.has_device_atomics(peer));
                let remote = is_usable.then_some(Remote { address: info.address, key: info.key });
                core.part_path(peer, WindowId(info.id), remote, info.len as usize)
            });
            self.add_part(rank, &info, path);
        }

        // This rank now commits to keeping its part for the others. The barrier ensures that no rank has the window
        // before all have committed, and by then each has every description.
        let Some(id) = own.map(|own| WindowId(own.id)) else { return collective.barrier().await };
        endpoint.with(|core| core.share_part(id, comm.context, collective.tag))?;
        collective.barrier().await?;
        endpoint.with(|core| core.finish_part(id));
        Ok(())
    }
}
