//! One rank's part in one agreement. It knows ranks only by their indices, and does no I/O.
//!
//! Four waves pass through the [tree](super::tree):
//!
//! ```text
//! up     Contribute   each rank merges its children's ballots with its own
//! down   Propose      the root proposes the whole ballot
//! up     Accept       each rank says that its subtree holds the proposal
//! down   Decide       the proposal is the result, and each rank returns it
//! ```
//!
//! Nobody decides until every live rank holds the proposal, and a new root proposes again what it holds. So a result
//! that one rank has returned is the result of all, whoever dies, and a rank that has returned is no longer needed:
//! the others may count it as gone.
//!
//! There is no separate path for failures. [`Consensus::advance`] compares what each neighbour should have been sent
//! with what it has been sent, whether or not the tree has changed.
//!
//! A link may also fail between two live ranks. The lower of the two then prevails: a rank believes that an ancestor
//! has gone if a still lower rank takes that ancestor's place. It tells the ancestor so, which gives up.

use std::collections::{BTreeMap, BTreeSet};

use super::tree::{Place, ancestors};
use crate::protocol::wire::{AgreementStep, Ballot, Proposal};

pub(super) struct Consensus {
    me: u32,
    size: u32,
    own: Ballot,
    gone: BTreeSet<u32>,
    place: Place,
    /// The ranks that have not gone, and that this one has written to or heard from.
    neighbours: BTreeMap<u32, Neighbour>,
    held: Option<Proposal>,
    outcome: Option<Outcome>,
    outbox: Vec<(u32, AgreementStep)>,
}

pub(super) enum Outcome {
    Decided(Ballot),
    /// The others go on without this rank.
    Excluded,
}

#[derive(Default)]
struct Neighbour {
    contribution: Option<Ballot>,
    proposal: Option<Proposal>,
    /// The root whose proposal it has accepted.
    accepted: Option<u32>,
    sent: Sent,
}

/// What a neighbour has been sent. A proposal is named by its root.
#[derive(Default)]
struct Sent {
    anything: bool,
    contribution: bool,
    proposal: Option<u32>,
    acceptance: Option<u32>,
}

impl Consensus {
    pub fn new(me: u32, size: u32, own: Ballot) -> Self {
        let (gone, neighbours, outbox) = (own.missing.clone(), BTreeMap::new(), Vec::new());
        let place = Place::new(me, size, &gone);
        Self { me, size, own, gone, place, neighbours, held: None, outcome: None, outbox }
    }

    pub fn on_gone(&mut self, index: u32) {
        if index != self.me && self.gone.insert(index) {
            self.neighbours.remove(&index);
            self.place = Place::new(self.me, self.size, &self.gone);
        }
    }

    pub fn on_message(&mut self, from: u32, step: AgreementStep) {
        if self.gone.contains(&from) {
            self.outbox.extend(step.needs_answer().then_some((from, AgreementStep::Excluded)));
            return;
        }
        if step.needs_answer() {
            // A lower rank waits for this one only as its parent, so it has passed over the ancestors in between.
            for ancestor in ancestors(self.me).take_while(|&ancestor| ancestor > from) {
                let has_met = self.neighbours.contains_key(&ancestor);
                self.outbox.extend(has_met.then_some((ancestor, AgreementStep::Excluded)));
                self.on_gone(ancestor);
            }
        }
        let neighbour = self.neighbours.entry(from).or_default();
        match step {
            AgreementStep::Enter => {}
            AgreementStep::Contribute(ballot) => neighbour.contribution = Some(ballot),
            AgreementStep::Propose(proposal) => neighbour.proposal = Some(proposal),
            AgreementStep::Accept { root } => neighbour.accepted = Some(root),
            AgreementStep::Absent => self.on_gone(from),
            AgreementStep::Decide(ballot) => self.end(from, Outcome::Decided(ballot)),
            AgreementStep::Excluded => self.end(from, Outcome::Excluded),
        }
    }

    fn end(&mut self, told_by: u32, outcome: Outcome) {
        // A rank that has decided needs no answer. One that excludes this rank may still be waiting for it.
        if let Outcome::Decided(_) = outcome {
            self.neighbours.remove(&told_by);
        }
        self.outcome.get_or_insert(outcome);
    }

    /// Takes every step that is due. Returns the outcome once there is one, which ends this rank's part.
    pub fn advance(&mut self) -> Option<Outcome> {
        if self.outcome.is_none() {
            self.contribute();
            self.propose();
            self.accept();
        }
        let Some(outcome) = self.outcome.take() else {
            for index in self.place.neighbours() {
                let sent = &mut self.neighbours.entry(index).or_default().sent;
                if !std::mem::replace(&mut sent.anything, true) {
                    self.outbox.push((index, AgreementStep::Enter));
                }
            }
            return None;
        };
        let last = match &outcome {
            Outcome::Decided(ballot) => AgreementStep::Decide(ballot.clone()),
            Outcome::Excluded => AgreementStep::Absent,
        };
        self.outbox.extend(self.neighbours.keys().map(|&index| (index, last.clone())));
        Some(outcome)
    }

