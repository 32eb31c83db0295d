//! Graphs, sub-grids and reverse halos, against serial references.

use std::array::from_fn;

use futures::future::{join_all, try_join_all};
use telpher::datatype::{Datatype, Op};
use telpher::{Communicator, Error, Stencil};
use telpher_harness::fabric::{Fabric, Links, Variant, spawn};
use telpher_harness::{assert_err, conformance};
use tokio::join;

conformance!(
    neighbour_collectives_agree_with_the_reference,
    edge_that_one_end_does_not_list_is_refused_on_every_rank,
    bad_blocks_axes_and_directions_are_errors_on_every_rank,
);

async fn neighbour_collectives_agree_with_the_reference(fabric: &Fabric) {
    check(&fabric.job(4, fabric.config()).await, if fabric.is_emulated() { 1100 } else { 9000 })
        .await;
}

#[test]
fn one_to_nine_ranks_agree_with_the_reference() {
    Fabric::of_ranks(Links::InProcess, Variant::Threads).run(async |fabric| {
        for size in 1..=9 {
            check(&fabric.job(size, fabric.config()).await, 9000).await;
        }
    });
}

async fn check(job: &[Communicator], long: usize) {
    join_all(job.iter().cloned().map(|world| {
        spawn(async move {
            for (seed, len) in [(0, 0), (1, 1), (2, 3), (3, long)] {
                on_a_random_graph(&world, seed, len).await;
                for stencil in [Stencil::Star, Stencil::Box] {
                    on_a_grid(&world, stencil, [seed & 1 == 1, seed & 2 == 2], len).await;
                }
            }
            sub_grids(&world).await;
            for (stencil, periodic) in [(Stencil::Box, [true; 2]), (Stencil::Star, [true, false])] {
                reverse_halo(&world, stencil, periodic, [3, 2], 2).await;
                reverse_halo(&world, stencil, periodic, [2, long / 4], 1).await;
            }
        })
    }))
    .await;
}

fn block(id: usize, len: usize) -> impl Iterator<Item = u64> {
    (0..len).map(move |index| (id << 32 | index) as u64)
}

/// The graph has loops, repeated edges and ranks without any. Edge `e` carries the block `e`.
async fn on_a_random_graph(world: &Communicator, seed: u64, len: usize) {
    let (me, size, mut random) = (world.rank(), world.size(), fastrand::Rng::with_seed(seed));
    let edges =
        Vec::from_iter((0..2 * size).map(|id| (id, random.usize(..size), random.usize(..size))));
    let incoming = Vec::from_iter(edges.iter().filter(|edge| edge.2 == me).map(|it| (it.0, it.1)));
    let outgoing = Vec::from_iter(edges.iter().filter(|edge| edge.1 == me).map(|it| (it.0, it.2)));
    let ranks = |edges: &[(usize, usize)]| Vec::from_iter(edges.iter().map(|edge| edge.1));
    let graph = world.graph(ranks(&incoming), ranks(&outgoing)).await.unwrap();

    let mut into = vec![0; incoming.len() * len];
    graph.allgather(&Vec::from_iter(block(me, len)), &mut into).await.unwrap();
    assert!(into.iter().copied().eq(incoming.iter().flat_map(|&(_, from)| block(from, len))));

    let blocks = |edges: &[(usize, usize)], len: &dyn Fn(usize) -> usize| {
        Vec::from_iter(edges.iter().flat_map(|&(id, _)| block(id, len(id))))
    };
    let data = blocks(&outgoing, &|_| len);
    graph.alltoall(&data, &mut into).await.unwrap();
    assert!(into == blocks(&incoming, &|_| len));

    // A short block may follow a long one to the same rank.
    let varying = |id: usize| [len, 2, 0][id % 3];
    let counts = |edges: &[(usize, usize)]| Vec::from_iter(edges.iter().map(|it| varying(it.0)));
    let (data, expected) = (blocks(&outgoing, &varying), blocks(&incoming, &varying));
    let (sent, received, mut into) =
        (counts(&outgoing), counts(&incoming), vec![0; expected.len()]);
    graph.alltoall_varying(&data, &sent, &mut into, &received).await.unwrap();
    assert!(into == expected);
}

