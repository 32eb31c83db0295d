//! The cases that time collectives.

use anyhow::Result;
use telpher::Communicator;
use telpher::datatype::Op;

use super::timer::Timer;
use super::work::Pair;

pub async fn barrier(world: &Communicator, timer: &mut Timer<'_>) -> Result<()> {
    while let Some(steps) = timer.next_trial().await? {
        for _ in steps {
            world.barrier().await?;
        }
    }
    Ok(())
}

pub async fn allreduce(world: &Communicator, len: usize, timer: &mut Timer<'_>) -> Result<()> {
    let count = len / size_of::<f64>();
    let (values, mut sums) = (vec![1.0; count], vec![1.0; count]);
    while let Some(steps) = timer.next_trial().await? {
        for _ in steps {
            world.allreduce::<f64>(Op::Sum, &values, &mut sums).await?;
        }
    }
    Ok(())
}

impl Pair<'_> {
    pub async fn broadcast(self, len: usize, timer: &mut Timer<'_>) -> Result<()> {
        while let Some(steps) = timer.next_trial().await? {
            for root in steps.map(|step| step % 2) {
                let values =
                    if root == self.world.rank() { &mut *self.from } else { &mut *self.into };
                self.world.broadcast(root, &mut values[..len]).await?;
            }
        }
        Ok(())
    }

    pub async fn allgather(self, len: usize, timer: &mut Timer<'_>) -> Result<()> {
        while let Some(steps) = timer.next_trial().await? {
            for _ in steps {
                self.world.allgather::<u8>(&self.from[..len], &mut self.into[..2 * len]).await?;
            }
        }
        Ok(())
    }

    pub async fn alltoall(self, len: usize, timer: &mut Timer<'_>) -> Result<()> {
        while let Some(steps) = timer.next_trial().await? {
            for _ in steps {
                self.world.alltoall::<u8>(&self.from[..2 * len], &mut self.into[..2 * len]).await?;
            }
        }
        Ok(())
    }
}
