//! Windows, puts and gets.

use futures::future::{join_all, try_join_all};
use telpher::datatype::{Datatype, Op, Plain, View, ViewMut};
use telpher::{Communicator, Error, Window};
use telpher_harness::fabric::{Fabric, Links, Variant, spawn, wait_until};
use telpher_harness::payload::{Guarded, assert_same, pattern};
use telpher_harness::{assert_err, one_sided};
use tokio::{join, try_join};

one_sided!(
    region_of_another_job_with_the_same_ranks_is_refused,
    every_rank_reaches_every_part_at_every_length,
    put_is_visible_to_a_third_rank_once_it_completes,
    strided_data_goes_in_and_comes_out,
    empty_accesses_succeed_and_bad_ones_fail_at_the_origin,
    part_lives_until_every_rank_has_dropped_the_window,
    creation_that_fails_on_one_rank_fails_on_all_and_breaks_nothing,
    many_accesses_at_once_all_complete,
);

pub async fn windows<T: Plain, const N: usize>(
    ranks: &[Communicator; N],
    lengths: [usize; N],
) -> [Window<T>; N] {
    let windows = ranks.iter().zip(lengths).map(|(world, len)| world.window(len));
    try_join_all(windows).await.unwrap().try_into().unwrap()
}

/// All of this rank's part.
pub fn contents<T: Plain + Default>(window: &Window<T>) -> Vec<T> {
    let mut values = vec![T::default(); window.len()];
    window.read(0, &mut values).unwrap();
    values
}

async fn every_rank_reaches_every_part_at_every_length(fabric: &Fabric) {
    let size = fabric.long() + 10;
    let windows = windows::<u8, 3>(&fabric.ranks().await, [size; 3]).await;
    for (origin, owner) in [(0, 0), (0, 1), (1, 2), (2, 0)] {
        let target = windows[origin].on(owner).unwrap();
        for len in fabric.lengths() {
            let (mut expected, data) = (vec![9; len + 5], pattern(origin + len, len));
            windows[owner].write(0, &expected).unwrap();
            target.put(3, &data).await.unwrap();
            expected[3..3 + len].copy_from_slice(&data);

            let mut local = vec![0; len + 5];
            windows[owner].read(0, &mut local).unwrap();
            assert_same(&local, &expected);
            let mut got = Guarded::new(len);
            target.get(3, got.inside()).await.unwrap();
            got.assert_holds(&data);
        }
    }
}

async fn put_is_visible_to_a_third_rank_once_it_completes(fabric: &Fabric) {
    check_visibility(fabric, fabric.ranks().await, 49).await;
}

/// The data takes a slower link than the message that says that it has been put.
#[test]
fn put_is_visible_when_every_third_is_long_and_strided() {
    let fabric = Fabric::of_ranks(Links::ShmAndTcp, Variant::Threads);
    fabric.run(async |fabric| check_visibility(fabric, fabric.ranks().await, 3).await);
}

/// The link from the writer to the owner is delayed, and the link from the reader is not.
#[test]
fn put_is_visible_when_its_link_is_delayed() {
    Fabric::of_ranks(Links::InProcess, Variant::Default).run(async |fabric| {
        let ranks = telpher::testing::in_process_with_delays(&fabric.config(), 3).unwrap();
        check_visibility(fabric, ranks.try_into().unwrap(), 3).await;
    });
}

