//! Accumulates and atomics, which are together called *updates*.

use telpher_datatype::{Op, Plain, Reducible, Reduction, Signature, View, bytes_of, bytes_of_mut};

use super::PartView;
use crate::Result;
use crate::driver::Outline;
use crate::memory::{Opcode, zeroed};
use crate::protocol::{AccessDescriptor, AccessPath, AnyDestination, AnySource, Source};

/// The longest value that is atomic as a whole: a complex or located number.
const LONGEST_VALUE: usize = 16;

impl<T: Reducible> PartView<'_, T> {
    /// `op` is a closure so that a constant operation is still a constant inside the future.
    #[inline(always)]
    pub fn fetch_and_op(
        self,
        at: usize,
        op: impl Fn() -> Op + Send,
        value: T,
    ) -> impl Future<Output = Result<T>> + Send {
        let opcode = move || Ok(Opcode::GetAccumulate(Reduction::of::<T>(op())?));
        self.fetch(at, opcode, [value], T::OPERAND.size())
    }
}

impl<T: Plain> PartView<'_, T> {
    /// The element size of an access that must not split its value.
    pub const WHOLE: usize = {
        assert!(
            0 < size_of::<T>() && size_of::<T>() <= LONGEST_VALUE,
            "an atomic value has 1 to 16 bytes"
        );
        size_of::<T>()
    };

    /// An atomic on one value. The opcode is made inside the future, where the compiler can see which it is.
    ///
    /// This is not an `async fn`, whose state would be copied when it is returned.
    #[inline(always)]
    pub fn fetch<const N: usize>(
        self,
        at: usize,
        opcode: impl Fn() -> Result<Opcode, telpher_datatype::Error> + Send,
        operands: [T; N],
        element_size: usize,
    ) -> impl Future<Output = Result<T>> + Send {
        let view = self.by_fields();
        async move {
            let (found, len) = (Signature::of::<T>(), size_of::<T>());
            {
                let mut old = [zeroed()];
                if let Ok(opcode) = opcode()
                    && let Some(access) = view.check_plain(&at, opcode, found, len, element_size)
                    && view.try_now(&access, bytes_of(&operands), bytes_of_mut(&mut old)).is_some()
                {
                    return Ok(old[0]);
                }
            }
            let (opcode, mut old) = (opcode()?, [zeroed()]);
            let access = view.check(&at, opcode, found, len, element_size)?;
            view.untyped()
                .update(&access, &bytes_of(&operands), &mut bytes_of_mut(&mut old))
                .await?;
            Ok(old[0])
        }
    }
}

impl PartView<'_, u8> {
    /// The slow path of an update.
    #[inline(never)]
    pub fn update(
        self,
        access: &AccessDescriptor<'_>,
        from: AnySource<'_>,
        into: AnyDestination<'_>,
    ) -> Outline<impl Sized, impl Future<Output = Result<()>>> {
        Outline::new(move || async move {
            let guard = self.part.updates.lock().await;
            let Some(mapped) = self.mapped() else {
                let mut posted = self.start(access, AccessPath::Requests, 0, from, into);
                posted.issue().await?;
                drop(guard);
                return posted.finish().await;
            };
            // The guard is held until the owner has answered, since the next update may go straight to the mapping.
            let done = mapped.try_long(access, from, into, true).await?;
            if done < access.len {
                self.start(access, AccessPath::Requests, done, from, into).finish().await?;
            }
            Ok(())
        })
    }
}

/// How many values one call of the kernel multiplies.
const FACTORS: usize = 128;

/// Data that is multiplied as it is packed.
pub(crate) struct Scaled<'a, T> {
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
            scaled.expect("an accumulate is split between values");
        }
    }
}
