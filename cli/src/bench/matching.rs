//! The cases with long queues.

use anyhow::Result;

use super::timer::Timer;
use super::work::Pair;

impl Pair<'_> {
    pub async fn posted(self, depth: usize, from_any: bool, timer: &mut Timer<'_>) -> Result<()> {
        let tags = 0..depth as u64;
        while let Some(steps) = timer.next_trial().await? {
            for _ in steps {
                if self.is_root {
                    let mut set = self.world.requests();
                    for (tag, message) in tags.clone().zip(self.into.chunks_mut(8)) {
                        match from_any {
                            true => set.recv_any(tag, message),
                            false => set.recv(&self.peer, tag, message),
                        };
                    }
                    self.world.barrier().await?;
                    set.await?;
                } else {
                    self.world.barrier().await?;
                    for tag in tags.clone().rev() {
                        self.peer.send(tag, &self.from[..8]).await?;
                    }
                }
            }
        }
        Ok(())
    }

    pub async fn unexpected(
        self,
        depth: usize,
        from_any: bool,
        timer: &mut Timer<'_>,
    ) -> Result<()> {
        let (sent, received) = if self.is_root { (0, depth as u64) } else { (depth as u64, 0) };
        while let Some(steps) = timer.next_trial().await? {
            for _ in steps {
                for tag in 0..sent {
                    self.peer.send(tag, &self.from[..8]).await?;
                }
                self.world.barrier().await?;
                for tag in (0..received).rev() {
                    match from_any {
                        true => self.world.recv(tag, &mut self.into[..8]).await?,
                        false => self.peer.recv(tag, &mut self.into[..8]).await?,
                    };
                }
                self.world.barrier().await?;
            }
        }
        Ok(())
    }
}
