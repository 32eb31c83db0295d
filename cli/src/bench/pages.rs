//! Scattered pages of an arena, which rank 1 grants to rank 0 over a connection.

use std::hint::black_box;

use anyhow::Result;
use telpher::{Buffer, Config, Peer, RegionHandle};

use super::cases::{Move, PAGE, PAGES};
use super::timer::Timer;
use super::work::Pair;

/// Every page of the arena, in an order that no prefetcher follows.
fn offsets() -> impl Iterator<Item = usize> {
    (0..PAGES).map(|index| index * 77 % PAGES * PAGE)
}

/// An arena's memory, with every page touched.
async fn touched(peer: &Peer) -> Result<Buffer<u8>> {
    let (_, mut memory) = peer.arena(PAGES * PAGE).await?;
    memory.fill(1);
    Ok(memory)
}

impl Pair<'_> {
    pub async fn pages(self, how: Move, timer: &mut Timer<'_>) -> Result<()> {
        let transport = self.peer.route().await?.transport();
        let peer = self.connect(Config::new().transport(transport), 1).await?.remove(0);
        let memory = touched(&peer).await?;
        if !self.is_root {
            let region =
                if how == Move::Put { peer.expose_mut(memory) } else { peer.expose(memory) };
            peer.send(0, &[region.handle()]).await?;
            while timer.next_trial().await?.is_some() {
                // A server waits on its own connections, and not in the ranks' barrier.
                region.notified(0).await?;
            }
            return Ok(());
        }
        let mut handle = [RegionHandle::default()];
        peer.recv(0, &mut handle).await?;
        let (region, source) = (peer.region::<u8>(handle[0]).await?, touched(&peer).await?);
        let (target, mut pages) = (region.target(), Vec::from_iter(memory.into_chunks(PAGE)));
        while let Some(steps) = timer.next_trial().await? {
            for step in steps.clone() {
                let (list, notify) = (offsets().zip(pages), (step + 1 == steps.end).then_some(0));
                let result;
                (result, pages) = match how {
                    Move::Get => target.get_pages(list, notify).await,
                    Move::Put => target.put_pages(list, notify).await,
                    Move::Memcpy => {
                        let copy = |(at, mut page): (usize, Buffer<u8>)| {
                            page.copy_from_slice(black_box(&source[at..][..PAGE]));
                            page
                        };
                        let pages = list.map(copy).collect();
                        (target.get_pages::<Buffer<u8>>([], notify).await.0, pages)
                    }
                };
                result?;
            }
        }
        Ok(())
    }
}
