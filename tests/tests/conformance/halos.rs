//! Halo plans.

use futures::future::{join_all, try_join_all};
use telpher::datatype::Datatype;
use telpher::{Any, Communicator, Error, HaloPlan, Stencil};
use telpher_harness::fabric::{Fabric, spawn};
use telpher_harness::{assert_err, conformance};
use tokio::{join, try_join};

conformance!(
    ghost_cells_get_their_neighbours_values_as_they_were_at_the_start,
    start_waits_for_nobody_and_finish_needs_no_help_to_receive_a_short_face,
    plans_that_do_not_fit_are_refused_on_every_rank,
    dropped_exchange_or_plan_fails_the_neighbours,
    array_that_is_too_short_starts_nothing,
);

async fn ghost_cells_get_their_neighbours_values_as_they_were_at_the_start(fabric: &Fabric) {
    // The numbers of ranks make grids of 1 x 1, 2 x 1 and 2 x 2. The last interior has faces above the eager limit.
    let cases = [(1, [2, 3], 2), (2, [1, 1], 1), (4, [3, 2], 2), (4, [2, 3000], 1)];
    for (size, interior, width) in cases {
        let job = fabric.job(size, fabric.config()).await;
        for (stencil, periodic) in [(Stencil::Box, [true, true]), (Stencil::Star, [true, false])] {
            let start = |world| spawn(exchange(world, interior, width, stencil, periodic));
            join_all(job.iter().cloned().map(start)).await;
        }
    }
}

async fn exchange(
    world: Communicator,
    interior: [usize; 2],
    width: usize,
    stencil: Stencil,
    periodic: [bool; 2],
) {
    let grid = world.grid([0, 0], periodic).await.unwrap();
    let mut plan = grid.ghost_plan::<u64>(interior, width, stencil).await.unwrap();
    let [rows, row] = interior.map(|len| len + 2 * width);
    // For each cell, the axes on which it is a ghost, and its point in the whole grid if it has one.
    let cell = |index: usize| {
        let axes = [(0, index / row), (1, index % row)].map(|(axis, at)| {
            let len = grid.shape()[axis] * interior[axis];
            let point = len + grid.position()[axis] * interior[axis] + at - width;
            let is_ghost = !(width..width + interior[axis]).contains(&at);
            (usize::from(is_ghost), (periodic[axis] || point / len == 1).then_some(point % len))
        });
        (axes[0].0 + axes[1].0, axes[0].1.zip(axes[1].1))
    };
    for step in 1..=3 {
        let value = |(y, x): (usize, usize)| (step << 40 | y << 20 | x) as u64;
        let initial = |(ghosts, at): (_, Option<_>)| at.filter(|_| ghosts == 0).map_or(0, value);
        let mut cells: Vec<_> = (0..rows * row).map(cell).map(initial).collect();
        let halo = plan.start(&cells).unwrap();
        cells.fill(1);
        halo.finish(&mut cells).await.unwrap();
        for (index, &got) in cells.iter().enumerate() {
            let (ghosts, point) = cell(index);
            let is_filled = ghosts == 1 || ghosts == 2 && stencil == Stencil::Box;
            let expected = point.filter(|_| is_filled).map_or(1, value);
            assert_eq!(got, expected, "cell {index} of {grid:?}");
        }
    }
}

/// Each of two ranks sends the first `len` bytes of an array to the other, and receives the next `len`.
async fn plans(job: &[Communicator], len: usize) -> [HaloPlan; 2] {
    let plans = job.iter().map(|world| {
        let part =
            |start| (world.rank() ^ 1, Datatype::of::<u8>().indexed_block(len, &[start]).unwrap());
        world.halo_plan([part(0)], [part(len as isize)])
    });
    try_join_all(plans).await.unwrap().try_into().unwrap()
}

async fn start_waits_for_nobody_and_finish_needs_no_help_to_receive_a_short_face(fabric: &Fabric) {
    let job: [_; 2] = fabric.ranks().await;
    let [mut ours, mut theirs] = plans(&job, 1).await;
    let (mut here, mut there) = ([1u8, 0], [2u8, 0]);
    let (first, second) = (ours.start(&here).unwrap(), theirs.start(&there).unwrap());
    fabric.settle().await;
    assert!(job[1].try_probe(Any).unwrap().is_none());
    first.finish(&mut here).await.unwrap();
    second.finish(&mut there).await.unwrap();
    assert_eq!((here, there), ([1, 2], [2, 1]));
}

async fn plans_that_do_not_fit_are_refused_on_every_rank(fabric: &Fabric) {
    let job: [_; 3] = fabric.ranks().await;
    let (one, two, other) =
        (Datatype::of::<u32>(), Datatype::of::<[u32; 2]>(), Datatype::of::<f32>());
    for expected in [vec![], vec![two], vec![other], vec![one.clone(), one.clone()]] {
        let (sender, receiver, bystander) = join!(
            job[0].halo_plan([(1, one.clone())], []),
            job[1].halo_plan([], expected.into_iter().map(|layout| (0, layout))),
            job[2].halo_plan([], []),
        );
        assert_err!(receiver, Error::Collective { rank: 0, .. });
        for result in [sender, bystander] {
            assert_err!(result, Error::Collective { rank: 1, .. });
        }
    }
    try_join_all(job.iter().map(Communicator::barrier)).await.unwrap();
}

async fn dropped_exchange_or_plan_fails_the_neighbours(fabric: &Fabric) {
    #[track_caller]
    fn assert_abandoned(result: telpher::Result<()>) {
        assert_err!(result, Error::CollectiveAbandoned { rank: 1, .. });
    }
    for len in [1, 100_000] {
        let (job, cells) = (fabric.job(2, fabric.config()).await, &mut vec![0u8; 2 * len]);
        let [mut ours, mut theirs] = plans(&job, len).await;
        drop(theirs.start(cells).unwrap());
        assert_abandoned(theirs.exchange(cells).await);
        // What was sent before the drop may complete one exchange.
        assert_abandoned(ours.exchange(cells).await.and(ours.exchange(cells).await));

        let [mut ours, theirs] = plans(&job, len).await;
        let halo = ours.start(cells).unwrap();
        drop(theirs);
        assert_abandoned(halo.finish(cells).await);

        let job: [_; 2] = fabric.unaudited().await;
        let [mut ours, mut theirs] = plans(&job, len).await;
        std::mem::forget(theirs.start(cells).unwrap());
        assert_abandoned(theirs.start(cells).map(drop));
        assert_abandoned(ours.exchange(cells).await.and(ours.exchange(cells).await));

        let [mut ours, _theirs] = plans(&job, len).await;
        job[1].crash();
        let result = ours.exchange(cells).await.and(ours.exchange(cells).await);
        assert_err!(result, Error::PeerLost { rank: 1, .. });
    }
}

async fn array_that_is_too_short_starts_nothing(fabric: &Fabric) {
    let [mut ours, mut theirs] = plans(&fabric.job(2, fabric.config()).await, 2).await;
    assert_err!(ours.start(&[9u8; 3]), Error::Datatype(_));
    let (mut here, mut there) = ([1u8; 4], [2u8; 4]);
    try_join!(ours.exchange(&mut here), theirs.exchange(&mut there)).unwrap();
    assert_eq!((here, there), ([1, 1, 2, 2], [2, 2, 1, 1]));
}
