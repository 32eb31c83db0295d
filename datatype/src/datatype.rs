use std::sync::Arc;

use crate::{Error, Plain, Signature, View, ViewMut, bytes_of, bytes_of_mut};

/// Which index of an array varies fastest in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// The last.
    C,
    /// The first.
    Fortran,
}

/// Which bytes of a buffer make up a message, and in what order.
#[derive(Clone, Debug)]
pub struct Datatype {
    /// The offset of each element, in packing order.
    pub(crate) offsets: Arc<[usize]>,
    pub(crate) element: usize,
    extent: usize,
    signature: Signature,
}

impl Datatype {
    /// The layout of one `T`.
    pub fn of<T: Plain>() -> Self {
        Self {
            offsets: [0].into(),
            element: size_of::<T>(),
            extent: size_of::<T>(),
            signature: T::SIGNATURE,
        }
    }

    /// `count` instances, one after another.
    ///
    /// # Errors
    /// [`Error::Overflow`].
    pub fn contiguous(&self, count: usize) -> Result<Self, Error> {
        self.vector(count, 1, 1)
    }

    /// `count` blocks of `block` instances, which start `stride` extents apart.
    ///
    /// # Errors
    /// [`Error::Overflow`], or [`Error::Invalid`] for a negative stride.
    pub fn vector(&self, count: usize, block: usize, stride: isize) -> Result<Self, Error> {
        let stride = usize::try_from(stride).map_err(|_| Error::Invalid("negative stride"))?;
        let span = count.saturating_sub(1).saturating_mul(stride).saturating_add(block);
        let extent = span.checked_mul(self.extent).ok_or(Error::Overflow)?;
        let places =
            (0..count).flat_map(|i| (0..block).map(move |j| (i * stride + j) * self.extent));
        let offsets =
            places.flat_map(|at| self.offsets.iter().map(move |offset| at + offset)).collect();
        Ok(Self { offsets, extent, ..*self })
    }

    /// The box of shape `part` that begins at `start` in an array of shape `shape`.
    ///
    /// # Errors
    /// [`Error::Invalid`] if the box is not inside the array.
    pub fn subarray(
        &self,
        shape: &[usize],
        part: &[usize],
        start: &[usize],
        order: Order,
    ) -> Result<Self, Error> {
        if shape.len() != part.len() || shape.len() != start.len() {
            return Err(Error::Invalid("the lists differ in length"));
        }
        let mut layout = self.clone();
        for i in 0..shape.len() {
            let i = if order == Order::C { shape.len() - 1 - i } else { i };
            if start[i].saturating_add(part[i]) > shape[i] {
                return Err(Error::Invalid("the box is not inside the array"));
            }
            let extent = layout.extent.checked_mul(shape[i]).ok_or(Error::Overflow)?;
            let offsets = layout
                .contiguous(part[i])?
                .offsets
                .iter()
                .map(|at| at + start[i] * layout.extent)
                .collect();
            layout = Self { offsets, extent, ..layout };
        }
        Ok(layout)
    }

    fn check(&self, len: usize) -> Result<(), Error> {
        match self.offsets.iter().max().map(|last| last + self.element) {
            Some(end) if end > len => Err(Error::OutOfBounds { start: 0, end: end as i128, len }),
            _ => Ok(()),
        }
    }

    /// The bytes of `buffer` that the layout selects.
    ///
    /// # Errors
    /// [`Error::OutOfBounds`].
    pub fn view<'a, T: Plain>(&self, buffer: &'a [T]) -> Result<View<'a>, Error> {
        self.check(size_of_val(buffer))?;
        Ok(View { bytes: bytes_of(buffer), signature: self.signature, layout: Some(self.clone()) })
    }

    /// The bytes of `buffer` that the layout selects, for writing.
    ///
    /// # Errors
    /// [`Error::OutOfBounds`].
    pub fn view_mut<'a, T: Plain>(&self, buffer: &'a mut [T]) -> Result<ViewMut<'a>, Error> {
        self.check(size_of_val(buffer))?;
        Ok(ViewMut {
            bytes: bytes_of_mut(buffer),
            signature: self.signature,
            layout: Some(self.clone()),
        })
    }
}
