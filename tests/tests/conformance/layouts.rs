//! Layouts on either side of a message, short enough to go eagerly and long enough not to.

use ndarray::{Array3, s};
use telpher::datatype::{Datatype, Distribution, Element, Error as LayoutError, Order};
use telpher::{Error, Peer};
use telpher_harness::fabric::{Fabric, posted, transfer};
use telpher_harness::{assert_err, conformance};
use tokio::try_join;

conformance!(
    pairs:
    every_layout_is_received_by_every_other,
    short_message_fills_the_start_of_a_layout,
    empty_layouts_travel_as_messages_that_match,
    negative_stride_travels_backwards,
    empty_blocks_travel_as_nothing,
    resized_bounds_space_the_repeats,
    layout_that_only_looks_dense_is_packed,
    struct_fields_travel_without_their_padding,
    mismatched_layouts_are_refused_on_both_paths,
    array_views_travel_as_they_are,
    datatype_may_be_dropped_in_mid_transfer,
);

const GAP: f64 = -1.0;

/// A layout, and the buffer index of each of its values, computed independently.
struct Case {
    layout: Datatype,
    origin: usize,
    places: Vec<usize>,
}

/// Layouts of `12 * k` values in a buffer of `48 * k`.
fn cases(k: usize) -> Result<Vec<Case>, LayoutError> {
    let (f, n) = (Datatype::of::<f64>(), 12 * k);
    let case = |layout, origin, place: &dyn Fn(usize) -> usize| Case {
        layout,
        origin,
        places: (0..n).map(place).collect(),
    };
    let pick = |i: usize| 4 * (3 * i + i * i % 3);
    let picks: Vec<_> = (0..4 * k).map(|i| pick(i) as isize).collect();
    let lengths: Vec<_> = (0..4 * k).map(|i| [1, 5][i % 2]).collect();
    let starts: Vec<_> = (0..4 * k).map(|i| (48 * k - 6 * (i + 1)) as isize).collect();
    let pair = Datatype::structure(&[(2, 16, &f), (1, 0, &f)])?.resized(0, 40)?;
    Ok(vec![
        case(f.contiguous(n)?, 0, &|i| i),
        case(f.vector(4 * k, 3, 5)?, 0, &|i| i / 3 * 5 + i % 3),
        case(f.vector(n, 1, -2)?, 2 * n, &|i| 2 * n - 2 * i),
        case(f.subarray(&[k, 12, 4], &[k, 12, 1], &[0, 0, 2], Order::C)?, 0, &|i| 4 * i + 2),
        case(f.subarray(&[8, 6, k], &[4, 3, k], &[1, 2, 0], Order::Fortran)?, 0, &|i| {
            1 + i % 4 + 8 * (2 + i / 4 % 3) + 48 * (i / 12)
        }),
        case(f.indexed_block(3, &picks)?, 0, &|i| pick(i / 3) + i % 3),
        case(f.indexed(&lengths, &starts)?, 0, &|i| match i % 6 {
            0 => starts[i / 6 * 2] as usize,
            within => starts[i / 6 * 2 + 1] as usize + within - 1,
        }),
        case(pair.contiguous(4 * k)?, 0, &|i| i / 3 * 5 + [2, 3, 0][i % 3]),
        case(f.darray(&[48 * k], &[Distribution::Cyclic(2)], &[4], 1, Order::C)?, 0, &|i| {
            i / 2 * 8 + 2 + i % 2
        }),
    ])
}

async fn every_layout_is_received_by_every_other(fabric: &Fabric) {
    let (a, b) = fabric.pair().await;
    for k in [1, fabric.eager_limit() / 96 + 1, if fabric.is_emulated() { 400 } else { 7000 }] {
        let (cases, source) = (cases(k).unwrap(), Vec::from_iter((0..48 * k).map(|i| i as f64)));
        for (from, to) in cases.iter().flat_map(|from| cases.iter().map(move |to| (from, to))) {
            let (mut into, mut expected) = (vec![GAP; 48 * k], vec![GAP; 48 * k]);
            for (&from, &to) in from.places.iter().zip(&to.places) {
                expected[to] = source[from];
            }
            let send = a.send(0, from.layout.view_at(&source, from.origin).unwrap());
            let receive = b.recv(0, to.layout.view_mut_at(&mut into, to.origin).unwrap());
            assert_eq!(try_join!(send, receive).unwrap().1.count::<f64>(), 12 * k);
            assert!(into == expected, "{:?} to {:?}", from.layout, to.layout);
        }
    }
}

