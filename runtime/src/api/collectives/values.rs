//! The buffers that collectives take.

use telpher_datatype::{Element, Signature, View, ViewMut};

use super::Collective;
use crate::Result;

/// In place of a collective's `data`: the input is in `into`, and the result replaces it.
///
/// ```
/// # #[tokio::main] async fn main() -> telpher::Result<()> {
/// # let world = telpher::in_process(1)?.remove(0);
/// use telpher::{InPlace, datatype::Op};
///
/// let mut peaks = [0.5, 2.0];
/// world.allreduce(Op::Max, InPlace, &mut peaks).await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct InPlace;

/// The input of a collective: a slice, array or `Vec` of `T`, a [`View`], or [`InPlace`].
///
/// A view does not show its type, so name `T` where no other argument does:
/// `world.allreduce::<f64>(..)`.
pub trait Values<'a, T>: sealed::Read<'a, T> {}

/// The output of a collective: a slice, array or `Vec` of `T`, or a [`ViewMut`].
pub trait ValuesMut<'a, T>: sealed::Write<'a, T> {}

impl<'a, T, V: sealed::Read<'a, T>> Values<'a, T> for V {}
impl<'a, T, V: sealed::Write<'a, T>> ValuesMut<'a, T> for V {}

mod sealed {
    use super::{View, ViewMut};

    #[diagnostic::on_unimplemented(
        message = "`{Self}` is not a collective's input of `{T}`",
        note = "pass `&values` or `&[value]`, a `View`, or `InPlace`"
    )]
    pub trait Read<'a, T> {
        /// `None` in place.
        fn view(self) -> Option<View<'a>>;
    }

    #[diagnostic::on_unimplemented(
        message = "`{Self}` is not a collective's output of `{T}`",
        note = "pass `&mut values` or a `ViewMut`"
    )]
    pub trait Write<'a, T> {
        fn view_mut(self) -> ViewMut<'a>;
    }
}

impl<'a, T> sealed::Read<'a, T> for InPlace {
    #[inline]
    fn view(self) -> Option<View<'a>> {
        None
    }
}

macro_rules! values {
    (read: $([$($generics:tt)*] $type:ty),*) => {$(
        impl<'a, T: Element, $($generics)*> sealed::Read<'a, T> for $type {
            #[inline]
            fn view(self) -> Option<View<'a>> {
                Some(self.into())
            }
        }
    )*};
    (write: $([$($generics:tt)*] $type:ty),*) => {$(
        impl<'a, T: Element, $($generics)*> sealed::Write<'a, T> for $type {
            #[inline]
            fn view_mut(self) -> ViewMut<'a> {
                self.into()
            }
        }
    )*};
}

values!(read: [] &'a [T], [] &'a Vec<T>, [] &'a Box<[T]>, [const N: usize] &'a [T; N]);
values!(read: [] &'a mut [T], [] View<'a>, [] &View<'a>);
values!(write: [] &'a mut [T], [] &'a mut Vec<T>, [] &'a mut Box<[T]>, [const N: usize] &'a mut [T; N]);
values!(write: [] ViewMut<'a>, [] &'a mut ViewMut<'_>);

/// The two buffers of a collective.
pub(super) struct Buffers<'a> {
    /// `None` in place.
    pub data: Option<View<'a>>,
    pub into: ViewMut<'a>,
}

impl<'a> Buffers<'a> {
    #[inline]
    pub fn new<T>(data: impl Values<'a, T>, into: impl ValuesMut<'a, T>) -> Self {
        Self { data: data.view(), into: into.view_mut() }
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
