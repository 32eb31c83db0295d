//! How a rank ended, and which of several failures brought on the others.

#![forbid(unsafe_code)]

use std::fmt;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use crate::bootstrap::host::Departure;

/// The suspicion on a rank that was killed or has crashed, which is no reaction to another's failure.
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

    /// What follows the rank in a sentence about it.
    pub fn how(self) -> String {
        let Some(signal) = self.status.signal() else {
            return format!("exited with status {}", self.code());
        };
        // The standard library has the signal's name: "signal: 9 (SIGKILL)".
        let status = self.status.to_string();
        let name = status.split_once(" (").map_or(String::new(), |(_, name)| format!(" ({name}"));
        format!("was killed by signal {signal}{name}")
    }

    /// Of two failures close together, the one that more likely caused the other.
    ///
    /// A dying rank's sockets close before its parent is told, so a peer can notice, fail and be
    /// reported first. Such a peer returns an error, panics or aborts; it is not killed.
    fn or_its_cause(self, later: Self) -> Self {
        if later.suspicion() > self.suspicion() { later } else { self }
    }

    fn suspicion(self) -> u8 {
        match i32::from(self.code()) {
            1 | 101 => 0,
            code if [libc::SIGABRT, libc::SIGPIPE].contains(&(code - 128)) => 1,
            ..=128 | 255 => 2,
            _ => KILLED,
        }
    }
}

/// Which of `failures`, in the order of their reports, brought on the others. There is at least one.
///
/// A rank that fails tells its peers before its process ends, so they may end first. So from the likeliest by its
/// status, this follows what each rank says that it saw leave before it was itself seen to.
pub(super) fn blame(failures: &[Exit], departures: &[Departure]) -> Exit {
    let likeliest = failures[1..].iter().copied().fold(failures[0], Exit::or_its_cause);
    let cause = |&(exit, before): &(Exit, Duration)| {
        let seen = departures.iter().filter(|seen| seen.witness == exit.rank && seen.at < before);
        let failed = seen
            .filter_map(|seen| Some((*failures.iter().find(|it| it.rank == seen.rank)?, seen.at)));
        failed.min_by_key(|&(_, at)| at).filter(|_| exit.suspicion() < KILLED)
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
    fn bystander_that_is_reported_first_is_not_blamed() {
        for cause in [exited(3), exited(137), killed(libc::SIGKILL), killed(libc::SIGSEGV)] {
            for bystander in [exited(1), exited(101), killed(libc::SIGABRT)] {
                assert_eq!(bystander.or_its_cause(cause), cause);
                assert_eq!(cause.or_its_cause(bystander), cause);
            }
        }
        assert_eq!(exited(3).or_its_cause(exited(4)), exited(3));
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
