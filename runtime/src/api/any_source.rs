//! Receiving from any peer, which a communicator and a listener have in common.

use futures::TryFutureExt;
use telpher_datatype::{Receivable, ViewMut};

use super::{Claim, Communicator, Listener, Messages, Requests, TagPattern};
#[cfg(doc)]
use crate::Peer;
use crate::ops::{ClaimedMessage, Mailbox, RequestSet};
use crate::protocol::Pattern;
use crate::{OwnedBufferMut, Result, Status};

/// For a type whose method `local_side` returns its shared state, the context in which it receives, and its rank.
macro_rules! receives_from_any_peer {
    ($type:ty) => {
        impl $type {
            /// As [`Peer::recv`], from any peer. The status says which.
            ///
            /// # Errors
            /// As [`Peer::recv`], but [this type's page](Self) says what happens when peers close or die.
            ///
            /// # Cancel safety
            /// Dropping the future loses no message.
            #[inline]
            pub fn recv<'a>(
                &'a self,
                tag: impl TagPattern,
                into: impl Into<ViewMut<'a>>,
            ) -> impl Future<Output = Result<Status>> + Send {
                self.mailbox(tag).recv(into.into())
            }

            /// As [`Peer::recv_vec`], from any peer.
            ///
            /// # Errors
            /// As [`Peer::recv_vec`] and [`recv`](Self::recv).
            ///
            /// # Cancel safety
            /// Dropping the future loses no message.
            pub fn recv_vec<T: Receivable>(
                &self,
                tag: impl TagPattern,
            ) -> impl Future<Output = Result<(Vec<T>, Status)>> + Send {
                self.mailbox(tag).recv_vec()
            }

            /// As [`Peer::recv_owned`], from any peer.
            ///
            /// # Errors
            /// As [`recv`](Self::recv).
            ///
            /// # Cancel safety
            /// Dropping the future loses no message.
            pub fn recv_owned<B: OwnedBufferMut>(
                &self,
                tag: impl TagPattern,
                buffer: B,
            ) -> impl Future<Output = (Result<Status>, B)> + Send {
                self.mailbox(tag).recv_owned(buffer)
            }

            /// As [`Peer::recv_value`], from any peer.
            ///
            /// # Errors
            /// As [`Peer::recv_value`] and [`recv`](Self::recv).
            ///
            /// # Cancel safety
            /// Dropping the future loses no message.
            #[cfg(feature = "serde")]
            pub fn recv_value<V: serde::de::DeserializeOwned>(
                &self,
                tag: impl TagPattern,
            ) -> impl Future<Output = Result<(V, Status)>> + Send {
                self.mailbox(tag).recv_value()
            }

            /// As [`Peer::messages`], from any peer. An error that concerns one peer does not end the stream.
            pub fn messages<T: Receivable>(&self, tag: impl TagPattern) -> Messages<T> {
                Messages::new(self.mailbox(tag), self.clone())
            }

            /// As [`Peer::probe`], from any peer.
            ///
            /// # Errors
            /// As [`recv`](Self::recv) when peers have gone.
            ///
            /// # Cancel safety
            /// It takes no message.
            pub fn probe(
                &self,
                tag: impl TagPattern,
            ) -> impl Future<Output = Result<Status>> + Send {
                self.mailbox(tag).probe(false)
            }

            /// As [`Peer::try_probe`], from any peer.
            ///
            /// # Errors
            /// As [`recv`](Self::recv) when peers have gone.
            pub fn try_probe(&self, tag: impl TagPattern) -> Result<Option<Status>> {
                self.mailbox(tag).try_probe()
            }

            /// As [`Peer::claim`], from any peer.
            ///
            /// # Errors
            /// As [`recv`](Self::recv) when peers have gone.
            ///
            /// # Cancel safety
            /// Dropping the future, or the claim, loses no message.
            pub fn claim(
                &self,
                tag: impl TagPattern,
            ) -> impl Future<Output = Result<Claim>> + Send {
                ClaimedMessage::claim(self.mailbox(tag)).map_ok(Claim)
            }

            /// An empty set of sends and receives that run together. See [`Requests`].
            pub fn requests(&self) -> Requests<'_> {
                let (shared, context, rank) = self.local_side();
                Requests(RequestSet::new(shared, context, rank))
            }

            /// What this side is waiting for and from whom, and which messages have arrived that nothing has
            /// asked for. [`Config::hang_report`](crate::Config::hang_report) prints the report after a set time.
            ///
            /// ```
            /// # #[tokio::main] async fn main() -> telpher::Result<()> {
            /// let ranks = telpher::in_process(2)?;
            /// ranks[0].peer(1)?.send(71, "a mistyped tag").await?;
            /// assert!(ranks[1].hang_report().contains("a message from rank 0 with tag 71"));
            /// # Ok(()) }
            /// ```
            ///
            /// The text is for people to read, and may change from one release to the next.
            pub fn hang_report(&self) -> String {
                self.local_side().0.hang_report()
            }

            #[inline]
            fn mailbox(&self, tag: impl TagPattern) -> Mailbox<'_> {
                let (shared, context, _) = self.local_side();
                Mailbox { shared, pattern: Pattern { context, source: None, tags: tag.tags() } }
            }
        }
    };
}

receives_from_any_peer!(Communicator);
receives_from_any_peer!(Listener);
