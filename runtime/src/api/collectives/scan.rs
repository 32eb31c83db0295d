//! The algorithms of the scans: by doubling if short, and chunk by chunk along the ranks if long.

use super::Collective;
use super::broadcast::LINK;
use super::combine::Combiner;
use super::combine::sealed::Side;
use super::memory::{Apart, copy};
use super::reduce::Partial;
use crate::Result;
use crate::protocol::CollectiveKind;

impl Collective<'_> {
    /// Scans one chunk of a vector of `len` bytes.
    pub(super) async fn scan(
        &self,
        kind: CollectiveKind,
        len: usize,
        how: &Combiner<'_>,
        mut partial: Partial<'_>,
    ) -> Result<()> {
        partial.settle().await;
        let (team, values) = (self.everyone(), partial.values);
        let (all, is_exclusive) = (0..values.len(), kind == CollectiveKind::ExclusiveScan);
        let leg =
            |rank: Option<usize>| Some((rank.filter(|&r| r < team.size)?, all.clone().into()));
        // The result of the lower ranks that this one has heard of.
        let mut lower = self.scratch(all.len())?;
        let (to, from) = (leg(Some(team.me + 1)), leg(team.me.checked_sub(1)));

        // Filling the chain takes a step for each rank, and doubling takes log₂ p for each chunk.
        if len / LINK * team.doublings().count() >= team.size {
            if let Some((from, span)) = from {
                self.receive(from, &mut lower[..], span).await?;
                how.combine(values, &lower, Side::Lower).await;
            }
            self.exchange(&mut *values, to, None).await?;
        } else {
            let mut theirs = self.scratch(all.len())?;
            for distance in team.doublings() {
                let (to, from) =
                    (leg(Some(team.me + distance)), leg(team.me.checked_sub(distance)));
                self.exchange(Apart(&*values, &mut theirs[..]), to, from).await?;
                if distance > team.me {
                    continue;
                }
                how.combine(values, &theirs, Side::Lower).await;
                if distance == 1 {
                    std::mem::swap(&mut lower, &mut theirs);
                } else if is_exclusive {
                    how.combine(&mut lower, &theirs, Side::Lower).await;
                }
            }
        }
        if is_exclusive {
            copy(&lower[..], all.clone(), values, 0).await;
        }
        Ok(())
    }
}
