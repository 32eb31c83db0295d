//! A host's record of its meeting: a seat for each rank that calls in, and the rules for absent and departed ranks.

#![forbid(unsafe_code)]

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

/// Where the ranks of one job lay down their cards.
#[derive(Clone)]
pub(crate) struct Table {
    pub ranks: u32,
    state: watch::Sender<State>,
}

struct State {
    places: Vec<Place>,
    /// How many exchanges have been completed.
    round: u64,
    /// The cards of the last of them. The next cannot end before every rank has read these.
    dealt: Arc<[Vec<u8>]>,
    /// Why no more can be completed. It is the first cause, not the departures that follow it.
    failure: Option<String>,
}

#[derive(Clone, Default)]
struct Place {
    taken: bool,
    card: Option<Vec<u8>>,
}

impl Table {
    pub fn new(ranks: u32) -> Self {
        let places = vec![Place::default(); ranks as usize];
        let state = State { places, round: 0, dealt: Arc::default(), failure: None };
        Self { ranks, state: watch::Sender::new(state) }
    }

    /// Gives out the seat of `rank`, once, or says why not.
    pub fn seat(&self, rank: u32) -> Result<Seat, String> {
        let mut refusal = None;
        self.state.send_if_modified(|state| {
            match state.places.get_mut(rank as usize) {
                None => refusal = Some(format!("a job of {} has no rank {rank}", self.ranks)),
                Some(place) if place.taken => {
                    refusal = Some(format!("another process has already joined as rank {rank}"));
                }
                Some(place) => place.taken = true,
            }
            false
        });
        refusal.map_or_else(|| Ok(Seat { table: self.clone(), rank }), Err)
    }

    /// Fails every exchange that is not yet complete. `how` is such as "exited with status 1".
    pub fn leave(&self, rank: u32, how: &str) {
        self.fail(format!("rank {rank} {how} before all had joined"));
    }

    pub fn fail(&self, cause: String) {
        self.state.send_if_modified(|state| state.fail(|_| cause));
    }

    /// Whether every seat has been given out.
    pub fn is_full(&self) -> bool {
        self.state.borrow().places.iter().all(|place| place.taken)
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

impl State {
    /// Completes the exchange if it can, and returns whether it did.
    fn deal(&mut self) -> bool {
        let is_complete = self.failure.is_none() && self.missing().next().is_none();
        if is_complete {
            self.dealt = self.places.iter_mut().filter_map(|place| place.card.take()).collect();
            self.round += 1;
        }
        is_complete
    }

    /// Returns whether this is the first failure.
    fn fail(&mut self, cause: impl FnOnce(&Self) -> String) -> bool {
        let is_first = self.failure.is_none();
        if is_first {
            self.failure = Some(cause(self));
        }
        is_first
    }

    fn missing(&self) -> impl Iterator<Item = u32> {
        (0..).zip(&self.places).filter_map(|(rank, place)| place.card.is_none().then_some(rank))
    }
}

/// One rank's place at a [`Table`].
pub(crate) struct Seat {
    table: Table,
    pub rank: u32,
}

impl Seat {
    /// As [`Meeting::exchange`](super::Meeting::exchange). The error is the cause alone.
    pub async fn exchange_within(
        &mut self,
        card: Vec<u8>,
        patience: Duration,
    ) -> Result<Arc<[Vec<u8>]>, String> {
        let mut changes = self.table.state.subscribe();
        let mut round = 0;
        self.table.state.send_if_modified(|state| {
            round = state.round;
            state.places[self.rank as usize].card = Some(card);
            state.deal()
        });
        let is_over = |state: &State| state.round > round || state.failure.is_some();
        drop(crate::clock::timeout(patience, changes.wait_for(is_over)).await);

        self.table.state.send_if_modified(|state| {
            !is_over(state)
                && state.fail(|state| super::name_the_missing(state.missing(), patience))
        });
        let state = changes.borrow();
        match &state.failure {
            Some(cause) if state.round == round => Err(cause.clone()),
            _ => Ok(state.dealt.clone()),
        }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.table.leave(self.rank, "left");
    }
}

#[cfg(test)]
mod tests {
    use futures::future::join_all;

    use super::*;

    const PATIENCE: Duration = Duration::from_secs(20);

    #[tokio::test(flavor = "multi_thread")]
    async fn every_rank_gets_every_card_of_its_own_round() {
        let table = Table::new(5);
        let ranks = (0..5).map(|rank| table.seat(rank).unwrap()).map(|mut seat| {
            tokio::spawn(async move {
                let me = seat.rank as u8;
                for round in 0..200 {
                    let expected: Vec<_> = (0..5).map(|rank| vec![rank, round]).collect();
                    assert_eq!(
                        *seat.exchange_within(vec![me, round], PATIENCE).await.unwrap(),
                        expected
                    );
                }
            })
        });
        for rank in tokio::time::timeout(PATIENCE, join_all(ranks)).await.unwrap() {
            rank.unwrap();
        }
    }

    #[tokio::test]
    async fn first_rank_to_leave_is_the_one_named() {
        let table = Table::new(4);
        let [mut waiting, second, first, mut late] = [0, 1, 2, 3].map(|r| table.seat(r).unwrap());
        let (early, ()) = tokio::join!(waiting.exchange_within(vec![], PATIENCE), async {
            drop(first);
            drop(second);
        });
        for result in [early, late.exchange_within(vec![], PATIENCE).await] {
            assert_eq!(result.unwrap_err(), "rank 2 left before all had joined");
        }
    }

    #[tokio::test]
    async fn ranks_that_never_come_are_named() {
        let mut seat = Table::new(3).seat(1).unwrap();
        let cause = seat.exchange_within(vec![], Duration::from_millis(5)).await.unwrap_err();
        assert!(cause.starts_with("ranks 0, 2 did not come within 5ms"), "{cause}");
    }
}
