//! Going on after ranks have died.

use super::Communicator;
use crate::Result;
#[cfg(doc)]
use crate::{Error, Peer};

/// The result of [`Communicator::agree`]. It is the same on every rank that gets one.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[must_use]
pub struct Agreement<T> {
    /// The bitwise and of the values of all live ranks, and perhaps of some that are missing.
    pub value: T,
    /// The ranks of the communicator that have died, closed or dropped it, in order. It has every rank whose value was
    /// not counted, and every rank that a live one knew to have gone when it made its call.
    pub missing: Vec<usize>,
}

impl Communicator {
    /// Has every operation on this communicator fail with [`Error::Revoked`], on every rank. One rank's call is enough,
    /// and it does not wait.
    ///
    /// A death fails the operations that need the dead rank. A rank that then leaves the usual course of the program
    /// revokes, so that no other waits for it for ever. Messages that have not been received are discarded. Only
    /// [`agree`](Self::agree), [`shrink`](Self::shrink) and [`subset`](Self::subset) still work.
    ///
    /// It covers the communicator's peers, graphs and halo plans, and its windows' fences and notifications. Puts, gets
    /// and other communicators go on, including those that were made from this one.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// let ranks = telpher::in_process(2)?;
    /// ranks[0].revoke();
    /// let waiting = ranks[1].recv_vec::<u8>(0).await;
    /// assert!(matches!(waiting, Err(telpher::Error::Revoked { rank: 0, .. })));
    /// assert!(ranks[1].is_revoked());
    /// # Ok(()) }
    /// ```
    pub fn revoke(&self) {
        let group = &self.comm.state.group;
        self.comm.shared.endpoint.with(|core| core.revoke_communicator(group));
    }

    /// Whether this rank has heard that the communicator is [revoked](Self::revoke). A long computation can ask now and
    /// then, to stop early.
    pub fn is_revoked(&self) -> bool {
        let group = &self.comm.state.group;
        self.comm.shared.endpoint.poll_for(|core| core.is_revoked(group).then_some(())).is_some()
    }

    /// Gives every live rank the bitwise and of their values, and the list of the ranks that have gone. `T` is `bool` or
    /// an unsigned integer.
    ///
    /// Any other collective may succeed on some ranks and fail on others. This one gives all the same result, whichever
    /// ranks die before it or during it, and whether or not the communicator is revoked. So it is how the ranks decide
    /// that a step is complete. Calls of `agree` and [`shrink`](Self::shrink) pair up in the order of their first polls,
    /// apart from the other collectives.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// let ranks = telpher::in_process(3)?;
    /// ranks[1].close().await?;
    /// let (first, last) = tokio::try_join!(ranks[0].agree(true), ranks[2].agree(false))?;
    /// assert_eq!(first, last);
    /// assert_eq!((first.value, first.missing), (false, vec![1]));
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// [`Error::Collective`] on every rank if one has called `shrink` instead. [`Error::PeerLost`], with this rank's own
    /// number, if its link to another has failed and the others go on without it. [`Error::Closed`] if this rank closes.
    ///
    /// # Cancel safety
    /// After its first poll, this rank's part goes on without the future. Only the result is lost.
    pub async fn agree<T: Into<u64> + TryFrom<u64>>(&self, value: T) -> Result<Agreement<T>> {
        let agreed = self.comm.agree(value.into()).await?;
        let cause = || "the bitwise and of the values is no value of their type".into();
        let unfit = |_| crate::Error::Arguments { collective: "agree", cause: cause() };
        Ok(Agreement { value: agreed.flags.try_into().map_err(unfit)?, missing: agreed.missing })
    }

    /// A communicator of the ranks that have not gone, in their present order. All of them call it, and get the same one.
    ///
    /// It works as [`agree`](Self::agree) does. A rank that dies during the call may still be a member, and then the new
    /// communicator fails as this one did: shrink it again. [`Peer::world_rank`] says who the members are.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// let ranks = telpher::in_process(3)?;
    /// ranks[0].close().await?;
    /// let (first, second) = tokio::try_join!(ranks[1].shrink(), ranks[2].shrink())?;
    /// assert_eq!((second.rank(), second.size(), second.peer(0)?.world_rank()), (1, 2, 1));
    /// tokio::try_join!(first.barrier(), second.barrier())?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As [`agree`](Self::agree).
    ///
    /// # Cancel safety
    /// If it is dropped after its first poll, the other ranks get their communicator, and this rank drops its own.
    pub async fn shrink(&self) -> Result<Self> {
        Ok(Self { comm: self.comm.shrink().await? })
    }
}