/// One put in each `period` is strided.
async fn check_visibility(fabric: &Fabric, ranks: [Communicator; 3], period: usize) {
    let longest = fabric.long() / 16;
    let every_other = Datatype::of::<usize>().vector(longest, 1, 2).unwrap();
    for (writer, reader, owner) in [(0, 1, 2), (2, 0, 1)] {
        let lengths = [0, 1, 2].map(|rank| usize::from(rank == owner) * 2 * longest);
        let windows = windows::<usize, 3>(&ranks, lengths).await;
        let to_reader = ranks[writer].peer(reader).unwrap();
        let to_writer = ranks[reader].peer(writer).unwrap();
        let (rounds, window, layout) =
            (fabric.times(5000), windows[writer].clone(), every_other.clone());
        let write = spawn(async move {
            for round in 1..=rounds {
                if round % period == 0 {
                    window.on(owner)?.put((0, &layout), &vec![round; longest]).await?;
                } else if round % 2 == 0 {
                    window.on(owner)?.put(0, &vec![round; 8192]).await?;
                } else {
                    let mut batch = window.batch();
                    batch.put(owner, 0, &[round]).await?;
                    batch.finish().await?;
                }
                to_reader.sendrecv(0, "", 0, &mut [0u8; 0]).await?;
            }
            Ok::<_, Error>(())
        });
        for round in 1..=rounds {
            to_writer.recv(0, &mut [0u8; 0]).await.unwrap();
            let target = windows[reader].on(owner).unwrap();
            let mut seen =
                vec![0; if round % period == 0 { longest } else { [8192, 1][round % 2] }];
            match round % period {
                0 => target.get((0, &every_other), &mut seen).await.unwrap(),
                _ => target.get(0, &mut seen).await.unwrap(),
            }
            assert!(seen.iter().all(|&value| value == round));
            to_writer.send(0, "").await.unwrap();
        }
        write.await.unwrap();
    }
}

async fn strided_data_goes_in_and_comes_out(fabric: &Fabric) {
    let windows = windows::<f64, 2>(&fabric.ranks().await, [40_001; 2]).await;
    for (owner, count) in [(0, 16), (1, 16), (0, 20_000), (1, 20_000)] {
        let pairs = Datatype::of::<f64>().vector(count, 2, 4).unwrap();
        let source: Vec<_> = (0..4 * count).map(|i| i as f64).collect();
        let target = windows[0].on(owner).unwrap();
        target.put(1, pairs.view(&source).unwrap()).await.unwrap();
        let mut dense = vec![0.0; 2 * count];
        windows[owner].read(1, &mut dense).unwrap();
        assert!(dense.iter().enumerate().all(|(i, &value)| value == (i / 2 * 4 + i % 2) as f64));

        let mut back = vec![-1.0; 4 * count];
        target.get(1, pairs.view_mut(&mut back).unwrap()).await.unwrap();
        let expected = (0..4 * count).map(|i| if i % 4 < 2 { i as f64 } else { -1.0 });
        assert!(back.into_iter().eq(expected));
    }
}

async fn empty_accesses_succeed_and_bad_ones_fail_at_the_origin(fabric: &Fabric) {
    let lengths = [0, 4096, 1];
    let windows = windows::<u64, 3>(&fabric.ranks().await, lengths).await;
    for (window, owner) in windows.iter().flat_map(|window| [0, 1, 2].map(|owner| (window, owner)))
    {
        let (target, len) = (window.on(owner).unwrap(), lengths[owner]);
        assert_eq!(target.len(), len);
        for at in [0, len] {
            target.put(at, &[0u64; 0]).await.unwrap();
            target.get(at, &mut [0u64; 0]).await.unwrap();
            target.accumulate(at, Op::Sum, &[0u64; 0]).await.unwrap();
            let mut batch = window.batch();
            batch.put(owner, at, &[0u64; 0]).await.unwrap();
            batch.accumulate(owner, at, Op::Sum, &[0u64; 0]).await.unwrap();
            let ticket = batch.get(owner, at, 0).await.unwrap();
            assert_eq!(batch.finish().await.unwrap().get(&ticket).unwrap(), []);
        }
        for (at, count) in [(len, 1), (len + 1, 0), (0, len + 1), (usize::MAX, 2), (1 << 61, 1)] {
            let mut data = vec![0u64; count];
            let mut batch = window.batch();
            let results = [
                target.accumulate(at, Op::Sum, &data).await,
                target.get_atomic(at, &mut data).await,
                target.fetch_add(at.max(len), 1).await.map(drop),
                batch.put(owner, at, &data).await,
                batch.accumulate(owner, at, Op::Sum, &data).await,
                batch.get(owner, at, count).await.map(drop),
                batch.get(owner, 0, usize::MAX).await.map(drop),
                window.shared_batch().put(owner, at, &data).await,
                target.put(at, &data).await,
                target.get(at, &mut data).await,
                windows[owner].write(at, &data),
                windows[owner].read(at, &mut data),
            ];
            for result in results {
                assert_err!(result, Error::OutOfBounds { rank, .. } if rank == owner);
            }
        }
        assert_err!(target.put(0, View::from(&[0.0f64])).await, Error::WindowType { .. });
        assert_err!(target.get(0, ViewMut::from(&mut [0u8; 7])).await, Error::WindowType { .. });
        assert_err!(window.on(3), Error::NoSuchRank { .. });
        if len > 0 {
            target.put(len - 1, &[1u64]).await.unwrap();
        }
    }
    try_join_all(windows.iter().map(Window::fence)).await.unwrap();
}

