//! How late a timer is while its thread also moves a message.

use std::time::Duration;

use anyhow::Result;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};

use super::timer::Timer;
use super::work::Pair;

const PERIOD: Duration = Duration::from_millis(1);

/// The length of a trial without a message.
const IDLE_TRIAL: Duration = Duration::from_millis(300);

impl Pair<'_> {
    pub async fn lateness(self, len: usize, timer: &mut Timer<'_>) -> Result<()> {
        let (mut message, (report, reports)) = (vec![1u8; len], std::sync::mpsc::channel());
        while timer.next_trial().await?.is_some() {
            let (mut ticker, report) = (JoinSet::new(), report.clone());
            ticker.spawn(async move {
                loop {
                    let due = Instant::now() + PERIOD;
                    sleep_until(due).await;
                    _ = report.send(due.elapsed());
                }
            });
            if len == 0 {
                sleep(IDLE_TRIAL).await;
            } else if self.is_root {
                self.peer.recv(0, &mut message).await?;
            } else {
                self.peer.send(0, &message).await?;
            }
        }
        let mut delays: Vec<_> = reports.try_iter().collect();
        delays.sort();
        timer.figure = delays.get(delays.len() * 99 / 100).copied();
        Ok(())
    }
}
