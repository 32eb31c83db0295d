//! The checks of collectives, communicators and halo plans. The root changes with each exchange.

use anyhow::Result;
use telpher::datatype::{Datatype, Op};
use telpher::{Any, InPlace};
use tokio::try_join;

use super::Checker;
use super::payload::{GUARD, blank, verify, verify_guarded};

impl Checker {
    fn root(&self) -> usize {
        self.tag as usize % self.world.size()
    }

    /// The data of the first `ranks` ranks, combined.
    fn reduced(&self, ranks: usize, op: fn(u8, u8) -> u8) -> Vec<u8> {
        (1..ranks).fold(self.data_of(0), |lower, rank| {
            lower.into_iter().zip(self.data_of(rank)).map(|(a, b)| op(a, b)).collect()
        })
    }

    pub async fn broadcast(&self) -> Result<()> {
        let mut values = self.outgoing();
        self.world.broadcast(self.root(), &mut values).await?;
        verify(&values, &self.data_of(self.root()))
    }

    pub async fn reductions(&self) -> Result<()> {
        let (world, data) = (&self.world, self.outgoing());
        let (mut sums, mut latest) = (blank(self.len), blank(self.len));
        world.allreduce(Op::Sum, &data, &mut sums[GUARD..][..self.len]).await?;
        verify_guarded(&sums, &self.reduced(world.size(), u8::wrapping_add))?;

        let last_odd = |lower: u8, higher: u8| if higher % 2 == 1 { higher } else { lower };
        world.reduce(self.root(), last_odd, &data, &mut latest[GUARD..][..self.len]).await?;
        if world.rank() == self.root() {
            verify_guarded(&latest, &self.reduced(world.size(), last_odd))?;
        }
        world.scan(last_odd, &data, &mut latest[GUARD..][..self.len]).await?;
        verify_guarded(&latest, &self.reduced(world.rank() + 1, last_odd))
    }

    pub async fn gathers(&self) -> Result<()> {
        let world = &self.world;
        let expected: Vec<_> = (0..world.size()).flat_map(|rank| self.data_of(rank)).collect();
        let (mut all, mut own) = (blank(expected.len()), blank(self.len));
        let blocks = &mut all[GUARD..][..expected.len()];
        world.gather(self.root(), &self.outgoing(), &mut *blocks).await?;
        world.scatter(self.root(), &*blocks, &mut own[GUARD..][..self.len]).await?;
        verify_guarded(&own, &self.outgoing())?;
        world.allgather(&self.outgoing(), blocks).await?;
        verify_guarded(&all, &expected)
    }

    pub async fn alltoall(&self) -> Result<()> {
        let marked = |to: usize, from: usize| {
            self.data_of(to).into_iter().map(move |byte| byte ^ from as u8)
        };
        let (me, ranks) = (self.world.rank(), 0..self.world.size());
        let mut blocks: Vec<_> = ranks.clone().flat_map(|to| marked(to, me)).collect();
        self.world.alltoall(InPlace, &mut blocks).await?;
        verify(&blocks, &ranks.flat_map(|from| marked(me, from)).collect::<Vec<_>>())
    }

    /// Passes the data round a communicator that has the ranks in reverse order.
    pub async fn communicators(&self) -> Result<()> {
        let backwards = self.world.split(0, self.world.size() - self.world.rank()).await?;
        let (next, data) =
            (backwards.peer((backwards.rank() + 1) % backwards.size())?, self.outgoing());
        let ((), (got, status)) = try_join!(next.send(0, &data), backwards.recv_vec::<u8>(Any))?;
        verify(&got, &self.data_of(backwards.size() - 1 - status.source()))
    }

    pub async fn halo(&self) -> Result<()> {
        let (me, size) = (self.world.rank(), self.world.size());
        let (to, from) = ((me + 1) % size, (me + size - 1) % size);
        let part = Datatype::of::<u8>().indexed_block(self.len, &[GUARD as isize])?;
        let mut plan = self.world.halo_plan([(to, part.clone())], [(from, part)]).await?;
        let (mut sent, mut received) = (blank(self.len), blank(self.len));
        sent[GUARD..][..self.len].copy_from_slice(&self.outgoing());
        plan.start(&sent)?.finish(&mut received).await?;
        verify_guarded(&received, &self.data_of(from))
    }
}
