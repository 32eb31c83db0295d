//! The checks of two-sided operations.

use std::ops::Deref;

use anyhow::{Context, Result, bail, ensure};
use futures::{TryFutureExt, stream};
use telpher::datatype::{Datatype, Order, StreamPacker};
use telpher::{Any, Error, OwnedBufferMut, Status};
use tokio::try_join;

use super::Checker;
use super::payload::{GUARD, UNTOUCHED, blank, verify, verify_guarded, verify_untouched};

impl Checker {
    pub async fn send(&self) -> Result<()> {
        self.with_plain_send(self.plain_recv()).await
    }

    pub async fn synchronous(&self) -> Result<()> {
        self.with_plain_recv(self.to.send_sync(self.tag, &self.outgoing())).await
    }

    pub async fn buffered(&self) -> Result<()> {
        // The data is freed as soon as the send completes.
        self.with_plain_recv(async { self.to.send_buffered(self.tag, &self.outgoing()).await })
            .await
    }

    pub async fn sendrecv(&self) -> Result<()> {
        // A sendrecv needs mutual partners, so pair the ranks whose sum is `distance`, modulo the size.
        let (me, ranks) = (self.world.rank(), self.world.size());
        let distance = self.to.rank() + ranks - me;
        let partner = self.world.peer((distance + ranks - me) % ranks)?;
        let mut buffer = blank(self.len);
        partner.sendrecv(self.tag, &self.outgoing(), self.tag, &mut buffer[GUARD..]).await?;
        verify_guarded(&buffer, &self.data_of(partner.rank()))
            .with_context(|| format!("its partner being rank {}", partner.rank()))
    }

    pub async fn recv_vec(&self) -> Result<()> {
        self.with_plain_send(async {
            let (data, status) = self.from.recv_vec::<u8>(self.tag).await?;
            self.verify_status(&status)?;
            verify(&data, &self.incoming())
        })
        .await
    }

    pub async fn wildcards(&self) -> Result<()> {
        let any_source = self.received_by(async |into| self.world.recv(self.tag, into).await);
        self.with_plain_send(any_source).await?;
        self.with_plain_send(self.received_by(async |into| self.from.recv(Any, into).await)).await
    }

    pub async fn short(&self) -> Result<()> {
        if let Some(room) = self.len.checked_sub(1) {
            self.with_plain_send(async {
                let mut buffer = blank(room);
                match self.from.recv(self.tag, &mut buffer[GUARD..][..room]).await {
                    Err(Error::Truncated { message, .. }) if message.len() == self.len => {}
                    Err(error) => return Err(error.into()),
                    Ok(_) => bail!("a buffer of {room} bytes took the message"),
                }
                verify_untouched(buffer[..GUARD].iter().chain(&buffer[GUARD + room..]))
            })
            .await?;
        }
        // The truncation must not affect the next message.
        self.send().await
    }

    pub async fn probe(&self) -> Result<()> {
        self.with_plain_send(async {
            self.verify_status(&self.from.probe(self.tag).await?)?;
            let again = self.from.try_probe(self.tag)?;
            self.verify_status(&again.context("a probe took the message")?)?;
            self.plain_recv().await
        })
        .await
    }

    pub async fn claim(&self) -> Result<()> {
        self.with_plain_send(async {
            let claim = self.from.claim(self.tag).await?;
            self.verify_status(&claim.status())?;
            ensure!(self.from.try_probe(self.tag)?.is_none(), "a claimed message can be seen");
            self.received_by(async |into| claim.recv(into).await).await
        })
        .await
    }

    /// Long and short messages with one tag, so that only the matching order puts each in the right buffer.
    pub async fn requests(&self) -> Result<()> {
        let (data, mut buffer) = (self.outgoing(), blank(self.len));
        let (mut unsent, mut unfilled) = (&data[..], &mut buffer[GUARD..]);
        let mut set = self.world.requests();
        for wanted in [self.len / 2, 1, 0, self.len / 4, 8, self.len] {
            let len = wanted.min(unsent.len());
            set.recv(&self.from, self.tag, unfilled.split_off_mut(..len).unwrap_or_default());
            set.send(&self.to, self.tag, unsent.split_off(..len).unwrap_or_default());
        }
        set.await?;
        verify_guarded(&buffer, &self.incoming())
    }

