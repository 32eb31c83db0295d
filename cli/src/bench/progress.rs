//! The cases in which a rank has more to do than wait for one message.

use std::time::Instant;

use anyhow::Result;
use tokio::task::JoinSet;

use super::cases::{COMPUTATION, OVERLAPPED, TASK_ROUND_TRIPS};
use super::timer::Timer;
use super::work::{Pair, compute};

impl Pair<'_> {
    pub async fn busy(self, count: usize, timer: &mut Timer<'_>) -> Result<()> {
        let (posted, unexpected) = (1..=count as u64, count as u64 + 1..=2 * count as u64);
        let (peer, mut buffers) = (self.peer.clone(), vec![[0u8; 8]; count]);
        let mut set = self.world.requests();
        for (tag, buffer) in posted.zip(&mut buffers) {
            set.recv(&peer, tag, buffer);
        }
        for tag in unexpected.clone() {
            peer.send(tag, &[0u8; 8]).await?;
        }
        self.ping_pong(8, timer).await?;
        for tag in unexpected {
            peer.recv(tag, &mut [0u8; 8]).await?;
        }
        Ok(())
    }

    pub async fn tasks(self, count: usize, timer: &mut Timer<'_>) -> Result<()> {
        while timer.next_trial().await?.is_some() {
            let task = |tag| {
                let (peer, turns) = (self.peer.clone(), self.turns(0..TASK_ROUND_TRIPS / count));
                async move {
                    for sends in turns {
                        match sends {
                            true => peer.send(tag, &[0u8; 8]).await?,
                            false => _ = peer.recv(tag, &mut [0u8; 8]).await?,
                        }
                    }
                    anyhow::Ok(())
                }
            };
            let tasks: JoinSet<_> = (0..count as u64).map(task).collect();
            tasks.join_all().await.into_iter().collect::<Result<()>>()?;
        }
        Ok(())
    }

    pub async fn overlap(self, computes_first: bool, timer: &mut Timer<'_>) -> Result<()> {
        let mut times = Vec::new();
        while timer.next_trial().await?.is_some() {
            if self.is_root {
                let start = Instant::now();
                self.peer.recv(0, &mut self.into[..OVERLAPPED]).await?;
                times.push(start.elapsed());
                continue;
            }
            let mut set = self.world.requests();
            set.send(&self.peer, 0, &self.from[..OVERLAPPED]);
            if !computes_first {
                (&mut set).await?;
            }
            compute(COMPUTATION);
            set.await?;
        }
        times.sort();
        timer.figure = times.get(times.len() / 2).copied();
        Ok(())
    }
}
