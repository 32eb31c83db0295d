//! Where windows and buffers get their pages, and their registrations.

#![forbid(unsafe_code)]

use std::io;
use std::sync::{Arc, Once};

use telpher_memory::{Allocator, Piece, Span};

use super::{Exposed, Pages, Registrar, Rights};
use crate::warning::warn;
use crate::{Error, Result};

pub(crate) struct Pool {
    allocator: Allocator,
    registrars: Vec<Arc<dyn Registrar>>,
    warning: Once,
}

/// Has `allocate` find room for `count` values of `size` bytes.
fn for_values<M>(
    count: usize,
    size: usize,
    allocate: impl FnOnce(usize) -> io::Result<M>,
) -> Result<M> {
    let len = count.checked_mul(size).ok_or(io::ErrorKind::OutOfMemory.into());
    len.and_then(allocate)
        .map_err(|cause| Error::system(format!("allocate {count} values of {size} byte(s)"), cause))
}

impl Pool {
    pub fn new(allocator: Allocator, registrars: Vec<Arc<dyn Registrar>>) -> Self {
        Self { allocator, registrars, warning: Once::new() }
    }

    /// Whether allocating pins pages, which takes time in proportion to their number.
    pub fn pins(&self) -> bool {
        !self.registrars.is_empty()
    }

    /// Zeroed pages for a window's part of `count` values of `size` bytes.
    pub fn window(&self, count: usize, size: usize, rights: Rights) -> Result<Pages> {
        let block =
            for_values(count, size, |len| self.allocator.allocate(Exposed::footprint(len)))?;
        let registrars = self.registrars.iter().filter(|_| !block.is_empty());
        let registrations = registrars.map(|it| it.register(block.mapping().clone(), rights));
        Ok(Pages {
            registrations: registrations.filter_map(|it| self.warn_of(it)).collect(),
            block,
        })
    }

    /// Zeroed pages that any rank can read, once it has been told where they are.
    pub fn buffer(&self, count: usize, size: usize) -> Result<Piece> {
        let piece = Piece::from(for_values(count, size, |len| self.allocator.allocate(len))?);
        self.keep_registered(piece.span(), true);
        Ok(piece)
    }

    /// Zeroed pages of which peers reach only what is granted to them.
    pub fn arena(&self, count: usize, size: usize) -> Result<Piece> {
        for_values(count, size, Piece::shared)
            .inspect(|piece| self.keep_registered(piece.span(), false))
    }

    /// Registers memory that the program keeps, so that its slices can be used in place too.
    pub fn keep_registered(&self, span: &Span, is_public: bool) {
        self.register(span, is_public);
        if self.pins() && !span.is_empty() {
            span.index();
        }
    }

    /// Unless it `is_public`, peers reach only what is granted to them.
    pub fn register(&self, span: &Span, is_public: bool) {
        for registrar in self.registrars.iter().filter(|_| !span.is_empty()) {
            self.warn_of(registrar.register_span(span, is_public));
        }
    }

    /// Pages that a device will not register are still good for frames, so that is only a warning.
    fn warn_of<T>(&self, registration: io::Result<T>) -> Option<T> {
        let warn =
            |cause: &_| warn(format_args!("{cause}; such memory is reached by messages instead"));
        registration.inspect_err(|cause| self.warning.call_once(|| warn(cause))).ok()
    }
}
