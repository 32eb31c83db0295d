//! A rank's exit status, and the choice of the root cause among several failures.

#![forbid(unsafe_code)]

use std::fmt;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use crate::bootstrap::server::Departure;

/// The [`Exit::blame_score`] of a rank that was killed or crashed, which is never a reaction to another rank's failure.
const KILLED: u8 = 3;

/// A rank whose process has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Exit {
    pub rank: u32,
    pub status: ExitStatus,
}

impl Exit {
    /// The status as a shell would give it.
    pub fn code(self) -> u8 {
        self.status.code().or(self.status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8
    }

    /// The predicate of a sentence about the rank, such as "exited with status 3".
    pub fn how(self) -> String {
        let Some(signal) = self.status.signal() else {
            return format!("exited with status {}", self.code());
        };
        // The standard library has the signal's name: "signal: 9 (SIGKILL)".
        let status = self.status.to_string();
        let name = status.split_once(" (").map_or(String::new(), |(_, name)| format!(" ({name}"));
        format!("was killed by signal {signal}{name}")
    }

    /// Of two failures close in time, returns the likelier cause of the other.
    ///
    /// A dying rank's sockets close before its parent is notified, so a peer can notice, fail and be reported first.
    /// Such a peer returns an error, panics or aborts; it is not killed.
    fn likelier_cause(self, later: Self) -> Self {
        if later.blame_score() > self.blame_score() { later } else { self }
    }

    /// The higher the score, the less the status looks like a reaction to a lost peer.
    fn blame_score(self) -> u8 {
        match i32::from(self.code()) {
            1 | 101 => 0,
            code if [libc::SIGABRT, libc::SIGPIPE].contains(&(code - 128)) => 1,
            ..=128 | 255 => 2,
            _ => KILLED,
        }
    }
}

/// Picks the root cause among `failures`, which are in the order reported and must not be empty.
///
/// A failing rank notifies its peers before its process exits, so they may exit first. Start from the likeliest cause
/// by exit status. Then move to the failed rank that it saw leave first, and so on, going back in time with each step.
pub(super) fn blame(failures: &[Exit], departures: &[Departure]) -> Exit {
    let likeliest = failures[1..].iter().copied().fold(failures[0], Exit::likelier_cause);
    let cause = |&(exit, before): &(Exit, Duration)| {
        let seen = departures.iter().filter(|seen| seen.witness == exit.rank && seen.at < before);
        let failed = seen
            .filter_map(|seen| Some((*failures.iter().find(|it| it.rank == seen.rank)?, seen.at)));
        failed.min_by_key(|&(_, at)| at).filter(|_| exit.blame_score() < KILLED)
    };
    let chain = std::iter::successors(Some((likeliest, Duration::MAX)), cause);
    chain.last().map_or(likeliest, |(exit, _)| exit)
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} {}", self.rank, self.how())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn exited(code: i32) -> Exit {
        Exit { rank: 0, status: ExitStatus::from_raw(code << 8) }
    }

    fn killed(signal: i32) -> Exit {
        Exit { rank: 1, status: ExitStatus::from_raw(signal) }
    }

    #[test]
    fn reaction_to_a_failure_is_not_blamed_even_if_reported_first() {
        for cause in [exited(3), exited(137), killed(libc::SIGKILL), killed(libc::SIGSEGV)] {
            for reaction in [exited(1), exited(101), killed(libc::SIGABRT)] {
                assert_eq!(reaction.likelier_cause(cause), cause);
                assert_eq!(cause.likelier_cause(reaction), cause);
            }
        }
        assert_eq!(exited(3).likelier_cause(exited(4)), exited(3));
    }

    #[test]
    fn rank_that_was_seen_to_leave_first_is_blamed() {
        let failures = [2, 0, 1].map(|rank| Exit { rank, ..exited(1) });
        let saw = |(witness, rank, at)| Departure { witness, rank, at: Duration::from_secs(at) };
        let blamed =
            |seen: &[_]| blame(&failures, &Vec::from_iter(seen.iter().copied().map(saw))).rank;
        assert_eq!(blamed(&[]), 2);
        assert_eq!(blamed(&[(2, 3, 1), (2, 0, 3), (0, 1, 2)]), 1, "rank 3 has not failed");
        assert_eq!(blamed(&[(2, 1, 1), (1, 2, 2), (1, 0, 3)]), 1, "it saw the others only later");
        let crashed = killed(libc::SIGSEGV);
        assert_eq!(blame(&[exited(1), crashed], &[saw((1, 0, 1))]), crashed);
    }
}
