//! A message that has been set aside for its holder.

use std::fmt;

use telpher_datatype::{Receivable, ViewMut};

use crate::ops::{ClaimedMessage, FittedVec};
use crate::protocol::AnyReceiveBuffer;
use crate::{Result, Status};

/// A message that only its holder can receive, from [`Peer::claim`](crate::Peer::claim) or
/// [`Communicator::claim`](crate::Communicator::claim).
///
/// Dropping it gives the message to the next receive that accepts it.
pub struct Claim(pub(super) ClaimedMessage);

impl Claim {
    /// The message's source, tag and length.
    pub fn status(&self) -> Status {
        self.0.status
    }

    /// Receives the message.
    ///
    /// # Errors
    /// As [`Peer::recv`](crate::Peer::recv), and [`Error::Withdrawn`](crate::Error::Withdrawn) if its
    /// send has been dropped.
    ///
    /// # Cancel safety
    /// Dropping the future drops the claim, and loses no message.
    pub fn recv<'a>(
        mut self,
        into: impl Into<ViewMut<'a>>,
    ) -> impl Future<Output = Result<Status>> + Send {
        let into = into.into();
        async move { self.0.resume(into).await }
    }

    /// Receives the message into a new vector.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// # let peer = telpher::in_process(1)?.remove(0).peer(0)?;
    /// # peer.send(0, &[1u32, 2]).await?;
    /// let claim = peer.claim(telpher::Any).await?;
    /// let (values, _status) = claim.recv_vec::<u32>().await?;
    /// assert_eq!(values, [1, 2]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As [`Peer::recv_vec`](crate::Peer::recv_vec), and
    /// [`Error::Withdrawn`](crate::Error::Withdrawn) if its send has been dropped.
    ///
    /// # Cancel safety
    /// Dropping the future drops the claim, and loses no message.
    pub async fn recv_vec<T: Receivable>(mut self) -> Result<(Vec<T>, Status)> {
        let mut into = FittedVec::new(self.0.shared.recv_vec_limit);
        let status = self.0.resume::<AnyReceiveBuffer<'_>>(&mut into).await?;
        Ok((into.values, status))
    }
}

impl fmt::Debug for Claim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Claim").field(&self.0.status).finish()
    }
}
