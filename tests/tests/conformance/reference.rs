//! Every collective against a serial reference.

use std::ops::Range;

use futures::future::{join_all, try_join_all};
use telpher::datatype::{Datatype, Op, View, ViewMut};
use telpher::{Communicator, InPlace};
use telpher_harness::fabric::{Fabric, Links, Variant, spawn};
use telpher_harness::one_sided;

one_sided!(every_collective_agrees_with_the_reference);

/// Values for each rank, on both sides of where alltoall, gather, the reductions and broadcast change their
/// algorithms.
const LENGTHS: [usize; 7] = [0, 1, 32, 33, 257, 2049, 8193];

/// Enough for several chunks of a reduction, and for the chains of broadcast and scan on nine ranks.
const VERY_LONG: usize = 300_001;

async fn every_collective_agrees_with_the_reference(fabric: &Fabric) {
    let job = fabric.job(3, fabric.config()).await;
    let lengths: &[usize] = if fabric.is_emulated() { &[1, 2049] } else { &LENGTHS };
    check(&job, lengths, true).await;
    if !fabric.is_emulated() {
        check(&job, &[VERY_LONG / 2], false).await;
    }
}

#[test]
fn one_to_nine_ranks_agree_with_the_reference_however_they_lie_on_hosts() {
    Fabric::of_ranks(Links::InProcess, Variant::Threads).run(async |fabric| {
        for size in 1..=9 {
            let job = fabric.job(size, fabric.config()).await;
            check(&job, &LENGTHS, true).await;
            for host_of in HOSTS.iter().filter(|_| size > 2) {
                check(&place(&job, host_of).await, &LENGTHS, true).await;
            }
        }
    });
}

#[test]
fn very_long_vectors_agree_with_the_reference() {
    Fabric::of_ranks(Links::InProcess, Variant::Threads).run(async |fabric| {
        check(&fabric.job(9, fabric.config()).await, &[VERY_LONG], false).await;
        let job = fabric.job(6, fabric.config()).await;
        for host_of in HOSTS {
            check(&place(&job, host_of).await, &[VERY_LONG], false).await;
        }
    });
}

/// Host ids by rank: consecutive ranks on hosts of 1, 2, 3 and 3, and ranks placed round-robin on two hosts.
pub const HOSTS: [&[u32; 9]; 2] = [&[5, 3, 3, 8, 8, 8, 1, 1, 1], &[7, 2, 7, 2, 7, 2, 7, 2, 7]];

pub async fn place(job: &[Communicator], hosts: &[u32; 9]) -> Vec<Communicator> {
    try_join_all(job.iter().map(|world| world.dup_as_if_on(hosts[world.rank()]))).await.unwrap()
}

/// Runs the collectives on whole vectors and, if `has_blocks`, those that have a block for each rank.
pub async fn check(job: &[Communicator], lengths: &[usize], has_blocks: bool) {
    join_all(job.iter().cloned().map(|world| {
        let lengths = lengths.to_vec();
        spawn(async move {
            let styles = [(false, false), (true, false), (false, true), (true, true)];
            let cases = lengths.iter().flat_map(|&len| styles.map(|style| (len, style)));
            for (nth, (len, (is_in_place, is_strided))) in cases.enumerate().collect::<Vec<_>>() {
                let root = (2 * nth + 1) % world.size();
                let case = Case { world: &world, root, len, is_in_place, is_strided };
                case.broadcast().await;
                for is_ordered in [false, true] {
                    case.reductions(is_ordered, has_blocks).await;
                }
                for is_varying in [false, true].into_iter().filter(|_| has_blocks) {
                    case.gathers(is_varying).await;
                    case.alltoall(is_varying).await;
                }
                if has_blocks {
                    case.unequal_reduce_scatter().await;
                    case.placed_blocks().await;
                }
            }
            scalars(&world).await;
        })
    }))
    .await;
}

/// The value at `index` of the input of `rank`.
fn value(rank: usize, index: usize) -> u64 {
    ((rank as u64 + 1) << 40 | index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) | 1 << 32
}

fn input(rank: usize, indices: Range<usize>) -> Vec<u64> {
    indices.map(|index| value(rank, index)).collect()
}

/// Composes two maps `x -> a x + b`, whose terms are the halves of a word. It does not commute.
fn compose(first: u64, second: u64) -> u64 {
    let [(a, b), (c, d)] = [first, second].map(|map| ((map >> 32) as u32, map as u32));
    u64::from(c.wrapping_mul(a)) << 32 | u64::from(c.wrapping_mul(b).wrapping_add(d))
}

