//! Many sends and receives under one future.

use std::collections::VecDeque;
use std::num::NonZero;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::{fmt, mem, ptr};

use futures::Stream;
use slab::Slab;
use telpher_datatype::{Signature, View, ViewMut};

use super::{Peer, TagPattern};
#[cfg(doc)]
use crate::Communicator;
use crate::driver::{Driven, Operation, outline_operations};
use crate::ops::shared::Shared;
use crate::protocol::{
    self, Appetite, Core, Destination, OpId, Pattern, Receipt, ReceiveKind, Recipient, Waiter,
    WaiterId,
};
use crate::{Error, Result, Status};

/// Sends and receives that are posted as they are added, from [`Communicator::requests`],
/// [`Listener::requests`](crate::Listener::requests) or [`Peer::requests`].
///
/// It is MPI's `Isend`, `Irecv` and `Waitall`, and costs far less than joining as many futures.
/// Await the set to wait for all of it. That stops at the first error.
///
/// ```
/// # #[tokio::main] async fn main() -> telpher::Result<()> {
/// # let world = telpher::in_process(1)?.remove(0);
/// let right = world.peer((world.rank() + 1) % world.size())?;
/// let left = world.peer((world.rank() + world.size() - 1) % world.size())?;
/// let (mine, mut theirs) = ([world.rank()], [usize::MAX]);
///
/// let mut requests = world.requests();
/// requests.recv(&left, 0, &mut theirs);
/// requests.send(&right, 0, &mine);
/// requests.await?;
/// assert_eq!(theirs, [left.rank()]);
/// # Ok(()) }
/// ```
///
/// Or use it as a [`Stream`] of [`Completion`]s, which ends whenever the set is empty. The buffers
/// stay borrowed until the set is dropped.
///
/// ```
/// # #[tokio::main] async fn main() -> telpher::Result<()> {
/// # let world = telpher::in_process(1)?.remove(0);
/// # let peer = world.peer(0)?;
/// # peer.send(1, &[0u8; 3]).await?;
/// use futures::StreamExt;
///
/// let (mut first, mut second) = ([0u8; 8], [0u8; 8]);
/// let mut requests = world.requests();
/// requests.recv(&peer, 0, &mut first);
/// let index = requests.recv(&peer, 1, &mut second);
///
/// let completion = requests.next().await.unwrap();
/// assert_eq!((completion.index, completion.result?.len()), (index, 3));
/// # Ok(()) }
/// ```
///
/// Long messages move only while the set is being polled.
///
/// # Cancel safety
/// Dropping the set drops the members that have not completed, and returns to the queue the messages that it has
/// received and not reported. Awaiting it reports them only if it gives `Ok`. `next()` and `(&mut requests).await`
/// can be dropped and tried again, and the stream still reports what completed meanwhile.
#[must_use = "dropping the set cancels its members"]
pub struct Requests<'a> {
    shared: &'a Shared,
    /// This side's rank in its context.
    rank: usize,
    driven: Driven<'a, Members<'a>>,
    added: usize,
}

/// The result of one member of a [`Requests`].
#[derive(Debug)]
#[non_exhaustive]
pub struct Completion {
    /// The number of members that were added before it.
    pub index: usize,
    /// The message that was sent or received.
    pub result: Result<Status>,
}

/// A set's memory, which the next set reuses.
#[derive(Default)]
pub(crate) struct Ledger<'a> {
    /// By the number that the core knows them by. A `Slab` of them could not change its lifetime.
    members: Vec<Option<Member<'a>>>,
    numbers: Slab<()>,
    /// Those that have completed and have not been reported. Errors are large and rare, so they are kept apart.
    successes: VecDeque<Success>,
    failures: VecDeque<Failure>,
}

struct Success {
    index: usize,
    status: Status,
    /// The number of a receive, which stays a member so that its message can be put back.
    receive: Option<u32>,
}

struct Failure {
    index: usize,
    error: Error,
    /// How many members had succeeded before it.
    successes: usize,
}

