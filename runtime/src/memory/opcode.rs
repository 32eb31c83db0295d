//! What an access does to a window.

#![forbid(unsafe_code)]

use telpher_datatype::{Datatype, Reduction};

#[derive(Clone, Copy, Debug)]
pub(crate) enum Opcode {
    Put,
    Get,
    /// A get that sees no accumulate half done.
    GetAtomic,
    Accumulate(Reduction),
    GetAccumulate(Reduction),
    /// Its data is the expected value, and then the new one.
    CompareAndSwap,
}

impl Opcode {
    /// Whether it is done under the part's accumulate lock.
    #[inline]
    pub fn is_atomic(self) -> bool {
        !matches!(self, Self::Put | Self::Get)
    }

    /// Whether it changes the window.
    #[inline]
    pub fn writes(self) -> bool {
        !matches!(self, Self::Get | Self::GetAtomic)
    }

    /// The bytes that it sends to the target, for each byte of the window.
    #[inline]
    pub fn sends(self) -> usize {
        usize::from(self.writes()) + usize::from(matches!(self, Self::CompareAndSwap))
    }

    /// The bytes that it fetches, for each byte of the window.
    #[inline]
    pub fn fetches(self) -> usize {
        usize::from(!matches!(self, Self::Put | Self::Accumulate(_)))
    }

    /// Its encoding, in 24 bits.
    #[inline]
    pub fn to_bits(self) -> u32 {
        match self {
            Self::Put => 0,
            Self::Get => 1,
            Self::GetAtomic => 2,
            Self::Accumulate(reduction) => 3 | u32::from(reduction.to_bits()) << 8,
            Self::GetAccumulate(reduction) => 4 | u32::from(reduction.to_bits()) << 8,
            Self::CompareAndSwap => 5,
        }
    }

    pub fn from_bits(bits: u32) -> Option<Self> {
        let reduction = || Reduction::from_bits(u16::try_from(bits >> 8).ok()?).ok();
        Some(match (bits as u8, bits >> 8) {
            (0, 0) => Self::Put,
            (1, 0) => Self::Get,
            (2, 0) => Self::GetAtomic,
            (3, _) => Self::Accumulate(reduction()?),
            (4, _) => Self::GetAccumulate(reduction()?),
            (5, 0) => Self::CompareAndSwap,
            _ => return None,
        })
    }
}

/// The bytes of a part that an access touches: consecutive ones from `at`, or those of a layout whose
/// origin is there.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Location<'a> {
    pub at: usize,
    pub layout: Option<&'a Datatype>,
}
