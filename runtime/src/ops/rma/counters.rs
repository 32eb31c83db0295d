//! Atomics that the RDMA device of a part's owner does.

use telpher_datatype::{Signature, bytes_of_mut};

use super::{NO_DATA, PartView};
use crate::Result;
use crate::memory::Opcode;
use crate::protocol::{AccessPath, PartPath};
use crate::transport::Atomic;

impl PartView<'_, u64> {
    pub async fn device_atomic(self, at: usize, atomic: Atomic) -> Result<u64> {
        self.post_atomic(at, atomic, self.part.updates.lock().await).await
    }

    /// A device has no swap, so this repeats a compare-and-swap until it succeeds.
    pub async fn device_swap(self, at: usize, new: u64) -> Result<u64> {
        let (_guard, mut expected) = (self.part.updates.lock().await, 0);
        loop {
            match self.post_atomic(at, Atomic::CompareAndSwap { expected, new }, ()).await? {
                old if old == expected => return Ok(old),
                old => expected = old,
            }
        }
    }

    /// `guard` is dropped as soon as the atomic has been sent.
    async fn post_atomic(self, at: usize, atomic: Atomic, guard: impl Sized) -> Result<u64> {
        let access = self.check(&at, Opcode::CompareAndSwap, Signature::of::<u64>(), 8, 8)?;
        let start = if let PartPath::Device(start) = self.part.path { Some(start) } else { None };
        let (path, mut old) = (AccessPath::Atomic(atomic, start), [0]);
        let into = &mut bytes_of_mut(&mut old);
        let mut posted = self.untyped().start(&access, path, 0, &NO_DATA, into);
        posted.issue().await?;
        drop(guard);
        posted.finish().await?;
        Ok(old[0])
    }
}
