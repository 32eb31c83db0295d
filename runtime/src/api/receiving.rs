//! The operations behind receives and probes.

use std::io;

use telpher_datatype::{Plain, Signature, ViewMut, bytes_of_mut, fits, zeroed_vec};

use crate::driver::{Endpoint, Operation, may_go_on, outline_operations};
use crate::memory::Owned;
use crate::protocol::{
    AnyDestination, Appetite, Core, Destination, Envelope, OpId, Pattern, Receipt, ReceiveKind,
    Recipient, WaiterId, check_fit,
};
use crate::{Error, Result, Status};

/// What a wait of up to half a microsecond counts as against the task's budget, in bytes copied. A loop of
/// receives then yields within 0.7 ms.
const LISTENING: usize = 256;

outline_operations!(Receive<ViewMut<'_>>, Receive<AnyDestination<'_>>, ReceiveOwned, Probe);

/// A receive into memory that stays with the future.
pub(super) struct Receive<D> {
    pub pattern: Pattern,
    pub into: D,
    pub key: OpId,
    /// The result, if it was handed over directly. The core has then forgotten the receive.
    pub received: Option<Status>,
    pub has_listened: bool,
}

impl<D> Receive<D> {
    #[inline]
    pub fn new(pattern: Pattern, into: D) -> Self {
        Self { pattern, into, key: OpId::UNSET, received: None, has_listened: false }
    }
}

impl<D: Destination> Recipient for Receive<D> {
    #[inline(always)]
    fn intercept(&mut self, envelope: Envelope, status: Status, payload: &[u8]) -> bool {
        let is_taken = self.key == OpId::UNSET
            && self.pattern.accepts(envelope)
            && self.into.prepare(&status).is_ok();
        if is_taken {
            self.into.unpack(0, payload);
            self.received = Some(status);
        }
        is_taken
    }

    #[inline]
    fn destination(&mut self, _member: u32) -> Option<&mut dyn Destination> {
        Some(&mut self.into)
    }

    #[inline]
    fn received(&mut self, _member: u32, receipt: Receipt) -> Appetite {
        self.received = Some(receipt.status);
        Appetite::Step
    }
}

impl<D: Destination> Operation for Receive<D> {
    type Output = Result<Status>;

    #[inline(always)]
    fn fast_path(&mut self, endpoint: &Endpoint) -> Option<Result<Status>> {
        let peer = self.pattern.source.filter(|_| may_go_on(LISTENING))?;
        self.has_listened = endpoint.ask((peer, self.pattern.context), self, |_| true);
        // By fields: a copy of the whole, just written, stalls the processor.
        self.received.as_ref().map(|s| Ok(Status::new(s.source(), s.tag(), s.len(), s.signature())))
    }

    #[inline]
    fn listens(&self) -> bool {
        !self.has_listened
    }

    #[inline]
    fn heard(&mut self) -> Option<Result<Status>> {
        self.received.map(Ok)
    }

    #[inline]
    fn post(&mut self, core: &mut Core, waiter: WaiterId) {
        self.key = core.post_receive(self.pattern, ReceiveKind::Receive, None, waiter.into());
    }

    #[inline]
    fn step(&mut self, core: &mut Core) -> Option<Result<Status>> {
        match self.received {
            Some(status) => Some(Ok(status)),
            None => core.step_receive(self.key, &mut self.into),
        }
    }

    fn cancel(&mut self, core: &mut Core) {
        if self.received.is_none() {
            core.cancel_receive(self.key);
        }
    }
}

/// A vector that is made to fit the message.
pub(super) struct Fitted<T> {
    pub values: Vec<T>,
    limit: usize,
}

impl<T> Fitted<T> {
    pub fn new(limit: usize) -> Self {
        Self { values: Vec::new(), limit }
    }
}

impl<T: Plain> Destination for Fitted<T> {
    fn prepare(&mut self, message: &Status) -> Result<()> {
        if message.len() > self.limit {
            return Err(Error::TooLong { message: *message, limit: self.limit });
        }
        check_fit(message, self.limit, Signature::of::<T>, fits::<T>)?;
        self.values = zeroed_vec(message.count::<T>()).ok_or_else(|| {
            Error::system(format!("allocate for {message}"), io::ErrorKind::OutOfMemory)
        })?;
        Ok(())
    }

    fn unpack(&mut self, offset: usize, bytes: &[u8]) {
        bytes_of_mut(&mut self.values)[offset..][..bytes.len()].copy_from_slice(bytes);
    }

    fn as_bytes_mut(&mut self) -> Option<&mut [u8]> {
        Some(bytes_of_mut(&mut self.values))
    }
}

/// A receive whose buffer goes to the core.
pub(super) struct ReceiveOwned {
    pub pattern: Pattern,
    pub buffer: Option<Owned>,
    pub key: OpId,
}

impl Recipient for ReceiveOwned {}

impl Operation for ReceiveOwned {
    type Output = (Result<Status>, Owned);

    fn post(&mut self, core: &mut Core, waiter: WaiterId) {
        self.key = core.post_receive(
            self.pattern,
            ReceiveKind::Receive,
            self.buffer.take(),
            waiter.into(),
        );
    }

    fn step(&mut self, core: &mut Core) -> Option<Self::Output> {
        core.step_owned_receive(self.key)
    }

    fn cancel(&mut self, core: &mut Core) {
        core.cancel_receive(self.key);
    }
}

/// A probe. One that claims is a receive that stops once it has a message.
pub(super) struct Probe {
    pub pattern: Pattern,
    pub claims: bool,
    pub holds_message: bool,
    pub key: OpId,
}

impl Recipient for Probe {}

impl Operation for Probe {
    type Output = Result<Status>;

    fn post(&mut self, core: &mut Core, waiter: WaiterId) {
        let role = if self.claims { ReceiveKind::Receive } else { ReceiveKind::Probe };
        self.key = core.post_receive(self.pattern, role, None, waiter.into());
    }

    fn step(&mut self, core: &mut Core) -> Option<Result<Status>> {
        let result =
            if self.claims { core.step_claim(self.key) } else { core.step_probe(self.key) };
        self.holds_message = self.claims && matches!(result, Some(Ok(_)));
        result
    }

    fn goes_on(&self) -> bool {
        self.holds_message
    }

    fn cancel(&mut self, core: &mut Core) {
        core.cancel_receive(self.key);
    }
}
