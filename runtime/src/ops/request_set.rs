//! Many sends and receives under one future. Each is posted when it is added, and all share one waiter in the core.

use std::collections::VecDeque;
use std::num::NonZero;
use std::ops::ControlFlow;
use std::task::{Context, Poll, ready};
use std::{mem, ptr};

use slab::Slab;
use telpher_datatype::{Signature, View, ViewMut};

use super::{Channel, Shared};
use crate::driver::{OpFuture, Operation, outline_operations};
use crate::protocol::{
    ContextId, Core, Destination, OpId, Pattern, Receipt, ReceiveKind, Recipient, Waiter, WaiterId,
};
use crate::{Error, Result, Status};

/// The state behind [`Requests`](crate::Requests). A member's *index* counts the members added before it, and its
/// *number* is its slot, by which the core knows it.
pub(crate) struct RequestSet<'a> {
    shared: &'a Shared,
    /// This side's rank in its context.
    rank: usize,
    future: OpFuture<'a, SetOp<'a>>,
    added: usize,
}

/// A set's allocations, which the next set reuses.
#[derive(Default)]
pub(crate) struct RequestSlots<'a> {
    /// Indexed by number. A `Slab` of members could not be reused with another lifetime.
    members: Vec<Option<SetMember<'a>>>,
    numbers: Slab<()>,
    /// The completions that have not been reported. Errors are large and rare, so they have a queue of their own.
    successes: VecDeque<Succeeded>,
    failures: VecDeque<Failed>,
}

struct Succeeded {
    index: usize,
    status: Status,
    /// The number of a receive, which keeps its slot so that its message can be put back.
    receive: Option<u32>,
}

struct Failed {
    index: usize,
    error: Error,
    /// How many members had succeeded before this one failed.
    successes: usize,
}

struct SetMember<'a> {
    index: usize,
    id: OpId,
    /// The arrival order of a receive's message, once the receive has completed.
    order: Option<NonZero<u64>>,
    data: MemberData<'a>,
}

enum MemberData<'a> {
    Send(View<'a>, Status),
    Receive(ViewMut<'a>),
}

struct SetOp<'a> {
    /// The context in which this side receives.
    context: ContextId,
    waiter: WaiterId,
    slots: RequestSlots<'a>,
    /// How many members have not completed.
    pending: usize,
    /// How many successes have been reported.
    reported: usize,
    /// Whether the caller waits for all members, and not for the next.
    wants_all: bool,
}

impl<'a> RequestSet<'a> {
    pub fn new(shared: &'a Shared, context: ContextId, rank: usize) -> Self {
        let Shared { endpoint, spare_request_slots, .. } = shared;
        let waiter = endpoint.with(|core| core.waiters().add_set());
        let slots = spare_request_slots.take().recycle();
        let members = SetOp { context, waiter, slots, pending: 0, reported: 0, wants_all: false };
        Self { shared, rank, future: OpFuture::resume(endpoint, members, waiter), added: 0 }
    }

    #[inline]
    pub fn send(&mut self, to: &Channel, tag: u64, data: impl Into<View<'a>>) -> usize {
        let (view, index) = (data.into(), self.next_index());
        let desc = to.descriptor(tag, view.signature(), view.len());
        if let Some(bytes) = view.as_bytes().filter(|_| self.has(to))
            && self.shared.endpoint.with(
                #[inline(always)]
                move |core| core.try_send(&desc, &bytes),
            )
        {
            let status = Status::new(self.rank, tag, desc.len, desc.header.signature);
            self.future.operation.succeed(index, status, None);
        } else {
            self.post_send(index, to, tag, view);
        }
        index
    }

    #[inline(never)]
    fn post_send(&mut self, index: usize, to: &Channel, tag: u64, view: View<'a>) {
        let desc = to.descriptor(tag, view.signature(), view.len());
        let status = Status::new(self.rank, tag, desc.len, desc.header.signature);
        let (is_ours, members) = (self.has(to), &mut self.future.operation);
        if !is_ours {
            return members.fail(index, Error::ForeignPeer);
        }
        self.shared.endpoint.with(|core| {
            if core.try_send(&desc, &view) {
                return members.succeed(index, status, None);
            }
            let waiter = members.next_waiter();
            let id = core.post_send(desc, &view, waiter);
            members.insert(|| SetMember {
                index,
                id,
                order: None,
                data: MemberData::Send(view, status),
            });
        });
    }

    #[inline]
    pub fn recv(
        &mut self,
        from: &Channel,
        tag: Option<u64>,
        into: impl Into<ViewMut<'a>>,
    ) -> usize {
        if self.has(from) {
            return self.post_recv(from.mailbox(tag).pattern, into);
        }
        let index = self.next_index();
        self.future.operation.fail(index, Error::ForeignPeer);
        index
    }

