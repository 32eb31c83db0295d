//! A future without tokio. It is polled only when it has been woken, so a lost wake-up is a stall.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Wake, Waker};

use telpher_datatype::{Signature, View};

use crate::peer::PeerId;
use crate::protocol::{
    AccessDescriptor, AccessPath, Appetite, Context, Core, Destination, MatchHeader, OpId, Pattern,
    Receipt, Recipient, SendDescriptor, Stage, WaiterId,
};
use crate::{Error, Result, Status};

pub enum Task {
    Send(View<'static>),
    SendOwned,
    Receive(Fitted),
    /// A receive that has been handed its result.
    Received(Status, Vec<u8>),
    ReceiveOwned,
    Access(AccessDescriptor<'static>, AccessPath, View<'static>, Fitted),
    /// A lock, or a flush.
    Wait,
}

/// The message and the bytes of a receive, or the bytes of a get.
pub type Outcome = Result<(Option<Status>, Vec<u8>)>;

pub struct Actor {
    task: Task,
    pub key: OpId,
    waiter: WaiterId,
    woken: Arc<Flag>,
}

struct Flag(AtomicBool);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::Relaxed);
    }
}

#[derive(Default)]
pub struct Fitted(pub Vec<u8>);

impl Destination for Fitted {
    fn prepare(&mut self, message: &Status) -> Result<()> {
        let limit = 4 << 20;
        if message.len() > limit {
            return Err(Error::TooLong { message: *message, limit });
        }
        self.0 = vec![0; message.len()];
        Ok(())
    }

    fn unpack(&mut self, offset: usize, bytes: &[u8]) {
        self.0[offset..][..bytes.len()].copy_from_slice(bytes);
    }

    /// Messages of odd length stand for layouts with gaps.
    fn as_bytes_mut(&mut self) -> Option<&mut [u8]> {
        self.0.len().is_multiple_of(2).then_some(&mut self.0)
    }
}

impl Recipient for Task {
    fn destination(&mut self, _: u32) -> Option<&mut dyn Destination> {
        match self {
            Self::Receive(into) | Self::Access(.., into) => Some(into),
            _ => None,
        }
    }

    fn received(&mut self, _: u32, Receipt { status, .. }: Receipt) -> Appetite {
        let Self::Receive(into) = self else { unreachable!("only a receive gets a message") };
        *self = Self::Received(status, std::mem::take(&mut into.0));
        Appetite::Step
    }
}

pub fn parcel(to: usize, tag: u64, len: usize) -> SendDescriptor {
    let label =
        MatchHeader { context: Context::WORLD, tag, signature: Signature::of::<u8>(), total: 0 };
    SendDescriptor { peer: PeerId(to as u32), label, len, synchronous: false, replayable: true }
}

pub fn pattern(source: Option<usize>) -> Pattern {
    Pattern { context: Context::WORLD, source: source.map(|rank| PeerId(rank as u32)), tag: None }
}

/// Runs `action` as one turn with the core.
pub fn turn<R>(core: &mut Core, action: impl FnOnce(&mut Core) -> R) -> R {
    core.refuel();
    let result = action(core);
    core.work();
    core.waiters.leave();
    while core.has_effects() {
        let effects = core.take_effects();
        effects.wakers.into_iter().for_each(Waker::wake);
        effects.garbage.into_iter().for_each(|garbage| garbage.free());
    }
    result
}

impl Actor {
    pub fn post(
        core: &mut Core,
        task: Task,
        post: impl FnOnce(&mut Core, WaiterId) -> OpId,
    ) -> Self {
        let waiter = core.waiters.add();
        let key = turn(core, |core| post(core, waiter));
        Self { task, key, waiter, woken: Arc::new(Flag(AtomicBool::new(true))) }
    }

    pub fn is_woken(&self) -> bool {
        self.woken.0.load(Ordering::Relaxed)
    }

    /// Steps, and takes events up to `looks` times. The actor is finished once this gives a result.
    pub fn poll(&mut self, core: &mut Core, looks: usize) -> Option<Outcome> {
        turn(core, |core| {
            core.waiters.enter(self.waiter);
            for look in 0.. {
                core.waiters.take_stirred();
                if let Some(outcome) = self.step(core) {
                    core.waiters.remove(self.waiter);
                    return Some(outcome);
                }
                core.work();
                if core.is_turn_over() || core.waiters.is_stirred() {
                    break;
                }
                if look == looks || !core.drain(&mut self.task) {
                    self.woken.0.store(false, Ordering::Relaxed);
                    core.waiters.park(self.waiter, self.woken.clone().into());
                    break;
                }
            }
            None
        })
    }

    fn step(&mut self, core: &mut Core) -> Option<Outcome> {
        let nothing = |()| (None, Vec::new());
        Some(match &mut self.task {
            Task::Send(data) => core.step_send(self.key, data)?.map(nothing),
            Task::SendOwned => core.step_owned_send(self.key)?.0.map(nothing),
            Task::Access(span, way, from, into) => {
                let Stage::Done(result) = core.step_access(self.key, span, *way, from, into) else {
                    return None;
                };
                result.map(|()| (None, std::mem::take(&mut into.0)))
            }
            Task::Wait => core.step_wait(self.key)?.map(nothing),
            Task::Receive(into) => {
                core.step_receive(self.key, into)?.map(|s| (Some(s), std::mem::take(&mut into.0)))
            }
            Task::Received(status, bytes) => Ok((Some(*status), std::mem::take(bytes))),
            Task::ReceiveOwned => {
                let (result, buffer) = core.step_owned_receive(self.key)?;
                result.map(|status| (Some(status), buffer.bytes()[..status.len()].to_vec()))
            }
        })
    }

    pub fn cancel(self, core: &mut Core) {
        turn(core, |core| {
            core.waiters.enter(self.waiter);
            match self.task {
                Task::Send(_) | Task::SendOwned => core.cancel_send(self.key),
                Task::Receive(_) | Task::ReceiveOwned => core.cancel_receive(self.key),
                Task::Access(span, way, ..) => core.cancel_access(self.key, &span, way),
                Task::Wait => drop(core.remove_access(self.key)),
                Task::Received(..) => unreachable!("the poll that got the result returned it"),
            }
            core.waiters.remove(self.waiter);
        });
    }
}
