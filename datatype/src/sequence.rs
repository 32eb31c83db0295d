//! A constant-size summary of a sequence of primitives, from which its [`Signature`] comes.
//!
//! Each primitive stands for an affine map `x ↦ scale·x + shift` over a prime field, and a sequence for the composition
//! of its elements' maps. Composition is associative, so the summary does not depend on how a layout groups the
//! elements, and a repetition takes logarithmic time. The signature is the map's fixed point. A map shares that with
//! all of its powers, so one struct and a million of them have the same signature.

use crate::{Primitive, Signature};

const PRIME: u64 = (1 << 61) - 1;
/// A generator of the field's multiplicative group, so only a sequence of 2^61 - 2 elements has no fixed point.
const SCALE: u64 = 0x0f1b_bcdc_bfa5_3e0d;

/// The summary. Public only because the derive macros name it.
#[derive(Clone, Copy, Debug)]
pub struct Sequence(Repr);

#[derive(Clone, Copy, Debug)]
enum Repr {
    Empty,
    Uniform(Primitive, usize),
    Mixed(AffineMap),
}

impl Sequence {
    /// No elements.
    pub const EMPTY: Self = Self(Repr::Empty);

    pub(crate) const fn one(primitive: Primitive) -> Self {
        Self(Repr::Uniform(primitive, 1))
    }

    /// This sequence, then `next`. The caller has checked that their total size fits.
    #[must_use]
    pub const fn then(self, next: Self) -> Self {
        Self(match (self.0, next.0) {
            (Repr::Empty, only) | (only, Repr::Empty) => only,
            (Repr::Uniform(a, m), Repr::Uniform(b, n)) if a as u8 == b as u8 => {
                Repr::Uniform(a, m + n)
            }
            _ => Repr::Mixed(self.map().then(next.map())),
        })
    }

    /// This sequence, `count` times over. The caller has checked that the total size fits.
    pub(crate) const fn times(self, count: usize) -> Self {
        Self(match self.0 {
            _ if count == 0 => Repr::Empty,
            Repr::Empty => Repr::Empty,
            Repr::Uniform(primitive, n) => Repr::Uniform(primitive, n * count),
            Repr::Mixed(map) => Repr::Mixed(map.power(count as u64)),
        })
    }

    pub(crate) const fn signature(self) -> Signature {
        match self.0 {
            Repr::Empty => Signature::BYTES,
            Repr::Uniform(primitive, _) => Signature::uniform(primitive),
            Repr::Mixed(map) => Signature::mixed(map.fixed_point()),
        }
    }

    const fn map(self) -> AffineMap {
        match self.0 {
            Repr::Empty => AffineMap::IDENTITY,
            Repr::Uniform(primitive, n) => {
                AffineMap { scale: SCALE, shift: 1 + primitive as u64 }.power(n as u64)
            }
            Repr::Mixed(map) => map,
        }
    }
}

#[derive(Clone, Copy, Debug)]
struct AffineMap {
    scale: u64,
    shift: u64,
}

impl AffineMap {
    const IDENTITY: Self = Self { scale: 1, shift: 0 };

    const fn then(self, next: Self) -> Self {
        Self {
            scale: multiply(self.scale, next.scale),
            shift: (multiply(self.shift, next.scale) + next.shift) % PRIME,
        }
    }

    const fn power(mut self, mut exponent: u64) -> Self {
        let mut result = Self::IDENTITY;
        while exponent > 0 {
            if exponent % 2 == 1 {
                result = result.then(self);
            }
            self = self.then(self);
            exponent /= 2;
        }
        result
    }

    /// `shift / (1 - scale)`, dividing by Fermat's little theorem.
    const fn fixed_point(self) -> u64 {
        let divisor = Self { scale: (PRIME + 1 - self.scale) % PRIME, shift: 0 };
        multiply(self.shift, divisor.power(PRIME - 2).scale)
    }
}

const fn multiply(a: u64, b: u64) -> u64 {
    let product = a as u128 * b as u128;
    ((product >> 61) as u64 + (product as u64 & PRIME)) % PRIME
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scale_generates_the_whole_group() {
        let factors = [2, 3, 3, 5, 5, 7, 11, 13, 31, 41, 61, 151, 331, 1321];
        assert_eq!(factors.iter().product::<u64>(), PRIME - 1);
        for factor in factors {
            let generator = AffineMap { scale: SCALE, shift: 0 };
            assert_ne!(generator.power((PRIME - 1) / factor).scale, 1, "{factor}");
        }
    }
}
