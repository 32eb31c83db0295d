//! Accesses whose target is a layout.

use telpher::Error;
use telpher::datatype::{Datatype, Error as Invalid, Op, Order, Plain, View, bytes_of_mut};
use telpher_harness::fabric::Fabric;
use telpher_harness::{assert_err, one_sided};

use crate::windows::{contents, windows};

one_sided!(
    dense_and_strided_sides_cross_in_every_way,
    every_kind_of_layout_reaches_its_elements_alone,
    more_layouts_than_the_target_caches_are_used_at_once,
    layout_selects_one_field_of_structs,
    bad_layouts_fail_at_the_origin,
);

fn numbers() -> Datatype {
    Datatype::of::<f64>()
}

async fn dense_and_strided_sides_cross_in_every_way(fabric: &Fabric) {
    let windows = windows::<f64, 3>(&fabric.ranks().await, [64; 3]).await;
    let source: Vec<_> = (1..=64).map(f64::from).collect();
    let layout = |is_strided| numbers().vector(16, 2, if is_strided { 4 } else { 2 }).unwrap();
    let place = |is_strided, i: usize| if is_strided { i / 2 * 4 + i % 2 } else { i };
    for (owner, here, there) in (0..12).map(|case| (case / 4, case & 1 == 1, case & 2 == 2)) {
        let (target, mut expected) = (windows[0].on(owner).unwrap(), vec![-1.0; 64]);
        windows[owner].write(0, &expected).unwrap();
        // The origin's layout is dropped as soon as the view has been made.
        target.put((0, &layout(there)), layout(here).view(&source).unwrap()).await.unwrap();
        (0..32).for_each(|i| expected[place(there, i)] = source[place(here, i)]);
        assert_eq!(contents(&windows[owner]), expected);

        let data = layout(here).view(&source).unwrap();
        target.accumulate((0, &layout(there)), Op::Sum, data).await.unwrap();
        (0..32).for_each(|i| expected[place(there, i)] *= 2.0);
        assert_eq!(contents(&windows[owner]), expected);

        let (mut got, mut wanted) = (vec![-2.0; 64], vec![-2.0; 64]);
        target.get((0, &layout(there)), layout(here).view_mut(&mut got).unwrap()).await.unwrap();
        (0..32).for_each(|i| wanted[place(here, i)] = expected[place(there, i)]);
        assert_eq!(got, wanted);
    }
}

async fn every_kind_of_layout_reaches_its_elements_alone(fabric: &Fabric) {
    const LEN: usize = 160_000;
    let mut random = fastrand::Rng::with_seed(1);
    let mut scattered = |count: isize| {
        let mut places: Vec<_> = (0..count).map(|i| 3 * i + random.isize(0..2)).collect();
        random.shuffle(&mut places);
        numbers().indexed_block(1, &places)
    };
    let layouts = [
        (0, numbers().vector(20_000, 1, 3)),
        // Rows that are long enough for work requests of their own, and some that span several.
        (5, numbers().subarray(&[100, 1500], &[40, 700], &[3, 11], Order::C)),
        (1, numbers().vector(3, 9001, 10_000)),
        (LEN - 1, numbers().vector(5000, 1, -7)),
        (2, numbers().strided(&[30, 20, 10], &[8, 4000, 240])),
        (9, Datatype::from_runs(&[(800, 16), (-72, 8), (8000, 40_000)])),
        (7, numbers().hindexed(&[500], &[80])),
        // A layout whose description takes several frames, and one whose description is too long for the target to
        // cache.
        (0, scattered(12_000)),
        (0, scattered(50_000)),
    ];
    let windows = windows::<f64, 2>(&fabric.ranks().await, [LEN; 2]).await;
    for (owner, (at, layout)) in layouts.iter().flat_map(|case| [(0, case), (1, case)]) {
        let (target, layout) = (windows[0].on(owner).unwrap(), layout.as_ref().unwrap());
        let data: Vec<_> = (0..layout.size() / 8).map(|i| i as f64).collect();
        let (mut expected, mut old, mut got) = (vec![-1.0; LEN], data.clone(), data.clone());
        windows[owner].write(0, &expected).unwrap();

        target.put((*at, layout), &data).await.unwrap();
        old.fill(-1.0);
        target.get_accumulate((*at, layout), Op::Sum, &data, &mut old).await.unwrap();
        target.get((*at, layout), &mut got).await.unwrap();
        assert!(old == data && got.iter().zip(&data).all(|(got, value)| *got == 2.0 * value));
        layout.view_mut_at(&mut expected, *at).unwrap().unpack(0, bytes_of_mut(&mut got));
        assert!(contents(&windows[owner]) == expected, "{at} of rank {owner}");
    }
}

