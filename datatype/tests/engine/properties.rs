//! The compiled engine against the naive interpreter.

use proptest::prelude::*;
use proptest::sample::{Index, select};
use telpher_datatype::{Datatype, Op, Primitive, Reduction, bytes_of};

use crate::model::{Constructor, Spec, bounds_of, check_transfers, noise};
use crate::strategies::{bulk, config, nested};
use crate::{guarded, on_every_isa, received, u8s};

const PRIMITIVES: &[Primitive] = &[Primitive::U8, Primitive::I16, Primitive::I32, Primitive::F64];

fn check(spec: &Spec, size: usize, cut: [Index; 2]) {
    let (layout, map) = (spec.build().unwrap(), spec.type_map());
    let offsets = map.offsets();
    assert_eq!(bounds_of(&layout), map.bounds());
    check_transfers(&layout, &offsets, &[size]);

    let origin = layout.true_lower_bound().min(0).unsigned_abs();
    let source =
        noise(origin.strict_add_signed(layout.true_lower_bound()) + layout.true_extent(), 3);
    let view = layout.view_at(&source, origin).unwrap();
    let start = cut[0].index(offsets.len() + 1);
    let mut out = vec![0; cut[1].index(offsets.len() - start + 1)];
    view.pack(start, &mut out);
    let byte_at = |&at: &isize| source[origin.strict_add_signed(at)];
    assert!(out == Vec::from_iter(offsets[start..][..out.len()].iter().map(byte_at)));
    let is_dense = offsets.is_sorted_by(|a, b| a + 1 == *b);
    assert_eq!(view.as_bytes().is_some(), is_dense, "just the dense skip the packer");
    let too_short = &source[..source.len().saturating_sub(1)];
    assert_eq!(layout.view_at(too_short, origin).is_ok(), offsets.is_empty());

    let decoded = Datatype::decode(&layout.encode()).unwrap();
    assert_eq!(bounds_of(&decoded), bounds_of(&layout));
    assert_eq!(decoded.signature(), layout.signature());
    assert!(decoded.view_at(&source, origin).unwrap().to_vec() == view.to_vec());
}

proptest! {
    #![proptest_config(config(1500))]

    #[test]
    fn nested_layouts_agree_with_the_interpreter(spec in nested(PRIMITIVES), size in 1..200_usize, cut: [Index; 2]) {
        check(&spec, size, cut);
    }

    #[test]
    fn a_prefix_is_accepted_just_when_its_elements_agree(spec in nested(&PRIMITIVES[1..]), cut: Index, changed: Index) {
        let elements: Vec<_> = spec.type_map().elements.iter().map(|element| element.1).collect();
        let dense = |elements: &[Primitive]| {
            let place = |at: &mut isize, element: &Primitive| Some((1, std::mem::replace(at, *at + element.size() as isize), Spec::Primitive(*element)));
            Spec::Struct(elements.iter().scan(0, place).collect()).build().unwrap()
        };
        let layout = spec.build().unwrap();
        prop_assert_eq!(dense(&elements).signature(), layout.signature());

        let mut buffer = vec![0_u8; layout.true_lower_bound().unsigned_abs() * 2 + layout.true_extent()];
        if let Ok(into) = layout.view_mut_at(&mut buffer, layout.true_lower_bound().unsigned_abs()) && !into.is_empty() {
            let mut prefix = elements[..=cut.index(elements.len())].to_vec();
            let sent = dense(&prefix);
            prop_assert!(into.accepts(sent.signature(), sent.size()));
            let element = changed.get_mut(&mut prefix);
            *element = [Primitive::U16, Primitive::F32, Primitive::I64][element.size() / 4];
            prop_assert!(!into.accepts(dense(&prefix).signature(), sent.size()));
        }
    }
}