async fn part_lives_until_every_rank_has_dropped_the_window(fabric: &Fabric) {
    let ranks = fabric.ranks().await;
    let [here, there] = windows::<u8, 2>(&ranks, [4; 2]).await;
    there.write(0, "kept").unwrap();
    drop(there);
    fabric.settle().await;
    let mut bytes = [0u8; 4];
    here.clone().on(1).unwrap().get(0, &mut bytes).await.unwrap();
    assert_eq!((&bytes, ranks[1].audit().records), (b"kept", 1));
    drop(here);
    wait_until("the part is freed", || ranks[1].audit().records == 0).await;
}

async fn creation_that_fails_on_one_rank_fails_on_all_and_breaks_nothing(fabric: &Fabric) {
    let [zero, one] = fabric.ranks().await;
    for absurd in [usize::MAX, 1 << 55] {
        let (here, there) = join!(zero.window::<u64>(8), one.window::<u64>(absurd));
        assert_err!(here, Error::Collective { rank: 1, .. });
        assert_err!(there, Error::System { .. });
        assert_err!(one.buffer::<u64>(absurd), Error::System { .. });
    }
    let results = join!(zero.window::<u64>(8), one.window::<f64>(8));
    assert!(matches!(results, (Err(Error::Collective { .. }), Err(Error::Collective { .. }))));
    let results = join!(zero.window::<u64>(8), one.counters(8));
    assert!(matches!(results, (Err(Error::Collective { .. }), Err(Error::Collective { .. }))));
    try_join!(zero.window::<u64>(8), one.window::<u64>(8)).unwrap();
}

async fn many_accesses_at_once_all_complete(fabric: &Fabric) {
    let count = fabric.times(10_000);
    let [window, _other] = windows::<usize, 2>(&fabric.ranks().await, [0, 100 * count]).await;
    let tasks = (0..count).map(|number| {
        let window = window.clone();
        spawn(async move {
            let (target, mut back) = (window.on(1).unwrap(), [0; 100]);
            target.put(100 * number, &[number; 100]).await.unwrap();
            target.get(100 * number, &mut back).await.unwrap();
            assert_eq!(back, [number; 100]);
        })
    });
    join_all(tasks).await;
}

async fn region_of_another_job_with_the_same_ranks_is_refused(fabric: &Fabric) {
    let (old, new): ([_; 2], [_; 2]) = (fabric.ranks().await, fabric.ranks().await);
    let regions = [&old, &new].map(|job| job[0].peer(1).unwrap().expose(vec![7u8]));
    let get =
        async |handle| new[1].peer(0)?.region::<u8>(handle).await?.target().get(0, &mut [0]).await;
    assert_err!(get(regions[0].handle()).await, Error::Region { .. });
    get(regions[1].handle()).await.unwrap();
}
