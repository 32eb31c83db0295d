//! Messages to and from one rank.

use std::fmt;
use std::sync::Arc;

use futures::FutureExt;
use telpher_datatype::{Pack, Receivable, View, ViewMut};

use super::{Claim, RecvFuture, RecvVec, Requests, SendFuture, TagPattern};
use crate::collectives::CommState;
use crate::memory::Owned;
use crate::ops::{
    Channel, ClaimedMessage, Mailbox, ProbeOp, RecvOp, RecvOwned, RecvVecState, RequestSet,
};
#[cfg(doc)]
use crate::{Buffer, Communicator, Config, Error};
use crate::{OwnedBuffer, OwnedBufferMut, Result, Status};

/// One rank of a [`Communicator`], or the other side of a [connection](crate::connect), to send to and receive from.
///
/// Data is a slice, array or `Vec` of plain values, or a [view](crate::datatype::Datatype::view) that picks values out
/// of one. Sends to a peer, and receives, match in the order in which their futures were first polled.
///
/// Those futures borrow their data, and not the peer. So `world.peer(rank)?.send(…)` works inside `join!` and `map`. A
/// future is no handle, though: once all handles on its communicator have been dropped, it may fail with
/// [`Error::Closed`].
///
/// | To | Use |
/// | --- | --- |
/// | send and receive | [`send`](Self::send), [`try_send`](Self::try_send), [`recv`](Self::recv), [`recv_vec`](Self::recv_vec), [`sendrecv`](Self::sendrecv), [`requests`](Self::requests) |
/// | hand over a buffer | [`send_owned`](Self::send_owned), [`recv_owned`](Self::recv_owned) |
/// | look first | [`probe`](Self::probe), [`claim`](Self::claim) |
/// | use streams | [`messages`](Self::messages), [`sink`](Self::sink), [`byte_stream`](Self::byte_stream) |
/// | put and get | [`expose`](Self::expose), [`expose_mut`](Self::expose_mut), [`region`](Self::region) |
/// | end a connection | [`close`](Self::close), [`closed`](Self::closed) |
/// | see what goes on | [`route`](Self::route), [`stats`](Self::stats), [`hang_report`](Self::hang_report) |
///
/// The examples here show both ends at once: `a` is rank 0's handle on rank 1, and `b` is rank 1's on rank 0.
#[derive(Clone)]
pub struct Peer {
    pub(crate) channel: Channel,
    /// The communicator of a rank, which its handles keep alive. A connection has none.
    pub(super) comm: Option<Arc<CommState>>,
}

impl Peer {
    /// The peer's rank in the communicator that it came from, which is the [source](Status::source) of its messages.
    ///
    /// A connection has a number instead. A listener counts its clients from 1, and reuses no number
    /// until 2³² more clients have connected. To a client, its listener is 0.
    pub fn rank(&self) -> usize {
        self.channel.rank as usize
    }

    /// The peer's rank in the whole job, by which errors name it.
    pub fn world_rank(&self) -> usize {
        if self.comm.is_some() { self.channel.peer.index() } else { self.rank() }
    }

