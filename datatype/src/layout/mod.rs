//! Layouts as they are described: a graph of five shapes, to which every constructor reduces.
#![forbid(unsafe_code)]

mod array;
mod bounds;
mod constructors;
mod print;
mod runs;
mod wire;

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, LazyLock, OnceLock};

pub use array::{Distribution, Order};
use bounds::Bounds;
pub use runs::Runs;

use crate::element::Schema;
use crate::plan::{Part, Plan};
use crate::sequence::Sequence;
use crate::{Element, Error, Primitive, Signature};

/// Which bytes of a buffer make up a message, in what order, and what their types are.
///
/// Start from [`Datatype::of`] and nest constructors as in MPI, whose rules for size, bounds and extent hold here too.
/// A layout is immutable and cheap to clone. It is compiled when it is first used, so keep it rather than build it
/// again for each message. Its memory follows the size of its description, not the number of its elements.
///
/// ```
/// use telpher_datatype::Datatype;
///
/// let matrix: Vec<i32> = (0..12).collect(); // 3 rows of 4
/// let column = Datatype::of::<i32>().vector(3, 1, 4)?;
/// assert_eq!((column.size(), column.extent()), (12, 36));
///
/// let mut second = [0; 3];
/// column.view_at(&matrix, 1)?.pack(0, telpher_datatype::bytes_of_mut(&mut second));
/// assert_eq!(second, [1, 5, 9]);
/// # Ok::<(), telpher_datatype::Error>(())
/// ```
#[derive(Clone)]
pub struct Datatype(Arc<Description>);

struct Description {
    shape: Shape,
    bounds: Bounds,
    sequence: Sequence,
    /// The [bit](Primitive::bit) of each primitive that occurs.
    primitives: u32,
    depth: u32,
    // Boxed to keep a description small, since a peer can make the decoder build one for every few bytes that it sends.
    plan: OnceLock<Box<Plan>>,
}

/// Offsets and strides are in bytes. The instances within a block are one extent apart.
pub(crate) enum Shape {
    Primitive(Primitive),
    Vector { count: usize, block: usize, stride: isize, of: Datatype },
    Indexed { blocks: Box<[Block]>, of: Datatype },
    Struct(Box<[(Block, Datatype)]>),
    Resized { lower_bound: isize, extent: isize, of: Datatype },
}

#[derive(Clone, Copy)]
pub(crate) struct Block {
    pub at: isize,
    pub count: usize,
}

impl Shape {
    /// The inner layouts, each with its number of instances, in packing order.
    fn children(&self) -> impl Iterator<Item = (usize, &Datatype)> {
        // Only the count of an empty inner layout can saturate. Any other count that large has overflowed the size.
        let only = match self {
            Self::Primitive(_) | Self::Struct(_) => None,
            Self::Vector { count, block, of, .. } => Some((count.saturating_mul(*block), of)),
            Self::Indexed { blocks, of } => {
                Some((blocks.iter().fold(0, |sum, block| block.count.saturating_add(sum)), of))
            }
            Self::Resized { of, .. } => Some((1, of)),
        };
        let fields = if let Self::Struct(fields) = self { &fields[..] } else { &[] };
        only.into_iter().chain(fields.iter().map(|(block, of)| (block.count, of)))
    }

    fn bounds(&self) -> Result<Bounds, Error> {
        let add = |sum: Bounds, block: &Block, of: &Datatype| {
            sum.and(of.0.bounds.block(block.at, block.count)?)
        };
        match self {
            Self::Primitive(primitive) => Ok(Bounds::of(*primitive)),
            Self::Vector { count: 0, .. } => Ok(Bounds::EMPTY),
            Self::Vector { count, block, stride, of } => {
                of.0.bounds.block(0, *block)?.repeated(0, *count, *stride)
            }
            Self::Indexed { blocks, of } => {
                blocks.iter().try_fold(Bounds::EMPTY, |sum, block| add(sum, block, of))
            }
            Self::Struct(fields) => {
                fields.iter().try_fold(Bounds::EMPTY, |sum, (block, of)| add(sum, block, of))
            }
            Self::Resized { lower_bound, extent, of } => of.0.bounds.resized(*lower_bound, *extent),
        }?
        .checked()
    }
}

impl Datatype {
    /// How deep layouts can nest.
    ///
    /// A constructor or a Rust array takes one level, and a derived struct two. [`strided`](Self::strided) takes one
    /// for each loop, [`subarray`](Self::subarray) two and one for each dimension, and [`darray`](Self::darray) two and
    /// up to three for each dimension.
    pub const MAX_DEPTH: usize = 256;

    /// The layout of one `T`. Its extent is `T`'s size.
    ///
    /// # Panics
    /// If the structs and arrays in `T` take [`MAX_DEPTH`](Self::MAX_DEPTH) levels or more.
    pub fn of<T: Element>() -> Self {
        Schema::of::<T>().one.clone()
    }

    /// The only way to make a layout, so that every one has been checked.
    fn new(shape: Shape) -> Result<Self, Error> {
        let bounds = shape.bounds()?;
        let (mut sequence, mut primitives, mut depth) = match shape {
            Shape::Primitive(primitive) => (Sequence::one(primitive), primitive.bit(), 0),
            _ => (Sequence::EMPTY, 0, 0),
        };
        for (count, of) in shape.children() {
            sequence = sequence.then(of.0.sequence.times(count));
            primitives |= if count > 0 { of.0.primitives } else { 0 };
            depth = depth.max(of.0.depth + 1);
        }
        if depth as usize > Self::MAX_DEPTH {
            return Err(Error::TooDeep);
        }
        let plan = OnceLock::new();
        Ok(Self(Arc::new(Description { shape, bounds, sequence, primitives, depth, plan })))
    }