async fn on_a_grid(world: &Communicator, stencil: Stencil, periodic: [bool; 2], len: usize) {
    let offsets: &[[isize; 2]] = match stencil {
        Stencil::Star => &[[-1, 0], [1, 0], [0, -1], [0, 1]],
        _ => &[[-1, -1], [-1, 0], [-1, 1], [0, -1], [0, 1], [1, -1], [1, 0], [1, 1]],
    };
    let id = |rank: usize, [y, x]: [isize; 2]| rank * 9 + (3 * y + x + 4) as usize;
    let grid = world.grid([0, 0], periodic).await.unwrap();
    let graph = grid.graph(stencil).unwrap();
    let beside = Vec::from_iter(offsets.iter().map(|&it| grid.neighbour(it).map(|it| it.rank())));
    assert_eq!((graph.sources(), graph.destinations()), (&beside[..], &beside[..]));

    let data = Vec::from_iter(offsets.iter().flat_map(|&it| block(id(grid.rank(), it), len)));
    let expected = offsets.iter().zip(&beside).flat_map(|(&[y, x], from)| match from {
        Some(from) => Vec::from_iter(block(id(*from, [-y, -x]), len)),
        None => vec![u64::MAX; len],
    });
    let (expected, mut into) = (Vec::from_iter(expected), vec![u64::MAX; data.len()]);
    graph.alltoall(&data, &mut into).await.unwrap();
    assert!(into == expected, "{grid:?}");

    // The same, into columns in place of rows.
    let (count, one) = (offsets.len(), Datatype::of::<u64>());
    let column =
        |at| one.indexed_block(1, &Vec::from_iter((0..len).map(|row| (row * count + at) as isize)));
    let columns = Vec::from_iter((0..count).map(|at| column(at).unwrap()));
    let rows = Vec::from_iter((0..count).map(|at| at * len..(at + 1) * len));
    into.fill(u64::MAX);
    graph.alltoall_varying(&data, &rows, &mut into, &columns).await.unwrap();
    assert!((0..into.len()).all(|at| into[at] == expected[at % count * len + at / count]));
}

async fn sub_grids(world: &Communicator) {
    let grid = world.grid([0, 0, 0], [true, false, true]).await.unwrap();
    let [z, y, x] = grid.position();
    let plane = grid.sub_grid([2, 0]).await.unwrap();
    assert_eq!((plane.shape(), plane.position()), ([grid.shape()[2], grid.shape()[0]], [x, z]));
    for rank in 0..plane.size() {
        let [x, z] = plane.position_of(rank).unwrap();
        assert_eq!(Some(plane.peer(rank).unwrap().world_rank()), grid.rank_at([z, y, x]));
    }
    let line = grid.sub_grid([1]).await.unwrap();
    assert!(plane.neighbour([-1, -1]).is_some() && line.neighbour([-1]).is_some() == (y > 0));
    let sum = line.allreduce_one(Op::Sum, world.rank()).await.unwrap();
    assert_eq!(sum, (0..line.size()).filter_map(|y| grid.rank_at([z, y, x])).sum::<usize>());
    assert_eq!(grid.sub_grid([]).await.unwrap().size(), 1);
}

/// Every cell and ghost cell of every rank deposits a value at its point of the whole grid.
async fn reverse_halo(
    world: &Communicator,
    stencil: Stencil,
    periodic: [bool; 2],
    interior: [usize; 2],
    width: usize,
) {
    let grid = world.grid([0, 0], periodic).await.unwrap();
    let mut plan = grid.ghost_plan::<u64>(interior, width, stencil).await.unwrap();
    let [rows, row] = interior.map(|len| len + 2 * width);
    let whole: [_; 2] = from_fn(|axis| grid.shape()[axis] * interior[axis]);
    // The number of axes on which a cell is a ghost, and its point if it has one.
    let locate = |rank, index: usize| {
        let (position, at) = (grid.position_of(rank).unwrap(), [index / row, index % row]);
        let ghosts = (0..2).filter(|&axis| !(width..width + interior[axis]).contains(&at[axis]));
        let [y, x] = from_fn(|axis| {
            let point = whole[axis] + position[axis] * interior[axis] + at[axis] - width;
            (periodic[axis] || point / whole[axis] == 1).then_some(point % whole[axis])
        });
        (ghosts.count(), y.zip(x).map(|(y, x)| y * whole[1] + x))
    };
    let deposit = |rank: usize, index: usize| ((rank << 20 | index) as u64).pow(2);
    let mut totals = vec![0; whole[0] * whole[1]];
    for (rank, index) in (0..grid.size()).flat_map(|rank| (0..rows * row).map(move |it| (rank, it)))
    {
        if let (ghosts, Some(point)) = locate(rank, index)
            && (ghosts < 2 || stencil == Stencil::Box)
        {
            totals[point] += deposit(rank, index);
        }
    }
    // A plan may change direction any number of times.
    for _ in 0..2 {
        let mut cells = Vec::from_iter((0..rows * row).map(|index| deposit(grid.rank(), index)));
        plan.accumulate(Op::Sum, &mut cells).await.unwrap();
        for is_exchanged in [false, true] {
            for (index, &got) in cells.iter().enumerate() {
                let (ghosts, point) = locate(grid.rank(), index);
                let is_filled = is_exchanged && (ghosts == 1 || stencil == Stencil::Box);
                let point = point.filter(|_| ghosts == 0 || is_filled);
                assert_eq!(got, point.map_or(deposit(grid.rank(), index), |point| totals[point]));
            }
            plan.exchange(&mut cells).await.unwrap();
        }
    }
}

