//! What each operation does to one pair of elements. It is all free of branches, so that loops over it vectorise.
//!
//! Floats are handled as their bits. The hardware's choice among NaNs depends on the order of the operands, which the
//! compiler is free to swap, so every NaN is replaced by the canonical one.
#![forbid(unsafe_code)]

use crate::Located;

/// An integer or a float.
pub(super) trait Number: Copy {
    /// What [`sort_key`](Self::sort_key) returns.
    type SortKey: Ord + Copy;

    fn sum(self, other: Self) -> Self;
    fn product(self, other: Self) -> Self;

    /// Orders numbers by value, -0 below +0. Every NaN is above all of them if `MAX`, and else below.
    fn sort_key<const MAX: bool>(self) -> Self::SortKey;

    /// The number itself, or the canonical NaN.
    #[inline(always)]
    fn canonical(self) -> Self {
        self
    }

    /// The greater if `MAX`, and else the lesser.
    #[inline(always)]
    fn extreme<const MAX: bool>(self, other: Self) -> Self {
        if beats::<MAX, _>(other.sort_key::<MAX>(), self.sort_key::<MAX>()) { other } else { self }
            .canonical()
    }
}

#[inline(always)]
fn beats<const MAX: bool, R: Ord>(a: R, b: R) -> bool {
    if MAX { a > b } else { a < b }
}

#[inline(always)]
pub(super) fn extreme_located<const MAX: bool, T: Number>(
    a: Located<T>,
    b: Located<T>,
) -> Located<T> {
    let (current, incoming) = (a.value().sort_key::<MAX>(), b.value().sort_key::<MAX>());
    let wins =
        beats::<MAX, _>(incoming, current) | ((incoming == current) & (b.index() < a.index()));
    Located::new(
        if wins { b.value() } else { a.value() }.canonical(),
        if wins { b.index() } else { a.index() },
    )
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Number for $type {
            type SortKey = Self;

            #[inline(always)]
            fn sum(self, other: Self) -> Self {
                self.wrapping_add(other)
            }

            #[inline(always)]
            fn product(self, other: Self) -> Self {
                self.wrapping_mul(other)
            }

            #[inline(always)]
            fn sort_key<const MAX: bool>(self) -> Self {
                self
            }
        }
    )*};
}

integers!(u8, u16, u32, u64, i8, i16, i32, i64);

/// Each format is its bits as a signed integer, and is computed on in a native type at least as wide.
macro_rules! floats {
    ($($name:ident($bits:ty), $infinity:literal, $nan:literal;)*) => {$(
        #[derive(Clone, Copy)]
        #[repr(transparent)]
        pub(super) struct $name($bits);

        impl $name {
            const NAN: Self = Self($nan);

            #[inline(always)]
            fn is_nan(self) -> bool {
                self.0 & <$bits>::MAX > $infinity
            }
        }

        impl Number for $name {
            type SortKey = $bits;

            #[inline(always)]
            fn sum(self, other: Self) -> Self {
                Self::narrow(self.widen() + other.widen())
            }

            #[inline(always)]
            fn product(self, other: Self) -> Self {
                Self::narrow(self.widen() * other.widen())
            }

            #[inline(always)]
            fn sort_key<const MAX: bool>(self) -> $bits {
                // Negative numbers count down, so their magnitudes are inverted.
                let ordered = self.0 ^ (self.0 >> (<$bits>::BITS - 1) & <$bits>::MAX);
                if !self.is_nan() { ordered } else if MAX { <$bits>::MAX } else { <$bits>::MIN }
            }

            #[inline(always)]
            fn canonical(self) -> Self {
                if self.is_nan() { Self::NAN } else { self }
            }
        }
    )*};
}

floats! {
    F16(i16), 0x7c00, 0x7e00;
    Bf16(i16), 0x7f80, 0x7fc0;
    F32(i32), 0x7f80_0000, 0x7fc0_0000;
    F64(i64), 0x7ff0_0000_0000_0000, 0x7ff8_0000_0000_0000;
}

macro_rules! native {
    ($($name:ident $float:ty),*) => {$(
        impl $name {
            #[inline(always)]
            fn widen(self) -> $float {
                <$float>::from_bits(self.0.cast_unsigned())
            }

            #[inline(always)]
            fn narrow(value: $float) -> Self {
                if value.is_nan() { Self::NAN } else { Self(value.to_bits().cast_signed()) }
            }

            /// The textbook formula, with each product and each sum rounded.
            #[inline(always)]
            pub fn complex_product(a: [Self; 2], b: [Self; 2]) -> [Self; 2] {
                let (a, b, c, d) = (a[0].widen(), a[1].widen(), b[0].widen(), b[1].widen());
                [Self::narrow(a * c - b * d), Self::narrow(a * d + b * c)]
            }
        }
    )*};
}

native!(F32 f32, F64 f64);

/// Drops the low `bits` bits, rounding to nearest and ties to even.
#[inline(always)]
fn round_off(value: u32, bits: u32) -> u32 {
    value.wrapping_add((1 << (bits - 1)) - 1 + (value >> bits & 1)) >> bits
}

// An f32 has more than twice the digits of either 16-bit format, so rounding a sum or product twice does no harm.

impl Bf16 {
    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.0.cast_unsigned()) << 16)
    }

    #[inline(always)]
    fn narrow(value: f32) -> Self {
        if value.is_nan() { Self::NAN } else { Self(round_off(value.to_bits(), 16) as i16) }
    }
}

impl F16 {
    /// The difference of the two exponent biases, in an f32's exponent field.
    const REBIAS: u32 = (127 - 15) << 23;
    /// The last digit of 0.5 in an f32 is worth 2^-24, as in a subnormal f16. So adding 0.5 aligns and rounds a
    /// subnormal.
    const HALF: u32 = 0.5_f32.to_bits();

    #[inline(always)]
    fn widen(self) -> f32 {
        let bits = u32::from(self.0.cast_unsigned());
        let magnitude = bits & 0x7fff;
        let subnormal = (f32::from_bits(Self::HALF + magnitude) - 0.5).to_bits();
        let normal =
            (magnitude << 13) + if magnitude >= 0x7c00 { 2 * Self::REBIAS } else { Self::REBIAS };
        f32::from_bits((bits & 0x8000) << 16 | if magnitude < 0x400 { subnormal } else { normal })
    }

    #[inline(always)]
    fn narrow(value: f32) -> Self {
        let magnitude = value.abs().to_bits();
        let subnormal = (value.abs() + 0.5).to_bits().wrapping_sub(Self::HALF);
        let normal = round_off(magnitude.wrapping_sub(Self::REBIAS), 13).min(0x7c00);
        let bits = value.to_bits() >> 16 & 0x8000
            | if magnitude < Self::REBIAS + (1 << 23) { subnormal } else { normal };
        if value.is_nan() { Self::NAN } else { Self(bits as i16) }
    }
}
