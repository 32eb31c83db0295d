//! The wire form of a layout.
//!
//! A version byte is followed by shapes, inner ones first; the last is the layout itself. A shape is a tag byte and its
//! arguments as LEB128 numbers, the signed ones zigzagged. It names an inner layout by how many shapes back that is,
//! so a shared one is written once and there can be no cycle. Offsets in a list are differences from the one before.

use std::collections::HashMap;
use std::sync::Arc;

use super::{Block, Datatype, Description, Shape};
use crate::{Error, Primitive};

const VERSION: u8 = 1;

// Tags below these are primitives.
const VECTOR: u8 = 0x80;
const INDEXED: u8 = 0x81;
const INDEXED_BLOCK: u8 = 0x82;
const STRUCT: u8 = 0x83;
const RESIZED: u8 = 0x84;

impl Datatype {
    /// The layout as bytes that another process can [`decode`](Self::decode). Their length is proportional to the
    /// description, and not to the data.
    ///
    /// ```
    /// # use telpher_datatype::Datatype;
    /// let bytes = Datatype::of::<f64>().vector(1 << 30, 3, 5)?.encode();
    /// assert_eq!(bytes.len(), 11);
    /// assert_eq!(Datatype::decode(&bytes)?.size(), 24 << 30);
    /// # Ok::<(), telpher_datatype::Error>(())
    /// ```
    pub fn encode(&self) -> Vec<u8> {
        let mut encoder = Encoder { out: vec![VERSION], written: HashMap::new() };
        encoder.layout(self);
        encoder.out
    }

    /// Reads what [`encode`](Self::encode) wrote. The bytes need not be trusted: the result has passed the same checks
    /// as any other layout, and time and memory are proportional to `bytes.len()`. Each byte takes less than 64 bytes
    /// of memory to decode, and less than 256 once the layout has been compiled by its first use.
    ///
    /// # Errors
    /// [`Error::Malformed`], [`Error::Overflow`] or [`Error::TooDeep`].
    pub fn decode(bytes: &[u8]) -> Result<Self, Error> {
        let mut decoder = Decoder { rest: bytes, layouts: Vec::new() };
        if decoder.byte()? != VERSION {
            return Err(Error::Malformed("unknown version"));
        }
        let mut empty = None;
        loop {
            // Share the shapes that take only one or two input bytes, to keep within the memory bound.
            let layout = match decoder.shape()? {
                Shape::Primitive(primitive) => primitive.into(),
                Shape::Struct(fields) if fields.is_empty() => {
                    empty.get_or_insert_with(|| Self::structure(&[])).clone()?
                }
                shape => Self::new(shape)?,
            };
            if decoder.rest.is_empty() {
                return Ok(layout);
            }
            decoder.layouts.push(layout);
        }
    }
}

struct Encoder {
    out: Vec<u8>,
    /// The position of each shape written so far.
    written: HashMap<*const Description, usize>,
}

impl Encoder {
    fn layout(&mut self, layout: &Datatype) {
        if self.written.contains_key(&Arc::as_ptr(&layout.0)) {
            return;
        }
        layout.0.shape.children().for_each(|(_, of)| self.layout(of));
        self.shape(&layout.0.shape);
        self.written.insert(Arc::as_ptr(&layout.0), self.written.len());
    }

    fn shape(&mut self, shape: &Shape) {
        let mut last = 0;
        match shape {
            Shape::Primitive(primitive) => self.out.push(*primitive as u8),
            Shape::Vector { count, block, stride, of } => {
                self.tag(VECTOR).inner(of).unsigned(*count).unsigned(*block).signed(*stride);
            }
            Shape::Indexed { blocks, of } => match blocks.first() {
                Some(first) if blocks.iter().all(|block| block.count == first.count) => {
                    self.tag(INDEXED_BLOCK).inner(of).unsigned(first.count).unsigned(blocks.len());
                    blocks.iter().fold(self, |this, block| this.offset(&mut last, block.at));
                }
                _ => {
                    self.tag(INDEXED).inner(of).unsigned(blocks.len());
                    blocks.iter().fold(self, |this, block| {
                        this.offset(&mut last, block.at).unsigned(block.count)
                    });
                }
            },
            Shape::Struct(fields) => {
                self.tag(STRUCT).unsigned(fields.len());
                for (block, of) in fields {
                    self.offset(&mut last, block.at).unsigned(block.count).inner(of);
                }
            }
            Shape::Resized { lower_bound, extent, of } => {
                self.tag(RESIZED).inner(of).signed(*lower_bound).signed(*extent);
            }
        }
    }