async fn more_layouts_than_the_target_caches_are_used_at_once(fabric: &Fabric) {
    const COLUMNS: usize = 70;
    let rows = fabric.times(9000).max(200);
    let [window, there] = windows::<f64, 2>(&fabric.ranks().await, [0, rows * COLUMNS]).await;
    // Each layout has a different length, so no two share a cache entry.
    let columns = (0..COLUMNS).map(async |column| {
        let layout = numbers().vector(rows - column, 1, COLUMNS as isize).unwrap();
        let (target, data) = (window.on(1).unwrap(), vec![1.0 + column as f64; rows - column]);
        target.put((column, &layout), &data).await.unwrap();
        let mut back = vec![0.0; data.len()];
        target.get((column, &layout), &mut back).await.unwrap();
        assert!(back == data);
    });
    futures::future::join_all(columns).await;
    for (i, value) in contents(&there).into_iter().enumerate() {
        let (row, column) = (i / COLUMNS, i % COLUMNS);
        assert_eq!(value, if row < rows - column { 1.0 + column as f64 } else { 0.0 });
    }
}

async fn layout_selects_one_field_of_structs(fabric: &Fabric) {
    #[derive(Clone, Copy, Debug, Default, PartialEq, Plain)]
    #[repr(C)]
    struct Particle {
        id: u64,
        mass: f64,
    }
    let [window, there] = windows::<Particle, 2>(&fabric.ranks().await, [0, 3]).await;
    let masses = numbers().hindexed_block(1, &[8, 24]).unwrap();
    window.on(1).unwrap().put((1, &masses), View::from(&[1.5, 2.5])).await.unwrap();
    assert_eq!(contents(&there), [0.0, 1.5, 2.5].map(|mass| Particle { id: 0, mass }));

    let ids = numbers().hindexed_block(1, &[0, 16]).unwrap();
    let mistyped = window.on(1).unwrap().put((1, &ids), View::from(&[1.5, 2.5])).await;
    assert_err!(mistyped, Error::Datatype(_));
}

async fn bad_layouts_fail_at_the_origin(fabric: &Fabric) {
    let windows = windows::<f64, 2>(&fabric.ranks().await, [8; 2]).await;
    let (pair, twice) = (numbers().vector(2, 1, 4).unwrap(), numbers().vector(2, 1, 0).unwrap());
    let backwards = numbers().vector(2, 1, -4).unwrap();
    let misaligning = numbers().hvector(2, 1, 12).unwrap();
    let integers = Datatype::of::<i64>().vector(2, 1, 4).unwrap();
    for target in [0, 1].map(|owner| windows[0].on(owner).unwrap()) {
        for place in [(4, &pair), (usize::MAX, &pair), (3, &backwards)] {
            assert_err!(target.put(place, &[1.0; 2]).await, Error::OutOfBounds { .. });
        }
        let longer = target.put((0, &pair), &[1.0; 3]).await;
        assert_err!(longer, Error::Datatype(Invalid::Lengths { .. }));
        for layout in [&pair, &integers] {
            let mistyped = target.put((0, layout), View::from(&[1i64; 2])).await;
            assert_err!(mistyped, Error::Datatype(Invalid::Mismatch { .. }));
        }
        let overlapping = target.accumulate((0, &twice), Op::Sum, &[1.0; 2]).await;
        assert_err!(overlapping, Error::Datatype(Invalid::Overlap));
        let short = target.get_accumulate(0, Op::Sum, &[1.0; 2], &mut [0.0]).await;
        assert_err!(short, Error::Datatype(Invalid::Lengths { .. }));
        let misaligned = target.accumulate((0, &misaligning), Op::Sum, &[1.0; 2]).await;
        assert_err!(misaligned, Error::Misaligned { alignment: 8, .. });

        let mut both = [0.0; 2];
        target.put(0, &[7.0]).await.unwrap();
        target.get((0, &twice), &mut both).await.unwrap();
        assert_eq!(both, [7.0; 2]);
    }
}
