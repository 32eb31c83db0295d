//! The buffers that collectives take.

use telpher_datatype::{Signature, View, ViewMut};

use super::Collective;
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
}

/// The element type of a view. An empty view agrees with any type.
pub(super) fn elements(view: &View<'_>) -> Signature {
    if view.is_empty() { Signature::BYTES } else { view.signature() }
}

impl Collective<'_> {
    /// Checks that the block which this rank sends to itself has the length and type of its room in `into`.
    pub fn check_own(&self, buffers: &Buffers<'_>, sent: usize, room: usize) -> Result<()> {
        let (data, into) = (elements(&buffers.input()), elements(&buffers.into.as_view()));
        self.require(data.agrees(into), || {
            format!("`data` holds {data}, and `into` holds {into}")
        })?;
        self.require(sent == room, || {
            format!("this rank's own block has {sent} bytes in `data`, and {room} in `into`")
        })
    }
}
