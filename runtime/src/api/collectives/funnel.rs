//! Barriers and short allreduces among ranks that share cores.
//!
//! There the cost is not in the steps but in how often a rank must be given a core. Doubling needs every rank
//! in every step. A wide tree, up and down again, needs most ranks only once.

use arrayvec::ArrayVec;

use super::Collective;
use super::combine::Combiner;
use super::combine::sealed::Side;
use super::team::Team;
use crate::Result;
use crate::driver::Boxed;

/// How many ranks each level of the tree joins. A parent takes in that many while one switch of processes
/// would pass.
const WIDTH: usize = 16;

/// The most results of children that a parent holds at once.
const DEPTH: usize = WIDTH.ilog2() as usize + 1;

impl Collective<'_> {
    /// Whether the ranks of `team` are better off with a [`funnel`](Self::funnel). All agree on that.
    #[inline]
    pub(super) fn is_crowded(&self, team: Team<'_>) -> bool {
        team.size > 2 && self.world.shared.is_crowded.get().is_some()
    }

    /// Combines `values`, and gives everyone the result. It has the bits that doubling gives, since it adds
    /// up the same pairs, and then the same pairs of those.
    pub(super) fn funnel<'a>(
        &'a self,
        team: Team<'a>,
        how: Option<&'a Combiner<'_>>,
        values: &'a mut [u8],
    ) -> Boxed<'a, Result<()>> {
        Box::pin(async move {
            let (tree, len) = (Funnel::new(team), values.len());
            // The results so far that are not yet in `values`, and how many leaves each of them all stands for.
            let mut stack = self.scratch(len * DEPTH)?;
            let mut weights =
                ArrayVec::<usize, { DEPTH + 1 }>::from_iter([tree.weight(team.me, 1)]);
            let mut gap = 1;
            while tree.leads(gap) {
                for child in tree.children(gap) {
                    let top = (weights.len() - 1) * len;
                    self.receive(team.rank(child), &mut stack[top..top + len], 0..len).await?;
                    weights.push(tree.weight(child, gap));
                    while let [ref below @ .., lower, higher] = weights[..]
                        && lower == higher
                    {
                        let (rest, top) = stack.split_at_mut(below.len() * len);
                        let start = rest.len().saturating_sub(len);
                        let into = if below.is_empty() { &mut *values } else { &mut rest[start..] };
                        if let Some(how) = how {
                            how.combine(into, &top[..len], Side::Higher).await;
                        }
                        weights.truncate(below.len());
                        weights.push(lower + higher);
                    }
                }
                gap *= WIDTH;
            }
            if team.me != 0 {
                let parent = team.rank(tree.parent(gap));
                self.swap((parent, values), (parent, &mut stack[..len])).await?;
                values.copy_from_slice(&stack[..len]);
            }
            while gap > 1 {
                gap /= WIDTH;
                for child in tree.children(gap) {
                    self.send(team.rank(child), &*values, 0..len).await?;
                }
            }
            Ok(())
        })
    }
}

/// One member's view of the tree. As in doubling, there is a power of two of *seats*, and the first few hold
/// two members each. At the level `gap`, a parent joins seats that lie so far apart.
#[derive(Clone, Copy)]
struct Funnel {
    me: usize,
    seat: usize,
    seats: usize,
    pairs: usize,
}

impl Funnel {
    fn new(Team { me, size, .. }: Team<'_>) -> Self {
        let seats = 1 << size.ilog2();
        let pairs = size - seats;
        Self { me, seat: me - pairs.min(me.div_ceil(2)), seats, pairs }
    }

    fn first_in(self, seat: usize) -> usize {
        seat + self.pairs.min(seat)
    }

    fn leads(self, gap: usize) -> bool {
        let is_first = self.me == self.first_in(self.seat);
        gap < self.seats && is_first && self.seat.is_multiple_of(gap * WIDTH)
    }

    fn parent(self, gap: usize) -> usize {
        self.first_in(self.seat - self.seat % (gap * WIDTH))
    }

    fn children(self, gap: usize) -> impl Iterator<Item = usize> {
        let end = self.seats.min(self.seat + gap * WIDTH);
        let all = if gap == 1 { self.me + 1..self.first_in(end) } else { self.seat + gap..end };
        all.step_by(gap).map(move |child| if gap == 1 { child } else { self.first_in(child) })
    }

    /// What `member` brings to the level `gap`, in half seats.
    fn weight(self, member: usize, gap: usize) -> usize {
        if gap == 1 && member < 2 * self.pairs { 1 } else { 2 * gap }
    }
}
