//! Many sends and receives under one future.

use std::collections::VecDeque;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::{fmt, mem, ptr};

use futures::Stream;
use slab::Slab;
use telpher_datatype::{View, ViewMut};

use super::shared::Shared;
use super::{Peer, TagPattern};
#[cfg(doc)]
use crate::Communicator;
use crate::driver::{Driven, Operation, outline_operations};
use crate::protocol::{
    self, Appetite, Core, Destination, Key, Owner, Pattern, Role, Sink, WaiterId,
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
/// Dropping the set drops the members that have not completed. `next()` and `(&mut requests).await`
/// can be dropped and tried again, and the stream still reports what completed meanwhile.
#[must_use = "dropping the set cancels its members"]
pub struct Requests<'a> {
    shared: &'a Shared,
    /// The one in which this side receives, and its rank there.
    context: protocol::Context,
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
pub(super) struct Ledger<'a> {
    /// By the number that the core knows them by. A `Slab` of them could not change its lifetime.
    members: Vec<Option<Member<'a>>>,
    numbers: Slab<()>,
    /// Those that have completed and have not been reported.
    /// One without a status has the next of `errors`, which are large and rare.
    completed: VecDeque<(usize, Option<Status>)>,
    errors: VecDeque<Error>,
}

struct Member<'a> {
    index: usize,
    key: Key,
    data: Data<'a>,
}

enum Data<'a> {
    Send(View<'a>, Status),
    Receive(ViewMut<'a>),
}

struct Members<'a> {
    waiter: WaiterId,
    ledger: Ledger<'a>,
    /// Whether the caller waits for all members, and not for the next.
    wants_all: bool,
}

impl<'a> Requests<'a> {
    pub(super) fn new(shared: &'a Shared, context: protocol::Context, rank: usize) -> Self {
        let Shared { endpoint, spare_ledgers, .. } = shared;
        let waiter = endpoint.with(|core| core.waiters.add_set());
        let ledger = spare_ledgers.take().recycle();
        let members = Members { waiter, ledger, wants_all: false };
        Self { shared, context, rank, driven: Driven::resume(endpoint, members, waiter), added: 0 }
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
            self.driven
                .operation
                .succeed(index, Status::new(self.rank, tag, parcel.len, parcel.label.signature));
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
            return members.complete(index, Err(Error::ForeignPeer));
        }
        self.shared.endpoint.with(|core| {
            if core.try_send(&parcel, &view) {
                return members.succeed(index, status);
            }
            let owner = members.next_owner();
            let key = core.post_send(parcel, &view, owner);
            members.insert(|| Member { index, key, data: Data::Send(view, status) });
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
        self.driven.operation.complete(index, Err(Error::ForeignPeer));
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
        let pattern = Pattern { context: self.context, source: None, tag: tag.tag() };
        self.receive(pattern, into)
    }

    /// The number of members that the stream has yet to report.
    pub fn len(&self) -> usize {
        let ledger = &self.driven.operation.ledger;
        ledger.numbers.len() + ledger.completed.len()
    }

    /// Whether every member has been reported.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    #[inline(always)]
    fn has(&self, peer: &Peer) -> bool {
        ptr::eq(self.shared, &*peer.shared) && self.context == peer.context
    }

    /// The view is made last, and in its place. Moving one that has just been made stalls the processor for
    /// longer than all the rest takes.
    #[inline(always)]
    fn receive(&mut self, pattern: Pattern, into: impl Into<ViewMut<'a>>) -> usize {
        let (index, members) = (self.next_index(), &mut self.driven.operation);
        let owner = members.next_owner();
        let member =
            members.insert(|| Member { index, key: Key::UNSET, data: Data::Receive(into.into()) });
        self.shared.endpoint.with(
            #[inline(always)]
            move |core| member.key = core.post_receive(pattern, Role::Receive, None, owner),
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
        let members = &mut self.driven.operation;
        if members.ledger.errors.is_empty() {
            members.ledger.completed.clear();
            return Poll::Ready(Ok(()));
        }
        let position = members.ledger.completed.iter().position(|(_, status)| status.is_none());
        position.and_then(|position| members.ledger.completed.remove(position));
        Poll::Ready(members.ledger.errors.pop_front().map_or(Ok(()), Err))
    }
}

impl Stream for Requests<'_> {
    type Item = Completion;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Completion>> {
        ready!(self.poll_until(cx, false));
        let Ledger { completed, errors, .. } = &mut self.driven.operation.ledger;
        Poll::Ready(completed.pop_front().map(|(index, status)| {
            let result = status.ok_or_else(|| errors.pop_front().expect("a failure has its error"));
            Completion { index, result }
        }))
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.len(), Some(self.len()))
    }
}

