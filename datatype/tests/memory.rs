//! How much memory layouts take. A binary of its own, since it replaces the allocator.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use telpher_datatype::{Datatype, Element, Error, ViewMut};

thread_local! {
    /// The bytes that this thread holds, and the most that it has held.
    static HELD: Cell<(isize, isize)> = const { Cell::new((0, 0)) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn count(bytes: isize) {
    let (now, most) = HELD.get();
    HELD.set((now + bytes, most.max(now + bytes)));
}

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size().cast_signed());
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        count(-layout.size().cast_signed());
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(start, layout) }
    }
}

/// The most memory that `work` holds at once.
fn peak<T>(work: impl FnOnce() -> T) -> usize {
    HELD.set((0, 0));
    work();
    HELD.get().1.cast_unsigned()
}

#[test]
fn the_memory_for_a_type_does_not_follow_the_length_of_its_arrays() {
    #[derive(Element)]
    #[repr(C)]
    struct Padded(u16, bool);
    #[derive(Element)]
    struct Grid(u32, [[Padded; 1 << 12]; 1 << 12], [bool; 1 << 24]);

    fn check<T: Element>() {
        let bytes = peak(|| ViewMut::from(&mut [] as &mut [T]).len());
        assert!(bytes < 16 << 10, "{} takes {bytes} bytes", std::any::type_name::<T>());
    }
    check::<[bool; 1 << 24]>();
    check::<[Padded; 1 << 24]>();
    check::<Grid>();
}

/// Wire forms that make the decoder allocate as much as possible for each input byte.
fn dense_wire_forms() -> Result<Vec<(&'static str, Vec<u8>)>, Error> {
    const MANY: usize = 4097;
    let repeated = |shape: &[u8]| [vec![1, 0], shape.repeat(MANY)].concat();
    let byte = Datatype::of::<u8>();
    // Near enough for each offset to take one byte, and with no period.
    let at = |i: usize| (i * i * i % 1013 % 60).cast_signed();
    let list = Vec::from_iter((0..MANY).map(at));
    let pair = byte.hvector(2, 1, 2)?;
    let fields = |inner: &[Datatype], counts: &[usize]| {
        let kinds = inner.iter().flat_map(|of| counts.iter().map(move |count| (*count, of)));
        let fields = kinds.zip(0..).map(|((count, of), i)| (count, at(i), of));
        Datatype::structure(&Vec::from_iter(fields)).map(|layout| layout.encode())
    };
    let pairs: Vec<_> =
        (2..60).map(|stride| byte.hvector(2, 1, stride)).collect::<Result<_, _>>()?;
    let ragged = Datatype::from_runs(&Vec::from_iter((0..16).map(|i| (4 * at(i), 1 + i % 3))))?;
    let raggeds: Vec<_> = (0..120).map(|_| ragged.contiguous(1)).collect::<Result<_, _>>()?;
    let long = Datatype::from_runs(&Vec::from_iter((0..31).map(|i| (4 * at(i), 1 + i % 3))))?;
    let longer = |i| Datatype::structure(&[(1, 0, &long), (1, at(i), &byte)]);
    let longers: Vec<_> = (0..60).map(longer).collect::<Result<_, _>>()?;
    // Lists whose every entry is another short nest of loops.
    let nests = |levels: usize| {
        let nest = byte.strided(&[2; 3][..levels], &[29, 11, 2][..levels])?;
        let counts = Vec::from_iter(2..=32 >> levels);
        let spaced = nest.resized(0, 61)?;
        let list = |_| spaced.hindexed(&counts, &list[..counts.len()]);
        fields(&(0..120).map(list).collect::<Result<Vec<_>, _>>()?, &[1])
    };
    Ok(vec![
        ("lists of loops", nests(1)?),
        ("lists of two loops", nests(2)?),
        ("lists of three loops", nests(3)?),
        ("primitives", repeated(&[9])),
        ("empty structs", repeated(&[0x83, 0])),
        ("empty lists", repeated(&[0, 0x81, 0, 0])),
        (
            "empty lists of lists",
            [vec![1], [&[0][..], &[0x81, 0, 0].repeat(250)].concat().repeat(17)].concat(),
        ),
        ("a list of bytes", byte.hindexed_block(1, &list)?.encode()),
        ("a list of loops", pair.hindexed_block(16, &list)?.encode()),
        ("like fields", fields(&vec![pair; MANY], &[16])?),
        ("unlike short fields", fields(&pairs, &Vec::from_iter(2..=16))?),
        ("unlike long fields", fields(&pairs, &Vec::from_iter(2..128))?),
        ("ragged fields", fields(&raggeds, &[2])?),
        ("ragged structs", fields(&longers, &[1])?),
    ])
}

#[test]
fn a_decoded_layout_takes_memory_within_the_stated_bounds() {
    // The first decode allocates the layouts that all later ones share.
    Datatype::decode(&[1, 0, 0x83, 0]).unwrap();
    let mut over = Vec::new();
    for (name, bytes) in dense_wire_forms().unwrap() {
        let decoded = peak(|| Datatype::decode(&bytes).unwrap()) / bytes.len();
        let compiled = peak(|| Datatype::decode(&bytes).unwrap().signature()) / bytes.len();
        println!("{name}: {decoded} times to decode, {compiled} to compile");
        over.extend((decoded >= 64 || compiled >= 256).then_some(name));
    }
    assert!(over.is_empty(), "{over:?}");
}
