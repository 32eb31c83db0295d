//! Checking that the ranks agree on who sends what to whom, for halo plans and graphs.

use telpher_datatype::{Signature, View, ViewMut};

use super::{Blocks, Collective, Parts, digest};
use crate::{Error, Result};

/// The other rank, the length and the elements of a message.
type Edge = (usize, usize, Signature);

impl Collective<'_> {
    /// Each rank compares what every other rank plans to send to it with what it plans to receive. All ranks find a
    /// mismatch, or none does.
    pub async fn find_mismatch(
        &self,
        sends: Vec<Edge>,
        receives: Vec<Edge>,
    ) -> Result<Option<Error>> {
        let size = self.comm.size();
        let summarise = |edges: Vec<Edge>| {
            let mut digests = vec![0; size];
            for (rank, len, elements) in edges {
                self.comm.member(rank)?;
                let elements = if len == 0 { 0 } else { elements.to_bits() };
                digests[rank] = digest([digests[rank], len, elements as usize]);
            }
            Ok::<_, Error>(digests)
        };
        let (sent, expected, mut offered) =
            (summarise(sends)?, summarise(receives)?, vec![0usize; size]);
        let parts = &Parts::Consecutive(Blocks::Equal(size_of::<usize>()));
        self.alltoall((&View::from(&sent), parts), (&mut ViewMut::from(&mut offered), parts))
            .await?;

        let sender = (0..size).find(|&rank| offered[rank] != expected[rank]);
        let receiver = self.all_ready(0, sender.is_none()).await?;
        if let Some(rank) = sender {
            let cause = "plans to send what this rank does not plan to receive";
            return Ok(Some(self.disagreement(rank, cause)));
        }
        let cause = "plans to receive what another does not plan to send";
        Ok(receiver.map(|rank| Error::Collective { rank, cause: cause.into() }))
    }
}
