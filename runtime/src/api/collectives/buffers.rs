//! The buffers that collectives take.

use telpher_datatype::{Signature, View, ViewMut};

use super::Collective;
use crate::{Input, Result, ValuesMut};

/// The two buffers of a collective.
pub(super) struct Buffers<'a> {
    /// `None` in place.
    pub data: Option<View<'a>>,
    pub into: ViewMut<'a>,
}

impl<'a> Buffers<'a> {
    #[inline]
    pub fn new<T>(data: impl Input<'a, T>, into: impl ValuesMut<'a, T>) -> Self {
        Self { data: data.view(), into: into.into() }
    }

    /// The input, wherever it is.
    #[inline]
    pub fn input(&self) -> View<'_> {
        self.data.clone().unwrap_or_else(|| self.into.as_view())
    }
}

/// The elements of a view. One that is empty agrees with any other.
pub(super) fn elements(view: &View<'_>) -> Signature {
    if view.is_empty() { Signature::BYTES } else { view.signature() }
}

impl Collective<'_> {
    /// Checks that the block which this rank passes to itself is as long as its place, and of its type.
    pub(super) fn check_own(&self, buffers: &Buffers<'_>, sent: usize, room: usize) -> Result<()> {
        let (data, into) = (elements(&buffers.input()), elements(&buffers.into.as_view()));
        self.require(data.agrees(into), || {
            format!("`data` holds {data}, and `into` holds {into}")
        })?;
        self.require(sent == room, || {
            format!("this rank's own block has {sent} bytes in `data`, and {room} in `into`")
        })
    }
}
