//! The checks of windows and of the barrier.

use std::time::Duration;

use anyhow::Result;
use telpher::Peer;
use tokio::try_join;

use super::operation::Exchange;
use super::payload::{GUARD, blank, verify_guarded};

impl Exchange<'_> {
    pub async fn put(&self) -> Result<()> {
        let mut contents = blank(self.len);
        self.window.write(0, &contents)?;
        self.signal(&self.from, &self.to).await?;
        self.window.on(self.to.rank())?.put(GUARD, &self.outgoing()).await?;
        self.signal(&self.to, &self.from).await?;
        self.window.read(0, &mut contents)?;
        verify_guarded(&contents, &self.incoming())
    }

    pub async fn get(&self) -> Result<()> {
        self.window.write(GUARD, &self.outgoing())?;
        self.signal(&self.from, &self.to).await?;
        self.verify_window_of(self.to.rank()).await?;
        self.signal(&self.to, &self.from).await
    }

    /// One rank comes late. Whoever leaves the barrier before it has come reads stale data.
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
