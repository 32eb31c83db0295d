//! What `telpher info` shows of each transport, for any program that wants to log it.

use crate::{Result, TransportKind, transport};

impl TransportKind {
    /// Tries this transport on this machine, and lists its devices and limits as names and values.
    ///
    /// The list is for people to read, and may change from one release to the next. The call can
    /// block while it opens a device.
    ///
    /// ```
    /// match telpher::TransportKind::Rdma.describe() {
    ///     Ok(facts) => facts.iter().for_each(|(name, value)| println!("{name}: {value}")),
    ///     Err(why) => println!("{why}"),
    /// }
    /// ```
    ///
    /// # Errors
    /// [`Error::Transport`](crate::Error::Transport), which says why it is unusable.
    pub fn describe(self) -> Result<Vec<(String, String)>> {
        match self {
            Self::InProcess => Ok(vec![]),
            Self::Shm => transport::shm::describe(),
            Self::Tcp => transport::tcp::describe(),
            Self::Rdma => transport::rdma::describe(),
        }
    }
}
