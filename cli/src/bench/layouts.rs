//! The datatypes of the `pack/` and `typed/` cases.

use telpher::datatype::{Datatype, Error, Order};

#[derive(Clone, Copy)]
pub enum Layout {
    /// 65,536 doubles, with a gap after each.
    EveryOther,
    /// The face of a 128³ grid with a halo that is across the fastest-varying axis.
    XFace,
    /// The face that is across the middle axis.
    YFace,
    /// 16,384 triples of doubles, irregularly spaced.
    IndexedXyz,
    /// The position, id and kind of 16,384 particles of 64 bytes each.
    Particles,
}

impl Layout {
    pub fn datatype(self) -> Result<Datatype, Error> {
        let double = Datatype::of::<f64>();
        let face = |part: [usize; 3]| double.subarray(&[130; 3], &part, &[1; 3], Order::C);
        match self {
            Self::EveryOther => double.vector(65_536, 1, 2),
            Self::XFace => face([128, 128, 1]),
            Self::YFace => face([128, 1, 128]),
            Self::IndexedXyz => {
                let picks: Vec<_> = (0..16_384).map(|i| 3 * (4 * i + i * i % 7 % 4)).collect();
                double.indexed_block(3, &picks)
            }
            Self::Particles => {
                let (id, kind) = (Datatype::of::<i32>(), Datatype::of::<u8>());
                let fields = Datatype::structure(&[(3, 0, &double), (1, 48, &id), (1, 56, &kind)])?;
                fields.resized(0, 64)?.contiguous(16_384)
            }
        }
    }
}