    fn contribute(&mut self) {
        match self.place.parent {
            Some(parent) if self.neighbours.get(&parent).is_none_or(|it| !it.sent.contribution) => {
                if let Some(ballot) = self.subtree_ballot() {
                    self.send(parent, AgreementStep::Contribute(ballot)).contribution = true;
                }
            }
            None if self.held.is_none() => {
                self.held = self.subtree_ballot().map(|ballot| Proposal { root: self.me, ballot });
            }
            _ => {}
        }
    }

    /// The merged ballots of this rank and its children, if all have come.
    fn subtree_ballot(&self) -> Option<Ballot> {
        let contribution = |child| self.neighbours.get(child)?.contribution.as_ref();
        let ballots: Vec<_> =
            self.place.children.iter().map(contribution).collect::<Option<_>>()?;
        let mut merged = Ballot { missing: self.gone.clone(), ..self.own.clone() };
        ballots.into_iter().for_each(|ballot| merged.merge(ballot));
        Some(merged)
    }

    fn propose(&mut self) {
        match (self.place.parent, &mut self.held) {
            (Some(parent), held) => {
                let newer = self.neighbours.get_mut(&parent).and_then(|it| it.proposal.take());
                *held = newer.or(held.take());
            }
            (None, Some(held)) => held.root = self.me,
            (None, None) => {}
        }
        let Some(held) = &self.held else { return };
        for &child in &self.place.children {
            let sent = &mut self.neighbours.entry(child).or_default().sent;
            if sent.proposal.replace(held.root) != Some(held.root) {
                sent.anything = true;
                self.outbox.push((child, AgreementStep::Propose(held.clone())));
            }
        }
    }

    fn accept(&mut self) {
        let Some(&Proposal { root, ref ballot }) = self.held.as_ref() else { return };
        if !self.place.children.iter().all(|child| self.neighbours[child].accepted == Some(root)) {
            return;
        }
        let Some(parent) = self.place.parent else {
            return self.outcome = Some(Outcome::Decided(ballot.clone()));
        };
        if self.sent(parent).acceptance != Some(root) {
            self.send(parent, AgreementStep::Accept { root }).acceptance = Some(root);
        }
    }

    fn sent(&mut self, to: u32) -> &mut Sent {
        &mut self.neighbours.entry(to).or_default().sent
    }

    fn send(&mut self, to: u32, step: AgreementStep) -> &mut Sent {
        self.outbox.push((to, step));
        let sent = self.sent(to);
        sent.anything = true;
        sent
    }

    pub fn take_outbox(&mut self) -> Vec<(u32, AgreementStep)> {
        std::mem::take(&mut self.outbox)
    }

    /// The result that this rank has accepted, and that others may already have returned.
    pub fn held(&self) -> Option<&Ballot> {
        self.held.as_ref().map(|proposal| &proposal.ballot)
    }

    pub fn neighbours(&self) -> impl Iterator<Item = u32> {
        self.place.neighbours()
    }

    /// A rank that this one is waiting for.
    pub fn awaited(&self) -> Option<u32> {
        let is_late = |child: &u32| {
            self.neighbours.get(child).is_none_or(|neighbour| match &self.held {
                Some(held) => neighbour.accepted != Some(held.root),
                None => neighbour.contribution.is_none(),
            })
        };
        self.place.children.iter().copied().find(is_late).or(self.place.parent)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::wire::AgreementCall;

    /// It takes three deaths at the right moments to turn this into two results, which random runs do not find.
    #[test]
    fn child_that_holds_the_proposal_of_a_dead_root_has_not_accepted_the_next() {
        let (calls, (joiners, missing)) = ([(AgreementCall::Agree, 0); 2], Default::default());
        let ballot = Ballot { flags: 0, calls, joiners, missing };
        let proposal = |root| AgreementStep::Propose(Proposal { root, ballot: ballot.clone() });
        let mut rank = Consensus::new(2, 4, ballot.clone());
        rank.on_message(3, AgreementStep::Contribute(ballot.clone()));
        let accepts = |rank: &mut Consensus, from, step| {
            rank.on_message(from, step);
            assert!(rank.advance().is_none());
            rank.take_outbox().iter().any(|(_, step)| matches!(step, AgreementStep::Accept { .. }))
        };
        assert!(!accepts(&mut rank, 0, proposal(0)));
        assert!(accepts(&mut rank, 3, AgreementStep::Accept { root: 0 }));
        rank.on_gone(0);
        accepts(&mut rank, 1, AgreementStep::Enter);
        assert!(!accepts(&mut rank, 1, proposal(1)));
        assert!(accepts(&mut rank, 3, AgreementStep::Accept { root: 1 }));
    }
}
