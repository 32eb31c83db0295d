//! What every component works on.

mod direct;
mod effects;
mod paging;
mod reassembly;
mod recipient;
mod revoked;
mod scratch;
mod trace;
mod transfer_order;
mod unpolled;
mod waiters;

use std::collections::VecDeque;

use telpher_memory::PageTable;

pub(super) use self::direct::DIRECT_PIECE;
pub(super) use self::effects::log;
pub(crate) use self::effects::{Effects, Garbage, Notice};
pub(crate) use self::paging::PagesFor;
pub(crate) use self::reassembly::{Reassembly, WIDE_LOOKAHEAD};
pub(crate) use self::recipient::{Receipt, Recipient};
use self::revoked::RevokedContexts;
pub(crate) use self::scratch::{Payload, Scratch};
use self::transfer_order::TransferOrder;
pub(crate) use self::transfer_order::{LONGEST_UNORDERED, Queued, Ticket};
pub(crate) use self::unpolled::{Unpolled, UnpolledAt};
pub(crate) use self::waiters::{Alarm, Waiter, WaiterId, Waiters};
use super::budget::Budget;
use super::link::{Links, Role};
use super::table::OpRef;
use super::wire::ContextId;
use crate::Result;
use crate::memory::Pinning;
use crate::peer::PeerId;
use crate::trace::Recorder;

/// The resources that the components share. Each is a type that keeps its own state private.
pub(crate) struct Cx {
    pub links: Links,
    pub budget: Budget,
    pub waiters: Waiters,
    pub scratch: Scratch,
    pub effects: Effects,
    pub unpolled: Unpolled,
    pub revoked: RevokedContexts,
    /// It reads a clock, but nothing in the protocol depends on it.
    pub recorder: Option<Box<Recorder>>,
    order: TransferOrder,
    page_table: Option<PageTable>,
    /// Operations that can go on, and own their memory or have been adopted. Whoever next holds the lock runs them.
    runnable: VecDeque<OpRef>,
}

impl Cx {
    pub fn new(links: Links) -> Self {
        Self {
            page_table: Self::page_table(links.role()),
            links,
            budget: Budget::default(),
            waiters: Waiters::default(),
            scratch: Scratch::default(),
            effects: Effects::default(),
            unpolled: Unpolled::default(),
            revoked: RevokedContexts::default(),
            recorder: None,
            order: TransferOrder::default(),
            runnable: VecDeque::new(),
        }
    }

    /// Fails with the reason why nothing can be sent to `peer` in its `context`, if there is one.
    #[inline]
    pub fn check_send(&self, peer: PeerId, context: ContextId) -> Result<()> {
        self.revoked.error(peer, context).map_or_else(|| self.links.check_open(peer), Err)
    }

    /// Whether one of this rank's own contexts has been revoked.
    #[inline(always)]
    pub fn is_revoked(&self, context: ContextId) -> bool {
        self.revoked.has(self.links.me(), context)
    }

    /// Lets an operation go on that does not need its future for that.
    #[inline]
    pub fn run_soon(&mut self, op: OpRef) {
        if self.runnable.back() != Some(&op) {
            self.runnable.push_back(op);
        }
    }

    #[inline]
    pub fn runnable(&self) -> usize {
        self.runnable.len()
    }

    /// The next operation to run. It may have ended since it was marked ready.
    pub fn pop_runnable(&mut self) -> Option<OpRef> {
        self.runnable.pop_front()
    }

    /// Has memory registered once the lock is released, which it soon is, and `op` told of that.
    pub fn pin(&mut self, pinning: Pinning, op: OpRef) {
        self.effects.notify(Notice::Pin(pinning, op));
        self.budget.request_yield();
    }

    /// Tells the launcher that `peer` has left, so that it does not blame this rank for the failures that follow.
    pub fn report_departure(&mut self, peer: PeerId) {
        let links = &self.links;
        if links.role() == Role::Rank && links.closing().is_none() && peer != links.me() {
            self.effects.notify(Notice::Departure(peer));
        }
    }
}
