//! The barrier, by dissemination: in step `k` each rank signals the one `2^k` places after it.

use super::Communicator;
use super::collective::Collective;
use super::sending::SendReceive;
#[cfg(doc)]
use crate::Error;
use crate::Result;
use crate::driver::Driven;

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
        let (rank, size) = (self.rank(), self.size());
        let mut result = Ok(());
        for step in 0..size.next_power_of_two().ilog2() as u8 {
            let send = collective.send((rank + (1 << step)) % size, step, &[]);
            let receive = collective.receive((rank + size - (1 << step)) % size, step, &mut []);
            let exchange = Driven::new(&self.shared.endpoint, SendReceive::new(send, receive));
            if let Err(error) = exchange.await {
                result = Err(error);
                break;
            }
        }
        collective.finish(result)
    }
}