    /// Sends `data` with `tag`.
    ///
    /// A short message completes once it has left this rank, and a long one once it has been received. A short one also
    /// waits to be received if the peer is at its [limit](Config::unexpected_bytes) of unexpected bytes. So two ranks
    /// that both send before they receive may wait for ever: use [`sendrecv`](Self::sendrecv), `join!` or a [request
    /// set](Communicator::requests).
    ///
    /// Between ranks it goes on after its first poll, whether or not it is polled again. If the future is forgotten, the
    /// receiver gets whatever bytes are then at the address of `data`.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// # let ranks = telpher::in_process(2)?;
    /// # let (a, b) = (ranks[0].peer(1)?, ranks[1].peer(0)?);
    /// a.send(7, &[1.5, 2.5]).await?;
    ///
    /// let mut values = [0.0; 4];
    /// let status = b.recv(7, &mut values).await?;
    /// assert_eq!(values[..status.count::<f64>()], [1.5, 2.5]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// [`Error::PeerLost`] or [`Error::PeerClosed`] if the peer has gone, and [`Error::Closed`] if
    /// this side has closed. That holds for every operation.
    ///
    /// # Cancel safety
    /// If the future is dropped, the message arrives whole or not at all.
    #[inline]
    pub fn send<'a>(&self, tag: u64, data: impl Into<View<'a>>) -> SendFuture<'a> {
        SendFuture(self.channel.send(tag, data.into()))
    }

    /// Sends `data` if that needs no waiting. It needs no runtime, so a destructor can call it.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// # let ranks = telpher::in_process(1)?;
    /// # let peer = ranks[0].peer(0)?;
    /// peer.try_send(0, "short")?;
    /// assert!(matches!(peer.try_send(0, &vec![0u8; 1 << 20]), Err(telpher::Error::WouldBlock)));
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// [`Error::WouldBlock`] if the message is above the [eager limit](Config::eager_limit), the peer is at its
    /// [limits](Config::unexpected_bytes), earlier sends are still queued, or the link is full or has yet to be made.
    /// Otherwise as [`send`](Self::send).
    #[inline]
    pub fn try_send<'a>(&self, tag: u64, data: impl Into<View<'a>>) -> Result<()> {
        self.channel.try_send(tag, &data.into())
    }

    /// Sends `data`, and completes only once a receive has matched it, however short it is.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// # let ranks = telpher::in_process(2)?;
    /// # let (a, b) = (ranks[0].peer(1)?, ranks[1].peer(0)?);
    /// let mut token = [0u8];
    /// tokio::try_join!(a.send_sync(0, &[1u8]), b.recv(0, &mut token))?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As [`send`](Self::send).
    ///
    /// # Cancel safety
    /// If the future is dropped, the message arrives whole or not at all.
    pub fn send_sync<'a, D: Into<View<'a>>>(
        &self,
        tag: u64,
        data: D,
    ) -> impl Future<Output = Result<()>> + Send + use<'a, D> {
        let mut send = self.channel.send(tag, data.into());
        send.operation.desc.synchronous = true;
        send
    }

    /// Copies `data` and completes without waiting for the peer, however long it is.
    ///
    /// Copies that have not been delivered count against [`Config::buffered_bytes`]. A message that does not fit waits
    /// as an ordinary send does. [`Communicator::close`] delivers the remaining copies, and reports any that were lost.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// # let ranks = telpher::in_process(2)?;
    /// # let (a, b) = (ranks[0].peer(1)?, ranks[1].peer(0)?);
    /// let values = vec![3u32; 1 << 20];
    /// a.send_buffered(0, &values).await?;
    /// assert_eq!(b.recv_vec::<u32>(0).await?.0, values);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As [`send`](Self::send).
    ///
    /// # Cancel safety
    /// If the future is dropped, the message arrives whole or not at all.
    pub fn send_buffered<'a, D: Into<View<'a>>>(
        &self,
        tag: u64,
        data: D,
    ) -> impl Future<Output = Result<()>> + Send + use<'a, D> {
        self.channel.send_buffered(tag, data.into()).into_future()
    }

    /// Sends a `Vec`, a [`Buffer`] or [`Bytes`](bytes::Bytes), and gives it back with the result.
    ///
    /// After its first poll the transfer goes on without being polled, and the receiver may read the buffer directly.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// # let ranks = telpher::in_process(2)?;
    /// # let (a, b) = (ranks[0].peer(1)?, ranks[1].peer(0)?);
    /// let ((sent, _ones), (received, values)) =
    ///     tokio::join!(a.send_owned(0, vec![1u64; 10_000]), b.recv_owned(0, vec![0u64; 10_000]));
    /// sent?;
    /// assert_eq!(values[received?.count::<u64>() - 1], 1);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As [`send`](Self::send).
    ///
    /// # Cancel safety
    /// If the future is dropped, the message arrives whole or not at all. The buffer is freed once
    /// the receiver has let go of it.
    pub fn send_owned<B: OwnedBuffer>(
        &self,
        tag: u64,
        buffer: B,
    ) -> impl Future<Output = (Result<()>, B)> + Send + use<B> {
        let send = self.channel.send_owned(tag, Owned::new(buffer));
        send.map(|(result, buffer)| (result, buffer.restore()))
    }

    /// Sends what `packer` produces, a segment at a time, as the receiver asks for it.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// # let ranks = telpher::in_process(2)?;
    /// # let (a, b) = (ranks[0].peer(1)?, ranks[1].peer(0)?);
    /// use telpher::datatype::StreamPacker;
    ///
    /// let chunks = futures::stream::iter(["made ", "on the fly"].map(Ok));
    /// let send = a.send_packed(0, StreamPacker::new(15, chunks));
    /// let (_, (text, _)) = tokio::try_join!(send, b.recv_vec::<u8>(0))?;
    /// assert_eq!(text, b"made on the fly");
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As [`send`](Self::send); [`Error::Packer`] if the packer fails; and [`Error::CannotReplay`] if
    /// the receive is dropped midway and the packer cannot start again. The message does not arrive.
    ///
    /// # Cancel safety
    /// If the future is dropped, the message arrives whole or not at all.
    pub fn send_packed<P: Pack>(
        &self,
        tag: u64,
        packer: P,
    ) -> impl Future<Output = Result<()>> + use<P> {
        let channel = self.channel.clone();
        async move { channel.send_packed(tag, packer).await }
    }

    /// Receives the peer's next message that carries `tag`, which is a `u64`, a [`TagMask`](crate::TagMask) or
    /// [`Any`](crate::Any).
    ///
    /// A shorter message fills the start of `into`. See [`send`](Self::send) for an example.
    ///
    /// # Errors
    /// [`Error::Truncated`] if the message is longer than `into`, and [`Error::TypeMismatch`] if it
    /// holds other elements, or ends inside one of the values of `into`. [`Error::PeerLost`] or
    /// [`Error::PeerClosed`] if the peer has gone and has left no such message.
    ///
    /// # Cancel safety
    /// Dropping the future loses no message: a later receive gets it. `into` may be partly written.
    #[inline]
    pub fn recv<'a>(&self, tag: impl TagPattern, into: impl Into<ViewMut<'a>>) -> RecvFuture<'a> {
        RecvFuture(self.channel.future(RecvOp::new(self.mailbox(tag).pattern, into.into())))
    }

    /// Receives a message of any length into a new vector. `T` may be a struct with padding.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// # let ranks = telpher::in_process(2)?;
    /// # let (a, b) = (ranks[0].peer(1)?, ranks[1].peer(0)?);
    /// a.send(0, &[1i32, 2, 3]).await?;
    /// let (values, _) = b.recv_vec::<i32>(0).await?;
    /// assert_eq!(values, [1, 2, 3]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As [`recv`](Self::recv), with [`Error::TooLong`] above [`Config::recv_vec_limit`].
    ///
    /// # Cancel safety
    /// Dropping the future loses no message.
    #[inline]
    pub fn recv_vec<T: Receivable>(&self, tag: impl TagPattern) -> RecvVec<T> {
        RecvVec(RecvVecState::new(&self.channel, tag.tags()))
    }

    /// Receives into a `Vec` or a [`Buffer`], and gives it back, at the same length, with the result.
    ///
    /// After its first poll the message is brought in without being polled. See
    /// [`send_owned`](Self::send_owned) for an example.
    ///
    /// # Errors
    /// As [`recv`](Self::recv).
    ///
    /// # Cancel safety
    /// Dropping the future loses no message. The buffer is freed once no device is writing to it.
    pub fn recv_owned<B: OwnedBufferMut, P: TagPattern>(
        &self,
        tag: P,
        buffer: B,
    ) -> impl Future<Output = (Result<Status>, B)> + Send + use<B, P> {
        let receive = RecvOwned::new(self.mailbox(tag).pattern, Owned::new(buffer));
        self.channel.future(receive).map(|(result, buffer)| (result, buffer.restore()))
    }

    /// Sends `data` to the peer and receives from it at the same time.
    ///
    /// To send to one peer and receive from another, `try_join!` the two futures.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// # let ranks = telpher::in_process(2)?;
    /// # let (a, b) = (ranks[0].peer(1)?, ranks[1].peer(0)?);
    /// let (mut from_a, mut from_b) = ([0u8], [0u8]);
    /// tokio::try_join!(a.sendrecv(0, &[1u8], 0, &mut from_b), b.sendrecv(0, &[2u8], 0, &mut from_a))?;
    /// assert_eq!((from_a, from_b), ([1], [2]));
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As [`send`](Self::send) and [`recv`](Self::recv).
    ///
    /// # Cancel safety
    /// Dropping the future loses no message: a message that it had received goes back to the queue. The sent message
    /// arrives whole or not at all, so a retry may send it twice.
    #[inline]
    pub fn sendrecv<'a, D: Into<View<'a>>, P: TagPattern, I: Into<ViewMut<'a>>>(
        &self,
        send_tag: u64,
        data: D,
        recv_tag: P,
        into: I,
    ) -> impl Future<Output = Result<Status>> + Send + use<'a, D, P, I> {
        self.channel.sendrecv((send_tag, data.into()), (recv_tag.tags(), into.into()))
    }

    /// Waits until the peer has sent a message with `tag` that no receive has matched, and describes it.
    ///
    /// Another task may receive that message next. To be sure of getting it, [`claim`](Self::claim) it.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// # let ranks = telpher::in_process(2)?;
    /// # let (a, b) = (ranks[0].peer(1)?, ranks[1].peer(0)?);
    /// a.send(9, &[0u16; 5]).await?;
    /// assert_eq!(b.probe(9).await?.count::<u16>(), 5);
    /// assert!(b.try_probe(9)?.is_some());
    /// assert!(b.try_probe(10)?.is_none());
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// [`Error::PeerLost`] or [`Error::PeerClosed`] if the peer has gone and has left no such message.
    ///
    /// # Cancel safety
    /// It changes nothing.
    pub fn probe<P: TagPattern>(
        &self,
        tag: P,
    ) -> impl Future<Output = Result<Status>> + Send + use<P> {
        self.channel.future(ProbeOp::new(self.mailbox(tag).pattern, false))
    }

    /// As [`probe`](Self::probe), but returns `None` rather than wait.
    ///
    /// One call does a bounded amount of work. Behind many other messages, one that has arrived may take several to find.
    ///
    /// # Errors
    /// As [`probe`](Self::probe).
    pub fn try_probe(&self, tag: impl TagPattern) -> Result<Option<Status>> {
        self.mailbox(tag).try_probe()
    }

    /// Waits for a message as a receive does, and sets it aside for the holder of the [`Claim`].
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// # let ranks = telpher::in_process(2)?;
    /// # let (a, b) = (ranks[0].peer(1)?, ranks[1].peer(0)?);
    /// a.send(0, &[1.0f32; 3]).await?;
    /// let claim = b.claim(0).await?;
    /// let mut values = vec![0.0f32; claim.status().count::<f32>()];
    /// claim.recv(&mut values).await?;
    /// assert_eq!(values, [1.0; 3]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As [`probe`](Self::probe).
    ///
    /// # Cancel safety
    /// Dropping the future, or the claim, loses no message.
    pub fn claim<P: TagPattern>(
        &self,
        tag: P,
    ) -> impl Future<Output = Result<Claim>> + Send + use<P> {
        let (channel, tags) = (self.channel.clone(), tag.tags());
        async move { ClaimedMessage::claim(channel.mailbox(tags)).await.map(Claim) }
    }

    /// An empty set of sends and receives that run together, with this peer and the others of its
    /// communicator or listener. See [`Requests`].
    pub fn requests(&self) -> Requests<'_> {
        let rank = self.comm.as_ref().map_or(0, |comm| comm.rank);
        Requests(RequestSet::new(&self.channel.shared, self.channel.context, rank))
    }

    #[inline]
    pub(super) fn mailbox(&self, tag: impl TagPattern) -> Mailbox<'_> {
        self.channel.mailbox(tag.tags())
    }
}

impl Drop for Peer {
    #[inline]
    fn drop(&mut self) {
        self.channel.shared.endpoint.note_drop();
    }
}

impl fmt::Debug for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut peer = f.debug_struct("Peer");
        peer.field("rank", &self.rank());
        self.address().map(|address| peer.field("address", &address));
        peer.field("transport", &self.transport()).finish()
    }
}
