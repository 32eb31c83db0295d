//! A meeting among the tasks of one process, which needs no sockets.

use async_trait::async_trait;

use crate::bootstrap::slots::{RankSlot, SlotTable};
use crate::bootstrap::{Meeting, wire};
use crate::config::Settings;
use crate::peer::PeerId;
use crate::transport::Identity;
use crate::{Error, Result};

/// One rank's side of the meeting. Dropping it leaves.
pub(super) struct LocalMeeting {
    identity: Identity,
    slot: RankSlot,
}

impl LocalMeeting {
    /// Every rank's side of a new meeting, in rank order.
    pub fn of(ranks: u32) -> impl Iterator<Item = Self> {
        let (table, key) = (SlotTable::new(ranks), telpher_auth::nonce());
        (0..ranks).map(move |rank| Self {
            identity: Identity { me: PeerId(rank), ranks, key },
            slot: table.claim(rank).expect("the table is new"),
        })
    }
}

#[async_trait]
impl Meeting for LocalMeeting {
    fn identity(&self) -> Identity {
        self.identity
    }

    async fn exchange(&mut self, own: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        let reply = self.slot.exchange_within(own, Settings::default().start_timeout).await;
        let reply = reply.map_err(|cause| Error::Startup { cause })?;
        let all = wire::receive_gathered(&mut &*reply, self.identity.ranks as usize).await;
        Ok(all.ok().and_then(Result::ok).expect("the table has encoded every rank's contribution"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_meeting_has_a_key_of_its_own() {
        let key = || LocalMeeting::of(1).next().unwrap().identity().key;
        assert_ne!(key(), key());
    }
}
