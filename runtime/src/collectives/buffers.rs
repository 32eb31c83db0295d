//! The buffers that collectives take.

use telpher_datatype::{Signature, View, ViewMut};

use super::{Collective, Partition};
use crate::Result;

/// The two buffers of a collective.
pub(crate) struct Buffers<'a> {
    /// `None` if the collective works in place, and `into` holds the input.
    pub data: Option<View<'a>>,
    pub into: ViewMut<'a>,
}

impl<'a> Buffers<'a> {
    #[inline]
    pub fn input(&self) -> View<'_> {
        self.data.clone().unwrap_or_else(|| self.into.as_view())
    }

    /// The element types of the blocks of `data` and of `into`.
    #[inline]
    fn both_elements(&self, [data, into]: [Partition<'_>; 2]) -> [Signature; 2] {
        [data.elements(&self.input()), into.elements(&self.into.as_view())]
    }

    /// The element type of a collective that both sends and receives blocks.
    #[inline]
    pub(super) fn elements(&self, partitions: [Partition<'_>; 2]) -> Signature {
        let [data, into] = self.both_elements(partitions);
        if self.input().is_empty() { into } else { data }
    }
}

/// The element type of a view. An empty view agrees with any type.
#[inline]
pub(super) fn elements(view: &View<'_>) -> Signature {
    if view.is_empty() { Signature::BYTES } else { view.signature() }
}

impl Collective<'_> {
    #[inline]
    pub fn check_elements(
        &self,
        buffers: &Buffers<'_>,
        partitions: [Partition<'_>; 2],
    ) -> Result<()> {
        let [data, into] = buffers.both_elements(partitions);
        self.require(data.agrees(into), || format!("`data` holds {data}, and `into` holds {into}"))
    }

    /// Checks that the block which this rank sends to itself has the length of its room in `into`.
    #[inline]
    pub fn check_own(&self, sent: usize, room: usize) -> Result<()> {
        self.require(sent == room, || {
            format!("this rank's own block has {sent} bytes in `data`, and {room} in `into`")
        })
    }
}
