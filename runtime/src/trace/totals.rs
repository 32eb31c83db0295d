//! The sums behind a rank's profile. They count everything, including what its timeline leaves out.

use foldhash::HashMap;

use super::event::{Label, SpanKind, Time};
use crate::peer::PeerId;

#[derive(Clone, Copy, Default)]
pub(super) struct Total {
    pub count: u64,
    pub time: Time,
}

#[derive(Clone, Default)]
pub(super) struct Totals {
    /// A program uses a few kinds of operation, so they are searched in turn.
    pub operations: Vec<(&'static str, Total)>,
    pub phases: HashMap<&'static str, Total>,
    /// The time in which at least one operation was under way.
    pub busy: Time,
    /// By rank, how long this one has waited for it.
    pub waits: Vec<Time>,
}

impl Totals {
    #[inline]
    pub fn add_span(&mut self, Label { name, kind, .. }: Label, time: Time) {
        let total = if kind == SpanKind::Phase {
            self.phases.entry(name).or_default()
        } else {
            let is_same = |known: &str| std::ptr::eq(known, name) || known == name;
            match self.operations.iter().position(|(known, _)| is_same(known)) {
                Some(index) => &mut self.operations[index].1,
                None => &mut self.operations.push_mut((name, Total::default())).1,
            }
        };
        (total.count, total.time) = (total.count + 1, total.time + time);
    }

    #[inline]
    pub fn add_wait(&mut self, peer: PeerId, time: Time) {
        if self.waits.len() <= peer.index() {
            self.waits.resize(peer.index() + 1, 0);
        }
        self.waits[peer.index()] += time;
    }
}
