use crate::{Datatype, Plain, Segments, Signature, bytes_of, bytes_of_mut};

/// Borrowed data to pack.
#[derive(Clone, Debug)]
pub struct View<'a> {
    pub(crate) bytes: &'a [u8],
    pub(crate) signature: Signature,
    pub(crate) layout: Option<Datatype>,
}

/// Borrowed memory to unpack into.
#[derive(Debug)]
pub struct ViewMut<'a> {
    pub(crate) bytes: &'a mut [u8],
    pub(crate) signature: Signature,
    pub(crate) layout: Option<Datatype>,
}

fn place(layout: Option<&Datatype>, packed: usize) -> usize {
    layout
        .map_or(packed, |layout| layout.offsets[packed / layout.element] + packed % layout.element)
}

impl<'a> View<'a> {
    /// The packed length in bytes.
    pub fn len(&self) -> usize {
        self.layout
            .as_ref()
            .map_or(self.bytes.len(), |layout| layout.offsets.len() * layout.element)
    }

    /// Whether there is nothing to pack.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// What the elements are.
    pub fn signature(&self) -> Signature {
        self.signature
    }

    /// The packed bytes, if they lie in memory that way already.
    pub fn as_bytes(&self) -> Option<&'a [u8]> {
        self.layout.is_none().then_some(self.bytes)
    }

    /// Fills `out` with the packed bytes from `offset` on.
    pub fn pack(&self, offset: usize, out: &mut [u8]) {
        match self.as_bytes() {
            Some(bytes) => out.copy_from_slice(&bytes[offset..][..out.len()]),
            None => out
                .iter_mut()
                .zip(offset..)
                .for_each(|(to, i)| *to = self.bytes[place(self.layout.as_ref(), i)]),
        }
    }

    /// The packed bytes as a stream of pieces of `size` bytes.
    pub fn segments(self, size: usize) -> Segments<Self> {
        Segments { packer: self, offset: 0, size: size.max(1) }
    }
}

impl ViewMut<'_> {
    /// The packed length in bytes.
    pub fn len(&self) -> usize {
        self.layout
            .as_ref()
            .map_or(self.bytes.len(), |layout| layout.offsets.len() * layout.element)
    }

    /// Whether there is no room for anything.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// What the elements are.
    pub fn signature(&self) -> Signature {
        self.signature
    }

    /// Whether a message of `len` bytes with the signature `sent` has the elements that this view begins with.
    pub fn accepts(&self, sent: Signature, len: usize) -> bool {
        len == 0 || sent.agrees(self.signature)
    }

    /// The memory itself, if it is dense.
    pub fn as_bytes_mut(&mut self) -> Option<&mut [u8]> {
        self.layout.is_none().then_some(self.bytes)
    }

    /// Stores `bytes`, which are the packed bytes from `offset` on.
    pub fn unpack(&mut self, offset: usize, bytes: &[u8]) {
        match self.as_bytes_mut() {
            Some(to) => to[offset..][..bytes.len()].copy_from_slice(bytes),
            None => bytes
                .iter()
                .zip(offset..)
                .for_each(|(from, i)| self.bytes[place(self.layout.as_ref(), i)] = *from),
        }
    }

    /// The same view, for a shorter time.
    pub fn reborrow(&mut self) -> ViewMut<'_> {
        ViewMut { bytes: self.bytes, signature: self.signature, layout: self.layout.clone() }
    }
}

impl<'a> From<&'a str> for View<'a> {
    fn from(text: &'a str) -> Self {
        text.as_bytes().into()
    }
}

macro_rules! from_slices {
    ($($slice:ty $(where $n:ident)?),*) => {$(
        impl<'a, T: Plain $(, const $n: usize)?> From<&'a $slice> for View<'a> {
            fn from(values: &'a $slice) -> Self {
                Self { bytes: bytes_of(&values[..]), signature: T::SIGNATURE, layout: None }
            }
        }

        impl<'a, T: Plain $(, const $n: usize)?> From<&'a mut $slice> for View<'a> {
            fn from(values: &'a mut $slice) -> Self {
                Self::from(&*values)
            }
        }

        impl<'a, T: Plain $(, const $n: usize)?> From<&'a mut $slice> for ViewMut<'a> {
            fn from(values: &'a mut $slice) -> Self {
                Self { bytes: bytes_of_mut(&mut values[..]), signature: T::SIGNATURE, layout: None }
            }
        }
    )*};
}
from_slices!([T], Vec<T>, [T; N] where N);
