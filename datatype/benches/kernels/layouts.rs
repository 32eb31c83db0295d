//! Packing and then unpacking.
#![allow(unsafe_code)]

use std::hint::black_box;

use telpher_datatype::{Datatype, Isa, Order};

use crate::{Table, aligned};

/// The size of a transport's frame.
const SEGMENT: usize = 16 << 10;

/// The pointers of a hand-written loop, which calls [`Cursor::copy`] for each run. That inlines to bare moves, with no
/// bounds checks.
struct Cursor<const PACK: bool> {
    memory: *mut u8,
    packed: *mut u8,
}

impl<const PACK: bool> Cursor<PACK> {
    #[inline(always)]
    fn copy(&mut self, at: usize, len: usize) {
        // SAFETY: each loop below visits the runs of its layout, for which `compare` has sized both buffers.
        unsafe {
            let (from, to) = if PACK {
                (self.memory.add(at), self.packed)
            } else {
                (self.packed, self.memory.add(at))
            };
            from.copy_to_nonoverlapping(to, len);
            self.packed = self.packed.add(len);
        }
    }
}

type ByHand<'a> = &'a dyn Fn(&mut [u8], &mut [u8]);

fn compare(table: &Table, name: &str, layout: &Datatype, [pack, unpack]: [ByHand<'_>; 2]) {
    if !table.wants(name) {
        return;
    }
    let storage = &mut (Vec::new(), Vec::new());
    let memory =
        aligned(&mut storage.0, layout.true_extent().strict_add_signed(layout.true_lower_bound()));
    let packed = aligned(&mut storage.1, layout.size());
    memory.iter_mut().zip(0..).for_each(|(byte, i): (_, u32)| *byte = (i % 251) as u8);
    pack(memory, packed);
    let by_layout = layout.view(memory).unwrap().to_vec();
    assert!(*packed == by_layout, "{name}: the loop and the layout disagree");

    table.row(name, &Vec::from_iter(variants()), |variant| {
        let (memory, packed) = black_box((&mut *memory, &mut *packed));
        let Some((isa, size)) = variant else {
            pack(memory, packed);
            return unpack(memory, packed);
        };
        let view = layout.view(memory).unwrap().with_isa(isa);
        packed.chunks_mut(size).enumerate().for_each(|(i, segment)| view.pack(i * size, segment));
        let mut view = layout.view_mut(memory).unwrap().with_isa(isa);
        packed.chunks(size).enumerate().for_each(|(i, segment)| view.unpack(i * size, segment));
    });
}

/// Each vector instruction set on the whole message, and then the widest in segments.
fn variants() -> impl Iterator<Item = (Isa, usize)> {
    Isa::available().skip(1).map(|isa| (isa, usize::MAX)).chain([(Isa::detect(), SEGMENT)])
}

/// Compiles the loop once for each direction.
macro_rules! case {
    ($table:expr, $name:expr, $layout:expr, |$cursor:ident| $body:expr) => {
        compare(
            $table,
            &$name,
            &$layout.unwrap(),
            [case!(true, $cursor, $body), case!(false, $cursor, $body)],
        )
    };
    ($pack:literal, $cursor:ident, $body:expr) => {
        &|memory: &mut [u8], packed: &mut [u8]| {
            let mut $cursor =
                Cursor::<$pack> { memory: memory.as_mut_ptr(), packed: packed.as_mut_ptr() };
            $body
        }
    };
}

/// Records with these `(offset, length)` fields, filling a buffer that fits the L2 cache and one that does not.
macro_rules! records {
    ($table:expr, $stride:literal: $(($at:literal, $len:literal)),*) => {
        for (size, kib) in [("256K", 256), ("8M", 8192)] {
            let count = black_box((kib << 10) / $stride);
            let lens = [$($len.to_string()),*].join("+");
            let layout = Datatype::from_runs(&[$(($at, $len)),*]).unwrap().hvector(count, 1, $stride);
            case!($table, format!("strided/{lens} of {}/{size}", $stride), layout, |cursor| for i in 0..count {
                $(cursor.copy(i * $stride + $at, $len);)*
            });
        }
    };
}

/// One in four records with these fields, at irregular offsets.
macro_rules! gathered {
    ($table:expr, $stride:literal: $(($at:literal, $len:literal)),*) => {{
        let picks = picks((128 << 10) / $stride);
        let (narrow, lens) = (Vec::from_iter(picks.iter().map(|&pick| pick as u32)), [$($len.to_string()),*].join("+"));
        let layout = Datatype::from_runs(&[$(($at, $len)),*]).unwrap().resized(0, $stride).unwrap().indexed_block(1, &picks);
        case!($table, format!("gathered/{lens} of {}", $stride), layout, |cursor| for &pick in &narrow {
            $(cursor.copy(pick as usize * $stride + $at, $len);)*
        });
    }};
}

fn picks(count: isize) -> Vec<isize> {
    (0..count).map(|i| 4 * i + i * i % 7 % 4).collect()
}

pub fn run(table: &Table) {
    let name = |(isa, size): (Isa, usize)| {
        if size == SEGMENT { "16K pieces".into() } else { isa.to_string() }
    };
    table.heading("pack and unpack", &Vec::from_iter(variants().map(name)));
    simulation(table);

    records!(table, 2: (0, 1));
    records!(table, 4: (0, 3));
    records!(table, 6: (0, 2));
    records!(table, 12: (0, 4));
    records!(table, 24: (0, 8));
    records!(table, 200: (0, 8));
    records!(table, 16: (0, 12));
    records!(table, 48: (0, 16));
    records!(table, 28: (0, 20));
    records!(table, 40: (0, 24));
    records!(table, 64: (0, 40));
    records!(table, 128: (0, 56));
    records!(table, 160: (0, 100));
    records!(table, 512: (0, 256));
    records!(table, 1200: (0, 1000));
    records!(table, 8192: (0, 4096));
    records!(table, 16: (0, 4), (8, 8));
    records!(table, 32: (0, 2), (8, 8), (20, 4), (28, 1));
    records!(table, 96: (0, 24), (48, 24), (88, 4));
    records!(table, 200: (0, 8), (16, 4), (40, 24), (80, 1), (96, 16), (128, 8), (160, 2), (176, 12));
    records!(table, 512: (0, 8), (128, 8), (256, 72), (400, 4));

    gathered!(table, 4: (0, 4));
    gathered!(table, 8: (0, 8));
    gathered!(table, 80: (0, 80));
    gathered!(table, 64: (0, 24), (48, 4), (56, 1));
    touching(table);
    irregular(table);
}

/// The layouts that `telpher bench` compares with MPI libraries.
fn simulation(table: &Table) {
    let f64s = Datatype::of::<f64>();
    case!(table, "pack/every-other-f64", f64s.vector(65536, 1, 2), |cursor| (0..65536)
        .for_each(|i| cursor.copy(16 * i, 8)));

    let face = |part| f64s.subarray(&[130; 3], part, &[1; 3], Order::C);
    let cell = |z: usize, y: usize| 8 * ((z * 130 + y) * 130 + 1);
    case!(table, "pack/x-face", face(&[128, 128, 1]), |cursor| for z in 1..129 {
        (1..129).for_each(|y| cursor.copy(cell(z, y), 8));
    });
    case!(table, "pack/y-face", face(&[128, 1, 128]), |cursor| (1..129)
        .for_each(|z| cursor.copy(cell(z, 1), 1024)));

    let at: Vec<_> = picks(16384).iter().map(|pick| 3 * pick).collect();
    let narrow: Vec<_> = at.iter().map(|&at| at as u32).collect();
    case!(table, "pack/indexed-xyz", f64s.indexed_block(3, &at), |cursor| for &at in &narrow {
        cursor.copy(8 * at as usize, 24);
    });

    let particles =
        Datatype::from_runs(&[(0, 24), (48, 4), (56, 1)]).unwrap().hvector(16384, 1, 64);
    case!(table, "pack/particles", particles, |cursor| for i in 0..16384 {
        cursor.copy(64 * i, 24);
        cursor.copy(64 * i + 48, 4);
        cursor.copy(64 * i + 56, 1);
    });
}

/// Lists in which one entry may begin where the one before ends.
fn touching(table: &Table) {
    for (name, quarters) in
        [("touching/a quarter of f64", 1), ("touching/three quarters of f64", 3)]
    {
        let chosen = |i: &u32| (i.wrapping_mul(0x9e37_79b9) >> 7).wrapping_mul(*i) >> 30 < quarters;
        let narrow: Vec<_> = (0..32768).filter(chosen).collect();
        let at = Vec::from_iter(narrow.iter().map(|&at| at as isize));
        case!(table, name, Datatype::of::<f64>().indexed_block(1, &at), |cursor| {
            for &at in &narrow {
                cursor.copy(8 * at as usize, 8);
            }
        });
    }
    let runs: Vec<_> = (0..16384).flat_map(|i| [(16 * i, 4), (16 * i + 8, 8)]).collect();
    case!(table, "touching/4+8 of 16", Datatype::from_runs(&runs), |cursor| for i in 0..16384 {
        cursor.copy(16 * i, 4);
        cursor.copy(16 * i + 8, 8);
    });
}

fn irregular(table: &Table) {
    let f64s = Datatype::of::<f64>();
    let transpose = f64s.strided(&[150, 150], &[8, 1200]);
    case!(table, "nested/transpose", transpose, |cursor| for column in 0..150 {
        (0..150).for_each(|row| cursor.copy(8 * column + 1200 * row, 8));
    });
    let short_rows = f64s.strided(&[1000, 10], &[256, 24]);
    case!(table, "nested/short rows", short_rows, |cursor| for row in 0..1000 {
        (0..10).for_each(|i| cursor.copy(256 * row + 24 * i, 8));
    });
    let ghost_layer = f64s.subarray(&[36; 3], &[32, 32, 2], &[2; 3], Order::C);
    case!(table, "nested/ghost layer", ghost_layer, |cursor| for z in 2..34 {
        (2..34).for_each(|y| cursor.copy(8 * ((z * 36 + y) * 36 + 2), 16));
    });
    let reversed = Datatype::of::<f32>().vector(1 << 15, 1, -1).unwrap();
    case!(table, "nested/reversed", reversed.hindexed_block(1, &[1 << 17]), |cursor| {
        (0..1 << 15).for_each(|i| cursor.copy((1 << 17) - 4 * i, 4));
    });

    let triangle: Vec<_> = (0..200).map(|row| (1600 * row as isize, 8 * (row + 1))).collect();
    let ragged: Vec<_> =
        (0..4000).map(|i| (96 * i as isize, 8 + 8 * (i * i * i % 1013 % 10))).collect();
    for (name, runs) in [("runs/triangle", triangle), ("runs/ragged", ragged)] {
        case!(table, name, Datatype::from_runs(&runs), |cursor| for &(at, len) in &runs {
            cursor.copy(at as usize, len);
        });
    }
}