    pub async fn owned_vec(&self) -> Result<()> {
        self.owned(self.outgoing(), vec![0; self.len]).await
    }

    pub async fn pool_buffer(&self) -> Result<()> {
        let mut data = self.world.buffer::<u8>(self.len)?;
        data.copy_from_slice(&self.outgoing());
        self.owned(data, self.world.buffer(self.len)?).await
    }

    async fn owned<B: OwnedBufferMut + Deref<Target = [u8]>>(&self, data: B, buf: B) -> Result<()> {
        let ((sent, data), (status, received)) =
            tokio::join!(self.to.send_owned(self.tag, data), self.from.recv_owned(self.tag, buf));
        self.verify_status(&sent.and(status)?)?;
        verify(&received, &self.incoming())?;
        verify(&data, &self.outgoing()).context("in the buffer that the send gave back")
    }

    pub async fn packer(&self) -> Result<()> {
        let data = self.outgoing();
        let chunks = stream::unfold(data.chunks(self.len / 3 + 1), async |mut chunks| {
            tokio::task::yield_now().await;
            Some((Ok(chunks.next()?), chunks))
        });
        let packer = StreamPacker::new(self.len, chunks);
        self.with_plain_recv(self.to.send_packed(self.tag, packer)).await
    }

    /// Sends every other byte of one array into the middle column of another.
    pub async fn datatypes(&self) -> Result<()> {
        let byte = Datatype::of::<u8>();
        let every_other = byte.vector(self.len, 1, 2)?;
        let column = byte.subarray(&[self.len + 1, 3], &[self.len, 1], &[1, 1], Order::C)?;
        let spread: Vec<_> = self.outgoing().into_iter().map(|byte| [byte, !byte]).collect();
        let mut buffer = blank(3 * self.len);
        let ((), status) = try_join!(
            self.to.send(self.tag, every_other.view(spread.as_flattened())?),
            self.from.recv(self.tag, column.view_mut(&mut buffer)?),
        )?;
        self.verify_status(&status)?;
        let rows = buffer[3..].as_chunks_mut::<3>().0.iter_mut().take(self.len);
        let received: Vec<_> = rows.map(|row| std::mem::replace(&mut row[1], UNTOUCHED)).collect();
        verify(&received, &self.incoming())?;
        verify_untouched(buffer.iter())
    }

    async fn with_plain_send(&self, receive: impl Future<Output = Result<()>>) -> Result<()> {
        let data = self.outgoing();
        try_join!(self.to.send(self.tag, &data).err_into(), receive).map(drop)
    }

    async fn with_plain_recv(&self, send: impl Future<Output = telpher::Result<()>>) -> Result<()> {
        try_join!(self.plain_recv(), send.err_into()).map(drop)
    }

    async fn plain_recv(&self) -> Result<()> {
        self.received_by(async |into| self.from.recv(self.tag, into).await).await
    }

    /// Checks that `receive` gets the incoming message, and writes nothing beside it.
    async fn received_by(
        &self,
        receive: impl AsyncFnOnce(&mut [u8]) -> telpher::Result<Status>,
    ) -> Result<()> {
        let mut buffer = blank(self.len);
        self.verify_status(&receive(&mut buffer[GUARD..]).await?)?;
        verify_guarded(&buffer, &self.incoming())
    }

    fn verify_status(&self, status: &Status) -> Result<()> {
        let got = (status.source(), status.tag(), status.len());
        let expected = (self.from.rank(), self.tag, self.len);
        ensure!(got == expected, "the source, tag and length are {got:?}, not {expected:?}");
        Ok(())
    }
}
