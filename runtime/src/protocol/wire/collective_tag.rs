//! The tag of a collective's messages. It encodes the call, so that ranks which disagree about it notice.
//!
//! From the top, the tag has 35 bits of sequence number, 5 of kind, 4 of reduction and 20 of root. The length and
//! the elements travel beside it. Between two ranks, the messages of one collective match in order.

use serde::{Deserialize, Serialize};
use telpher_datatype::{Op, Signature};

use crate::peer::PeerId;

const SEQUENCE_SHIFT: u32 = 29;
const KIND_SHIFT: u32 = 24;
const OP_SHIFT: u32 = 20;

/// No job has a higher rank.
const MAX_ROOT: usize = (1 << OP_SHIFT) - 1;

/// A frame has 48 bits for the length.
const MAX_LEN: u64 = (1 << 48) - 1;

macro_rules! kinds {
    ($($kind:ident $name:literal),* $(,)?) => {
        /// A collective, as users know it. The discriminants are on the wire, so add new kinds at the end.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum CollectiveKind { $($kind),* }

        const KINDS: &[(CollectiveKind, &str)] = &[$((CollectiveKind::$kind, $name)),*];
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
    ReverseHalo "accumulate",
    ReduceScatterVarying "reduce_scatter_varying",
    SubGrid "sub_grid",
    Graph "graph",
    NeighbourAllgather "Graph::allgather",
    NeighbourAlltoall "Graph::alltoall",
    Freeze "freeze",
}

/// What the ranks of a collective must agree on.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CollectiveArgs {
    pub kind: CollectiveKind,
    /// `None` for a user's own reduction, or none.
    pub op: Option<Op>,
    pub root: usize,
    /// A length, or a digest of several.
    pub len: usize,
}

impl From<CollectiveKind> for CollectiveArgs {
    #[inline]
    fn from(kind: CollectiveKind) -> Self {
        Self { kind, op: None, root: 0, len: 0 }
    }
}

/// Why a communicator's collectives cannot finish.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum AbortCause {
    /// The rank dropped the collective's future or the communicator, or had a local error.
    Left(PeerId),
    Closed(PeerId),
    Lost(PeerId),
    /// Two ranks made different calls. Their tags are equal if only the length or type of a block showed it.
    Disagreed([(PeerId, CollectiveTag); 2]),
}

/// The fields have fixed widths, so that two tags always fit a control frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct CollectiveTag {
    #[serde(with = "postcard::fixint::le")]
    pub tag: u64,
    #[serde(with = "postcard::fixint::le")]
    pub len: u64,
    #[serde(with = "super::frame::signature_bits")]
    pub elements: Signature,
}

impl CollectiveTag {
    #[inline]
    pub fn new(sequence: u64, CollectiveArgs { kind, op, root, len }: CollectiveArgs) -> Self {
        let op = op.map_or(0, |op| op as u64 % 15 + 1);
        let args = (kind as u64) << KIND_SHIFT | op << OP_SHIFT | root.min(MAX_ROOT) as u64;
        Self { len: MAX_LEN.min(len as u64), ..Self::of_tag(sequence << SEQUENCE_SHIFT | args) }
    }

    #[inline]
    pub fn of_tag(tag: u64) -> Self {
        Self { tag, len: 0, elements: Signature::BYTES }
    }

    /// A tag that has only a sequence number.
    pub fn numbered(sequence: u64) -> Self {
        Self::new(sequence, CollectiveKind::Barrier.into())
    }

    #[inline]
    pub fn sequence(self) -> u64 {
        self.tag >> SEQUENCE_SHIFT
    }

    /// How many collectives it comes after `other`. Sequence numbers wrap, but credits keep a rank from getting
    /// anywhere near 2^34 collectives ahead of another.
    #[inline]
    pub fn since(self, other: Self) -> i64 {
        (self.sequence().wrapping_sub(other.sequence()) << SEQUENCE_SHIFT).cast_signed()
            >> SEQUENCE_SHIFT
    }

    /// Whether it belongs to an earlier collective.
    #[inline]
    pub fn precedes(self, other: Self) -> bool {
        self.since(other) < 0
    }

    /// Whether two ranks have made the same call. Where data is only moved, its elements are compared block by block,
    /// since bytes may then stand for any type.
    #[inline]
    pub fn agrees(self, other: Self) -> bool {
        use CollectiveKind::{
            Allreduce, ExclusiveScan, Reduce, ReduceScatter, ReduceScatterVarying, Scan,
        };
        let combines = || {
            let all = [Reduce, Allreduce, ReduceScatter, ReduceScatterVarying, Scan, ExclusiveScan];
            self.kind().is_some_and(|kind| all.contains(&kind))
        };
        (self.tag, self.len) == (other.tag, other.len)
            && (self.elements == other.elements || !combines())
    }

