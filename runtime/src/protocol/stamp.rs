//! The tag of a collective's messages, which says what their sender takes it to be.
//!
//! From the top, a stamp has 24 bits of serial number, 5 of kind, 4 of reduction, and remainders of the
//! root and the length in 15 and 16. Between two ranks, the messages of one collective match in order.

use telpher_datatype::Op;

const SERIAL_SHIFT: u32 = 40;
const KIND_SHIFT: u32 = 35;
const OP_SHIFT: u32 = 31;
const ROOT_SHIFT: u32 = 16;

/// The largest primes that fit, so that no power of two is lost in a remainder.
const ROOTS: usize = 32_749;
const LENGTHS: usize = 65_521;

macro_rules! kinds {
    ($($kind:ident $name:literal),* $(,)?) => {
        /// A collective, as users know it. The discriminants travel: add new ones at the end.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum Kind { $($kind),* }

        const NAMES: &[&str] = &[$($name),*];
    };
}

kinds! {
    Barrier "barrier",
    Broadcast "broadcast",
    Reduce "reduce",
    Allreduce "allreduce",
    ReduceScatter "reduce_scatter",
    Scan "scan",
    ExclusiveScan "exclusive_scan",
    Gather "gather",
    GatherVarying "gather_varying",
    Scatter "scatter",
    ScatterVarying "scatter_varying",
    Allgather "allgather",
    AllgatherVarying "allgather_varying",
    Alltoall "alltoall",
    AlltoallVarying "alltoall_varying",
    Dup "dup",
    Split "split",
    SplitByHost "split_by_host",
    Grid "grid",
    Window "window",
    Fence "fence",
    Lend "lend",
    HaloPlan "halo_plan",
    Halo "halo",
}

/// What the ranks of a collective must agree on.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Terms {
    pub kind: Kind,
    /// `None` for a user's own reduction, or none.
    pub op: Option<Op>,
    pub root: usize,
    /// A length, or a digest of several.
    pub len: usize,
}

impl From<Kind> for Terms {
    #[inline]
    fn from(kind: Kind) -> Self {
        Self { kind, op: None, root: 0, len: 0 }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Stamp(pub u64);

impl Stamp {
    #[inline]
    pub fn new(serial: u64, Terms { kind, op, root, len }: Terms) -> Self {
        let op = op.map_or(0, |op| op as u64 % 15 + 1);
        let (root, len) = ((root % ROOTS) as u64, (len % LENGTHS) as u64);
        let terms = (kind as u64) << KIND_SHIFT | op << OP_SHIFT | root << ROOT_SHIFT | len;
        Self(serial << SERIAL_SHIFT | terms)
    }

    #[inline]
    pub(super) fn serial(self) -> u32 {
        (self.0 >> SERIAL_SHIFT) as u32
    }

    /// Whether it is of an earlier collective. Serial numbers wrap, but credits keep a rank from getting
    /// anywhere near 2^23 collectives ahead of another.
    #[inline]
    pub(super) fn precedes(self, other: Self) -> bool {
        (self.serial().wrapping_sub(other.serial()) << 8).cast_signed() < 0
    }

    /// What the rank that sent `theirs` has done, given that it disagrees with the one that has this stamp.
    pub(super) fn complaint(self, theirs: Self) -> String {
        let differs_from = |shift| (self.0 ^ theirs.0) >> shift != 0;
        let (ours, named) = (self.name(), theirs.name());
        if self == theirs {
            format!("gives `{named}` other lengths or elements")
        } else if differs_from(SERIAL_SHIFT) {
            format!("disagreed with this rank about an earlier `{named}`")
        } else if differs_from(KIND_SHIFT) {
            format!("is in `{named}`, while this rank is in `{ours}`")
        } else if differs_from(OP_SHIFT) {
            format!("gives `{named}` another reduction")
        } else if differs_from(ROOT_SHIFT) {
            format!("gives `{named}` another root")
        } else {
            format!("gives `{named}` another length")
        }
    }

    pub fn name(self) -> &'static str {
        NAMES.get((self.0 >> KIND_SHIFT) as usize % 32).unwrap_or(&"an unknown collective")
    }
}

const _: () = assert!(NAMES.len() <= 32);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn order_of_stamps_survives_the_wrap_of_their_serial_numbers() {
        let stamp = |serial, kind: Kind| Stamp::new(serial, kind.into());
        for serial in [0, (1 << 23) - 1, (1 << 24) - 1, u64::from(u32::MAX)] {
            let (early, late) = (stamp(serial, Kind::Halo), stamp(serial + 1, Kind::Barrier));
            assert!(early.precedes(late) && !late.precedes(early));
            assert!(!stamp(serial, Kind::Barrier).precedes(early));
        }
    }

    #[test]
    fn complaint_names_the_first_term_that_differs() {
        let terms = Terms { kind: Kind::Reduce, op: Some(Op::Sum), root: 1, len: 8 };
        let about = |theirs| Stamp::new(5, terms).complaint(Stamp::new(5, theirs));
        assert_eq!(about(Kind::Scan.into()), "is in `scan`, while this rank is in `reduce`");
        assert_eq!(about(Terms { op: None, ..terms }), "gives `reduce` another reduction");
        assert_eq!(about(Terms { root: 0, len: 0, ..terms }), "gives `reduce` another root");
        assert_eq!(about(Terms { len: 8 + (1 << 32), ..terms }), "gives `reduce` another length");
    }
}
