//! Which of the bytes in a socket are frames. The kernel only says how many it holds.

use std::collections::VecDeque;

/// Below this many runs, dropping the old ones is not worth a system call.
const FEW: usize = 64;

/// What has been written to a socket, oldest first. Earlier bytes that the socket still holds are frames.
#[derive(Default)]
pub(crate) struct History(VecDeque<Run>);

/// Bytes of transfers, and the bytes of frames that followed them.
struct Run {
    transfers: usize,
    frames: usize,
}

impl History {
    pub fn note_frames(&mut self, len: usize) {
        if let Some(run) = self.0.back_mut() {
            run.frames = run.frames.saturating_add(len);
        }
    }

    /// `held` says how many bytes the socket holds, these included.
    pub fn note_transfers(&mut self, len: usize, held: impl FnOnce() -> usize) {
        if let Some(run) = self.0.back_mut().filter(|run| run.frames == 0) {
            run.transfers = run.transfers.saturating_add(len);
        } else if len != 0 {
            self.0.push_back(Run { transfers: len, frames: 0 });
            if self.0.len().is_multiple_of(FEW) {
                let (runs, _) = self.last(held());
                self.0.drain(..self.0.len() - runs);
            }
        }
    }

    /// How many of the last `held` bytes are frames.
    pub fn frames_among(&self, held: usize) -> usize {
        held - self.last(held).1
    }

    /// How many runs the last `len` bytes reach into, and how many of those bytes are of transfers.
    fn last(&self, mut len: usize) -> (usize, usize) {
        let (mut runs, mut transfers) = (0, 0);
        for run in self.0.iter().rev() {
            if len == 0 {
                break;
            }
            len = len.saturating_sub(run.frames);
            let taken = len.min(run.transfers);
            (runs, transfers, len) = (runs + 1, transfers + taken, len - taken);
        }
        (runs, transfers)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_are_counted_exactly_in_bounded_memory() {
        const HELD: usize = 200;
        let mut rng = fastrand::Rng::with_seed(1);
        let (mut history, mut is_frame) = (History::default(), vec![true; HELD]);
        for _ in 0..5000 {
            let (len, is_of_frames) = (rng.usize(..30), rng.bool());
            is_frame.extend(vec![is_of_frames; len]);
            if is_of_frames {
                history.note_frames(len);
            } else {
                history.note_transfers(len, || HELD);
            }
            let held = rng.usize(..=HELD);
            let expected = is_frame.iter().rev().take(held).filter(|&&it| it).count();
            assert_eq!(history.frames_among(held), expected);
            assert!(history.0.len() <= FEW);
        }
    }
}