    pub fn recv_any(&mut self, tag: Option<u64>, into: impl Into<ViewMut<'a>>) -> usize {
        self.post_recv(Pattern { context: self.future.operation.context, source: None, tag }, into)
    }

    /// The number of members that have not been reported.
    pub fn len(&self) -> usize {
        let SetOp { slots, pending, .. } = &self.future.operation;
        pending + slots.successes.len() + slots.failures.len()
    }

    /// Waits for all members, or for the first failure.
    #[inline]
    pub fn poll_all(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        ready!(self.poll_until(cx, true));
        let SetOp { slots, reported, .. } = &mut self.future.operation;
        if let Some(failure) = slots.failures.pop_front() {
            return Poll::Ready(Err(failure.error));
        }
        *reported += slots.successes.len();
        slots.clear();
        Poll::Ready(Ok(()))
    }

    /// Waits for the next completion, and returns its index and result.
    #[inline]
    pub fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Option<(usize, Result<Status>)>> {
        ready!(self.poll_until(cx, false));
        Poll::Ready(self.future.operation.report())
    }

    #[inline(always)]
    fn has(&self, channel: &Channel) -> bool {
        ptr::eq(self.shared, &*channel.shared) && self.future.operation.context == channel.context
    }

    /// The view is built last, and directly in its slot. Moving a view that has just been written stalls the processor
    /// for longer than the rest of this function takes.
    #[inline(always)]
    fn post_recv(&mut self, pattern: Pattern, into: impl Into<ViewMut<'a>>) -> usize {
        let (index, members) = (self.next_index(), &mut self.future.operation);
        let waiter = members.next_waiter();
        let member = members.insert(|| SetMember {
            index,
            id: OpId::UNSET,
            order: None,
            data: MemberData::Receive(into.into()),
        });
        self.shared.endpoint.with(
            #[inline(always)]
            move |core| member.id = core.post_receive(pattern, ReceiveKind::Receive, waiter),
        );
        index
    }

    #[inline(always)]
    fn next_index(&mut self) -> usize {
        self.added += 1;
        self.added - 1
    }

    fn poll_until(&mut self, cx: &mut Context<'_>, wants_all: bool) -> Poll<()> {
        self.future.operation.wants_all = wants_all;
        if self.future.operation.is_satisfied() {
            Poll::Ready(())
        } else {
            self.future.poll_output(cx)
        }
    }
}

impl Drop for RequestSet<'_> {
    fn drop(&mut self) {
        self.future.cancel();
        let slots = mem::take(&mut self.future.operation.slots);
        if slots.members.capacity().max(slots.successes.capacity()) <= RequestSlots::KEPT {
            self.shared.spare_request_slots.give(slots.recycle());
        }
    }
}

impl RequestSlots<'_> {
    /// Slots for more members than this are not reused. These take about 16 MiB, which takes as long to fault in again
    /// as their messages take to arrive.
    const KEPT: usize = 1 << 17;

    #[inline]
    fn clear(&mut self) {
        self.members.clear();
        self.numbers.clear();
        self.successes.clear();
        self.failures.clear();
    }

    /// Empties the slots, for borrows of another lifetime. Collecting a vector in place keeps its allocation.
    fn recycle<'b>(mut self) -> RequestSlots<'b> {
        self.clear();
        let Self { members, numbers, successes, failures } = self;
        let members = members.into_iter().map(|_| None).collect();
        RequestSlots { members, numbers, successes, failures }
    }
}

impl<'a> SetOp<'a> {
    #[inline(always)]
    fn next_waiter(&self) -> Waiter {
        Waiter { id: self.waiter, index: self.slots.numbers.vacant_key() as u32 }
    }