    fn tag(&mut self, tag: u8) -> &mut Self {
        self.out.push(tag);
        self
    }

    fn inner(&mut self, of: &Datatype) -> &mut Self {
        self.unsigned(self.written.len() - 1 - self.written[&Arc::as_ptr(&of.0)])
    }

    fn offset(&mut self, last: &mut isize, at: isize) -> &mut Self {
        self.signed(at.wrapping_sub(std::mem::replace(last, at)))
    }

    fn signed(&mut self, value: isize) -> &mut Self {
        self.unsigned((value << 1 ^ value >> (isize::BITS - 1)).cast_unsigned())
    }

    fn unsigned(&mut self, mut value: usize) -> &mut Self {
        while value >= 0x80 {
            self.out.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.out.push(value as u8);
        self
    }
}

struct Decoder<'a> {
    rest: &'a [u8],
    layouts: Vec<Datatype>,
}

impl Decoder<'_> {
    fn shape(&mut self) -> Result<Shape, Error> {
        Ok(match self.byte()? {
            VECTOR => Shape::Vector {
                of: self.inner()?,
                count: self.unsigned()?,
                block: self.unsigned()?,
                stride: self.signed()?,
            },
            INDEXED => Shape::Indexed { of: self.inner()?, blocks: self.list(Self::block)? },
            INDEXED_BLOCK => {
                let (of, count) = (self.inner()?, self.unsigned()?);
                Shape::Indexed { of, blocks: self.list(|_, at| Ok(Block { at, count }))? }
            }
            STRUCT => Shape::Struct(self.list(|this, at| Ok((this.block(at)?, this.inner()?)))?),
            RESIZED => Shape::Resized {
                of: self.inner()?,
                lower_bound: self.signed()?,
                extent: self.signed()?,
            },
            tag => Shape::Primitive(
                Primitive::from_id(tag.into()).ok_or(Error::Malformed("unknown tag"))?,
            ),
        })
    }

    /// Reads a list. Each entry takes at least a byte, so the capacity is capped by the remaining input, whatever
    /// length the input claims.
    fn list<T>(
        &mut self,
        entry: impl Fn(&mut Self, isize) -> Result<T, Error>,
    ) -> Result<Box<[T]>, Error> {
        let len = self.unsigned()?;
        let (mut entries, mut at) = (Vec::with_capacity(len.min(self.rest.len())), 0_isize);
        for _ in 0..len {
            at = at.wrapping_add(self.signed()?);
            entries.push(entry(self, at)?);
        }
        Ok(entries.into())
    }

    fn block(&mut self, at: isize) -> Result<Block, Error> {
        Ok(Block { at, count: self.unsigned()? })
    }

    fn inner(&mut self) -> Result<Datatype, Error> {
        let back = self.unsigned()?;
        let inner = self.layouts.iter().nth_back(back);
        inner.cloned().ok_or(Error::Malformed("an inner layout is missing"))
    }

    fn signed(&mut self) -> Result<isize, Error> {
        self.unsigned().map(|zigzag| (zigzag >> 1).cast_signed() ^ -(zigzag & 1).cast_signed())
    }

    fn unsigned(&mut self) -> Result<usize, Error> {
        let mut value = 0_u128;
        for shift in (0..u64::BITS).step_by(7) {
            let byte = self.byte()?;
            value |= u128::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return value.try_into().map_err(|_| Error::Overflow);
            }
        }
        Err(Error::Malformed("a number is too long"))
    }

    fn byte(&mut self) -> Result<u8, Error> {
        self.rest.split_off_first().copied().ok_or(Error::Malformed("it ends too soon"))
    }
}
