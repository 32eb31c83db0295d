//! The members of a request set, from their posting until their results and buffers have been taken.
//!
//! A member's *index* counts the members added before it. Its *number* is its slot, by which the core knows it.

use std::collections::VecDeque;
use std::mem;

use foldhash::HashMap;
use telpher_datatype::{View, ViewMut};

use crate::memory::Owned;
use crate::protocol::{OpId, Receipt};
use crate::{Error, Result, Status};

/// Slots for more members than this are not reused. These take about 16 MiB, which takes as long to fault in again as
/// their messages take to arrive.
const MAX_KEPT: usize = 1 << 17;

pub(super) struct RequestSlots<'a> {
    /// Indexed by number. A `Slab` of members could not be reused with another lifetime.
    members: Vec<Option<SetMember<'a>>>,
    vacant: Vec<u32>,
    /// How many members have not completed.
    pending: usize,
    /// The successes that have not been reported are those from `first_unreported` on. A `VecDeque` would add a tenth
    /// to the time of a short receive.
    successes: Vec<Succeeded>,
    first_unreported: usize,
    /// How many successes have been reported.
    reported: usize,
    /// The numbers of the members that have been reported, and have a buffer that nobody has asked for.
    unindexed: Vec<u32>,
    rare: Option<Box<Rare>>,
}

/// What most sets never need. Making and dropping it would take as long as a short message does.
#[derive(Default)]
struct Rare {
    failures: VecDeque<Failed>,
    /// The numbers of the other members that have been reported and still have a buffer.
    by_index: HashMap<usize, u32>,
    /// The indices of the owned sends among them.
    sent: Vec<usize>,
}

/// The allocations of a set that has been dropped, for the next. They are empty.
#[derive(Default)]
pub(crate) struct SpareSlots {
    members: Vec<Option<SetMember<'static>>>,
    vacant: Vec<u32>,
    successes: Vec<Succeeded>,
    unindexed: Vec<u32>,
}

#[derive(Clone, Copy)]
struct Succeeded {
    index: usize,
    status: Status,
    /// The member's number, if it keeps its slot.
    number: Option<u32>,
}

struct Failed {
    index: usize,
    error: Error,
    number: Option<u32>,
    /// How many members had succeeded before this one failed.
    successes: usize,
}

pub(super) struct SetMember<'a> {
    pub index: usize,
    /// It is unset once the member has completed.
    pub id: OpId,
    /// The arrival order of a receive's message, once the receive has succeeded.
    order: u64,
    pub data: MemberData<'a>,
}