    /// If `make` panics, there is no new member.
    #[inline(always)]
    fn insert(&mut self, make: impl FnOnce() -> SetMember<'a>) -> &mut SetMember<'a> {
        let RequestSlots { members, numbers, .. } = &mut self.slots;
        let number = numbers.vacant_key();
        if number == members.len() {
            members.resize_with(number + 1, || None);
        }
        let member = members[number].get_or_insert_with(make);
        numbers.insert(());
        self.pending += 1;
        member
    }

    #[inline]
    fn remove(&mut self, number: u32) {
        self.slots.members[number as usize] = None;
        self.slots.numbers.remove(number as usize);
    }

    #[inline(always)]
    fn succeed(&mut self, index: usize, status: Status, receive: Option<u32>) {
        // Written in place: copying a value that has just been written stalls the processor.
        *self.slots.successes.push_back_mut(Succeeded::BLANK) =
            Succeeded { index, status, receive };
    }

    #[inline(always)]
    fn complete_receive(&mut self, number: u32, Receipt { status, order }: Receipt) {
        let member = self.slots.members[number as usize].as_mut().expect("the slot is in use");
        member.order = NonZero::new(order);
        let index = member.index;
        self.pending -= 1;
        self.succeed(index, status, Some(number));
    }

    fn fail(&mut self, index: usize, error: Error) {
        let successes = self.reported + self.slots.successes.len();
        self.slots.failures.push_back(Failed { index, error, successes });
    }

    /// The oldest completion that has not been reported.
    fn report(&mut self) -> Option<(usize, Result<Status>)> {
        let is_next = |failure: &mut Failed| failure.successes <= self.reported;
        if let Some(Failed { index, error, .. }) = self.slots.failures.pop_front_if(is_next) {
            return Some((index, Err(error)));
        }
        let Succeeded { index, status, receive } = self.slots.successes.pop_front()?;
        receive.inspect(|&number| self.remove(number));
        self.reported += 1;
        Some((index, Ok(status)))
    }

    #[inline]
    fn is_satisfied(&self) -> bool {
        let RequestSlots { successes, failures, .. } = &self.slots;
        self.pending == 0 || !failures.is_empty() || !self.wants_all && !successes.is_empty()
    }
}

impl Succeeded {
    const BLANK: Self =
        Self { index: 0, status: Status::new(0, 0, 0, Signature::BYTES), receive: None };
}

impl Recipient for SetOp<'_> {
    #[inline]
    fn destination(&mut self, number: u32) -> Option<&mut dyn Destination> {
        match &mut self.slots.members[number as usize].as_mut()?.data {
            MemberData::Receive(into) => Some(into),
            MemberData::Send(..) => None,
        }
    }

    #[inline(always)]
    fn received(&mut self, number: u32, receipt: Receipt) -> ControlFlow<()> {
        self.complete_receive(number, receipt);
        if self.is_satisfied() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }
}

outline_operations!(SetOp<'_>);

impl Operation for SetOp<'_> {
    type Output = ();

    /// Members are posted as they are added.
    fn post(&mut self, _core: &mut Core, _waiter: WaiterId) {}

    /// Stops at the first completion that the caller will see. A message that fails its receive is therefore reported
    /// by the same poll that consumes it.
    #[inline]
    fn step(&mut self, core: &mut Core) -> Option<()> {
        while !self.is_satisfied() {
            let number = core.waiters().next_ready(self.waiter)?;
            let member = self.slots.members.get_mut(number as usize).and_then(Option::as_mut);
            let Some(SetMember { index, id, order: None, data }) = member else { continue };
            let (index, id) = (*index, *id);
            let (result, receipt) = match data {
                MemberData::Send(view, status) => {
                    (core.step_send(id, view).map(|r| r.map(|()| *status)), None)
                }
                MemberData::Receive(into) => {
                    let receipt = core.receipt(id);
                    (core.step_receive(id, into), receipt)
                }
            };
            match (result, receipt) {
                (None, _) => {}
                (Some(Ok(_)), Some(receipt)) => self.complete_receive(number, receipt),
                (Some(result), _) => {
                    self.remove(number);
                    self.pending -= 1;
                    match result {
                        Ok(status) => self.succeed(index, status, None),
                        Err(error) => self.fail(index, error),
                    }
                }
            }
            if !core.budget().has_remaining() && !self.is_satisfied() {
                return None;
            }
        }
        Some(())
    }

    fn stays_posted(&self) -> bool {
        true
    }

    /// Cancels the newest member first, so that a message that is put back cannot match another member.
    fn cancel(&mut self, core: &mut Core) {
        if self.slots.numbers.is_empty() {
            return;
        }
        let RequestSlots { members, successes, .. } = &self.slots;
        let mut pending: Vec<_> = members.iter().flatten().filter(|m| m.order.is_none()).collect();
        pending.sort_unstable_by_key(|member| member.index);
        for member in pending.into_iter().rev() {
            match member.data {
                MemberData::Send(..) => core.cancel_send(member.id),
                MemberData::Receive(_) => core.cancel_receive(member.id),
            }
        }
        let unreported = successes.iter().filter_map(|&Succeeded { status, receive, .. }| {
            let SetMember { order, data: MemberData::Receive(into), .. } =
                members[receive? as usize].as_ref()?
            else {
                return None;
            };
            Some((Receipt { status, order: order.as_ref()?.get() }, into))
        });
        let mut unreported: Vec<_> = unreported.collect();
        unreported.sort_unstable_by_key(|(receipt, _)| receipt.order);
        for (receipt, into) in unreported.into_iter().rev() {
            core.put_back(self.context, receipt, Ok(&into.as_view()));
        }
    }
}
