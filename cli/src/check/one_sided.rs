//! The checks of windows and of the barrier.

use std::time::Duration;

use anyhow::Result;
use telpher::datatype::{Datatype, Op, bytes_of};
use telpher::{Peer, Target};
use tokio::try_join;

use super::Checker;
use super::payload::{GUARD, UNTOUCHED, blank, verify, verify_guarded};

impl Checker {
    pub async fn put(&self) -> Result<()> {
        self.written_by(async |target, data| Ok(target.put(GUARD, data).await?)).await
    }

    /// The even bytes, and then the odd ones.
    pub async fn strided(&self) -> Result<()> {
        self.written_by(async |target, data| {
            let mut back = blank(self.len);
            for first in 0..2.min(self.len) {
                let half = Datatype::of::<u8>().vector((self.len - first).div_ceil(2), 1, 2)?;
                target.put((GUARD + first, &half), half.view_at(data, first)?).await?;
                let into = half.view_mut_at(&mut back, GUARD + first)?;
                target.get((GUARD + first, &half), into).await?;
            }
            verify_guarded(&back, data)
        })
        .await
    }

    pub async fn notify(&self) -> Result<()> {
        self.clear_window().await?;
        self.window.on(self.to.rank())?.put_notify(GUARD, &self.outgoing(), self.tag).await?;
        self.window.notified_by(self.from.rank(), self.tag).await?;
        self.verify_window()
    }

    pub async fn accumulate(&self) -> Result<()> {
        self.written_by(async |target, data| {
            let (mut old, blanks) = (blank(self.len), vec![UNTOUCHED; self.len]);
            target.accumulate(GUARD, Op::BitXor, &blanks).await?;
            target.add_scaled(GUARD, u8::MAX, data).await?;
            target.add_scaled(GUARD, 2, data).await?;
            target.get_accumulate(GUARD, Op::Max, data, &mut old[GUARD..][..self.len]).await?;
            verify_guarded(&old, data)
        })
        .await
    }

    pub async fn atomics(&self) -> Result<()> {
        self.written_by(async |target, data| {
            for (at, &byte) in (GUARD..).zip(data) {
                let old = [
                    target.swap(at, 1).await?,
                    target.compare_and_swap(at, 0, 9).await?,
                    target.compare_and_swap(at, 1, 0).await?,
                    target.fetch_add(at, byte).await?,
                    target.load(at).await?,
                ];
                verify(&old, &[UNTOUCHED, 1, 1, 0, byte])?;
            }
            Ok(())
        })
        .await
    }

    pub async fn counters(&self) -> Result<()> {
        let (counters, to) = (&self.counters, self.to.rank());
        let word = u64::from_ne_bytes(self.outgoing()[..].try_into()?);
        self.signal(&self.from, &self.to).await?;
        counters.on(to)?.swap(0, 1).await?;
        let old = [
            counters.on(to)?.compare_and_swap(0, 1, 0).await?,
            counters.on(to)?.fetch_add(0, word).await?,
        ];
        verify(bytes_of(&old), bytes_of(&[1_u64, 0]))?;
        self.signal(&self.to, &self.from).await?;
        verify(&counters.on(self.world.rank())?.load(0).await?.to_ne_bytes(), &self.incoming())
    }

    /// The owner requests the lock while the origin holds it, and must see all of the data once it is granted.
    pub async fn lock(&self) -> Result<()> {
        self.clear_window().await?;
        let (target, own) = (self.window.on(self.to.rank())?, self.window.on(self.world.rank())?);
        let guard = target.lock().await?;
        self.signal(&self.to, &self.from).await?;
        let write = async {
            target.put(GUARD, &self.outgoing()).await?;
            drop(guard);
            Ok(())
        };
        let read = async {
            let _guard = own.lock_shared().await?;
            self.verify_window()
        };
        try_join!(read, write).map(drop)
    }

    /// Pieces of a few lengths, from the last to the first.
    pub async fn batch(&self) -> Result<()> {
        self.written_by(async |_, data| {
            let (mut batch, rank, mut end) = (self.window.batch(), self.to.rank(), self.len);
            while end > 0 {
                let start = end.saturating_sub([8, 8, 24, 1000][end % 7 % 4]);
                let piece = &data[start..end];
                match start % 3 {
                    0 => batch.accumulate(rank, GUARD + start, Op::Replace, piece).await?,
                    _ => batch.put(rank, GUARD + start, piece).await?,
                }
                end = start;
            }
            let ticket = batch.get(rank, GUARD, self.len).await?;
            verify(batch.finish().await?.get(&ticket)?, data)
        })
        .await
    }

    /// Checks that `write` puts this rank's data in the target's cleared window, and changes nothing else.
    async fn written_by(
        &self,
        write: impl AsyncFnOnce(Target<'_, u8>, &[u8]) -> Result<()>,
    ) -> Result<()> {
        self.clear_window().await?;
        write(self.window.on(self.to.rank())?, &self.outgoing()).await?;
        self.signal(&self.to, &self.from).await?;
        self.verify_window()
    }

    /// Clears this rank's window, and returns once the target has cleared its window too.
    async fn clear_window(&self) -> Result<()> {
        self.window.write(0, &blank(self.len))?;
        self.signal(&self.from, &self.to).await
    }

    fn verify_window(&self) -> Result<()> {
        let mut contents = blank(self.len);
        self.window.read(0, &mut contents)?;
        verify_guarded(&contents, &self.incoming())
    }

    pub async fn get(&self) -> Result<()> {
        self.window.write(GUARD, &self.outgoing())?;
        self.signal(&self.from, &self.to).await?;
        self.verify_window_of(self.to.rank()).await?;
        self.signal(&self.to, &self.from).await
    }

    /// One rank enters late. A rank that leaves the barrier before then reads stale data.
    pub async fn barrier(&self) -> Result<()> {
        let (me, ranks) = (self.world.rank(), self.world.size());
        let late = (self.to.rank() + ranks - me) % ranks;
        if me == late {
            tokio::time::sleep(Duration::from_millis(2)).await;
            self.window.write(GUARD, &self.outgoing())?;
        }
        self.world.barrier().await?;
        self.verify_window_of(late).await?;
        Ok(self.world.barrier().await?)
    }

    async fn verify_window_of(&self, rank: usize) -> Result<()> {
        let mut buffer = blank(self.len);
        self.window.on(rank)?.get(GUARD, &mut buffer[GUARD..][..self.len]).await?;
        verify_guarded(&buffer, &self.data_of(rank))
    }

    /// Tells `told` that this rank is ready, and waits until `awaited` is.
    async fn signal(&self, told: &Peer, awaited: &Peer) -> Result<()> {
        let (nothing, mut room) = ([0_u8; 0], [0_u8; 0]);
        try_join!(told.send(self.tag, &nothing), awaited.recv(self.tag, &mut room))?;
        Ok(())
    }
}
