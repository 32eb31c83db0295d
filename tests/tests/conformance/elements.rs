//! Lengths and types that do not fit together, and counting values.

use futures::future::join_all;
use telpher::datatype::{Datatype, Element, Op, Plain};
use telpher::{Communicator, Error, InPlace, Result};
use telpher_harness::fabric::Fabric;
use telpher_harness::{assert_err, conformance};
use tokio::join;

conformance!(
    reduction_of_bytes_against_numbers_fails_on_both_ranks,
    lengths_that_differ_are_given_on_both_ranks,
    blocks_that_differ_are_given_on_every_rank,
    counts_that_differ_fail_on_every_rank,
    equal_blocks_do_not_cut_values,
    window_of_two_element_sizes_is_refused;
    pairs:
    structs_with_padding_are_counted,
    message_that_ends_inside_a_value_is_refused,
);

#[derive(Clone, Copy, Debug, Default, PartialEq, Element)]
struct Particle {
    position: [f64; 3],
    alive: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Plain)]
#[repr(C)]
struct Point {
    x: f64,
    y: f64,
    z: f64,
}

#[track_caller]
fn assert_disagrees<T>(result: Result<T>, mentions: &[&str]) {
    let Err(error @ Error::Collective { .. }) = result else { panic!("{:?}", result.map(drop)) };
    assert!(mentions.iter().all(|text| error.to_string().contains(text)), "{error}");
}

async fn structs_with_padding_are_counted(fabric: &Fabric) {
    let (a, b) = fabric.pair().await;
    let mut into = [Particle::default(); 128];
    let particles = [Particle { position: [1.0; 3], alive: true }; 100];
    let (sent, status) = join!(a.send(0, &particles), b.recv(0, &mut into));
    assert_eq!(sent.and(status).unwrap().count::<Particle>(), 100);
}

async fn message_that_ends_inside_a_value_is_refused(fabric: &Fabric) {
    let (a, b) = fabric.pair().await;
    let origin = Point { x: 0.0, y: 0.0, z: 0.0 };
    let (mut points, mut numbers, mut particles) =
        ([origin; 4], [0.0; 4], [Particle::default(); 2]);
    let every_other = Datatype::of::<Point>().vector(2, 1, 2).unwrap();
    let strided = Datatype::of::<f64>().vector(2, 1, 2).unwrap();
    for tag in 0..3 {
        a.send(tag, &[1.0, 2.0]).await.unwrap();
    }
    for tag in 3..5 {
        a.send(tag, &[1u8, 2, 3]).await.unwrap();
    }
    for result in [
        b.recv(0, &mut points).await,
        b.recv(1, every_other.view_mut(&mut points).unwrap()).await,
        b.recv(2, &mut particles).await,
        b.recv(3, &mut numbers).await,
        b.recv(4, strided.view_mut(&mut numbers).unwrap()).await,
    ] {
        assert_err!(result, Error::TypeMismatch { .. });
    }
    assert_eq!((points, numbers, particles), ([origin; 4], [0.0; 4], Default::default()));

    // Whole values may still be fewer than there is room for.
    a.send(0, &[1.0, 2.0, 3.0]).await.unwrap();
    a.send(0, &[4.0]).await.unwrap();
    b.recv(0, every_other.view_mut(&mut points).unwrap()).await.unwrap();
    b.recv(0, strided.view_mut(&mut points).unwrap()).await.unwrap();
    assert_eq!(points[..2], [Point { x: 4.0, y: 2.0, z: 3.0 }, origin]);
}

async fn reduction_of_bytes_against_numbers_fails_on_both_ranks(fabric: &Fabric) {
    let [zero, one] = fabric.unaudited().await;
    let (mut bytes, mut word) = ([255u8, 0, 0, 0, 0, 0, 0, 0], [1u64]);
    let of_bytes = zero.allreduce(Op::Sum, InPlace, &mut bytes);
    let results = join!(of_bytes, one.allreduce(Op::Sum, InPlace, &mut word));
    assert_disagrees(results.0, &["bytes", "u64"]);
    assert_disagrees(results.1, &["bytes", "u64"]);
}

async fn lengths_that_differ_are_given_on_both_ranks(fabric: &Fabric) {
    // The second pair of lengths has equal first chunks, and differs by a multiple of a 16-bit prime, which a weak hash
    // would miss.
    for lengths in [[8, 16], [1 << 20, (1 << 20) + 16 * 65_521]] {
        let ranks: [_; 2] = fabric.unaudited().await;
        let sum = async |world: &Communicator| {
            world.allreduce(Op::Sum, InPlace, &mut vec![1u64; lengths[world.rank()] / 8]).await
        };
        let texts = lengths.map(|len| format!("{len} "));
        for result in join_all(ranks.iter().map(sum)).await {
            assert_disagrees(result, &[&texts[0], &texts[1]]);
        }
    }
}

async fn blocks_that_differ_are_given_on_every_rank(fabric: &Fabric) {
    let ranks: [_; 3] = fabric.unaudited().await;
    let gather = async |world: &Communicator| {
        let own = vec![1u8; if world.rank() == 2 { 77 } else { 55 }];
        world.gather(0, &own, &mut [0; 3 * 55]).await?;
        world.barrier().await
    };
    for result in join_all(ranks.iter().map(gather)).await {
        assert_disagrees(result, &["77", "55"]);
    }
}

async fn counts_that_differ_fail_on_every_rank(fabric: &Fabric) {
    let counts = |rank| if rank == 3 { [1; 4] } else { [1 + 65_521; 4] };
    let ranks: [_; 4] = fabric.unaudited().await;
    let gather = async |world: &Communicator| {
        let counts = counts(world.rank());
        world.allgather_varying(InPlace, &mut vec![0u8; counts.iter().sum()], &counts).await
    };
    for result in join_all(ranks.iter().map(gather)).await {
        assert_disagrees(result, &["other counts"]);
    }
}

async fn equal_blocks_do_not_cut_values(fabric: &Fabric) {
    let ranks: [_; 2] = fabric.unaudited().await;
    let swap = async |world: &Communicator| world.alltoall(&[1.5; 3], &mut [0.0; 3]).await;
    for result in join_all(ranks.iter().map(swap)).await {
        assert_err!(result, Error::Arguments { .. });
    }
}

async fn window_of_two_element_sizes_is_refused(fabric: &Fabric) {
    let [zero, one] = fabric.ranks().await;
    let (points, numbers) = join!(zero.window::<Point>(2), one.window::<f64>(6));
    assert_disagrees(points, &["element"]);
    assert_disagrees(numbers, &["element"]);
}