    /// The number of bytes of data, which is the length when packed.
    #[inline]
    pub fn size(&self) -> usize {
        self.0.bounds.size
    }

    /// Where an instance is taken to begin, in bytes from the origin.
    pub fn lower_bound(&self) -> isize {
        self.0.bounds.lower_bound()
    }

    /// The distance in bytes from one instance to the next in an outer layout.
    ///
    /// It is the true extent, padded to a multiple of the largest primitive, unless bounds were set here or in an inner
    /// layout by [`resized`](Self::resized), an array constructor or a derive.
    pub fn extent(&self) -> isize {
        self.0.bounds.extent()
    }

    /// The offset of the lowest byte of data, or 0 if there is none.
    #[inline]
    pub fn true_lower_bound(&self) -> isize {
        self.0.bounds.true_lower_bound()
    }

    /// The distance from the lowest byte of data to one past the highest.
    #[inline]
    pub fn true_extent(&self) -> usize {
        self.0.bounds.true_extent()
    }

    /// What the elements are.
    pub fn signature(&self) -> Signature {
        self.plan().signature
    }

    /// Whether both are clones of one layout. Equal layouts that were built separately are not.
    #[doc(hidden)]
    #[inline]
    pub fn is_clone_of(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub(crate) fn shape(&self) -> &Shape {
        &self.0.shape
    }

    /// The primitives that occur in the layout.
    pub(crate) fn primitives(&self) -> impl Iterator<Item = Primitive> {
        Primitive::ALL.iter().copied().filter(|primitive| self.0.primitives & primitive.bit() != 0)
    }

    /// The compiled layout. Inner layouts cache their plans too, so a layout that occurs many times is compiled and
    /// stored once.
    #[inline]
    pub(crate) fn plan(&self) -> &Plan {
        self.0.plan.get_or_init(|| {
            let root = self.compile(&mut |of| of.plan().root.clone());
            Box::new(Plan::new(root, self.0.sequence.signature()))
        })
    }

    /// A plan of only the bytes that hold the primitive `wanted`.
    pub(crate) fn only(&self, wanted: Primitive) -> Part {
        fn select(of: &Datatype, bit: u32, done: &mut HashMap<*const Description, Part>) -> Part {
            if of.0.primitives == bit {
                return of.plan().root.clone();
            } else if of.0.primitives & bit == 0 {
                return Part::run(0, 0);
            } else if let Some(part) = done.get(&Arc::as_ptr(&of.0)) {
                return part.clone();
            }
            let part = of.compile(&mut |inner| select(inner, bit, done));
            done.insert(Arc::as_ptr(&of.0), part.clone());
            part
        }
        select(self, wanted.bit(), &mut HashMap::new())
    }

    /// Compiles this level, given `inner`, which returns the plan of an inner layout. Equal blocks share one plan.
    fn compile(&self, inner: &mut dyn FnMut(&Self) -> Part) -> Part {
        let mut made = BTreeMap::new();
        let mut block = |Block { at, count }, of: &Self| match count {
            1 => inner(of).moved(at),
            _ => made
                .entry((count, Arc::as_ptr(&of.0)))
                .or_insert_with(|| inner(of).repeated(count, of.extent()))
                .moved(at),
        };
        match &self.0.shape {
            _ if self.size() == 0 => Part::run(0, 0),
            Shape::Primitive(primitive) => Part::run(0, primitive.size()),
            Shape::Vector { count, block: len, stride, of } => {
                block(Block { at: 0, count: *len }, of).repeated(*count, *stride)
            }
            Shape::Indexed { blocks, of } => {
                Part::sequence(blocks.iter().map(|one| block(*one, of)))
            }
            Shape::Struct(fields) => Part::sequence(fields.iter().map(|(one, of)| block(*one, of))),
            Shape::Resized { of, .. } => inner(of),
        }
    }

    /// The primitives in the first `len` packed bytes, or `None` if `len` ends inside a primitive or inside an
    /// `element`.
    pub(crate) fn prefix(&self, mut len: usize, element: &Self) -> Option<Sequence> {
        let mut sequence = Sequence::EMPTY;
        if len == self.size() {
            return Some(self.0.sequence);
        } else if len > 0 && Arc::ptr_eq(&self.0, &element.0) {
            return None;
        }
        for (count, of) in self.0.shape.children().filter(|(_, of)| of.size() > 0) {
            let whole = count.min(len / of.size());
            sequence = sequence.then(of.0.sequence.times(whole));
            len -= whole * of.size();
            if whole < count {
                return Some(sequence.then(of.prefix(len, element)?));
            }
        }
        (len == 0).then_some(sequence)
    }
}

impl From<Primitive> for Datatype {
    fn from(primitive: Primitive) -> Self {
        static SHARED: LazyLock<Vec<Datatype>> = LazyLock::new(|| {
            let layouts = Primitive::ALL.iter().map(|&one| Datatype::new(Shape::Primitive(one)));
            layouts.collect::<Result<_, _>>().expect("a primitive is neither large nor deep")
        });
        SHARED[primitive as usize].clone()
    }
}
