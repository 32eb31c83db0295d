//! The methods that a communicator and a listener have in common.

/// For a type with the fields `shared` and `context`, and the method `rank`.
macro_rules! receives_from_any_peer {
    () => {
        /// As [`Peer::recv`], from any peer. The status says which.
        ///
        /// # Errors
        /// As [`Peer::recv`], but [this type's page](Self) says what it does when peers go.
        ///
        /// # Cancel safety
        /// Dropping the future loses no message.
        #[inline]
        pub fn recv<'a>(
            &'a self,
            tag: impl crate::TagPattern,
            into: impl Into<crate::datatype::ViewMut<'a>>,
        ) -> impl Future<Output = Result<crate::Status>> + Send {
            self.inbox(tag).recv(into.into())
        }

        /// As [`Peer::recv_vec`], from any peer.
        ///
        /// # Errors
        /// As [`Peer::recv_vec`] and [`recv`](Self::recv).
        ///
        /// # Cancel safety
        /// Dropping the future loses no message.
        pub fn recv_vec<T: crate::datatype::Plain>(
            &self,
            tag: impl crate::TagPattern,
        ) -> impl Future<Output = Result<(Vec<T>, crate::Status)>> + Send {
            self.inbox(tag).recv_vec()
        }

        /// As [`Peer::recv_owned`], from any peer.
        ///
        /// # Errors
        /// As [`recv`](Self::recv).
        ///
        /// # Cancel safety
        /// Dropping the future loses no message.
        pub fn recv_owned<B: crate::OwnedBufferMut>(
            &self,
            tag: impl crate::TagPattern,
            buffer: B,
        ) -> impl Future<Output = (Result<crate::Status>, B)> + Send {
            self.inbox(tag).recv_owned(buffer)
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
            tag: impl crate::TagPattern,
        ) -> impl Future<Output = Result<(V, crate::Status)>> + Send {
            self.inbox(tag).recv_value()
        }

        /// As [`Peer::messages`], from any peer. An error that is one peer's does not end the stream.
        pub fn messages<T: crate::datatype::Plain>(
            &self,
            tag: impl crate::TagPattern,
        ) -> crate::Messages<T> {
            crate::Messages::new(self.inbox(tag), self.clone())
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
            tag: impl crate::TagPattern,
        ) -> impl Future<Output = Result<crate::Status>> + Send {
            self.inbox(tag).probe(false)
        }

        /// As [`Peer::try_probe`], from any peer.
        ///
        /// # Errors
        /// As [`recv`](Self::recv) when peers have gone.
        pub fn try_probe(&self, tag: impl crate::TagPattern) -> Result<Option<crate::Status>> {
            self.inbox(tag).try_probe()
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
            tag: impl crate::TagPattern,
        ) -> impl Future<Output = Result<crate::Claim>> + Send {
            self.inbox(tag).claim()
        }

        /// An empty set of sends and receives that run together. See [`Requests`](crate::Requests).
        pub fn requests(&self) -> crate::Requests<'_> {
            crate::Requests::new(&self.shared, self.context, self.rank())
        }

        /// What this side is waiting for and from whom, and which messages have arrived that nothing has
        /// asked for. [`Config::hang_report`](crate::Config::hang_report) has it printed after a set time.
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
            self.shared.hang_report()
        }

        #[inline]
        fn inbox(&self, tag: impl crate::TagPattern) -> super::inbox::Inbox<'_> {
            let (context, tag) = (self.context, tag.tag());
            let pattern = crate::protocol::Pattern { context, source: None, tag };
            super::inbox::Inbox { shared: &self.shared, pattern }
        }
    };
}

pub(super) use receives_from_any_peer;
