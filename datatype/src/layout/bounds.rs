//! MPI's arithmetic of sizes and bounds, with every step checked.

use crate::{Error, Primitive};

/// The size and bounds of a layout. Each fits in an `isize`, and so does each extent once [`checked`](Self::checked).
#[derive(Clone, Copy)]
pub(super) struct Bounds {
    pub size: usize,
    /// From the lowest byte of data to one past the highest.
    data: Option<Span>,
    /// MPI's lower- and upper-bound markers, set by `resized`. They carry into outer layouts, where they override the
    /// bounds of the data.
    markers: Option<Span>,
    /// The size of the largest primitive, to which the extent is padded.
    alignment: usize,
}

/// `high` is below `low` if an extent is negative.
#[derive(Clone, Copy, Default)]
struct Span {
    low: isize,
    high: isize,
}

impl Bounds {
    pub const EMPTY: Self = Self { size: 0, data: None, markers: None, alignment: 1 };

    pub fn of(primitive: Primitive) -> Self {
        let size = primitive.size();
        let data = Some(Span { low: 0, high: size.cast_signed() });
        Self { size, data, markers: None, alignment: size }
    }

    /// The bounds of `count` copies, the first at `at` and the others `stride` bytes apart.
    pub fn repeated(self, at: isize, count: usize, stride: isize) -> Result<Self, Error> {
        let Some(steps) = count.checked_sub(1) else { return Ok(Self::EMPTY) };
        let reach = (steps as i128).checked_mul(stride as i128).ok_or(Error::Overflow)?;
        let stretch = |span: Span| {
            let low = fit(reach.min(0).saturating_add(span.low as i128 + at as i128))?;
            let high = fit(reach.max(0).saturating_add(span.high as i128 + at as i128))?;
            Ok::<_, Error>(Span { low, high })
        };
        Ok(Self {
            size: fit(count as i128 * self.size as i128)?.cast_unsigned(),
            data: self.data.map(stretch).transpose()?,
            markers: self.markers.map(stretch).transpose()?,
            alignment: self.alignment,
        })
    }

    /// The bounds of `count` consecutive instances at `at`.
    pub fn block(self, at: isize, count: usize) -> Result<Self, Error> {
        self.repeated(at, count, self.extent())
    }

    /// The bounds of both layouts together.
    pub fn and(self, other: Self) -> Result<Self, Error> {
        let union = |a: Option<Span>, b: Option<Span>| match (a, b) {
            (Some(a), Some(b)) => Some(Span { low: a.low.min(b.low), high: a.high.max(b.high) }),
            _ => a.or(b),
        };
        Ok(Self {
            size: fit(self.size as i128 + other.size as i128)?.cast_unsigned(),
            data: union(self.data, other.data),
            markers: union(self.markers, other.markers),
            alignment: self.alignment.max(other.alignment),
        })
    }

    pub fn resized(self, low: isize, extent: isize) -> Result<Self, Error> {
        let high = low.checked_add(extent).ok_or(Error::Overflow)?;
        Ok(Self { markers: Some(Span { low, high }), ..self })
    }

    /// Makes sure that the methods below cannot overflow.
    pub fn checked(self) -> Result<Self, Error> {
        let [data, markers] = [self.data, self.markers].map(Option::unwrap_or_default);
        let most_padding = if self.markers.is_none() { self.alignment - 1 } else { 0 };
        fit(data.high as i128 - data.low as i128 + most_padding as i128)?;
        fit(markers.high as i128 - markers.low as i128)?;
        Ok(self)
    }

    pub fn lower_bound(self) -> isize {
        self.markers.or(self.data).unwrap_or_default().low
    }

    pub fn extent(self) -> isize {
        match self.markers {
            Some(markers) => markers.high - markers.low,
            None => self.true_extent().next_multiple_of(self.alignment).cast_signed(),
        }
    }

    #[inline]
    pub fn true_lower_bound(self) -> isize {
        self.data.unwrap_or_default().low
    }

    #[inline]
    pub fn true_extent(self) -> usize {
        self.data.map_or(0, |data| data.high.abs_diff(data.low))
    }
}

pub(super) fn fit(value: i128) -> Result<isize, Error> {
    value.try_into().map_err(|_| Error::Overflow)
}
