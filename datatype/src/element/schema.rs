//! Which bytes of a Rust type a layout may touch.
#![forbid(unsafe_code)]

use std::any::{TypeId, type_name};
use std::cell::Cell;
use std::collections::{BTreeMap, HashSet};
use std::sync::{PoisonError, RwLock};

use super::map::{ByteMap, Kinds, PADDING};
use crate::plan::{Body, Node, Part, Places, Visit, gcd};
use crate::{Datatype, Element, Error, Primitive, Signature};

/// The cached description of an [`Element`] type. Each type in use has one, which is never freed.
pub(crate) struct Schema {
    name: &'static str,
    size: usize,
    /// One element.
    pub one: Datatype,
    /// As many elements as a slice can hold. The layout of a shorter slice is a prefix of it.
    pub slice: Datatype,
    pub map: ByteMap,
}

/// Which values are valid in the bytes that a layout selects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Validity {
    /// Every byte may take any value.
    AnyBytes,
    /// Some bytes are `bool`s, which must be repaired after unpacking.
    Bools,
}

impl Validity {
    /// The validity of all the fields of a `T`.
    #[inline]
    pub fn of<T: Element>() -> Self {
        if T::PLAIN || Schema::of::<T>().map.kinds & Primitive::Bool.bit() == 0 {
            Self::AnyBytes
        } else {
            Self::Bools
        }
    }
}

impl Schema {
    pub fn of<T: Element>() -> &'static Self {
        Self::find(TypeId::of::<T>(), || Self::new(type_name::<T>(), size_of::<T>(), T::describe()))
    }

    /// Each thread remembers the types that it has looked up last, so that a send takes no lock that threads share.
    fn find(element: TypeId, make: fn() -> Self) -> &'static Self {
        thread_local! {
            static RECENT: [Cell<Option<(TypeId, &'static Schema)>>; 8] = const { [const { Cell::new(None) }; 8] };
        }
        RECENT.with(|recent| {
            if let Some((_, schema)) =
                recent.iter().map_while(Cell::get).find(|(it, _)| *it == element)
            {
                return schema;
            }
            let schema = Self::find_shared(element, make);
            // It goes first, and the oldest falls out.
            let mut newer = Some((element, schema));
            for entry in recent {
                newer = entry.replace(newer);
            }
            schema
        })
    }

    #[cold]
    fn find_shared(element: TypeId, make: fn() -> Self) -> &'static Self {
        static SCHEMAS: RwLock<BTreeMap<TypeId, &'static Schema>> = RwLock::new(BTreeMap::new());
        if let Some(schema) = SCHEMAS.read().unwrap_or_else(PoisonError::into_inner).get(&element) {
            return schema;
        }
        // Outside the lock, since describing a struct looks up its fields.
        let schema = make();
        let mut schemas = SCHEMAS.write().unwrap_or_else(PoisonError::into_inner);
        schemas.entry(element).or_insert_with(|| Box::leak(Box::new(schema)))
    }

    fn new(name: &'static str, size: usize, one: Result<Datatype, Error>) -> Self {
        let most = isize::MAX.cast_unsigned() / size.max(1);
        match one.and_then(|one| Ok((one.contiguous(most)?, one))) {
            Ok((slice, one)) => Self { name, size, map: ByteMap::of(&one), one, slice },
            Err(error) => panic!("cannot describe `{name}`: {error}"),
        }
    }

    /// Checks that `layout` avoids padding and agrees with the fields' types. Its origin is the start of any element of
    /// a slice, and the caller has checked that it stays within the slice.
    pub fn check_layout(&self, layout: &Datatype) -> Result<Validity, Error> {
        let plan = &layout.plan().root;
        if let Some(at) = self.touched(PADDING, plan) {
            let offset = at.rem_euclid(self.size.cast_signed()).cast_unsigned();
            return Err(Error::NotAField { element: self.name, offset });
        }
        let used_with = self.one.signature();
        for primitive in layout.primitives() {
            let signature = Signature::uniform(primitive);
            if !signature.agrees(used_with)
                && self.touched(!primitive.bit(), &layout.only(primitive)).is_some()
            {
                return Err(Error::Mismatch { layout: signature, used_with });
            }
        }
        Ok(self
            .touched(Primitive::Bool.bit(), plan)
            .map_or(Validity::AnyBytes, |_| Validity::Bools))
    }

    /// The offset of the first byte of `plan` that holds one of `kinds`.
    fn touched(&self, kinds: Kinds, plan: &Part) -> Option<isize> {
        let mut search = Search { map: &self.map, kinds, seen: HashSet::new(), found: None };
        if self.map.kinds & kinds != 0 {
            plan.walk(0, plan.body.size, &mut search);
        }
        search.found
    }
}

/// Looks for a byte of a plan that holds one of `kinds`. Only an offset modulo the map's period matters, so the work is
/// bounded by the plan's size and the period, whatever the number of elements.
struct Search<'a> {
    map: &'a ByteMap,
    kinds: Kinds,
    seen: HashSet<(*const Node, usize)>,
    found: Option<isize>,
}

impl Visit for Search<'_> {
    fn run(&mut self, at: isize, len: usize) {
        if self.found.is_none() {
            self.found =
                self.map.first(self.kinds, at, len).map(|offset| at + offset.cast_signed());
        }
    }

    fn node(&mut self, at: isize, node: &Node, size: usize) {
        // Short nodes are not memoised: an array in a struct would add an entry for every phase.
        if self.found.is_none() && (node.is_short() || self.seen.insert((node, self.map.phase(at))))
        {
            node.walk(at, 0, size, self);
        }
    }

    fn repeat(&mut self, at: isize, places: Places<'_>, body: &Body, _: &Node) {
        let distinct = match places {
            Places::Strided { count, stride } => {
                count.min(self.map.period / gcd(self.map.period, stride.unsigned_abs()))
            }
            Places::Listed(offsets) => offsets.len(),
        };
        places.slice(0, distinct).1.for_each(|offset| body.walk(at + offset, 0, body.size, self));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_type_keeps_its_one_schema_however_many_a_thread_uses() {
        macro_rules! schemas {
            ($($len:literal)*) => { [$(Schema::of::<[u8; $len]>()),*] };
        }
        let find_all = || schemas!(1 2 3 4 5 6 7 8 9 10 11 12 12 11 10 9 8 7 6 5 4 3 2 1);
        let (first, again) = (find_all(), find_all());
        let elsewhere = std::thread::spawn(find_all).join().unwrap();
        for (i, size) in (1..=12).chain((1..=12).rev()).enumerate() {
            assert_eq!(first[i].size, size);
            assert!(std::ptr::eq(first[i], again[i]) && std::ptr::eq(first[i], elsewhere[i]));
        }
    }
}
