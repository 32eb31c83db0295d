//! Views of `ndarray`'s arrays, in logical order: the last index varies fastest, whatever the strides.
//!
//! No slice is ever made over such an array, since the memory between its elements may be borrowed elsewhere.

use std::borrow::Cow;

use ndarray::{ArrayBase, ArrayRef, ArrayView, ArrayViewMut, Data, DataMut, Dimension};

use super::{Selection, View, ViewMut};
use crate::element::Validity;
use crate::{Datatype, Element, Error};

/// Selects all the fields of the elements of an array, of which the first is at `first`.
fn select<T: Element>(
    first: *mut T,
    shape: &[usize],
    strides: &[isize],
) -> Result<Selection, Error> {
    if shape.contains(&0) {
        return Ok(Selection::slice(std::ptr::dangling_mut::<T>(), 0));
    }
    // The innermost axes that lie in standard order make one block. If that is all of them, there is nothing to build.
    let axes = shape.iter().copied().zip(strides.iter().copied());
    let mut axes = axes.filter(|&(len, _)| len > 1).rev().peekable();
    let mut block = 1;
    while let Some((len, _)) = axes.next_if(|&(_, stride)| stride == usize::cast_signed(block)) {
        block *= len;
    }
    if axes.peek().is_none() {
        return Ok(Selection::slice(first, block));
    }
    let outer = |inner: Datatype, (len, stride): (usize, isize)| {
        inner.hvector(len, 1, stride * size_of::<T>().cast_signed())
    };
    let layout = axes.try_fold(Datatype::of::<T>().contiguous(block)?, outer)?;
    Ok(Selection::new(first.cast(), layout.size(), Cow::Owned(layout)))
}

impl<'a> View<'a> {
    /// The elements of `array`, in logical order. The `From` implementations do the same, and panic where this fails.
    ///
    /// ```
    /// use ndarray::{array, s};
    /// use telpher_datatype::View;
    ///
    /// let matrix = array![[1_u8, 2, 3], [4, 5, 6]];
    /// assert_eq!(View::from(matrix.t()).to_vec(), [1, 4, 2, 5, 3, 6]);
    /// assert_eq!(View::from(matrix.slice(s![.., ..;-2])).to_vec(), [3, 1, 6, 4]);
    /// ```
    ///
    /// # Errors
    /// [`Error::Overflow`] if the array is broadcast to more than `isize::MAX` bytes.
    pub fn of_array<T: Element, D: Dimension>(array: ArrayView<'a, T, D>) -> Result<Self, Error> {
        let selection = select(array.as_ptr().cast_mut(), array.shape(), array.strides())?;
        // SAFETY: the selection is the fields of the elements that `array` borrows for `'a`.
        Ok(unsafe { Self::new(selection) })
    }
}

impl<'a, T: Element, D: Dimension> From<ArrayView<'a, T, D>> for View<'a> {
    #[track_caller]
    fn from(array: ArrayView<'a, T, D>) -> Self {
        Self::of_array(array)
            .expect("the array is broadcast to more bytes than there are addresses")
    }
}

impl<'a, T: Element, D: Dimension> From<&'a ArrayRef<T, D>> for View<'a> {
    fn from(array: &'a ArrayRef<T, D>) -> Self {
        array.view().into()
    }
}

impl<'a, S: Data<Elem: Element>, D: Dimension> From<&'a ArrayBase<S, D>> for View<'a> {
    fn from(array: &'a ArrayBase<S, D>) -> Self {
        array.view().into()
    }
}

impl<'a, T: Element, D: Dimension> From<ArrayViewMut<'a, T, D>> for ViewMut<'a> {
    fn from(mut array: ArrayViewMut<'a, T, D>) -> Self {
        let selection = select(array.as_mut_ptr(), array.shape(), array.strides());
        let selection = selection
            .expect("distinct elements in memory are neither too many nor on too many axes");
        // SAFETY: the selection is all the fields of the elements that `array` borrows exclusively for `'a`.
        unsafe { Self::new::<T>(selection, Validity::of::<T>()) }
    }
}

impl<'a, T: Element, D: Dimension> From<&'a mut ArrayRef<T, D>> for ViewMut<'a> {
    fn from(array: &'a mut ArrayRef<T, D>) -> Self {
        array.view_mut().into()
    }
}

impl<'a, S: DataMut<Elem: Element>, D: Dimension> From<&'a mut ArrayBase<S, D>> for ViewMut<'a> {
    fn from(array: &'a mut ArrayBase<S, D>) -> Self {
        array.view_mut().into()
    }
}
