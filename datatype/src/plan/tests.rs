//! Equivalent descriptions reach the same plan, and so the same kernel.

use super::{Form, Part, Spacing};
use crate::{Datatype, Error, Order};

fn f64s() -> Datatype {
    Datatype::of::<f64>()
}

#[track_caller]
fn common_plan<const N: usize>(layouts: [Result<Datatype, Error>; N]) -> Part {
    let layouts = layouts.map(Result::unwrap);
    for layout in &layouts {
        assert_eq!(layout.plan().root, layouts[0].plan().root, "{layout:?}");
    }
    layouts[0].plan().root.clone()
}

#[test]
fn dense_descriptions_are_one_run() {
    let plan = common_plan([
        f64s().contiguous(600),
        f64s().vector(200, 3, 3),
        f64s().subarray(&[9, 10, 20], &[3, 10, 20], &[0, 0, 0], Order::C),
        f64s().indexed(&[100, 0, 500], &[0, 7, 100]),
        f64s().resized(-8, 99).unwrap().hvector(600, 1, 8),
        Datatype::structure(&[(400, 0, &f64s()), (400, 3200, &Datatype::of::<i32>())]),
    ]);
    assert_eq!(plan, Part::run(0, 4800));
}

#[test]
fn evenly_spaced_blocks_are_one_loop() {
    let at: Vec<_> = (0..600).map(|i| 5 * i).collect();
    let singly: Vec<_> = at.iter().flat_map(|at| [*at, at + 1]).collect();
    let plan = common_plan([
        f64s().vector(600, 2, 5),
        f64s().indexed_block(2, &at),
        f64s().indexed_block(1, &singly),
        f64s().subarray(&[20, 30, 5], &[20, 30, 2], &[0, 0, 0], Order::C),
        f64s().strided(&[100, 3, 2, 2], &[240, 80, 40, 8]),
        Datatype::of::<[f64; 2]>().resized(0, 40).unwrap().contiguous(600),
        Datatype::from_runs(&Vec::from_iter(at.iter().map(|at| (8 * at, 16)))),
    ]);
    let places = Spacing::Strided { count: 600, stride: 40 };
    assert_eq!(plan.body.form(), Some(&Form::Repeat { places, body: Part::run(0, 16).body }));
}

#[test]
fn nested_loops_are_found_in_a_list() {
    let at: Vec<_> = (0..7 * 50).map(|i| i / 50 * 1000 + i % 50 * 3).collect();
    common_plan([f64s().strided(&[7, 50], &[8000, 24]), f64s().indexed_block(1, &at)]);
}

#[test]
fn records_are_found_in_a_list() {
    let fields = [(0, 24), (48, 4), (56, 1)];
    let runs: Vec<_> = (0..100).flat_map(|i| fields.map(|(at, len)| (64 * i + at, len))).collect();
    common_plan([
        Datatype::from_runs(&fields).unwrap().hvector(100, 1, 64),
        Datatype::from_runs(&runs),
    ]);
}

#[test]
fn records_that_touch_are_found_in_a_list() {
    for fields in [&[(0, 4), (8, 8)][..], &[(0, 8), (16, 2), (20, 1), (24, 8)], &[(0, 8), (24, 8)]]
    {
        let (at, len) = fields[fields.len() - 1];
        let (record, stride) = (Datatype::from_runs(fields).unwrap(), at + len as isize);
        for count in [2, 3, 8, 15, 16, 17, 31, 64, 97, 600] {
            let starts: Vec<_> = (0..3 * count as isize).map(|i| i * stride).collect();
            let runs = starts
                .iter()
                .flat_map(|start| fields.iter().map(move |&(at, len)| (start + at, len)));
            let plan = common_plan([
                record.hvector(3 * count, 1, stride),
                record.strided(&[count, 3], &[3 * stride, stride]),
                record.hindexed_block(1, &starts),
                Datatype::from_runs(&Vec::from_iter(runs)),
            ]);
            let places = Spacing::Strided { count: 3 * count, stride };
            let body = record.plan().root.body.clone();
            assert_eq!(plan.body.form(), Some(&Form::Repeat { places, body }));
        }
    }
}

#[test]
fn rows_that_touch_are_found_in_a_list() {
    let at: Vec<_> = (0..7 * 50).map(|i| i / 50 * 148 + i % 50 * 3).collect();
    common_plan([f64s().strided(&[7, 50], &[8 * 148, 24]), f64s().indexed_block(1, &at)]);
}

#[test]
fn equal_blocks_keep_only_their_offsets_though_some_touch() {
    let at: Vec<_> = (0..500).map(|i| 3 * i + i * i * i % 1013 % 3).collect();
    assert!(at.windows(2).any(|pair| pair[0] + 1 == pair[1]));
    let plan = common_plan([
        f64s().indexed_block(1, &at),
        Datatype::from_runs(&Vec::from_iter(at.iter().map(|at| (8 * at, 8)))),
    ]);
    let places = Spacing::Listed(at.iter().map(|at| 8 * *at as i32).collect());
    assert_eq!(plan.body.form(), Some(&Form::Repeat { places, body: Part::run(0, 8).body }));
}

#[test]
fn equal_blocks_in_a_list_keep_only_their_offsets() {
    let plan = common_plan([
        f64s().indexed(&[3, 3, 3], &[4, 0, 9]),
        Datatype::of::<[f64; 3]>().hindexed_block(1, &[32, 0, 72]),
    ]);
    let places = Spacing::Listed([0, -32, 40].into());
    assert_eq!(plan.body.form(), Some(&Form::Repeat { places, body: Part::run(0, 24).body }));
}

#[test]
fn a_transpose_is_known_to_be_disjoint_without_a_search() {
    let column = f64s().vector(1 << 20, 1, 1 << 20).unwrap();
    let plan = common_plan([column.resized(0, 8).unwrap().contiguous(1 << 20)]);
    assert!(plan.body.summary().disjoint);
}
