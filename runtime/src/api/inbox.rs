//! Receiving, which differs between a peer and a communicator only in the sources that it accepts.

use std::sync::Arc;

use telpher_datatype::{Plain, ViewMut};

use super::Claim;
use super::receiving::{Fitted, Probe, Receive, ReceiveOwned};
use crate::driver::Driven;
use crate::memory::Owned;
use crate::ops::shared::Shared;
use crate::protocol::{AnyDestination, OpId, Pattern};
use crate::{OwnedBufferMut, Result, Status};

#[derive(Clone, Copy)]
pub(super) struct Inbox<'a> {
    pub shared: &'a Arc<Shared>,
    pub pattern: Pattern,
}

impl<'a> Inbox<'a> {
    #[inline]
    pub fn recv(self, into: ViewMut<'a>) -> Driven<'a, Receive<ViewMut<'a>>> {
        Driven::new(&self.shared.endpoint, Receive::new(self.pattern, into))
    }

    pub async fn recv_vec<T: Plain>(self) -> Result<(Vec<T>, Status)> {
        let mut into = Fitted::new(self.shared.recv_vec_limit);
        let receive = Receive::<AnyDestination<'_>>::new(self.pattern, &mut into);
        let status = Driven::new(&self.shared.endpoint, receive).await?;
        Ok((into.values, status))
    }

    pub async fn recv_owned<B: OwnedBufferMut>(self, buffer: B) -> (Result<Status>, B) {
        let buffer = Some(Owned::new(buffer));
        let receive = ReceiveOwned { pattern: self.pattern, buffer, key: OpId::UNSET };
        let (result, buffer) = Driven::new(&self.shared.endpoint, receive).await;
        (result, buffer.restore())
    }

    pub fn probe(self, claims: bool) -> Driven<'a, Probe> {
        let probe = Probe { pattern: self.pattern, claims, holds_message: false, key: OpId::UNSET };
        Driven::new(&self.shared.endpoint, probe)
    }

    pub fn try_probe(self) -> Result<Option<Status>> {
        self.shared.endpoint.look(|core| core.peek(self.pattern).transpose()).transpose()
    }

    pub async fn claim(self) -> Result<Claim> {
        let mut probe = self.probe(true);
        let status = (&mut probe).await?;
        let receive = Receive { key: probe.operation.key, ..Receive::new(self.pattern, ()) };
        Ok(Claim::new(self.shared.clone(), status, receive, probe.suspend()))
    }
}