proptest! {
    #![proptest_config(config(500))]

    #[test]
    fn long_layouts_agree_with_the_interpreter(
        spec in select(&PRIMITIVES[..3]).prop_flat_map(bulk),
        size in 1..3000_usize,
        cut: [Index; 2],
    ) {
        check(&spec, size, cut);
    }

    #[test]
    fn reducing_while_unpacking_equals_reducing_afterwards(
        spec in prop_oneof![nested(&[Primitive::I32]), bulk(Primitive::I32)],
        size in 1..300_usize,
        op in select(Op::ALL),
    ) {
        let layout = spec.build().unwrap();
        let origin = layout.true_lower_bound().unsigned_abs();
        let mut expected = noise(2 * origin + layout.true_extent(), 4);
        let (mut fused, message) = (expected.clone(), noise(layout.size(), 5));
        let Ok(into) = layout.view_mut_at(&mut fused, origin) else { return Ok(()) };

        let reduction = Reduction::of::<i32>(op).unwrap();
        let mut reducer = into.reducer(reduction).unwrap();
        let segments = || message.chunks(size).enumerate();
        for (i, segment) in segments().skip(1).step_by(2).rev().chain(segments().step_by(2)) {
            reducer.reduce(i * size, segment).unwrap();
        }
        reducer.finish().unwrap();

        for (&(at, _), element) in spec.type_map().elements.iter().zip(message.chunks(4)) {
            reduction.apply(element, &mut expected[origin.strict_add_signed(at)..][..4]).unwrap();
        }
        prop_assert!(fused == expected);
    }
}

#[test]
fn every_block_length_is_copied_exactly() {
    for len in (1..=200).chain([255, 256, 257, 1023, 1024, 2047, 2048, 2049, 5000]) {
        for stride in [len + 1, 2 * len, -len, len + 77] {
            let count = if len < 64 { 131 } else { 19 };
            let vector = Constructor::Vector { count, block: len as usize, stride, bytes: true };
            let spec = vector.of(Spec::Primitive(Primitive::U8));
            check_transfers(&spec.build().unwrap(), &spec.type_map().offsets(), &[1000]);
        }
    }
}

#[test]
fn no_kernel_touches_a_byte_next_to_its_own() {
    let (page, memory, frame) = (rustix::param::page_size(), guarded::pages(3), guarded::pages(1));
    guarded::forbid(&mut memory[page..2 * page]);
    let lens = (1..=9).chain([12, 24, 31, 33, 63, 65, 100]);
    for ((len, gap), isa) in on_every_isa(lens.flat_map(|len| [(len, 1), (len, 8)])) {
        let regular = u8s().hvector(17, len, (len + gap) as isize).unwrap();
        let irregular =
            Datatype::from_runs(&[(0, 1), (2, 5), (9, len), (10 + len as isize, 2)]).unwrap();
        for layout in [regular, irregular] {
            // Against the inaccessible page from below, then from above.
            let both = layout
                .hindexed_block(1, &[(page - layout.true_extent()) as isize, 2 * page as isize])
                .unwrap();
            let packed = &mut frame[page - both.size()..];
            packed.copy_from_slice(&noise(both.size(), 6));
            both.view_mut(memory).unwrap().with_isa(isa).unpack(0, packed);
            packed.fill(0);
            both.view(memory).unwrap().with_isa(isa).pack(0, packed);
            assert_eq!(packed, noise(both.size(), 6));
        }
    }
}

#[test]
fn offsets_too_far_apart_for_32_bits_are_gathered() {
    let far = 1 << 32;
    let memory = guarded::pages(far / rustix::param::page_size() + 1);
    let layout = Datatype::of::<u16>().hindexed_block(1, &[far as isize, 0, 10]).unwrap();
    layout.view_mut(memory).unwrap().unpack(0, bytes_of(&[0x101_u16, 0x202, 0x303]));
    assert_eq!([memory[far], memory[0], memory[10]], [1, 2, 3]);
    assert_eq!(received::<u16>(layout.view(memory).unwrap()), [0x101, 0x202, 0x303]);
}
