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
}

impl Layout {
    pub fn datatype(self) -> Result<Datatype, Error> {
        let double = Datatype::of::<f64>();
        let face = |part: [usize; 3]| double.subarray(&[130; 3], &part, &[1; 3], Order::C);
        match self {
            Self::EveryOther => double.vector(65_536, 1, 2),
            Self::XFace => face([128, 128, 1]),
            Self::YFace => face([128, 1, 128]),
        }
    }
}