async fn scalars(world: &Communicator) {
    let (me, size) = (world.rank(), world.size());
    let up_to = |ranks| (0..ranks).map(|rank| value(rank, 0)).reduce(compose);
    let own = value(me, 0);
    assert_eq!(world.allreduce_one(compose, own).await.ok(), up_to(size));
    let reduced = world.reduce_one(size / 2, compose, own).await.unwrap();
    assert_eq!(reduced, up_to(size).filter(|_| me == size / 2));
    assert_eq!(world.scan_one(compose, own).await.ok(), up_to(me + 1));
    assert_eq!(world.exclusive_scan_one(compose, own).await.unwrap(), up_to(me));
    let odd = size / 2 % 2 == 1;
    let cases = [(Op::LogicalAnd, false), (Op::Max, size > 1), (Op::LogicalXor, odd)];
    for (op, expected) in cases {
        assert_eq!(world.allreduce_one(op, me % 2 == 1).await.unwrap(), expected, "{op}");
    }
}

/// Where blocks of these lengths lie: last to first, with gaps between them. Their values are interleaved if the blocks
/// are layouts.
struct Places {
    ranges: Vec<Range<usize>>,
    layouts: Vec<Datatype>,
    indices: Vec<Vec<usize>>,
    len: usize,
}

impl Places {
    fn new(counts: &[usize], are_layouts: bool) -> Self {
        let (blocks, room) = (counts.len(), counts.iter().max().unwrap() + 1);
        let (gap, stride) = if are_layouts { (1, blocks) } else { (room, 1) };
        let start = |block| (blocks - 1 - block) * gap;
        let layout = |block| {
            let column = Datatype::of::<u64>().vector(counts[block], 1, stride as isize).unwrap();
            column.hindexed_block(1, &[8 * start(block) as isize]).unwrap()
        };
        let indices = |block| (0..counts[block]).map(|nth| start(block) + nth * stride).collect();
        Self {
            ranges: (0..blocks).map(|it| start(it)..start(it) + counts[it]).collect(),
            layouts: (0..blocks).map(layout).collect(),
            indices: (0..blocks).map(indices).collect(),
            len: blocks * room,
        }
    }

    /// A buffer with the values of each block.
    fn filled(&self, values: impl Fn(usize) -> Vec<u64>) -> Vec<u64> {
        let mut buffer = vec![GAP; self.len];
        for (block, indices) in self.indices.iter().enumerate() {
            indices.iter().zip(values(block)).for_each(|(&index, value)| buffer[index] = value);
        }
        buffer
    }
}

const GAP: u64 = 0x6761_7067_6170_6761;

/// Values among others that must not change.
struct Cells {
    memory: Vec<u64>,
    layout: Datatype,
    stride: usize,
}

impl Cells {
    fn view(&self) -> View<'_> {
        self.layout.view_at(&self.memory, 1).unwrap()
    }

    fn view_mut(&mut self) -> ViewMut<'_> {
        self.layout.view_mut_at(&mut self.memory, 1).unwrap()
    }

    fn values(&self) -> Vec<u64> {
        let inner = &self.memory[1..self.memory.len() - 1];
        let values: Vec<_> = inner.iter().step_by(self.stride).copied().collect();
        let gaps = |cells: &[u64]| cells.iter().filter(|&&cell| cell == GAP).count();
        assert_eq!(gaps(&self.memory) - gaps(&values), self.memory.len() - values.len());
        values
    }
}

#[derive(Debug)]
struct Case<'a> {
    world: &'a Communicator,
    root: usize,
    len: usize,
    is_in_place: bool,
    is_strided: bool,
}

/// Calls a collective with `$input` as its data and `$output` as the initial result, or in place with `$both`. Returns
/// the values of the result buffer afterwards.
macro_rules! call {
    ($case:expr, ($input:expr, $output:expr, $both:expr), |$data:ident, $into:ident| $call:expr) => {{
        let mut cells = $case.cells(if $case.is_in_place { &$both } else { &$output });
        let (input, $into) = ($case.cells(&$input), cells.view_mut());
        let result = if $case.is_in_place {
            let $data = InPlace;
            $call.await
        } else {
            let $data = input.view();
            $call.await
        };
        result.unwrap_or_else(|error| panic!("{error}, in {:?}", $case));
        cells.values()
    }};
}