async fn edge_that_one_end_does_not_list_is_refused_on_every_rank(fabric: &Fabric) {
    let job: [_; 3] = fabric.ranks().await;
    for sources in [vec![], vec![0, 0]] {
        let (sender, receiver, bystander) =
            join!(job[0].graph([], [1]), job[1].graph(sources, []), job[2].graph([], []));
        assert_err!(receiver, Error::Collective { rank: 0, .. });
        assert_err!(sender, Error::Collective { rank: 1, .. });
        assert_err!(bystander, Error::Collective { rank: 1, .. });
    }
    try_join_all(job.iter().map(Communicator::barrier)).await.unwrap();
}

async fn bad_blocks_axes_and_directions_are_errors_on_every_rank(fabric: &Fabric) {
    let job: [_; 2] = fabric.ranks().await;
    let first_two = Datatype::of::<u32>().contiguous(2).unwrap();
    let bad_call = async |world: &Communicator, case| {
        let (is_bad, mut into) = (world.rank() == 1, [0u32; 4]);
        let grid = world.grid([0, 1], [true; 2]).await.unwrap();
        let ranges = |bad| if is_bad { bad } else { vec![0..2, 2..4] };
        let result = match case {
            0 => {
                grid.alltoall_varying(&[0; 4], &[2, 2], &mut into, &ranges(vec![0..2, 1..3])).await
            }
            1 => grid.allgather_varying(&[0; 2], &mut into, &ranges(vec![0..2, 3..5])).await,
            2 => grid.alltoall_varying(&[0; 4], &ranges(vec![0..2; 3]), &mut into, &[2, 2]).await,
            3 if is_bad => {
                grid.alltoall_varying(&[0; 4], &[2, 2], &mut into, &vec![first_two.clone(); 2])
                    .await
            }
            3 => grid.alltoall_varying(&[0; 4], &[2, 2], &mut into, &[2, 2]).await,
            4 => {
                let counts = if is_bad { [3, 1] } else { [1, 3] };
                grid.reduce_scatter_varying(Op::Sum, &[0; 4], &counts, &mut into[..1]).await
            }
            5 => grid.sub_grid([0, usize::from(!is_bad)]).await.map(drop),
            6 => {
                let data = &[0; 2][..1 + world.rank()];
                grid.graph(Stencil::Star).unwrap().allgather(data, &mut into).await
            }
            7 => grid.allreduce_one(if is_bad { Op::Sum } else { Op::Max }, true).await.map(drop),
            _ => {
                let mut plan = grid.ghost_plan::<u32>([1, 1], 1, Stencil::Star).await.unwrap();
                let cells = &mut [0u32; 9];
                if is_bad {
                    plan.accumulate(Op::Sum, cells).await
                } else {
                    plan.exchange(cells).await
                }
            }
        };
        // The rank that made the mistake keeps the communicator until the other has its error.
        world.barrier().await.unwrap();
        result.unwrap_err()
    };
    for case in 0..9 {
        let (good, bad) = join!(bad_call(&job[0], case), bad_call(&job[1], case));
        let is_local = matches!(bad, Error::Arguments { .. } | Error::Datatype(_));
        assert!(is_local || matches!(bad, Error::Collective { rank: 0, .. }), "{case}: {bad}");
        let blames = matches!(
            good,
            Error::Collective { rank: 1, .. } | Error::CollectiveAbandoned { rank: 1, .. }
        );
        assert!(blames, "{case}: {good}");
    }
}