struct Member<'a> {
    index: usize,
    key: OpId,
    /// Of its message, once it has received one.
    order: Option<NonZero<u64>>,
    data: Data<'a>,
}

enum Data<'a> {
    Send(View<'a>, Status),
    Receive(ViewMut<'a>),
}

struct Members<'a> {
    /// The one in which this side receives.
    context: protocol::Context,
    waiter: WaiterId,
    ledger: Ledger<'a>,
    /// How many have not completed, and how many successes have been reported.
    pending: usize,
    reported: usize,
    /// Whether the caller waits for all members, and not for the next.
    wants_all: bool,
}

impl<'a> Requests<'a> {
    pub(super) fn new(shared: &'a Shared, context: protocol::Context, rank: usize) -> Self {
        let Shared { endpoint, spare_ledgers, .. } = shared;
        let waiter = endpoint.with(|core| core.waiters.add_set());
        let ledger = spare_ledgers.take().recycle();
        let members =
            Members { context, waiter, ledger, pending: 0, reported: 0, wants_all: false };
        Self { shared, rank, driven: Driven::resume(endpoint, members, waiter), added: 0 }
    }

    /// Posts a [`Peer::send`], and returns its index.
    #[inline]
    pub fn send(&mut self, to: &Peer, tag: u64, data: impl Into<View<'a>>) -> usize {
        let (view, index) = (data.into(), self.next_index());
        let parcel = to.parcel(tag, view.signature(), view.len());
        if let Some(bytes) = view.as_bytes().filter(|_| self.has(to))
            && self.shared.endpoint.with(
                #[inline(always)]
                move |core| core.try_send(&parcel, &bytes),
            )
        {
            self.driven.operation.succeed(
                index,
                Status::new(self.rank, tag, parcel.len, parcel.label.signature),
                None,
            );
        } else {
            self.post_send(index, to, tag, view);
        }
        index
    }

    #[inline(never)]
    fn post_send(&mut self, index: usize, to: &Peer, tag: u64, view: View<'a>) {
        let parcel = to.parcel(tag, view.signature(), view.len());
        let status = Status::new(self.rank, tag, parcel.len, parcel.label.signature);
        let (is_ours, members) = (self.has(to), &mut self.driven.operation);
        if !is_ours {
            return members.fail(index, Error::ForeignPeer);
        }
        self.shared.endpoint.with(|core| {
            if core.try_send(&parcel, &view) {
                return members.succeed(index, status, None);
            }
            let owner = members.next_owner();
            let key = core.post_send(parcel, &view, owner);
            members.insert(|| Member { index, key, order: None, data: Data::Send(view, status) });
        });
    }

    /// Posts a [`Peer::recv`], and returns its index.
    #[inline]
    pub fn recv(
        &mut self,
        from: &Peer,
        tag: impl TagPattern,
        into: impl Into<ViewMut<'a>>,
    ) -> usize {
        if self.has(from) {
            return self.receive(from.pattern(tag), into);
        }
        let index = self.next_index();
        self.driven.operation.fail(index, Error::ForeignPeer);
        index
    }

    /// Posts a [`Communicator::recv`], from any rank, and returns its index.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// # let world = telpher::in_process(1)?.remove(0);
    /// # world.peer(0)?.send(7, &[0.5]).await?;
    /// let mut results = vec![[0.0]; world.size()];
    /// let mut requests = world.requests();
    /// for result in &mut results {
    ///     requests.recv_any(7, result);
    /// }
    /// requests.await?;
    /// assert_eq!(results, [[0.5]]);
    /// # Ok(()) }
    /// ```
    pub fn recv_any(&mut self, tag: impl TagPattern, into: impl Into<ViewMut<'a>>) -> usize {
        let pattern =
            Pattern { context: self.driven.operation.context, source: None, tag: tag.tag() };
        self.receive(pattern, into)
    }

    /// The number of members that the stream has yet to report.
    pub fn len(&self) -> usize {
        let Members { ledger, pending, .. } = &self.driven.operation;
        pending + ledger.successes.len() + ledger.failures.len()
    }

