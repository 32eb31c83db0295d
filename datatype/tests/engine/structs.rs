//! Derived layouts, and what keeps padding and restricted values out of reach.
#![forbid(unsafe_code)]

use std::mem::offset_of;
use std::time::{Duration, Instant};

use proptest::prelude::*;
use telpher_datatype::{
    Datatype, Element, Error, Op, Plain, Primitive, Reduction, Signature, View, ViewMut, bytes_of,
};

use crate::strategies::{config, nested};
use crate::{doubling, f64s, received};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Electron,
    Muon,
}

/// The compiler reorders these fields.
#[derive(Clone, Debug, PartialEq, Element)]
struct Particle {
    charge: i8,
    position: [f64; 3],
    #[telpher(skip)]
    kind: Kind,
    id: u32,
    #[telpher(skip)]
    symbol: char,
}

fn particles(len: u32, first: u32, kind: Kind) -> Vec<Particle> {
    let particle = |id: u32| Particle {
        charge: -(id as i8 & 7),
        position: [f64::from(id); 3],
        kind,
        id,
        symbol: 'μ',
    };
    (first..first + len).map(particle).collect()
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Element)]
#[repr(C)]
struct Cell {
    level: u16,
    wet: bool,
    // One byte of padding.
    flow: [u16; 2],
    walls: [bool; 2],
}

#[test]
fn fields_travel_in_declared_order_and_skipped_ones_stay() {
    let sent = particles(100, 1, Kind::Muon);
    let packed = View::from(&sent).to_vec();
    assert_eq!(packed.len(), 100 * 29);
    assert_eq!(packed[..29], [&[0xff], bytes_of(&[1.0; 3]), bytes_of(&[1_u32])].concat());

    let mut into = particles(100, 500, Kind::Electron);
    let mut view = ViewMut::from(&mut into);
    assert!(view.as_bytes_mut().is_none());
    assert!(view.accepts(View::from(&sent).signature(), packed.len()));
    view.unpack(0, &packed);
    assert_eq!(into, particles(100, 1, Kind::Electron));
}

#[test]
fn a_derived_layout_nests_like_any_other() {
    let all = particles(10, 0, Kind::Muon);
    let picked = Datatype::of::<Particle>().indexed_block(1, &[7, 2]).unwrap().view(&all).unwrap();
    assert_eq!(picked.to_vec(), View::from(&[all[7].clone(), all[2].clone()]).to_vec());
    assert_eq!(picked.signature(), Signature::of::<Particle>());

    let x = f64s().hindexed_block(1, &[offset_of!(Particle, position) as isize]).unwrap();
    let xs = x.hvector(3, 1, size_of::<Particle>() as isize).unwrap();
    assert_eq!(received::<f64>(xs.view_at(&all, 4).unwrap()), [4.0, 5.0, 6.0]);
}

#[test]
fn generic_tuple_packed_and_unit_structs_derive() {
    #[derive(Element)]
    struct Tagged<T, const N: usize>(u8, [T; N], Nothing);
    #[derive(Clone, Copy, Element)]
    struct Nothing;
    #[derive(Clone, Copy, Plain)]
    #[repr(C, packed)]
    #[telpher(crate = telpher_datatype)]
    struct Tight(u8, u32);

    let tagged = [Tagged(1, [Tight(2, 0x0303_0303); 2], Nothing)];
    assert_eq!(View::from(&tagged).to_vec(), [1, 2, 3, 3, 3, 3, 2, 3, 3, 3, 3]);
    assert_eq!(Datatype::of::<Tagged<f64, 2>>().size(), 17);
    assert!(View::from(&[Nothing; 3]).is_empty());
}

#[test]
fn a_slice_of_padded_structs_has_the_signature_of_one() {
    #[derive(Default, Element)]
    struct Padded(i32, i16);
    assert_eq!(View::from(&[Padded::default()]).signature(), Datatype::of::<Padded>().signature());
}

#[test]
fn padding_and_skipped_fields_get_no_view() {
    let mut all = particles(4, 0, Kind::Muon);
    for offset in [offset_of!(Particle, kind), offset_of!(Particle, symbol) + 3] {
        let layout =
            Datatype::from_runs(&[((size_of::<Particle>() + offset) as isize, 1)]).unwrap();
        let refused = Error::NotAField { element: std::any::type_name::<Particle>(), offset };
        assert_eq!(layout.view(&all).unwrap_err(), refused);
        assert_eq!(layout.view_mut(&mut all).unwrap_err(), refused);
    }

    // A check that passed for one element type must not be reused for another.
    let third_and_fourth = Datatype::from_runs(&[(2, 2)]).unwrap();
    assert!(third_and_fourth.view(&[true; 4]).is_ok());
    assert!(matches!(
        third_and_fourth.view(&[Cell::default()]),
        Err(Error::NotAField { offset: 3, .. })
    ));
    // The check takes no longer for being given 2^60 runs.
    assert!(doubling(60).view(&[Cell::default(); 20]).is_ok());
}