/// An owned buffer is `None` while the core has it.
pub(super) enum MemberData<'a> {
    Send(View<'a>, Status),
    Receive(ViewMut<'a>),
    OwnedSend(Option<Owned>, Status),
    OwnedReceive(Option<Owned>),
}

/// The buffer of a member that has been reported.
#[expect(missing_debug_implementations, reason = "it is public only to a sealed trait")]
pub enum TakenBuffer<'a> {
    Borrowed(ViewMut<'a>),
    Owned(Owned),
}

impl<'a> RequestSlots<'a> {
    #[inline(always)]
    pub(super) fn new(SpareSlots { members, vacant, successes, unindexed }: SpareSlots) -> Self {
        Self {
            members,
            vacant,
            pending: 0,
            successes,
            first_unreported: 0,
            reported: 0,
            unindexed,
            rare: None,
        }
    }

    #[inline]
    pub(super) fn pending(&self) -> usize {
        self.pending
    }

    #[inline]
    pub(super) fn unreported(&self) -> usize {
        self.pending + self.successes().len() + self.rare.as_ref().map_or(0, |it| it.failures.len())
    }

    #[inline]
    fn successes(&self) -> &[Succeeded] {
        &self.successes[self.first_unreported..]
    }

    #[inline]
    pub(super) fn has_success(&self) -> bool {
        self.successes.len() > self.first_unreported
    }

    #[inline]
    pub(super) fn has_failure(&self) -> bool {
        self.rare.as_ref().is_some_and(|rare| !rare.failures.is_empty())
    }

    /// The number of the member that is inserted next.
    #[inline(always)]
    pub(super) fn next_number(&self) -> u32 {
        self.vacant.last().copied().unwrap_or(self.members.len() as u32)
    }

    /// If `make` panics, there is no new member.
    #[inline(always)]
    pub(super) fn insert(
        &mut self,
        index: usize,
        make: impl FnOnce() -> MemberData<'a>,
    ) -> &mut SetMember<'a> {
        let number = self.vacant.pop().map_or(self.members.len(), |number| number as usize);
        if number == self.members.len() {
            self.members.resize_with(number + 1, || None);
        }
        let member = self.members[number].get_or_insert_with(|| SetMember {
            index,
            id: OpId::UNSET,
            order: 0,
            data: make(),
        });
        self.pending += 1;
        member
    }

    #[inline]
    pub(super) fn get_mut(&mut self, number: u32) -> Option<&mut SetMember<'a>> {
        self.members.get_mut(number as usize)?.as_mut()
    }

    /// The memory that a receive borrows.
    #[inline(always)]
    pub(super) fn destination(&mut self, number: u32) -> Option<&mut ViewMut<'a>> {
        if let MemberData::Receive(into) = &mut self.get_mut(number)?.data {
            Some(into)
        } else {
            None
        }
    }

    /// Records the success of a member that is not pending.
    #[inline(always)]
    pub(super) fn succeed(&mut self, index: usize, status: Status, number: Option<u32>) {
        self.successes.push(Succeeded { index, status, number });
    }

    /// The same for a failure.
    pub(super) fn fail(&mut self, index: usize, error: Error, number: Option<u32>) {
        let successes = self.reported + self.successes().len();
        self.rare.get_or_insert_default().failures.push_back(Failed {
            index,
            error,
            number,
            successes,
        });
    }

    /// Records the success of a receive, with what it takes to put the message back.
    #[inline(always)]
    pub(super) fn complete_receive(&mut self, number: u32, Receipt { status, order }: Receipt) {
        let member = self.get_mut(number).expect("the slot is in use");
        (member.id, member.order) = (OpId::UNSET, order);
        let index = member.index;
        self.pending -= 1;
        self.succeed(index, status, Some(number));
    }

    /// Records any other result.
    pub(super) fn complete(&mut self, number: u32, result: Result<Status>) {
        let member = self.members[number as usize].as_mut().expect("the slot is in use");
        let (index, has_buffer) = (member.index, !matches!(member.data, MemberData::Send(..)));
        if matches!(member.data, MemberData::OwnedSend(..)) {
            self.rare.get_or_insert_default();
        }
        member.id = OpId::UNSET;
        self.pending -= 1;
        if !has_buffer {
            self.remove(number);
        }
        match result {
            Ok(status) => self.succeed(index, status, has_buffer.then_some(number)),
            Err(error) => self.fail(index, error, has_buffer.then_some(number)),
        }
    }

    /// The oldest completion that has not been reported.
    pub(super) fn report(&mut self) -> Option<(usize, Result<Status>)> {
        let is_next = |failure: &mut Failed| failure.successes <= self.reported;
        let failure = self.rare.as_mut().and_then(|rare| rare.failures.pop_front_if(is_next));
        let (index, result, number) = match failure {
            Some(Failed { index, error, number, .. }) => (index, Err(error), number),
            None => {
                let Succeeded { index, status, number } = *self.successes().first()?;
                (self.reported, self.first_unreported) =
                    (self.reported + 1, self.first_unreported + 1);
                if 2 * self.first_unreported >= self.successes.len() {
                    self.successes.drain(..mem::take(&mut self.first_unreported));
                }
                (index, Ok(status), number)
            }
        };
        self.keep(number);
        Some((index, result))
    }

    /// Reports the first failure, or else all the successes.
    #[inline]
    pub(super) fn report_all(&mut self) -> Result<()> {
        let failure = self.rare.as_mut().and_then(|rare| rare.failures.pop_front());
        if let Some(Failed { error, number, .. }) = failure {
            self.keep(number);
            return Err(error);
        }
        self.reported += self.successes().len();
        let first = self.unindexed.len();
        for success in &self.successes[mem::take(&mut self.first_unreported)..] {
            success.number.into_iter().for_each(|number| self.unindexed.push(number));
        }
        self.successes.clear();
        self.note_owned_sends(first);
        Ok(())
    }

    /// Notes that a member has been reported.
    #[inline]
    fn keep(&mut self, number: Option<u32>) {
        let first = self.unindexed.len();
        self.unindexed.extend(number);
        self.note_owned_sends(first);
    }

    /// Finds the owned sends among the members that have just been reported, which are in `unindexed` from `first` on.
    #[inline]
    fn note_owned_sends(&mut self, first: usize) {
        let Some(rare) = &mut self.rare else { return };
        let members = self.unindexed[first..].iter().flat_map(|&it| &self.members[it as usize]);
        let sends = members.filter(|member| matches!(member.data, MemberData::OwnedSend(..)));
        rare.sent.extend(sends.map(|member| member.index));
    }

    /// Frees the buffers of the owned sends that have been reported, so that a set which lives long does not grow.
    #[inline]
    pub(super) fn drop_sent_buffers(&mut self) {
        while let Some(index) = self.rare.as_mut().and_then(|rare| rare.sent.pop()) {
            self.take(index, |_| Ok(()));
        }
    }

    pub(super) fn take<B>(
        &mut self,
        index: usize,
        convert: impl FnOnce(TakenBuffer<'a>) -> Result<B, TakenBuffer<'a>>,
    ) -> Option<B> {
        let Self { members, unindexed, rare, .. } = self;
        let by_index = &mut rare.get_or_insert_default().by_index;
        let entry = |number: u32| Some((members[number as usize].as_ref()?.index, number));
        by_index.extend(unindexed.drain(..).filter_map(entry));
        let number = *by_index.get(&index)?;
        let data = &mut members[number as usize].as_mut()?.data;
        let buffer = match mem::replace(data, MemberData::OwnedReceive(None)) {
            MemberData::Receive(view) => TakenBuffer::Borrowed(view),
            MemberData::OwnedSend(buffer, _) | MemberData::OwnedReceive(buffer) => {
                TakenBuffer::Owned(buffer?)
            }
            MemberData::Send(..) => unreachable!("a borrowed send gives up its slot"),
        };
        match convert(buffer) {
            Ok(buffer) => {
                by_index.remove(&index);
                self.remove(number);
                return Some(buffer);
            }
            Err(TakenBuffer::Borrowed(view)) => *data = MemberData::Receive(view),
            Err(TakenBuffer::Owned(buffer)) => *data = MemberData::OwnedReceive(Some(buffer)),
        }
        None
    }

    fn remove(&mut self, number: u32) {
        self.members[number as usize] = None;
        self.vacant.push(number);
    }

    /// The members that have not completed, in no particular order.
    pub(super) fn pending_members(&self) -> impl Iterator<Item = &SetMember<'a>> {
        self.members.iter().flatten().filter(|member| member.id != OpId::UNSET)
    }

    /// The messages that have been received and not reported, each with the memory that it is in.
    pub(super) fn unreported_messages(&self) -> impl Iterator<Item = (Receipt, View<'_>)> {
        self.successes().iter().filter_map(|&Succeeded { status, number, .. }| {
            let SetMember { order, data, .. } = self.members[number? as usize].as_ref()?;
            let contents = match data {
                MemberData::Receive(into) => into.as_view(),
                MemberData::OwnedReceive(buffer) => buffer.as_ref()?.bytes().into(),
                MemberData::Send(..) | MemberData::OwnedSend(..) => return None,
            };
            Some((Receipt { status, order: *order }, contents))
        })
    }

    /// Empties the slots, and returns their allocations if they are worth keeping.
    #[inline(always)]
    pub(super) fn give_up(&mut self) -> Option<SpareSlots> {
        let Self { members, vacant, successes, unindexed, .. } = self;
        members.clear();
        vacant.clear();
        successes.clear();
        unindexed.clear();
        (members.capacity().max(successes.capacity()) <= MAX_KEPT).then(|| SpareSlots {
            // Collecting a vector in place keeps its allocation.
            members: mem::take(members).into_iter().map(|_| None).collect(),
            vacant: mem::take(vacant),
            successes: mem::take(successes),
            unindexed: mem::take(unindexed),
        })
    }
}
