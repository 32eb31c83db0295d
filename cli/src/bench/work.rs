//! What each case does, written as a program that uses Telpher would write it.

use std::hint::{black_box, spin_loop};
use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use bytemuck::{cast_slice, cast_slice_mut};
use telpher::blocking::Wait;
use telpher::datatype::{Op, reduce};
use telpher::{Communicator, Peer};

use super::cases::{IN_FLIGHT, MIB, Number, PAUSE, Work};
use super::collectives::{allreduce, barrier};
use super::layouts::Layout;
use super::timer::Timer;

/// The memory that cases send from and receive into. It is allocated when first needed.
#[derive(Default)]
pub struct Scratch(Option<[Vec<u8>; 2]>);

impl Scratch {
    /// This rank's side of a case, with memory that starts on a page and has every page touched.
    fn pair<'a>(&'a mut self, world: &'a Communicator) -> Result<Pair<'a>> {
        const LEN: usize = 64 * MIB;
        const PAGE: usize = 4096;
        let scratch = self.0.get_or_insert_with(|| [(); 2].map(|()| vec![1; LEN + PAGE]));
        let [from, into] = scratch.each_mut().map(|bytes| {
            let start = bytes.as_ptr().addr().wrapping_neg() % PAGE;
            &mut bytes[start..][..LEN]
        });
        let peer = world.peer(world.rank() ^ 1)?;
        Ok(Pair { world, is_root: world.rank() == 0, peer, from, into })
    }
}

/// Does this rank's part of `work` for as many trials as `timer` asks.
pub async fn run(
    work: Work,
    world: &Communicator,
    scratch: &mut Scratch,
    timer: &mut Timer<'_>,
) -> Result<()> {
    match work {
        Work::PingPong(len) => scratch.pair(world)?.ping_pong(len, timer).await,
        Work::Busy(count) => scratch.pair(world)?.busy(count, timer).await,
        Work::Tasks(count) => scratch.pair(world)?.tasks(count, timer).await,
        Work::Overlap(computes) => scratch.pair(world)?.overlap(computes, timer).await,
        Work::PlainTcp(len) => scratch.pair(world)?.plain_tcp(len, timer).await,
        Work::Service(idle) => scratch.pair(world)?.service(idle, timer).await,
        Work::Owned(len) => scratch.pair(world)?.owned(len, timer).await,
        Work::Asleep(len) => scratch.pair(world)?.asleep(len, timer).await,
        Work::Typed(layout) => scratch.pair(world)?.typed(layout, timer).await,
        Work::Stream(len) => scratch.pair(world)?.stream(len, timer).await,
        Work::Match(depth) => scratch.pair(world)?.posted(depth, false, timer).await,
        Work::MatchAny(depth) => scratch.pair(world)?.posted(depth, true, timer).await,
        Work::Unexpected(depth) => scratch.pair(world)?.unexpected(depth, false, timer).await,
        Work::UnexpectedAny(depth) => scratch.pair(world)?.unexpected(depth, true, timer).await,
        Work::Lateness(len) => scratch.pair(world)?.lateness(len, timer).await,
        Work::Pack(layout) => scratch.pair(world)?.pack(layout, timer).await,
        Work::Put(len) => scratch.pair(world)?.put(len, timer).await,
        Work::Get(len) => scratch.pair(world)?.get(len, timer).await,
        Work::FetchAdd => scratch.pair(world)?.fetch_add(timer).await,
        Work::Accumulate(len) => scratch.pair(world)?.accumulate(len, timer).await,
        Work::Scatter(count) => scratch.pair(world)?.scatter(count, timer).await,
        Work::ScatterUnbatched(count) => scratch.pair(world)?.scatter_unbatched(count, timer).await,
        Work::Pages(how) => scratch.pair(world)?.pages(how, timer).await,
        Work::Sum(number, len) => scratch.pair(world)?.sum(number, len, timer).await,
        Work::Barrier => barrier(world, timer).await,
        Work::Allreduce(len) => allreduce(world, len, timer).await,
        Work::Broadcast(len) => scratch.pair(world)?.broadcast(len, timer).await,
        Work::Allgather(len) => scratch.pair(world)?.allgather(len, timer).await,
        Work::Alltoall(len) => scratch.pair(world)?.alltoall(len, timer).await,
    }
}

/// As [`run`], in a program that is not async.
pub fn run_blocking(work: Work, world: &Communicator, timer: &mut Timer<'_>) -> Result<()> {
    let Work::PingPong(len) = work else { bail!("only a ping-pong has a blocking form") };
    let mut scratch = Scratch::default();
    let pair = scratch.pair(world)?;
    while let Some(steps) = timer.next_trial().wait()? {
        for sends in pair.turns(steps) {
            if sends {
                pair.peer.send(0, &pair.from[..len]).wait()?;
            } else {
                pair.peer.recv(0, &mut pair.into[..len]).wait()?;
            }
        }
    }
    Ok(())
}