    /// Whether every member has been reported.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    #[inline(always)]
    fn has(&self, peer: &Peer) -> bool {
        ptr::eq(self.shared, &*peer.shared) && self.driven.operation.context == peer.context
    }

    /// The view is made last, and in its place. Moving one that has just been made stalls the processor for
    /// longer than all the rest takes.
    #[inline(always)]
    fn receive(&mut self, pattern: Pattern, into: impl Into<ViewMut<'a>>) -> usize {
        let (index, members) = (self.next_index(), &mut self.driven.operation);
        let owner = members.next_owner();
        let member = members.insert(|| Member {
            index,
            key: OpId::UNSET,
            order: None,
            data: Data::Receive(into.into()),
        });
        self.shared.endpoint.with(
            #[inline(always)]
            move |core| member.key = core.post_receive(pattern, ReceiveKind::Receive, None, owner),
        );
        index
    }

    #[inline(always)]
    fn next_index(&mut self) -> usize {
        self.added += 1;
        self.added - 1
    }

    fn poll_until(&mut self, cx: &mut Context<'_>, wants_all: bool) -> Poll<()> {
        self.driven.operation.wants_all = wants_all;
        if self.driven.operation.is_satisfied() {
            Poll::Ready(())
        } else {
            self.driven.poll_output(cx)
        }
    }
}

impl Future for Requests<'_> {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        ready!(self.poll_until(cx, true));
        let Members { ledger, reported, .. } = &mut self.driven.operation;
        if let Some(failure) = ledger.failures.pop_front() {
            return Poll::Ready(Err(failure.error));
        }
        *reported += ledger.successes.len();
        ledger.successes.clear();
        ledger.members.clear();
        ledger.numbers.clear();
        Poll::Ready(Ok(()))
    }
}

impl Stream for Requests<'_> {
    type Item = Completion;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Completion>> {
        ready!(self.poll_until(cx, false));
        Poll::Ready(self.driven.operation.report())
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.len(), Some(self.len()))
    }
}

impl Drop for Requests<'_> {
    fn drop(&mut self) {
        self.driven.cancel();
        let ledger = mem::take(&mut self.driven.operation.ledger);
        if ledger.members.capacity().max(ledger.successes.capacity()) <= Ledger::KEPT {
            self.shared.spare_ledgers.give(ledger.recycle());
        }
    }
}

impl fmt::Debug for Requests<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Requests").field("len", &self.len()).finish_non_exhaustive()
    }
}

impl Ledger<'_> {
    /// The most members that a ledger is kept for: about 16 MiB, which takes as long to fault in again
    /// as its messages take to arrive.
    const KEPT: usize = 1 << 17;

    /// Empties it for borrows of another lifetime. Collecting a vector in place keeps its memory.
    fn recycle<'b>(mut self) -> Ledger<'b> {
        self.members.clear();
        self.numbers.clear();
        self.successes.clear();
        self.failures.clear();
        let members = self.members.into_iter().map(|_| None).collect();
        Ledger {
            members,
            numbers: self.numbers,
            successes: self.successes,
            failures: self.failures,
        }
    }
}

impl<'a> Members<'a> {
    #[inline(always)]
    fn next_owner(&self) -> Waiter {
        Waiter { waiter: self.waiter, member: self.ledger.numbers.vacant_key() as u32 }
    }

