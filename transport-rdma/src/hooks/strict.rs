//! The hooks of a build under test: a strict card in front of the real device.
//!
//! Soft-RoCE frees a send queue's entries when they are acknowledged, and has generous limits. A
//! card frees them only when a completion is polled, and refuses what is over its limits. These
//! hooks see the arguments of the verbs calls, keep books of their own, and refuse in its place.

#![forbid(unsafe_code)]

use std::collections::{HashMap, VecDeque};
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rdma_sys::{self as sys, ibv_send_flags as Flags, ibv_wr_opcode as opcode};

use crate::verbs::Limits;

/// The card that an endpoint under test appears to have. Clones share their books.
///
/// The default is no card at all, so that a build with these hooks behaves as one without them
/// until a test asks for [rules](Self::new).
#[derive(Clone, Debug, Default)]
pub struct Hooks(Option<Arc<Mutex<Books>>>);

/// The limits of that card. The defaults are lower than any real one's.
#[derive(Clone, Copy, Debug)]
pub struct Rules {
    /// The most bytes that can be sent inline.
    pub inline: usize,
    /// The most reads in flight on a queue pair.
    pub read_depth: u8,
    /// The most bytes that one work request moves.
    pub message: usize,
    /// The set-up step that fails, counting from zero.
    pub failing_step: Option<usize>,
    /// Whether queue pairs can be destroyed.
    pub destroys: bool,
    /// Whether links are probed every second. By default they are not, since each probe wakes the
    /// endpoint, and would hide a wake-up that was lost.
    pub probes: bool,
}

impl Default for Rules {
    fn default() -> Self {
        Self {
            inline: 60,
            read_depth: 2,
            message: 256 << 10,
            failing_step: None,
            destroys: true,
            probes: false,
        }
    }
}

/// What an endpoint has asked of its device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// Set-up steps, registrations among them.
    pub steps: usize,
    /// Calls that posted to a send queue.
    pub doorbells: usize,
    /// The work requests in them.
    pub requests: usize,
    /// Those that were inline.
    pub inline: usize,
    /// Those that asked for a completion.
    pub signaled: usize,
    /// Those that waited for earlier reads.
    pub fenced: usize,
}

#[derive(Debug, Default)]
struct Books {
    rules: Rules,
    counts: Counts,
    pairs: HashMap<u32, SendQueue>,
}

#[derive(Debug)]
struct SendQueue {
    depth: usize,
    inline: usize,
    /// The ids of the requests whose entries are not yet free.
    ids: VecDeque<u64>,
}

fn require(holds: bool, rule: &'static str) -> io::Result<()> {
    if holds { Ok(()) } else { Err(io::Error::other(rule)) }
}

impl Hooks {
    /// Hooks that enforce `rules`.
    pub fn new(rules: Rules) -> Self {
        Self(Some(Arc::new(Mutex::new(Books { rules, ..Books::default() }))))
    }

    /// The counts so far.
    pub fn counts(&self) -> Counts {
        self.books().map(|books| books.counts).unwrap_or_default()
    }

    fn books(&self) -> Option<MutexGuard<'_, Books>> {
        Some(self.0.as_ref()?.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// Whether the rules, if there are any, pass `test`.
    fn allow(&self, test: impl FnOnce(Rules) -> bool) -> bool {
        self.books().is_none_or(|books| test(books.rules))
    }

    pub(crate) fn before_step(&self) -> io::Result<()> {
        let Some(mut books) = self.books() else { return Ok(()) };
        books.counts.steps += 1;
        require(books.rules.failing_step != Some(books.counts.steps - 1), "injected failure")
    }

    pub(crate) fn lower_limits(&self, limits: Limits) -> Limits {
        let Some(books) = self.books() else { return limits };
        let Rules { read_depth, message, .. } = books.rules;
        Limits {
            read_depth: limits.read_depth.min(read_depth),
            message: limits.message.min(message),
            ..limits
        }
    }

    pub(crate) fn before_create(&self, inline: u32) -> io::Result<()> {
        require(
            self.allow(|rules| inline as usize <= rules.inline),
            "too much inline data asked for",
        )
    }

    /// Returns the inline size that the card grants.
    pub(crate) fn after_create(&self, pair: u32, depth: usize, inline: usize) -> usize {
        let Some(mut books) = self.books() else { return inline };
        let inline = inline.min(books.rules.inline);
        books.pairs.insert(pair, SendQueue { depth, inline, ids: VecDeque::with_capacity(depth) });
        inline
    }

    pub(crate) fn before_modify(&self, attr: &sys::ibv_qp_attr) -> io::Result<()> {
        let depth = attr.max_rd_atomic.max(attr.max_dest_rd_atomic);
        require(self.allow(|rules| depth <= rules.read_depth), "the read depth is too great")
    }

    pub(crate) fn before_destroy(&self) -> io::Result<()> {
        require(self.allow(|rules| rules.destroys), "injected failure")
    }

    pub(crate) fn allows_probes(&self) -> bool {
        self.allow(|rules| rules.probes)
    }

    pub(crate) fn before_post(
        &self,
        pair: u32,
        chain: &[sys::ibv_send_wr],
        entries: &[sys::ibv_sge],
    ) -> io::Result<()> {
        let Some(mut books) = self.books() else { return Ok(()) };
        let Books { rules, counts, pairs } = &mut *books;
        let queue = pairs.get_mut(&pair).ok_or(io::ErrorKind::NotFound)?;
        counts.doorbells += 1;
        for (request, entry) in chain.iter().zip(entries) {
            let has = |flag: Flags| request.send_flags & flag.0 != 0;
            let len = entry.length as usize;
            require(queue.ids.len() < queue.depth, "the send queue is full")?;
            require(len != 0 || request.num_sge == 0, "an entry is empty")?;
            require(len <= rules.message, "a request is too long")?;
            if has(Flags::IBV_SEND_INLINE) {
                require(len <= queue.inline, "too much inline data")?;
                require(request.opcode != opcode::IBV_WR_RDMA_READ, "a read cannot be inline")?;
            }
            queue.ids.push_back(request.wr_id);
            counts.requests += 1;
            counts.inline += usize::from(has(Flags::IBV_SEND_INLINE));
            counts.signaled += usize::from(has(Flags::IBV_SEND_SIGNALED));
            counts.fenced += usize::from(has(Flags::IBV_SEND_FENCE));
        }
        Ok(())
    }

    pub(crate) fn after_completion(&self, pair: u32, id: u64) {
        if let Some(mut books) = self.books()
            && let Some(queue) = books.pairs.get_mut(&pair)
        {
            while queue.ids.pop_front().is_some_and(|oldest| oldest != id) {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::verbs::Request;

    #[test]
    fn hooks_without_rules_change_nothing() {
        let hooks = Hooks::default();
        assert!(hooks.allows_probes() && hooks.before_create(220).is_ok());
        assert_eq!(hooks.after_create(7, 0, 220), 220);
        let probe = Request::probe(());
        assert!(hooks.before_post(7, &[probe.encode(0, Flags(0))], &[probe.entry()]).is_ok());
    }

    #[test]
    fn only_a_polled_completion_frees_entries() {
        let hooks = Hooks::new(Rules::default());
        hooks.after_create(7, 2, 0);
        let probe = Request::probe(());
        let post = |id| hooks.before_post(7, &[probe.encode(id, Flags(0))], &[probe.entry()]);
        assert!(post(0).is_ok() && post(1).is_ok() && post(2).is_err());
        hooks.after_completion(7, 0);
        assert!(post(2).is_ok() && post(3).is_err());
    }
}