#[test]
fn any_byte_but_zero_arrives_as_true() {
    let mut mask = [false; 4];
    let mut view = ViewMut::from(&mut mask);
    assert!(view.as_bytes_mut().is_none());
    view.unpack(0, &[0, 1, 2, 255]);
    assert_eq!(View::from(&mask).as_bytes(), Some(&[0, 1, 1, 1][..]));

    let sum = Reduction::of::<u8>(Op::Sum).unwrap();
    let bytes = Datatype::from_runs(&[(1, 2)]).unwrap();
    assert_eq!(bytes.view_mut(&mut mask).unwrap().reducer(sum).unwrap_err(), Error::ReducesBools);
}

#[test]
fn repairing_bools_takes_time_in_proportion_to_the_segment() {
    const CELLS: usize = 1 << 17;
    #[derive(Element)]
    struct Grid(u16, [Cell; CELLS]);

    // A pass over all the cells for each run would take minutes.
    let start = Instant::now();
    let run = || {
        let mut grid = [Grid(0, [Cell::default(); CELLS])];
        ViewMut::from(&mut grid).unpack(0, &vec![7; 2 + 9 * CELLS]);
        let cell = [7, 7, 1, 7, 7, 7, 7, 1, 1];
        assert!(View::from(&grid).to_vec()[2..] == cell.repeat(CELLS));
    };
    std::thread::Builder::new().stack_size(16 << 20).spawn(run).unwrap().join().unwrap();
    assert!(start.elapsed() < Duration::from_secs(20));
}

#[test]
fn every_range_of_nested_arrays_is_checked_and_repaired() {
    #[derive(Clone, Copy, Default, Element)]
    #[repr(C)]
    struct Row([bool; 3], [Cell; 2], [u8; 0], u8, [[bool; 2]; 2]);
    // A byte is a number, a bool or padding.
    let bytes = "bbb.nnb.nnnnbbnnb.nnnnbbnbbbb.".repeat(4);

    for (start, end) in (0..=bytes.len()).flat_map(|end| (0..end).map(move |start| (start, end))) {
        let mut rows = [[Row::default(); 2]; 2];
        let layout = Datatype::from_runs(&[(start as isize, end - start)]).unwrap();
        match (layout.view_mut(&mut rows), bytes[start..end].find('.')) {
            (Ok(mut into), None) => {
                into.unpack(0, &vec![7; end - start]);
                let expected =
                    bytes[start..end].bytes().map(|byte| if byte == b'b' { 1 } else { 7 });
                assert_eq!(layout.view(&rows).unwrap().to_vec(), Vec::from_iter(expected));
            }
            (Err(Error::NotAField { offset, .. }), Some(at)) => {
                assert_eq!(offset, (start + at) % 60)
            }
            (view, _) => panic!("{start}..{end}: {view:?}"),
        }
    }
}

proptest! {
    #![proptest_config(config(3000))]

    #[test]
    fn no_layout_reads_padding_or_leaves_an_invalid_bool(spec in nested(&[Primitive::U8]), size in 1..9_usize) {
        const SIZE: isize = size_of::<Cell>() as isize;
        let (layout, offsets) = (spec.build().unwrap(), spec.type_map().offsets());
        let origin = layout.true_lower_bound().unsigned_abs();
        let mut cells = vec![Cell::default(); 2 * origin + layout.true_extent()];
        let touches_padding = offsets.iter().any(|at| at.rem_euclid(SIZE) == 3);
        prop_assert_eq!(layout.view_at(&cells, origin).is_err(), touches_padding);

        if let Ok(mut into) = layout.view_mut_at(&mut cells, origin) {
            (0..into.len()).step_by(size).for_each(|at| into.unpack(at, &vec![7; size.min(offsets.len() - at)]));
            let expected = offsets.iter().map(|at| if matches!(at.rem_euclid(SIZE), 2 | 8 | 9) { 1 } else { 7 });
            prop_assert_eq!(layout.view_at(&cells, origin).unwrap().to_vec(), Vec::from_iter(expected));
        }
    }
}
