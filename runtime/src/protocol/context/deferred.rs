//! Aborts for the members that have no link to this rank.
//!
//! Making a link just to send an abort would soon link every pair. So a member gets the abort when a link comes up, as
//! one must before the member can wait for this rank. Recent aborts are sent one by one. For older ones the member
//! learns only which contexts this rank has dropped. That is enough: two ranks without a link have exchanged no
//! message, so this rank cannot have finished any collective in which the two have something to exchange.

use std::collections::VecDeque;
use std::sync::Arc;

use super::Abort;
use crate::peer::PeerId;
use crate::protocol::cx::Cx;
use crate::protocol::group::Group;
use crate::protocol::wire::{ContextId, ContextRange, Control};

/// The most dropped communicators whose aborts are kept. Each keeps its group, so a program that makes
/// communicators in a loop needs a bound.
const MAX_DROPPED: usize = 256;

/// Context ids wrap. An id less than this far behind the newest counts as past.
const HORIZON: u32 = 1 << 31;

#[derive(Default)]
pub(super) struct DeferredAborts {
    /// Each comes with the members of its communicator.
    aborts: VecDeque<(Abort, Arc<Group>)>,
    has_forgotten: bool,
}

impl DeferredAborts {
    /// `is_open` says which contexts this rank has not dropped.
    pub fn add(&mut self, abort: Abort, group: &Arc<Group>, is_open: impl Fn(ContextId) -> bool) {
        // The abort of a communicator's earliest collective implies the others.
        if let Some(known) = self.aborts.iter_mut().find(|(it, _)| it.context == abort.context) {
            if abort.tag.precedes(known.0.tag) {
                *known = (abort, group.clone());
            }
            return;
        }
        self.aborts.push_back((abort, group.clone()));
        let is_dropped = |(abort, _): &(Abort, _)| !is_open(abort.context);
        if self.aborts.iter().filter(|abort| is_dropped(abort)).count() > MAX_DROPPED {
            self.aborts.iter().position(is_dropped).map(|oldest| self.aborts.remove(oldest));
            self.has_forgotten = true;
        }
    }

    pub fn forget(&mut self, context: ContextId) {
        self.aborts.retain(|(abort, _)| abort.context != context);
    }

    /// Sends `peer` its aborts. If some have been forgotten, it also gets the contexts up to `newest` that are not
    /// `in_use`.
    pub fn send_to(
        &self,
        cx: &mut Cx,
        peer: PeerId,
        in_use: impl Iterator<Item = ContextId>,
        newest: ContextId,
    ) {
        for (abort, group) in &self.aborts {
            if let Some(rank) = group.rank_of(peer) {
                cx.links.queue_control(peer, abort.control_for(group.member(rank)));
            }
        }
        if self.has_forgotten {
            let kept = in_use.chain(self.aborts.iter().map(|(abort, _)| abort.context));
            for range in ranges_without(kept, newest) {
                cx.links.queue_control(peer, Control::Dropped(range));
            }
        }
    }
}

/// The past contexts up to `newest`, but for those that are `kept`.
fn ranges_without(kept: impl Iterator<Item = ContextId>, newest: ContextId) -> Vec<ContextRange> {
    let ages = kept.map(|context| newest.0.wrapping_sub(context.0));
    let mut ages: Vec<_> = ages.filter(|&age| age < HORIZON).chain([HORIZON]).collect();
    ages.sort_unstable();
    let aged = |age| ContextId(newest.0.wrapping_sub(age));
    let (mut ranges, mut youngest) = (Vec::new(), 0);
    for age in ages {
        if age > youngest {
            ranges.push(ContextRange { first: aged(age).next(), last: aged(youngest) });
        }
        youngest = age + ContextId::STEP;
    }
    ranges
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::protocol::tests::seeded;

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn ranges_hold_each_past_context_that_is_not_kept_and_none_to_come(
            newest in prop_oneof![0..40u32, any::<u32>()],
            kept in vec(0..30u32, 0..20),
        ) {
            let newest = ContextId(newest << 2);
            let aged = |age: u32| ContextId(newest.0.wrapping_sub(age.wrapping_mul(ContextId::STEP)));
            let ranges = ranges_without(kept.iter().map(|&age| aged(age)), newest);
            let is_dropped = |age| ranges.iter().any(|range| range.contains(aged(age)));
            let horizon = HORIZON / ContextId::STEP;
            for age in (0..40).chain([horizon - 1]) {
                prop_assert_eq!(is_dropped(age), !kept.contains(&age));
            }
            for ahead in [1, 2, horizon] {
                prop_assert!(!is_dropped(ahead.wrapping_neg()));
            }
            prop_assert!(ranges.len() <= kept.len() + 1);
        }
    }
}
