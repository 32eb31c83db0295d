//! The cases in which rank 0 accesses rank 1's window.

use std::hint::black_box;

use anyhow::Result;
use bytemuck::cast_slice;
use futures::future::try_join_all;
use telpher::Window;
use telpher::datatype::Op;
use tokio::task::coop::unconstrained;

use super::cases::MIB;
use super::timer::Timer;
use super::work::Pair;

impl Pair<'_> {
    /// A window with every page touched.
    async fn window(&self) -> Result<Window<u8>> {
        let window = self.world.window(MIB).await?;
        window.write(0, &self.from[..MIB])?;
        Ok(window)
    }

    pub async fn put(self, len: usize, timer: &mut Timer<'_>) -> Result<()> {
        let window = self.window().await?;
        while let Some(steps) = timer.next_trial().await? {
            for _ in self.if_root(steps) {
                window.on(1)?.put(0, black_box(&self.from[..len])).await?;
            }
        }
        Ok(())
    }

    pub async fn get(self, len: usize, timer: &mut Timer<'_>) -> Result<()> {
        let window = self.window().await?;
        while let Some(steps) = timer.next_trial().await? {
            for _ in self.if_root(steps) {
                window.on(1)?.get(0, black_box(&mut self.into[..len])).await?;
            }
        }
        Ok(())
    }

    pub async fn fetch_add(self, timer: &mut Timer<'_>) -> Result<()> {
        let window = self.window().await?.view::<i64>(0)?;
        while let Some(steps) = timer.next_trial().await? {
            for _ in self.if_root(steps) {
                black_box(window.on(1)?.fetch_add(0, black_box(1)).await?);
            }
        }
        Ok(())
    }

    pub async fn accumulate(self, len: usize, timer: &mut Timer<'_>) -> Result<()> {
        let window = self.window().await?.view::<f64>(0)?;
        let data: &[f64] = cast_slice(&self.from[..len]);
        while let Some(steps) = timer.next_trial().await? {
            for _ in self.if_root(steps) {
                window.on(1)?.accumulate(0, Op::Sum, black_box(data)).await?;
            }
        }
        Ok(())
    }

    /// The offset and data of each of `count` puts to distinct words.
    fn scattered(&self, count: usize) -> impl Iterator<Item = (usize, &[u8])> {
        let words = black_box(&self.from[..8 * count]).chunks_exact(8);
        words.enumerate().map(|(number, word)| (8 * (number * 7919 % (MIB / 8)), word))
    }

    pub async fn scatter(self, count: usize, timer: &mut Timer<'_>) -> Result<()> {
        let window = self.window().await?;
        while let Some(steps) = timer.next_trial().await? {
            for _ in self.if_root(steps) {
                let mut batch = window.batch();
                for (at, word) in self.scattered(count) {
                    batch.put(1, at, word).await?;
                }
                batch.finish().await?;
            }
        }
        Ok(())
    }

    pub async fn scatter_unbatched(self, count: usize, timer: &mut Timer<'_>) -> Result<()> {
        let window = self.window().await?;
        while let Some(steps) = timer.next_trial().await? {
            for _ in self.if_root(steps) {
                let target = window.on(1)?;
                let puts = self.scattered(count).map(|(at, word)| target.put(at, word));
                // Under tokio's cooperative budget, each poll would visit every put and complete only 128.
                unconstrained(try_join_all(puts)).await?;
            }
        }
        Ok(())
    }
}