    /// If `make` panics, there is no new member.
    #[inline(always)]
    fn insert(&mut self, make: impl FnOnce() -> Member<'a>) -> &mut Member<'a> {
        let Ledger { members, numbers, .. } = &mut self.ledger;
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
        self.ledger.members[number as usize] = None;
        self.ledger.numbers.remove(number as usize);
    }

    #[inline(always)]
    fn succeed(&mut self, index: usize, status: Status, receive: Option<u32>) {
        // Written in its place: a copy of what has just been made stalls the processor.
        *self.ledger.successes.push_back_mut(Success::BLANK) = Success { index, status, receive };
    }

    #[inline(always)]
    fn complete_receive(&mut self, number: u32, Receipt { status, order }: Receipt) {
        let member = self.ledger.members[number as usize].as_mut().expect("it is a member");
        member.order = NonZero::new(order);
        let index = member.index;
        self.pending -= 1;
        self.succeed(index, status, Some(number));
    }

    fn fail(&mut self, index: usize, error: Error) {
        let successes = self.reported + self.ledger.successes.len();
        self.ledger.failures.push_back(Failure { index, error, successes });
    }

    /// The oldest completion that has not been reported.
    fn report(&mut self) -> Option<Completion> {
        let is_next = |failure: &mut Failure| failure.successes <= self.reported;
        if let Some(Failure { index, error, .. }) = self.ledger.failures.pop_front_if(is_next) {
            return Some(Completion { index, result: Err(error) });
        }
        let Success { index, status, receive } = self.ledger.successes.pop_front()?;
        receive.inspect(|&number| self.remove(number));
        self.reported += 1;
        Some(Completion { index, result: Ok(status) })
    }

    #[inline]
    fn is_satisfied(&self) -> bool {
        let Ledger { successes, failures, .. } = &self.ledger;
        self.pending == 0 || !failures.is_empty() || !self.wants_all && !successes.is_empty()
    }
}

impl Success {
    const BLANK: Self =
        Self { index: 0, status: Status::new(0, 0, 0, Signature::BYTES), receive: None };
}

impl Recipient for Members<'_> {
    #[inline]
    fn destination(&mut self, member: u32) -> Option<&mut dyn Destination> {
        match &mut self.ledger.members[member as usize].as_mut()?.data {
            Data::Receive(into) => Some(into),
            Data::Send(..) => None,
        }
    }

    #[inline(always)]
    fn received(&mut self, member: u32, receipt: Receipt) -> Appetite {
        self.complete_receive(member, receipt);
        if self.is_satisfied() { Appetite::Step } else { Appetite::More }
    }
}

outline_operations!(Members<'_>);

impl Operation for Members<'_> {
    type Output = ();

    /// Members are posted as they are added.
    fn post(&mut self, _core: &mut Core, _waiter: WaiterId) {}

    /// It stops at the first completion that the caller will hear of. So a message that fails its receive is
    /// reported by the poll that consumes it.
    #[inline]
    fn step(&mut self, core: &mut Core) -> Option<()> {
        while !self.is_satisfied() {
            let number = core.waiters.next_news(self.waiter)?;
            let member = self.ledger.members.get_mut(number as usize).and_then(Option::as_mut);
            let Some(Member { index, key, order: None, data }) = member else { continue };
            let (index, key) = (*index, *key);
            let (result, receipt) = match data {
                Data::Send(view, status) => {
                    (core.step_send(key, view).map(|r| r.map(|()| *status)), None)
                }
                Data::Receive(into) => {
                    let receipt = core.receipt(key);
                    (core.step_receive(key, into), receipt)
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
            if !core.has_fuel() && !self.is_satisfied() {
                return None;
            }
        }
        Some(())
    }

    fn goes_on(&self) -> bool {
        true
    }

    /// Newest first, so that a message that is given back is not matched by another of the members.
    fn cancel(&mut self, core: &mut Core) {
        if self.ledger.numbers.is_empty() {
            return;
        }
        let Ledger { members, successes, .. } = &self.ledger;
        let mut pending: Vec<_> = members.iter().flatten().filter(|m| m.order.is_none()).collect();
        pending.sort_unstable_by_key(|member| member.index);
        for member in pending.into_iter().rev() {
            match member.data {
                Data::Send(..) => core.cancel_send(member.key),
                Data::Receive(_) => core.cancel_receive(member.key),
            }
        }
        let unreported = successes.iter().filter_map(|&Success { status, receive, .. }| {
            let Member { order, data: Data::Receive(into), .. } =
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
