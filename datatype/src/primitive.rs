use std::fmt;

macro_rules! primitives {
    ($($variant:ident $name:literal $size:literal,)*) => {
        /// The types that every layout is made of. A complex number is two of them.
        // The discriminants are part of signatures and of the wire form, so add new variants at the end.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        #[repr(u8)]
        pub enum Primitive {
            $(#[doc = concat!("`", $name, "`")] $variant,)*
        }

        impl Primitive {
            /// Every primitive.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The size in bytes, which is also the alignment that extents are padded to.
            #[inline]
            pub const fn size(self) -> usize {
                match self {
                    $(Self::$variant => $size,)*
                }
            }
        }

        impl fmt::Display for Primitive {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self {
                    $(Self::$variant => $name,)*
                })
            }
        }
    };
}

primitives! {
    U8 "u8" 1,
    I8 "i8" 1,
    U16 "u16" 2,
    I16 "i16" 2,
    U32 "u32" 4,
    I32 "i32" 4,
    U64 "u64" 8,
    I64 "i64" 8,
    F32 "f32" 4,
    F64 "f64" 8,
    F16 "f16" 2,
    Bf16 "bf16" 2,
    U128 "u128" 16,
    I128 "i128" 16,
    Bool "bool" 1,
}

impl Primitive {
    pub(crate) const USIZE: Self = if usize::BITS == 64 { Self::U64 } else { Self::U32 };
    pub(crate) const ISIZE: Self = if isize::BITS == 64 { Self::I64 } else { Self::I32 };

    /// The primitive's bit in a set of primitives.
    pub(crate) const fn bit(self) -> u32 {
        1 << self as u32
    }

    pub(crate) fn from_id(id: u32) -> Option<Self> {
        Self::ALL.get(id as usize).copied()
    }
}
