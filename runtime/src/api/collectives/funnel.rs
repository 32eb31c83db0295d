//! Barriers and short allreduces among ranks that share cores.
//!
//! There the cost is not in the steps but in how often a rank must be given a core. Doubling needs every rank
//! in every step. A wide tree, up and down again, needs most ranks only once.

use super::Collective;
use super::combine::Combiner;
use super::combine::sealed::Side;
use super::team::Team;
use crate::Result;

/// How many ranks each level of the tree joins. A parent takes in that many while one switch of processes
/// would pass.
const WIDTH: usize = 16;

impl Collective<'_> {
    /// Whether the ranks of `team` are better off with a [`funnel`](Self::funnel). All agree on that.
    #[inline]
    pub(super) fn is_crowded(&self, team: Team<'_>) -> bool {
        team.size > 2 && self.world.shared.is_crowded.get().is_some()
    }

    /// Combines `values` in the order of the places, and gives everyone the result.
    pub(super) async fn funnel(
        &self,
        team: Team<'_>,
        how: Option<&Combiner<'_>>,
        values: &mut [u8],
    ) -> Result<()> {
        let (all, mut theirs) = (0..values.len(), self.scratch(values.len())?);
        let children = |gap: usize| {
            (team.me + gap..team.size.min(team.me + gap * WIDTH)).step_by(gap).map(|c| team.rank(c))
        };
        let mut gap = 1;
        while gap < team.size && team.me.is_multiple_of(gap * WIDTH) {
            for child in children(gap) {
                self.receive(child, &mut theirs[..], all.clone()).await?;
                if let Some(how) = how {
                    how.combine(values, &theirs, Side::Higher).await;
                }
            }
            gap *= WIDTH;
        }
        if team.me != 0 {
            let parent = team.rank(team.me - team.me % (gap * WIDTH));
            self.swap((parent, values), (parent, &mut theirs)).await?;
            values.copy_from_slice(&theirs);
        }
        while gap > 1 {
            gap /= WIDTH;
            for child in children(gap) {
                self.send(child, &*values, all.clone()).await?;
            }
        }
        Ok(())
    }
}
