//! The ways to split a collective's buffer into blocks that differ.

use std::ops::Range;

use telpher_datatype::{Datatype, Element};

use crate::collectives::Partition;

/// Where each rank's block is in a buffer, for the collectives whose names end in `_varying`.
///
/// | Argument | Block `r` is | In MPI |
/// | --- | --- | --- |
/// | `&[usize]` | the next `counts[r]` values. The counts add up to the buffer. | counts |
/// | `&[Range<usize>]` | the values in `ranges[r]` | counts and displacements |
/// | `&[Datatype]` | what `layouts[r]` selects, from the start of the buffer, which must be a slice | the `w` calls |
///
/// A `&Vec` does too. Ranges and layouts may leave gaps, which are not touched, and come in any order. Blocks that
/// are read may overlap, and blocks that are written must not. Each rank chooses for itself, and for each buffer.
///
/// ```
/// # #[tokio::main] async fn main() -> telpher::Result<()> {
/// let ranks = telpher::in_process(2)?;
/// let (places, mut all, mut unused) = (vec![3..4, 0..2], [0; 4], []);
/// tokio::try_join!(
///     ranks[0].gather_varying(0, &[1], &mut all, &places),
///     ranks[1].gather_varying(0, &[2, 3], &mut unused, &[]),
/// )?;
/// assert_eq!(all, [2, 3, 0, 1]);
/// # Ok(()) }
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` does not list blocks",
    note = "pass a slice, or a `&Vec`, of counts, ranges or layouts: `&ranges[..]` for an array of ranges"
)]
pub trait Blocks<'a>: sealed::Blocks<'a> {}

mod sealed {
    pub trait Blocks<'a> {
        fn partition<T: super::Element>(self) -> super::Partition<'a>;
    }
}

/// Only arrays of counts are among the types, so that the compiler can infer the type of `&[]`.
macro_rules! blocks {
    ($($make:ident: $([$($generics:tt)*] $type:ty),*;)*) => {$($(
        impl<'a, $($generics)*> Blocks<'a> for $type {}
        impl<'a, $($generics)*> sealed::Blocks<'a> for $type {
            #[inline]
            fn partition<T: Element>(self) -> Partition<'a> {
                Partition::$make::<T>(&self[..])
            }
        }
    )*)*};
}

blocks! {
    counts: [] &'a [usize], [] &'a Vec<usize>, [] &'a Box<[usize]>, [const N: usize] &'a [usize; N],
        [] &'a &[usize], [] &'a &mut [usize], [] &'a &Vec<usize>;
    ranges: [] &'a [Range<usize>], [] &'a Vec<Range<usize>>;
    layouts: [] &'a [Datatype], [] &'a Vec<Datatype>;
}
