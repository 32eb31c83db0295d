//! A server's record of its meeting: a slot for each rank, and the rules for absent and departed ranks.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use tokio::sync::watch;

use super::wire;

/// Gathers a contribution from every rank of one job, round after round.
#[derive(Clone)]
pub(crate) struct SlotTable {
    pub ranks: u32,
    /// By rank, whether the slot has been given out.
    is_taken: Arc<[AtomicBool]>,
    state: watch::Sender<TableState>,
}

#[derive(Default)]
struct TableState {
    /// By rank, for the current exchange.
    contributions: Vec<Option<Vec<u8>>>,
    /// How many exchanges have been completed.
    round: u64,
    /// The encoded reply to the last exchange. The next exchange cannot complete before every rank has read it.
    reply: Arc<[u8]>,
    /// Why no more exchanges can complete. It is the first cause, not the departures that follow from it.
    failure: Option<String>,
}

impl SlotTable {
    pub fn new(ranks: u32) -> Self {
        let is_taken = (0..ranks).map(|_| false.into()).collect();
        let state = TableState { contributions: vec![None; ranks as usize], ..Default::default() };
        Self { ranks, is_taken, state: watch::Sender::new(state) }
    }

    /// Gives out the slot of `rank`, once, or says why not.
    pub fn claim(&self, rank: u32) -> Result<RankSlot, String> {
        match self.is_taken.get(rank as usize).map(|slot| slot.swap(true, SeqCst)) {
            None => Err(format!("a job of {} has no rank {rank}", self.ranks)),
            Some(true) => Err(format!("another process has already joined as rank {rank}")),
            Some(false) => Ok(RankSlot { table: self.clone(), rank }),
        }
    }

    /// Fails every exchange that is not yet complete. `how` is such as "exited with status 1".
    pub fn leave(&self, rank: u32, how: &str) {
        self.fail(format!("rank {rank} {how} before all had joined"));
    }

    pub fn fail(&self, cause: String) {
        self.state.send_if_modified(|state| state.fail(cause));
    }

    /// Whether every slot has been given out.
    pub fn is_full(&self) -> bool {
        self.is_taken.iter().all(|slot| slot.load(SeqCst))
    }

    pub fn has_failed(&self) -> bool {
        self.state.borrow().failure.is_some()
    }

    /// Waits for the meeting to fail, and returns the cause.
    pub async fn failure(&self) -> String {
        let mut changes = self.state.subscribe();
        let failed = changes.wait_for(|state| state.failure.is_some()).await;
        failed.ok().and_then(|state| state.failure.clone()).unwrap_or_default()
    }
}

impl TableState {
    /// Completes the exchange if it can, and returns whether it did.
    fn try_complete(&mut self) -> bool {
        let is_complete = self.failure.is_none() && self.missing().next().is_none();
        if is_complete {
            let all: Vec<_> = self.contributions.iter_mut().filter_map(Option::take).collect();
            self.reply = wire::encode_gathered(&all);
            self.round += 1;
        }
        is_complete
    }

    /// Returns whether this is the first failure.
    fn fail(&mut self, cause: String) -> bool {
        let is_first = self.failure.is_none();
        self.failure.get_or_insert(cause);
        is_first
    }

    fn missing(&self) -> impl Iterator<Item = u32> {
        (0..).zip(&self.contributions).filter_map(|(rank, data)| data.is_none().then_some(rank))
    }
}

/// One rank's hold on its slot. Dropping it fails the meeting.
pub(crate) struct RankSlot {
    table: SlotTable,
    pub rank: u32,
}

impl RankSlot {
    /// As [`Meeting::exchange`](super::Meeting::exchange), but returns the reply for [`wire::receive_gathered`].
    pub async fn exchange_within(
        &mut self,
        contribution: Vec<u8>,
        time_limit: Duration,
    ) -> Result<Arc<[u8]>, String> {
        let mut changes = self.table.state.subscribe();
        let mut round = 0;
        self.table.state.send_if_modified(|state| {
            round = state.round;
            state.contributions[self.rank as usize] = Some(contribution);
            state.try_complete()
        });
        let is_over = |state: &TableState| state.round > round || state.failure.is_some();
        drop(crate::clock::timeout(time_limit, changes.wait_for(is_over)).await);

        self.table.state.send_if_modified(|state| {
            !is_over(state) && state.fail(super::describe_missing(state.missing(), time_limit))
        });
        let state = changes.borrow();
        match &state.failure {
            Some(cause) if state.round == round => Err(cause.clone()),
            _ => Ok(state.reply.clone()),
        }
    }
}

impl Drop for RankSlot {
    fn drop(&mut self) {
        self.table.leave(self.rank, "left");
    }
}

#[cfg(test)]
mod tests {
    use futures::future::join_all;

    use super::*;

    const TIME_LIMIT: Duration = Duration::from_secs(20);

    #[tokio::test(flavor = "multi_thread")]
    async fn every_rank_gets_every_contribution_of_its_own_round() {
        let table = SlotTable::new(5);
        let ranks = (0..5).map(|rank| table.claim(rank).unwrap()).map(|mut slot| {
            tokio::spawn(async move {
                let me = slot.rank as u8;
                for round in 0..200 {
                    let expected: Vec<_> = (0..5).map(|rank| vec![rank, round]).collect();
                    let reply = slot.exchange_within(vec![me, round], TIME_LIMIT).await.unwrap();
                    assert_eq!(
                        wire::receive_gathered(&mut &*reply, 5).await.unwrap(),
                        Ok(expected)
                    );
                }
            })
        });
        for rank in tokio::time::timeout(TIME_LIMIT, join_all(ranks)).await.unwrap() {
            rank.unwrap();
        }
    }

    #[tokio::test]
    async fn first_rank_to_leave_is_the_one_named() {
        let table = SlotTable::new(4);
        let [mut waiting, second, first, mut late] = [0, 1, 2, 3].map(|r| table.claim(r).unwrap());
        let (early, ()) = tokio::join!(waiting.exchange_within(vec![], TIME_LIMIT), async {
            drop(first);
            drop(second);
        });
        for result in [early, late.exchange_within(vec![], TIME_LIMIT).await] {
            assert_eq!(result.unwrap_err(), "rank 2 left before all had joined");
        }
    }

    #[tokio::test]
    async fn ranks_that_never_come_are_named() {
        let mut slot = SlotTable::new(3).claim(1).unwrap();
        let cause = slot.exchange_within(vec![], Duration::from_millis(5)).await.unwrap_err();
        assert!(cause.starts_with("ranks 0, 2 did not join within 5ms"), "{cause}");
    }
}
