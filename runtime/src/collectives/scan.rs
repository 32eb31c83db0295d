//! Scans: by recursive doubling if short, and chunk by chunk along a chain of the ranks if long.

use super::broadcast::CHAIN_SEGMENT;
use super::{Collective, Duplex, PartialResult, Side, copy};
use crate::Result;
use crate::protocol::CollectiveKind;

impl Collective<'_> {
    /// Scans one chunk of a vector of `len` bytes.
    pub async fn scan(
        &self,
        kind: CollectiveKind,
        len: usize,
        mut partial: PartialResult<'_>,
    ) -> Result<()> {
        partial.fill_all().await;
        let (group, PartialResult { combiner, values, .. }) = (self.everyone(), partial);
        let (all, is_exclusive) = (0..values.len(), kind == CollectiveKind::ExclusiveScan);
        let half =
            |rank: Option<usize>| Some((rank.filter(|&r| r < group.size)?, all.clone().into()));
        let edges = |gap| (half(Some(group.me + gap)), half(group.me.checked_sub(gap)));
        // The combined values of the lower ranks that have been received so far.
        let mut lower = self.scratch(all.len())?;

        // Filling the chain takes a step for each rank, and doubling takes log₂ p for each chunk.
        if len / CHAIN_SEGMENT * group.doublings().count() >= group.size {
            let (to, from) = edges(1);
            if let Some((from, span)) = from {
                self.receive(from, &mut lower[..], span).await?;
                combiner.combine(values, &lower, Side::Lower).await;
            }
            self.exchange(&mut *values, to, None).await?;
        } else {
            let mut theirs = self.scratch(all.len())?;
            for distance in group.doublings() {
                let (to, from) = edges(distance);
                self.exchange(Duplex(&*values, &mut theirs[..]), to, from).await?;
                if distance > group.me {
                    continue;
                }
                combiner.combine(values, &theirs, Side::Lower).await;
                if distance == 1 {
                    std::mem::swap(&mut lower, &mut theirs);
                } else if is_exclusive {
                    combiner.combine(&mut lower, &theirs, Side::Lower).await;
                }
            }
        }
        if is_exclusive {
            copy(&lower[..], all.clone(), values, 0).await;
        }
        Ok(())
    }
}