    /// Says how the call behind `theirs` differs from this rank's.
    pub fn describe_mismatch(self, theirs: Self) -> String {
        let differs_from = |shift| (self.tag ^ theirs.tag) >> shift != 0;
        let (ours, named) = (self.name(), theirs.name());
        if differs_from(SEQUENCE_SHIFT) {
            format!("disagreed with this rank about an earlier `{named}`")
        } else if differs_from(KIND_SHIFT) {
            format!("is in `{named}`, while this rank is in `{ours}`")
        } else {
            let difference = self.difference(theirs).unwrap_or("other lengths or elements".into());
            format!("gives `{named}` {difference}")
        }
    }

    /// The argument in which `theirs` differs, if it is of the same call.
    pub fn difference(self, theirs: Self) -> Option<String> {
        let data = |tag: Self| match tag.elements {
            Signature::BYTES => format!("{} bytes", tag.len),
            elements => format!("{} bytes of {elements}", tag.len),
        };
        let differs_from = |shift| (self.tag ^ theirs.tag) >> shift != 0;
        Some(match self.kind() {
            _ if self == theirs || differs_from(KIND_SHIFT) => return None,
            _ if differs_from(OP_SHIFT) => "another reduction".into(),
            _ if differs_from(0) => "another root".into(),
            _ if self.len == theirs.len => {
                format!("other elements ({}, against {})", theirs.elements, self.elements)
            }
            Some(CollectiveKind::AllgatherVarying | CollectiveKind::ReduceScatterVarying) => {
                "other counts".into()
            }
            Some(CollectiveKind::Grid) => "another shape".into(),
            Some(CollectiveKind::SubGrid) => "other axes".into(),
            _ => format!("another length ({}, against {})", data(theirs), data(self)),
        })
    }

    fn kind_and_name(self) -> Option<(CollectiveKind, &'static str)> {
        KINDS.get((self.tag >> KIND_SHIFT) as usize % 32).copied()
    }

    pub fn kind(self) -> Option<CollectiveKind> {
        self.kind_and_name().map(|(kind, _)| kind)
    }

    /// The root's rank in the communicator, for a collective that has one.
    pub fn root(self) -> Option<usize> {
        use CollectiveKind::{Broadcast, Gather, GatherVarying, Reduce, Scatter, ScatterVarying};
        let is_rooted = matches!(
            self.kind()?,
            Broadcast | Reduce | Gather | GatherVarying | Scatter | ScatterVarying
        );
        is_rooted.then_some(self.tag as usize & MAX_ROOT)
    }

    pub fn name(self) -> &'static str {
        self.kind_and_name().map_or("an unknown collective", |(_, name)| name)
    }
}

const _: () = assert!(KINDS.len() <= 32);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn order_of_tags_survives_the_wrap_of_their_sequence_numbers() {
        let tag = |sequence, kind: CollectiveKind| CollectiveTag::new(sequence, kind.into());
        for sequence in [0, (1 << 34) - 1, (1 << 35) - 1, u64::MAX - 1] {
            let (early, late) =
                (tag(sequence, CollectiveKind::Halo), tag(sequence + 1, CollectiveKind::Barrier));
            assert!(early.precedes(late) && !late.precedes(early));
            assert!(!tag(sequence, CollectiveKind::Barrier).precedes(early));
        }
    }

    #[test]
    fn mismatch_names_the_first_argument_that_differs() {
        let args =
            CollectiveArgs { kind: CollectiveKind::Reduce, op: Some(Op::Sum), root: 1, len: 8 };
        let about =
            |theirs| CollectiveTag::new(5, args).describe_mismatch(CollectiveTag::new(5, theirs));
        assert_eq!(
            about(CollectiveKind::Scan.into()),
            "is in `scan`, while this rank is in `reduce`"
        );
        assert_eq!(about(CollectiveArgs { op: None, ..args }), "gives `reduce` another reduction");
        assert_eq!(
            about(CollectiveArgs { root: 0, len: 0, ..args }),
            "gives `reduce` another root"
        );
        assert_eq!(
            about(CollectiveArgs { root: 1 + 32_749, ..args }),
            "gives `reduce` another root"
        );
        assert_eq!(
            about(CollectiveArgs { len: 8 + (1 << 32), ..args }),
            "gives `reduce` another length (4294967304 bytes, against 8 bytes)"
        );
    }
}