async fn short_message_fills_the_start_of_a_layout(fabric: &Fabric) {
    let (a, b) = fabric.pair().await;
    let layout = Datatype::of::<f64>().vector(1000, 3, 5).unwrap();
    for count in [4, 2999] {
        let (data, mut into) = (vec![1.0; count], vec![GAP; 5000]);
        try_join!(a.send(0, &data), b.recv(0, layout.view_mut(&mut into).unwrap())).unwrap();
        let is_filled = |i: usize| i % 5 < 3 && i / 5 * 3 + i % 5 < count;
        assert!(into.iter().enumerate().all(|(i, &value)| (value == 1.0) == is_filled(i)));
    }

    // Twenty bytes end inside the third value.
    let mut into = vec![0u8; 40_000];
    let receive = b.recv(0, layout.view_mut(&mut into).unwrap());
    let written = match transfer(a.send(0, &[1u8; 20]), receive).await {
        Err(Error::TypeMismatch { .. }) => 0,
        received => received.unwrap().len(),
    };
    assert!([0, 20].contains(&written));
    assert!(into.iter().enumerate().all(|(i, &byte)| (byte == 1) == (i < written)));
}

async fn empty_layouts_travel_as_messages_that_match(fabric: &Fabric) {
    let (a, b) = fabric.pair().await;
    let int = Datatype::of::<i32>();
    for empty in [int.contiguous(0), int.hvector(0, 1, 8), int.indexed(&[0], &[0])] {
        let empty = empty.unwrap();
        for layout in [Datatype::structure(&[(1, 16, &empty)]).unwrap(), empty] {
            assert_eq!((layout.size(), layout.lower_bound(), layout.extent()), (0, 0, 0));
            let three = layout.contiguous(3).unwrap();
            a.send(5, three.view(&[0i32; 0]).unwrap()).await.unwrap();
            let status = b.recv(5, three.view_mut(&mut [0i32; 0]).unwrap()).await.unwrap();
            assert_eq!((status.len(), status.count::<i32>(), status.count::<[u8; 0]>()), (0, 0, 0));
        }
    }
}

/// Checks that `layout`, from `origin` in the shortest buffer that holds it, sends the elements at `places`. Then
/// receives them back through the layout, checks that nothing else changed, and returns whether the layout was accepted
/// as a destination.
async fn round_trip(
    (a, b): &(Peer, Peer),
    layout: &Datatype,
    origin: usize,
    places: &[usize],
) -> Result<(), LayoutError> {
    let source = Vec::from_iter(0..=*places.iter().max().unwrap() as i32);
    let short = layout.view_at(&source[1..], origin);
    assert!(matches!(short, Err(LayoutError::OutOfBounds { .. })));
    let send = a.send(0, layout.view_at(&source, origin).unwrap());
    let ((), (dense, _)) = try_join!(send, b.recv_vec::<i32>(0)).unwrap();
    assert!(dense.iter().map(|&value| value as usize).eq(places.iter().copied()), "{layout:?}");

    // A guard lies on either side.
    let (mut into, mut expected) = (vec![-1; source.len() + 2], vec![-1; source.len() + 2]);
    places.iter().for_each(|&at| expected[at + 1] = source[at]);
    try_join!(b.send(0, &dense), a.recv(0, layout.view_mut_at(&mut into, origin + 1)?)).unwrap();
    assert!(into == expected, "{layout:?}");
    Ok(())
}

async fn negative_stride_travels_backwards(fabric: &Fabric) {
    let pair = fabric.pair().await;
    for count in [64, fabric.long() / 4] {
        let layout = Datatype::of::<i32>().vector(count, 1, -1).unwrap();
        let places = Vec::from_iter((0..count).rev());
        round_trip(&pair, &layout, count - 1, &places).await.unwrap();
        assert!(matches!(layout.view(&vec![0; count]), Err(LayoutError::OutOfBounds { .. })));
    }
}

async fn empty_blocks_travel_as_nothing(fabric: &Fabric) {
    let pair = fabric.pair().await;
    let two = Datatype::of::<i32>().indexed(&[0, 2, 0], &[-100, 1, 1000]).unwrap();
    assert_eq!((two.size(), two.lower_bound(), two.extent()), (8, 4, 8));
    for count in [3, fabric.long() / 8] {
        let layout = Datatype::structure(&[(1, 0, &two)]).unwrap().contiguous(count).unwrap();
        round_trip(&pair, &layout, 0, &Vec::from_iter(1..=2 * count)).await.unwrap();
    }
}