impl Case<'_> {
    fn cells(&self, values: &[u64]) -> Cells {
        let stride = 1 + usize::from(self.is_strided);
        let mut memory = vec![GAP; values.len() * stride + 2];
        memory[1..].iter_mut().step_by(stride).zip(values).for_each(|(cell, value)| *cell = *value);
        let layout = Datatype::of::<u64>().vector(values.len(), 1, stride as isize).unwrap();
        Cells { memory, layout, stride }
    }

    #[track_caller]
    fn expect(&self, name: &str, got: &[u64], expected: &[u64]) {
        let wrong = got.iter().zip(expected).position(|(got, expected)| got != expected);
        assert_eq!((got.len(), wrong), (expected.len(), None), "{name}, in {self:?}");
    }

    async fn broadcast(&self) {
        let mut cells = self.cells(&input(self.world.rank(), 0..self.len));
        self.world.broadcast(self.root, cells.view_mut()).await.unwrap();
        self.expect("broadcast", &cells.values(), &input(self.root, 0..self.len));
    }

    async fn reductions(&self, is_ordered: bool, has_blocks: bool) {
        let Self { world, root, len, .. } = *self;
        let (me, size) = (world.rank(), world.size());
        let op = if is_ordered { compose } else { u64::wrapping_add };
        let reduced = |ranks: usize, indices: Range<usize>| -> Vec<u64> {
            let at = |index| (0..ranks).map(|rank| value(rank, index)).reduce(op);
            indices.filter_map(at).collect()
        };
        macro_rules! reduce {
            ($buffers:tt, $method:ident($($root:expr)?)) => {
                if is_ordered {
                    call!(self, $buffers, |data, into| world.$method($($root,)? compose, data, into))
                } else {
                    call!(self, $buffers, |data, into| world.$method::<u64>($($root,)? Op::Sum, data, into))
                }
            };
        }

        let (own, blank, total) = (input(me, 0..len), vec![0; len], reduced(size, 0..len));
        let untouched = if self.is_in_place { &own } else { &blank };
        self.expect("allreduce", &reduce!((own, blank, own), allreduce()), &total);
        let expected = if me == root { &total } else { untouched };
        self.expect("reduce", &reduce!((own, blank, own), reduce(root)), expected);
        self.expect("scan", &reduce!((own, blank, own), scan()), &reduced(me + 1, 0..len));
        let expected = if me == 0 { untouched } else { &reduced(me, 0..len) };
        self.expect("exclusive_scan", &reduce!((own, blank, own), exclusive_scan()), expected);

        let len = if has_blocks { len } else { len / size };
        let (own, blank, block) =
            (input(me, 0..size * len), vec![0; len], me * len..(me + 1) * len);
        let got = reduce!((own, blank, own), reduce_scatter());
        let got = if self.is_in_place { &got[block.clone()] } else { &got };
        self.expect("reduce_scatter", got, &reduced(size, block));
    }

    /// The number of values that go from one rank to another. Varying counts cycle through long, empty and short.
    fn count(&self, is_varying: bool, from: usize, to: usize) -> usize {
        let index = if self.is_in_place { from + to } else { from + 2 * to };
        if is_varying { [self.len, 0, 3, self.len / 2][index % 4] } else { self.len }
    }

    async fn gathers(&self, is_varying: bool) {
        let Self { world, root, .. } = *self;
        let (me, ranks) = (world.rank(), 0..world.size());
        let counts: Vec<_> = ranks.clone().map(|rank| self.count(is_varying, rank, 1)).collect();
        let own = input(me, 0..counts[me]);
        let all: Vec<_> = ranks.clone().flat_map(|rank| input(rank, 0..counts[rank])).collect();
        let blank = vec![0; all.len()];
        let mut placed = blank.clone();
        placed[counts[..me].iter().sum()..][..own.len()].copy_from_slice(&own);

        let got = match is_varying {
            true => call!(self, (own, blank, placed), |d, i| world
                .allgather_varying::<u64>(d, i, &counts)),
            false => call!(self, (own, blank, placed), |d, i| world.allgather::<u64>(d, i)),
        };
        self.expect("allgather", &got, &all);

        let none = Vec::new();
        let (counts, into, both) =
            if me == root { (&counts[..], &blank, &placed) } else { (&[][..], &none, &own) };
        let got = match is_varying {
            true => call!(self, (own, into, both), |d, i| world
                .gather_varying::<u64>(root, d, i, counts)),
            false => call!(self, (own, into, both), |d, i| world.gather::<u64>(root, d, i)),
        };
        let untouched = if self.is_in_place { both } else { into };
        self.expect("gather", &got, if me == root { &all } else { untouched });

        let into = &vec![0; own.len()];
        let (data, both) = if me == root { (&all, &all) } else { (&none, into) };
        let got = match is_varying {
            true => call!(self, (data, into, both), |d, i| world
                .scatter_varying::<u64>(root, d, counts, i)),
            false => call!(self, (data, into, both), |d, i| world.scatter::<u64>(root, d, i)),
        };
        self.expect("scatter", &got, if me == root && self.is_in_place { &all } else { &own });
    }

    async fn alltoall(&self, is_varying: bool) {
        let (world, me, ranks) = (self.world, self.world.rank(), 0..self.world.size());
        let block = |from, to| input(from, to << 20..(to << 20) + self.count(is_varying, from, to));
        let data: Vec<_> = ranks.clone().flat_map(|to| block(me, to)).collect();
        let expected: Vec<_> = ranks.clone().flat_map(|from| block(from, me)).collect();
        let sent: Vec<_> = ranks.clone().map(|to| self.count(is_varying, me, to)).collect();
        let received: Vec<_> = ranks.map(|from| self.count(is_varying, from, me)).collect();
        let into = vec![0; expected.len()];
        let got = match is_varying {
            true => call!(self, (data, into, data), |d, i| world
                .alltoall_varying::<u64>(d, &sent, i, &received)),
            false => call!(self, (data, into, data), |d, i| world.alltoall::<u64>(d, i)),
        };
        self.expect("alltoall", &got, &expected);
    }

    async fn unequal_reduce_scatter(&self) {
        let (world, me, size) = (self.world, self.world.rank(), self.world.size());
        let counts: Vec<_> = (0..size).map(|rank| self.count(true, rank, 0)).collect();
        let start: usize = counts[..me].iter().sum();
        let (own, block) = (input(me, 0..counts.iter().sum()), start..start + counts[me]);
        let blank = vec![0; block.len()];
        let sum = call!(self, (own, blank, own), |d, i| world.reduce_scatter_varying::<u64>(
            Op::Sum,
            d,
            &counts,
            i
        ));
        let ordered = call!(self, (own, blank, own), |d, i| world
            .reduce_scatter_varying(compose, d, &counts, i));
        for (got, op) in [(sum, u64::wrapping_add as fn(_, _) -> _), (ordered, compose)] {
            let at = |index| (0..size).map(|rank| value(rank, index)).reduce(op);
            let got = if self.is_in_place { &got[block.clone()] } else { &got };
            self.expect(
                "reduce_scatter_varying",
                got,
                &Vec::from_iter(block.clone().filter_map(at)),
            );
        }
    }

    /// The varying collectives with ranges and with layouts. Neighbouring ranks choose differently.
    async fn placed_blocks(&self) {
        let Self { world, root, is_in_place, .. } = *self;
        let (me, ranks) = (world.rank(), 0..world.size());
        let are_layouts = self.is_strided ^ (me % 2 == 1);
        /// Calls a collective with `$data` or in place, and with each of `$places` as ranges or as layouts.
        macro_rules! placed {
            ($data:ident, $($places:ident),+ => $call:expr) => {
                match (are_layouts, is_in_place) {
                    (true, true) => { let ($data, $($places),+) = (InPlace, $(&$places.layouts),+); $call.await }
                    (true, false) => { let ($data, $($places),+) = (&$data, $(&$places.layouts),+); $call.await }
                    (false, true) => { let ($data, $($places),+) = (InPlace, $(&$places.ranges),+); $call.await }
                    (false, false) => { let ($data, $($places),+) = (&$data, $(&$places.ranges),+); $call.await }
                }
                .unwrap_or_else(|error| panic!("{error}, in {self:?}"))
            };
        }
        let counts: Vec<_> = ranks.clone().map(|rank| self.count(true, rank, 1)).collect();
        let (places, own) = (Places::new(&counts, are_layouts), input(me, 0..counts[me]));
        let all = places.filled(|rank| input(rank, 0..counts[rank]));
        let start =
            places.filled(|rank| if rank == me && is_in_place { own.clone() } else { vec![] });

        let mut into = start.clone();
        placed!(own, places => world.allgather_varying(own, &mut into, places));
        self.expect("allgather_varying", &into, &all);

        let mut into = if me == root { start } else { own.clone() };
        placed!(own, places => world.gather_varying(root, own, &mut into, places));
        self.expect("gather_varying", &into, if me == root { &all } else { &own });

        let keeps_all = me == root && is_in_place;
        let mut into = if keeps_all { all.clone() } else { vec![0; own.len()] };
        placed!(all, places => world.scatter_varying(root, all, places, &mut into));
        self.expect("scatter_varying", &into, if keeps_all { &all } else { &own });

        let block = |from, to| input(from, to << 20..(to << 20) + self.count(true, from, to));
        let sent =
            Places::new(&Vec::from_iter(ranks.clone().map(|to| block(me, to).len())), are_layouts);
        let received =
            Places::new(&Vec::from_iter(ranks.map(|it| block(it, me).len())), are_layouts);
        let (data, expected) =
            (sent.filled(|to| block(me, to)), received.filled(|it| block(it, me)));
        let mut into = if is_in_place { data.clone() } else { vec![GAP; expected.len()] };
        placed!(data, sent, received => world.alltoall_varying(data, sent, &mut into, received));
        self.expect("alltoall_varying", &into, &expected);
    }
}
