//! The barrier, by dissemination: in step `k` each rank signals the one `2^k` places after it.

use std::ops::Range;

use super::Communicator;
use super::collective::Collective;
use super::sending::SendReceive;
#[cfg(doc)]
use crate::Error;
use crate::driver::Driven;
use crate::{Result, Status};

impl Communicator {
    /// Waits until every rank has entered the barrier.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// let ranks = telpher::in_process(2)?;
    /// tokio::try_join!(ranks[0].barrier(), ranks[1].barrier())?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// [`Error::PeerLost`] or [`Error::PeerClosed`] if a rank has gone.
    /// [`Error::CollectiveBusy`] if this rank is in another collective.
    ///
    /// # Cancel safety
    /// Not cancel safe. Once one is dropped midway, the communicator's collectives fail on every rank
    /// with [`Error::CollectiveAbandoned`]. Messages and windows go on working.
    pub async fn barrier(&self) -> Result<()> {
        let collective = Collective::start(self)?;
        let result = async {
            for step in collective.steps() {
                collective.signal(0, step, &[], &mut []).await?;
            }
            Ok(())
        };
        let result = result.await;
        collective.finish(result)
    }
}

impl Collective<'_> {
    /// A barrier that only ranks with the same `subject` pass. Returns the lowest rank that was not
    /// ready, if any. One collective may hold up to four, each in a `round` of its own.
    pub async fn agree(&self, round: u8, subject: u64, is_ready: bool) -> Result<Option<usize>> {
        let mut lowest = if is_ready { u64::MAX } else { self.world.rank() as u64 };
        for step in self.steps() {
            let (ours, mut theirs) = ([subject, lowest].map(u64::to_le_bytes), [[0; 8]; 2]);
            let status =
                self.signal(round, step, ours.as_flattened(), theirs.as_flattened_mut()).await?;
            if status.len() != size_of_val(&ours) || theirs[0] != ours[0] {
                return Err(Self::mismatch(status.source()));
            }
            lowest = lowest.min(u64::from_le_bytes(theirs[1]));
        }
        Ok((lowest != u64::MAX).then_some(lowest as usize))
    }

    fn steps(&self) -> Range<u8> {
        0..self.world.size().next_power_of_two().ilog2() as u8
    }

    #[inline]
    fn signal(
        &self,
        round: u8,
        step: u8,
        ours: &[u8],
        theirs: &mut [u8],
    ) -> impl Future<Output = Result<Status>> {
        let (rank, size, tag) = (self.world.rank(), self.world.size(), round << 6 | step);
        let send = self.send((rank + (1 << step)) % size, tag, ours);
        let receive = self.receive((rank + size - (1 << step)) % size, tag, theirs);
        Driven::new(&self.world.shared.endpoint, SendReceive::new(send, receive))
    }
}