/// Keeps the thread busy, without awaiting.
pub fn compute(time: Duration) {
    let start = Instant::now();
    while start.elapsed() < time {
        spin_loop();
    }
}

/// One side of a case between two ranks.
pub struct Pair<'a> {
    pub world: &'a Communicator,
    /// This is rank 0, whose time is reported.
    pub is_root: bool,
    pub peer: Peer,
    pub from: &'a mut [u8],
    pub into: &'a mut [u8],
}

impl Pair<'_> {
    /// For each message of a ping-pong of `steps` round trips, whether this rank sends it.
    pub fn turns(&self, steps: Range<usize>) -> impl Iterator<Item = bool> + use<> {
        let is_root = self.is_root;
        (0..2 * steps.len()).map(move |message| (message % 2 == 0) == is_root)
    }

    /// `steps` on rank 0, and none on rank 1.
    pub fn if_root(&self, steps: Range<usize>) -> Range<usize> {
        if self.is_root { steps } else { 0..0 }
    }

    pub async fn ping_pong(self, len: usize, timer: &mut Timer<'_>) -> Result<()> {
        while let Some(steps) = timer.next_trial().await? {
            for sends in self.turns(steps) {
                if sends {
                    self.peer.send(0, &self.from[..len]).await?;
                } else {
                    self.peer.recv(0, &mut self.into[..len]).await?;
                }
            }
        }
        Ok(())
    }

    async fn owned(self, len: usize, timer: &mut Timer<'_>) -> Result<()> {
        let (mut from, mut into) = (self.world.buffer(len)?, self.world.buffer(len)?);
        from.copy_from_slice(&self.from[..len]);
        into.copy_from_slice(&self.into[..len]);
        while let Some(steps) = timer.next_trial().await? {
            for sends in self.turns(steps) {
                if sends {
                    let sent;
                    (sent, from) = self.peer.send_owned(0, from).await;
                    sent?;
                } else {
                    let received;
                    (received, into) = self.peer.recv_owned(0, into).await;
                    received?;
                }
            }
        }
        Ok(())
    }

    async fn asleep(self, len: usize, timer: &mut Timer<'_>) -> Result<()> {
        while let Some(steps) = timer.next_trial().await? {
            for sends in self.turns(steps) {
                if sends {
                    compute(PAUSE);
                    self.peer.send(0, &self.from[..len]).await?;
                } else {
                    self.peer.recv(0, &mut self.into[..len]).await?;
                }
            }
        }
        Ok(())
    }

    async fn typed(self, layout: Layout, timer: &mut Timer<'_>) -> Result<()> {
        let datatype = layout.datatype()?;
        while let Some(steps) = timer.next_trial().await? {
            for sends in self.turns(steps) {
                if sends {
                    self.peer.send(0, datatype.view(self.from)?).await?;
                } else {
                    self.peer.recv(0, datatype.view_mut(self.into)?).await?;
                }
            }
        }
        Ok(())
    }

    async fn stream(self, len: usize, timer: &mut Timer<'_>) -> Result<()> {
        while let Some(steps) = timer.next_trial().await? {
            for _ in steps {
                let mut set = self.world.requests();
                if self.is_root {
                    for message in self.from.chunks(len).take(IN_FLIGHT) {
                        set.send(&self.peer, 0, message);
                    }
                    set.await?;
                    self.peer.recv(1, &mut self.into[..0]).await?;
                } else {
                    for message in self.into.chunks_mut(len).take(IN_FLIGHT) {
                        set.recv(&self.peer, 0, message);
                    }
                    set.await?;
                    self.peer.send(1, &self.from[..0]).await?;
                }
            }
        }
        Ok(())
    }

    async fn pack(self, layout: Layout, timer: &mut Timer<'_>) -> Result<()> {
        let datatype = layout.datatype()?;
        while let Some(steps) = timer.next_trial().await? {
            for _ in self.if_root(steps) {
                let view = datatype.view(black_box(&*self.from))?;
                let packed = &mut self.into[..view.len()];
                view.pack(0, packed);
                datatype.view_mut(self.from)?.unpack(0, black_box(packed));
            }
        }
        Ok(())
    }

    async fn sum(self, number: Number, len: usize, timer: &mut Timer<'_>) -> Result<()> {
        // Sums of zeros neither overflow nor become subnormal.
        self.from[..len].fill(0);
        self.into[..len].fill(0);
        while let Some(steps) = timer.next_trial().await? {
            for _ in self.if_root(steps) {
                let (from, into) = black_box((&self.from[..len], &mut self.into[..len]));
                match number {
                    Number::F32 => reduce::<f32>(Op::Sum, cast_slice(from), cast_slice_mut(into))?,
                    Number::I16 => reduce::<i16>(Op::Sum, cast_slice(from), cast_slice_mut(into))?,
                    Number::I32 => reduce::<i32>(Op::Sum, cast_slice(from), cast_slice_mut(into))?,
                    Number::I64 => reduce::<i64>(Op::Sum, cast_slice(from), cast_slice_mut(into))?,
                }
            }
        }
        Ok(())
    }
}