async fn resized_bounds_space_the_repeats(fabric: &Fabric) {
    let (a, b) = fabric.pair().await;
    let backwards = Datatype::of::<[u8; 4]>().resized(6, -9).unwrap();
    let unpadded = Datatype::of::<i32>().resized(0, 6).unwrap().contiguous(1).unwrap();
    for (one, step) in [(backwards, -9_isize), (unpadded, 6)] {
        for count in [3, fabric.long() / 16] {
            let (layout, reach) =
                (one.contiguous(count).unwrap(), step.unsigned_abs() * (count - 1));
            let origin = if step < 0 { reach } else { 0 };
            let starts = (0..count as isize).map(|i| origin.strict_add_signed(i * step));
            let places = Vec::from_iter(starts.flat_map(|start| start..start + 4));
            let source = Vec::from_iter((0..reach + 4).map(|i| (i % 251) as u8));
            assert!(layout.view_at(&source[1..], origin).is_err());

            let send = a.send(0, layout.view_at(&source, origin).unwrap());
            let ((), (dense, _)) = try_join!(send, b.recv_vec::<u8>(0)).unwrap();
            assert!(dense.iter().eq(places.iter().map(|&at| &source[at])));

            let (mut into, mut expected) = (vec![255u8; reach + 6], vec![255; reach + 6]);
            places.iter().for_each(|&at| expected[at + 1] = source[at]);
            let receive = a.recv(0, layout.view_mut_at(&mut into, origin + 1).unwrap());
            try_join!(b.send(0, &dense), receive).unwrap();
            assert!(into == expected);
        }
    }
}

async fn layout_that_only_looks_dense_is_packed(fabric: &Fabric) {
    let pair = fabric.pair().await;
    let int = Datatype::of::<i32>();
    let interleaved = int.vector(2, 1, 3).unwrap().resized(0, 8).unwrap();
    let overlapping = int.contiguous(4).unwrap().resized(0, 4).unwrap();
    for count in [2, fabric.long() / 16] {
        let places = Vec::from_iter((0..count).flat_map(|i| [2 * i, 2 * i + 3]));
        round_trip(&pair, &interleaved.contiguous(count).unwrap(), 0, &places).await.unwrap();

        let places = Vec::from_iter((0..count).flat_map(|i| i..i + 4));
        let back = round_trip(&pair, &overlapping.contiguous(count).unwrap(), 0, &places).await;
        assert_eq!(back, Err(LayoutError::Overlap));
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Element)]
struct Particle {
    kind: u8,
    position: [f64; 3],
    #[telpher(skip)]
    scratch: f32,
    is_alive: bool,
    id: i32,
}

async fn struct_fields_travel_without_their_padding(fabric: &Fabric) {
    let (a, b) = fabric.pair().await;
    for count in [2, 20_000] {
        let particle = |id: i32, scratch| Particle {
            kind: id as u8,
            position: [id.into(); 3],
            scratch,
            is_alive: id % 3 == 0,
            id,
        };
        let sent: Vec<_> = (0..count).map(|id| particle(id, 1.0)).collect();
        let mut into = vec![particle(-1, 2.0); count as usize + 1];
        let ((), status) = try_join!(a.send(0, &sent), b.recv(0, &mut into)).unwrap();
        assert_eq!(status.len(), 30 * count as usize);
        assert!(into.into_iter().eq((0..count).chain([-1]).map(|id| particle(id, 2.0))));
    }
}

async fn mismatched_layouts_are_refused_on_both_paths(fabric: &Fabric) {
    let (a, b) = fabric.pair().await;
    for count in [2, fabric.eager_limit()] {
        let (floats, mut integers) = (vec![1.0f64; 2 * count], vec![0i32; 30 * count]);
        let from = Datatype::of::<f64>().vector(count, 1, 2).unwrap();
        let to = Datatype::of::<i32>().vector(10 * count, 2, 3).unwrap();
        let particles = vec![Particle { id: 1, ..Particle::default() }; count];
        for data in [from.view(&floats).unwrap(), (&particles).into()] {
            let receive = b.recv(0, to.view_mut(&mut integers).unwrap());
            assert_err!(transfer(a.send(0, data), receive).await, Error::TypeMismatch { .. });
            assert!(integers.iter().all(|&value| value == 0));
        }
    }
}

async fn array_views_travel_as_they_are(fabric: &Fabric) {
    let (a, b) = fabric.pair().await;
    for n in [2, 30] {
        let source =
            Array3::from_shape_fn((n, 2 * n, n + 1), |(i, j, k)| (i << 16 | j << 8 | k) as u32);
        let from = source.slice(s![..;-1, ..;2, 1..]).reversed_axes();
        let mut into = Array3::<u32>::zeros((n + 2, n, 2 * n));
        let mut expected = into.clone();
        expected.slice_mut(s![1..=n, ..;-1, ..;2]).assign(&from);
        try_join!(a.send(0, from), b.recv(0, into.slice_mut(s![1..=n, ..;-1, ..;2]))).unwrap();
        assert!(into == expected);
    }
}

async fn datatype_may_be_dropped_in_mid_transfer(fabric: &Fabric) {
    let (a, b) = fabric.pair().await;
    let count = fabric.long() / 8;
    let source: Vec<_> = (0..2 * count as u64).collect();
    let layout = Datatype::of::<u64>().vector(count, 1, 2).unwrap();
    let send = posted(a.send(0, layout.view(&source).unwrap())).await;
    drop(layout);
    let ((), (received, _)) = try_join!(send, b.recv_vec::<u64>(0)).unwrap();
    assert!(received.into_iter().eq((0..2 * count as u64).step_by(2)));
}
