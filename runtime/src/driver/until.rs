//! Waiting for a link to reach some state.

use super::{Endpoint, OpFuture, Operation, SlowPath};
use crate::peer::PeerId;
use crate::protocol::{Core, Recipient, WaiterId};

pub(crate) struct Until<F> {
    peer: PeerId,
    check: F,
    waiter: Option<WaiterId>,
}

impl Endpoint {
    /// Waits until `check` gives something. It runs at once, and again whenever the link to `peer`
    /// [changes](crate::protocol::Waiters::watch). `check` must start to connect if nothing else has.
    pub fn until<T, F>(&self, peer: PeerId, check: F) -> OpFuture<'_, Until<F>>
    where
        F: FnMut(&mut Core) -> Option<T>,
    {
        OpFuture::new(self, Until { peer, check, waiter: None })
    }
}

impl<F> Recipient for Until<F> {}

impl<T, F: FnMut(&mut Core) -> Option<T>> SlowPath for Until<F> {}

impl<T, F: FnMut(&mut Core) -> Option<T>> Operation for Until<F> {
    type Output = T;

    fn post(&mut self, _core: &mut Core, _waiter: WaiterId) {}

    fn step(&mut self, core: &mut Core) -> Option<T> {
        let output = (self.check)(core);
        if output.is_some() {
            self.cancel(core);
        } else if self.waiter.is_none() {
            self.waiter = core.waiters().current();
            self.waiter.inspect(|&waiter| core.waiters().watch(self.peer, waiter));
        }
        output
    }

    fn cancel(&mut self, core: &mut Core) {
        self.waiter.take().inspect(|&waiter| core.waiters().unwatch(self.peer, waiter));
    }
}