impl Drop for Requests<'_> {
    fn drop(&mut self) {
        self.driven.cancel();
        let ledger = mem::take(&mut self.driven.operation.ledger);
        if ledger.members.capacity().max(ledger.completed.capacity()) <= Ledger::KEPT {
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
        self.completed.clear();
        self.errors.clear();
        let members = self.members.into_iter().map(|_| None).collect();
        Ledger { members, numbers: self.numbers, completed: self.completed, errors: self.errors }
    }
}

impl<'a> Members<'a> {
    #[inline(always)]
    fn next_owner(&self) -> Owner {
        Owner { waiter: self.waiter, member: self.ledger.numbers.vacant_key() as u32 }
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
        member
    }

    /// Returns the member's index.
    #[inline]
    fn remove(&mut self, number: usize) -> usize {
        let place = &mut self.ledger.members[number];
        let index = place.as_ref().expect("a member is removed once").index;
        place.take();
        self.ledger.numbers.remove(number);
        index
    }

    #[inline(always)]
    fn succeed(&mut self, index: usize, status: Status) {
        // Written in its place: a copy of what has just been made stalls the processor.
        *self.ledger.completed.push_back_mut((0, None)) = (index, Some(status));
    }

    fn complete(&mut self, index: usize, result: Result<Status>) {
        let status = result.map_err(|error| self.ledger.errors.push_back(error)).ok();
        self.ledger.completed.push_back((index, status));
    }

    #[inline]
    fn is_satisfied(&self) -> bool {
        let has_answer = if self.wants_all {
            !self.ledger.errors.is_empty()
        } else {
            !self.ledger.completed.is_empty()
        };
        has_answer || self.ledger.numbers.is_empty()
    }
}

impl Sink for Members<'_> {
    #[inline]
    fn destination(&mut self, member: u32) -> Option<&mut dyn Destination> {
        match &mut self.ledger.members[member as usize].as_mut()?.data {
            Data::Receive(into) => Some(into),
            Data::Send(..) => None,
        }
    }

    #[inline(always)]
    fn received(&mut self, member: u32, status: Status) -> Appetite {
        let index = self.remove(member as usize);
        self.succeed(index, status);
        if self.is_satisfied() { Appetite::Step } else { Appetite::More }
    }
}

outline_operations!(Members<'_>);

impl Operation for Members<'_> {
    type Output = ();

    /// Members are posted as they are added.
    fn post(&mut self, _core: &mut Core, _waiter: WaiterId) {}

    /// It stops at the first completion that the caller will hear of, so that dropping a stream loses
    /// no message.
    #[inline]
    fn step(&mut self, core: &mut Core) -> Option<()> {
        while !self.is_satisfied() {
            let number = core.waiters.next_news(self.waiter)? as usize;
            let Some(member) = &mut self.ledger.members[number] else { continue };
            let result = match &mut member.data {
                Data::Send(view, status) => {
                    core.step_send(member.key, view).map(|r| r.map(|()| *status))
                }
                Data::Receive(into) => core.step_receive(member.key, into),
            };
            if let Some(result) = result {
                let index = self.remove(number);
                self.complete(index, result);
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
        self.ledger.members.sort_unstable_by_key(|member| member.as_ref().map(|m| m.index));
        for member in self.ledger.members.iter().rev().flatten() {
            match member.data {
                Data::Send(..) => core.cancel_send(member.key),
                Data::Receive(_) => core.cancel_receive(member.key),
            }
        }
    }
}
