//! Telling a member that had no link to this rank of the collectives that it has given up.
//!
//! Making a link just to tell it would soon link every pair. So the member is told when a link is made, as
//! one must be before it can wait for this rank. Recent breaks are told one by one. Of older ones it hears
//! only which contexts this rank no longer has. That is enough: no message of a collective has passed between
//! two ranks without a link, so this one cannot have finished any in which the two have something to exchange.

use std::collections::VecDeque;
use std::sync::Arc;

use super::envelope::{Context, Lane};
use super::frame::Control;
use super::{CollectiveTag, Core, Fault, Group, Scope};
use crate::peer::PeerId;

/// The dropped communicators whose breaks are told one by one. Each keeps its group, so a program that makes
/// them in a loop needs a bound.
const REMEMBERED: usize = 256;

/// How far behind the newest a context can be and still be told from those to come, as their numbers wrap.
const HORIZON: u32 = 1 << 31;

/// A break by this rank.
pub(super) struct OwnBreak {
    pub group: Arc<Group>,
    pub context: Context,
    pub stamp: CollectiveTag,
    pub fault: Fault,
}

impl OwnBreak {
    pub fn word_for(&self, peer: PeerId) -> Option<Control> {
        let Self { stamp, fault, .. } = *self;
        let context = self.group.member(self.group.rank_of(peer)?).context;
        Some(Control::Break { context, tag: stamp.tag, fault })
    }
}

/// The breaks that some members have not heard of.
#[derive(Default)]
pub(super) struct Untold {
    breaks: VecDeque<OwnBreak>,
    has_forgotten: bool,
}

/// Consecutive contexts of one rank, which may wrap round.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Run {
    pub first: Context,
    pub last: Context,
}

impl Run {
    fn contains(self, context: Context) -> bool {
        context.0.wrapping_sub(self.first.0) <= self.last.0.wrapping_sub(self.first.0)
    }

    /// The contexts of communicators up to `newest`, but for those that are `kept`.
    fn around(kept: impl Iterator<Item = Context>, newest: Context) -> Vec<Self> {
        let kept = kept.filter(|context| context.lane() == Lane::User);
        let ages = kept.map(|context| newest.0.wrapping_sub(context.0));
        let mut ages: Vec<_> = ages.filter(|&age| age < HORIZON).chain([HORIZON]).collect();
        ages.sort_unstable();
        let aged = |age| Context(newest.0.wrapping_sub(age));
        let (mut runs, mut youngest) = (Vec::new(), 0);
        for age in ages {
            if age > youngest {
                runs.push(Self { first: aged(age).next(), last: aged(youngest) });
            }
            youngest = age + Context::STEP;
        }
        runs
    }
}

impl Core {
    /// Keeps a break for the members that have no link.
    pub(super) fn tell_later(&mut self, own: OwnBreak) {
        let Untold { breaks, has_forgotten } = &mut self.untold;
        // The break of a communicator's earliest collective says all that the others would.
        if let Some(known) = breaks.iter_mut().find(|known| known.context == own.context) {
            if own.stamp.precedes(known.stamp) {
                *known = own;
            }
            return;
        }
        breaks.push_back(own);
        let is_dropped = |own: &OwnBreak| !self.scopes.contains_key(&own.context);
        if breaks.iter().filter(|own| is_dropped(own)).count() > REMEMBERED {
            breaks.iter().position(is_dropped).map(|oldest| breaks.remove(oldest));
            *has_forgotten = true;
        }
    }

    /// Tells a peer whose link has just come up of the breaks that it has missed.
    pub(super) fn tell_of_breaks(&mut self, peer: PeerId) {
        if self.closing.is_some() {
            return;
        }
        let Untold { breaks, has_forgotten } = &self.untold;
        let control = &mut self.links[peer.index()].control;
        control.extend(breaks.iter().filter_map(|own| own.word_for(peer)));
        if *has_forgotten {
            let remembered = breaks.iter().map(|own| &own.context);
            let chosen = self.choices.iter().map(|choice| &choice.context);
            let kept = self.scopes.keys().chain(chosen).chain(remembered).copied();
            control.extend(Run::around(kept, self.last_context).into_iter().map(Control::Dropped));
        }
    }

    #[cold]
    pub(super) fn on_dropped(&mut self, peer: PeerId, run: Run) {
        self.choices.iter_mut().for_each(|choice| choice.dropped.push((peer, run)));
        let communicators = self.scopes.keys().filter(|context| context.lane() == Lane::User);
        for context in communicators.copied().collect::<Vec<_>>() {
            self.note_desertion(context, peer, run);
        }
    }

    /// Counts `peer` as a deserter of a communicator, if its own context for that one is in `run`.
    pub(super) fn note_desertion(&mut self, context: Context, peer: PeerId, run: Run) {
        if let Some(Scope { group, .. }) = self.scopes.get(&context)
            && let Some(rank) = group.rank_of(peer)
            && run.contains(group.member(rank).context)
        {
            self.on_desertion(context, rank);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::protocol::seeded;

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn runs_hold_each_past_context_that_is_not_kept_and_none_to_come(
            newest in prop_oneof![0..40u32, any::<u32>()],
            kept in vec(0..30u32, 0..20),
        ) {
            let newest = Context(newest << 2);
            let aged = |age: u32| Context(newest.0.wrapping_sub(age.wrapping_mul(Context::STEP)));
            let runs = Run::around(kept.iter().map(|&age| aged(age)), newest);
            let is_told = |age| runs.iter().any(|run| run.contains(aged(age)));
            let horizon = HORIZON / Context::STEP;
            for age in (0..40).chain([horizon - 1]) {
                prop_assert_eq!(is_told(age), !kept.contains(&age));
            }
            for ahead in [1, 2, horizon] {
                prop_assert!(!is_told(ahead.wrapping_neg()));
            }
            prop_assert!(runs.len() <= kept.len() + 1);
        }
    }
}
