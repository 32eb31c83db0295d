//! The functions that derived code calls to describe a struct.
#![forbid(unsafe_code)]

use std::marker::PhantomData;

use crate::sequence::Sequence;
use crate::{Datatype, Element, Error, Plain};

/// Describes the fields of an `S`. These are methods, so that a derive needs no path to name them.
#[derive(Debug)]
pub struct Fields<S>(PhantomData<S>);

/// One field of a struct.
#[derive(Debug)]
pub struct Field {
    offset: usize,
    size: usize,
    plain: bool,
    skips: bool,
    sequence: Sequence,
    layout: fn() -> Datatype,
}

impl Field {
    pub(super) const fn of<F: Element>(offset: usize) -> Self {
        let (size, layout) = (size_of::<F>(), Datatype::of::<F>);
        Self { offset, size, plain: F::PLAIN, skips: F::SKIPS, sequence: F::SEQUENCE, layout }
    }
}

impl<S> Fields<S> {
    pub(super) const NEW: Self = Self(PhantomData);

    /// The field at `offset`. The function is never called: it compiles only if the field is an `F`.
    pub const fn element<F: Element>(self, offset: usize, _: fn(&S) -> *const F) -> Field {
        Field::of::<F>(offset)
    }

    /// As [`element`](Self::element), for a field that must be plain.
    pub const fn plain<F: Plain>(self, offset: usize, _: fn(&S) -> *const F) -> Field {
        Field::of::<F>(offset)
    }

    /// Whether `fields` are plain, and in this order make up all of an `S`.
    pub const fn are_plain(self, mut fields: &[Field]) -> bool {
        let mut end = 0;
        while let [field, rest @ ..] = fields {
            if field.size > 0 && !(field.plain && field.offset == end) {
                return false;
            }
            (end, fields) = (end + field.size, rest);
        }
        end == size_of::<S>()
    }

    /// Whether one of `fields` has a skipped field within it.
    pub const fn any_skips(self, mut fields: &[Field]) -> bool {
        while let [Field { skips: false, .. }, rest @ ..] = fields {
            fields = rest;
        }
        !fields.is_empty()
    }

    /// Fails to compile, with `message`, unless the fields [are plain](Self::are_plain).
    pub const fn check_plain(self, fields: &[Field], message: &str) {
        assert!(self.are_plain(fields), "{}", message);
    }

    /// The primitives of `fields`.
    pub const fn sequence(self, mut fields: &[Field]) -> Sequence {
        let mut sequence = Sequence::EMPTY;
        while let [field, rest @ ..] = fields {
            (sequence, fields) = (sequence.then(field.sequence), rest);
        }
        sequence
    }

    /// The layout of an `S`.
    ///
    /// # Errors
    /// [`Error::TooDeep`].
    pub fn describe(self, fields: &[Field]) -> Result<Datatype, Error> {
        let layouts = Vec::from_iter(fields.iter().map(|field| (field.layout)()));
        let fields =
            fields.iter().zip(&layouts).map(|(field, of)| (1, field.offset.cast_signed(), of));
        Datatype::structure(&Vec::from_iter(fields))?.resized(0, size_of::<S>().cast_signed())
    }
}
