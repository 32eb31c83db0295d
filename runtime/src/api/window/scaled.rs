//! Data that is multiplied as it is packed.

use telpher_datatype::{Op, Reducible, Reduction, View, bytes_of};

use crate::Result;
use crate::protocol::Source;

/// How many values one call of the kernel multiplies.
const FACTORS: usize = 128;

pub(super) struct Scaled<'a, T> {
    pub data: View<'a>,
    scale: T,
    product: Reduction,
}

impl<'a, T: Reducible> Scaled<'a, T> {
    pub fn new(data: View<'a>, scale: T) -> Result<Self> {
        const { assert!(size_of::<T>() == T::OPERAND.size(), "a scale is one number") };
        Ok(Self { data, scale, product: Reduction::of::<T>(Op::Product)? })
    }
}

impl<T: Reducible> Source for Scaled<'_, T> {
    fn ready(&self, offset: usize) -> usize {
        self.data.len() - offset
    }

    fn pack(&self, offset: usize, out: &mut [u8]) {
        self.data.pack(offset, out);
        let factors = [self.scale; FACTORS];
        for values in out.chunks_mut(size_of_val(&factors)) {
            let scaled = self.product.apply(&bytes_of(&factors)[..values.len()], values);
            scaled.expect("an accumulate is cut between values");
        }
    }
}
