//! What programs that come from MPI expect: padded structs, shared tables, and futures of temporary peers.

use futures::future::{join_all, try_join_all};
use telpher::datatype::{Datatype, Element, Order};
use telpher::{Any, Communicator, Error, Result, TransportKind};
use telpher_harness::fabric::{Fabric, post, transfer};
use telpher_harness::{assert_err, conformance, one_sided};
use tokio::{join, try_join};

conformance!(
    futures_of_temporary_peers_work_in_join_and_map,
    receive_that_outlives_its_communicator_fails,
    receive_that_outlives_its_communicator_takes_no_later_message,
    layouts_pick_fields_out_of_padded_structs;
    pairs: recv_vec_makes_padded_structs, future_outlives_the_handle_that_made_it,
);

mod frozen {
    use super::*;

    one_sided!(
        every_rank_reads_every_part_as_a_slice,
        slices_outlive_owners_that_close_or_lose_their_link,
        window_with_another_handle_cannot_be_frozen,
    );

    async fn every_rank_reads_every_part_as_a_slice(fabric: &Fabric) {
        let job: [_; 3] = fabric.ranks().await;
        let len = |rank| [100_001, 0, 3][rank];
        let share = async |world: &Communicator| {
            let mut window = world.window::<u64>(len(world.rank())).await?;
            window.lend(|part| (0..).zip(part).for_each(|(index, value)| *value = index)).await?;
            window.on(0)?.put(world.rank(), &[7]).await?;
            window.freeze().await
        };
        let tables = try_join_all(job.iter().map(share)).await.unwrap();
        for table in &tables {
            assert!(
                table.part(0).unwrap().iter().copied().eq([7; 3].into_iter().chain(3..100_001))
            );
            assert_eq!((table.part(1).unwrap(), table.part(2).unwrap()), (&[][..], &[0, 1, 2][..]));
            assert_err!(table.part(3), Error::NoSuchRank { .. });
        }
        let is_shared = job[1].peer(0).unwrap().transport() == Some(TransportKind::Shm);
        let [own, theirs] = [0, 1].map(|rank| file_of(tables[rank].part(0).unwrap()));
        assert!(!is_shared || own == theirs && own != "0", "{own} and {theirs}");
    }

    /// The inode of the file that is mapped where `values` are.
    fn file_of(values: &[u64]) -> String {
        let start =
            |line: &str| usize::from_str_radix(line.split('-').next().unwrap(), 16).unwrap();
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        let line = maps.lines().rfind(|line| start(line) <= values.as_ptr().addr()).unwrap();
        line.split_whitespace().nth(4).unwrap().to_owned()
    }

    async fn slices_outlive_owners_that_close_or_lose_their_link(fabric: &Fabric) {
        for ending in 0..3 {
            let job: [_; 2] = fabric.unaudited().await;
            let share = async |world: &Communicator| {
                let mut window = world.window::<u8>(10_000).await?;
                window.lend(|part| part.fill(5)).await?;
                window.freeze().await
            };
            let (owner, reader) = try_join!(share(&job[0]), share(&job[1])).unwrap();
            let table = reader.part(0).unwrap();
            match ending {
                0 => job[0].close().await.unwrap(),
                1 => job[0].crash(),
                _ => job[1].crash(),
            }
            drop(owner);
            fabric.settle().await;
            _ = job[0].buffer::<u8>(10_000).map(|mut reused| reused.fill(6));
            assert!(table.iter().all(|&byte| byte == 5), "ending {ending}");
        }
    }

    async fn window_with_another_handle_cannot_be_frozen(fabric: &Fabric) {
        let job: [_; 2] = fabric.ranks().await;
        let (zero, one) = try_join!(job[0].window::<u8>(1), job[1].window::<u8>(1)).unwrap();
        let _clone = one.clone();
        let (first, second) = join!(zero.freeze(), one.freeze());
        assert_err!(first, Error::WindowInUse { rank: 1, .. });
        assert_err!(second, Error::WindowInUse { rank: 1, .. });
        try_join!(job[0].barrier(), job[1].barrier()).unwrap();
    }
}

#[derive(Clone, Debug, Default, Element, PartialEq)]
struct Particle {
    is_alive: bool,
    mass: f64,
    kind: u16,
    #[telpher(skip)]
    name: String,
}

/// It can be sent, though no receive can make one.
#[derive(Element)]
struct Timed(u8, #[telpher(skip)] std::time::Instant);

fn particle(number: usize) -> Particle {
    let (is_alive, mass, kind) = (number.is_multiple_of(3), number as f64, number as u16);
    Particle { is_alive, mass, kind, name: String::new() }
}

async fn recv_vec_makes_padded_structs(fabric: &Fabric) {
    let (to, from) = fabric.pair().await;
    for count in [0, 1, fabric.long() / 11] {
        let expected = Vec::from_iter((0..count).map(particle));
        let mut named = expected.clone();
        named.iter_mut().for_each(|it| it.name = "skipped".into());
        let (got, status) =
            transfer(to.send(0, &named), from.recv_vec::<Particle>(0)).await.unwrap();
        assert!(got == expected && status.count::<Particle>() == count);
    }
    let timed = [Timed(2, std::time::Instant::now())];
    assert_eq!(transfer(to.send(0, &timed), from.recv_vec::<bool>(0)).await.unwrap().0, [true]);
    assert!(timed[0].1.elapsed().as_secs() < 1000);
    assert_err!(
        transfer(to.send(0, &[1.0; 11]), from.recv_vec::<Particle>(0)).await,
        Error::TypeMismatch { .. }
    );
    assert_err!(
        transfer(to.send(0, &[1u8; 12]), from.recv_vec::<Particle>(0)).await,
        Error::TypeMismatch { .. }
    );

    let (to, from) = fabric.pair_with(fabric.config().recv_vec_limit(size_of::<Particle>())).await;
    let two = [particle(1), particle(2)];
    assert_err!(
        transfer(to.send(0, &two), from.recv_vec::<Particle>(0)).await,
        Error::TooLong { .. }
    );
}

async fn layouts_pick_fields_out_of_padded_structs(fabric: &Fabric) {
    let job: [_; 2] = fabric.ranks().await;
    let column = |at| Datatype::of::<Particle>().subarray(&[2, 2], &[2, 1], &[0, at], Order::C);
    let columns = vec![column(0).unwrap(), column(1).unwrap()];
    let transpose = async |world: &Communicator| {
        let data = Vec::from_iter((0..4).map(|index| particle(4 * world.rank() + index)));
        let mut into = vec![Particle::default(); 4];
        world.alltoall_varying(&data, &columns, &mut into, &columns).await.unwrap();
        into
    };
    let expected = [[0, 4, 2, 6], [1, 5, 3, 7]].map(|numbers| numbers.map(particle));
    assert_eq!(join_all(job.iter().map(transpose)).await, expected);
}

async fn futures_of_temporary_peers_work_in_join_and_map(fabric: &Fabric) {
    let job: [_; 3] = fabric.ranks().await;
    let long = vec![3u8; fabric.long()];
    let talk = async |world: &Communicator| -> Result<()> {
        let (next, last) = ((world.rank() + 1) % 3, (world.rank() + 2) % 3);
        let mut into = vec![0u8; long.len()];
        try_join!(world.peer(next)?.send(0, &long), world.peer(last)?.recv(0, &mut into))?;
        assert!(into == long);

        let sends = (0..3).map(|rank| Ok(world.peer(rank)?.send_sync(1, &long[..=rank])));
        let receives = (0..3).map(|rank| world.peer(rank).unwrap().recv_vec::<u8>(1));
        let sends = sends.collect::<Result<Vec<_>>>()?;
        let (_, got) = try_join!(try_join_all(sends), try_join_all(receives))?;
        assert!(got.iter().all(|(values, _)| values.len() == world.rank() + 1));

        let (owned, buffered, back, claimed) = join!(
            world.peer(next)?.send_owned(2, long.clone()),
            world.peer(next)?.send_buffered(3, &long),
            world.peer(last)?.recv_owned(2, into),
            world.peer(last)?.claim(3),
        );
        owned.0.and(buffered).and(back.0).and(claimed)?.recv_vec::<u8>().await.map(drop)
    };
    try_join_all(job.iter().map(talk)).await.unwrap();
}

async fn future_outlives_the_handle_that_made_it(fabric: &Fabric) {
    let (to, from) = fabric.pair().await;
    let (send, receive) = (to.clone().send(0, "spawned"), from.clone().recv_vec::<u8>(Any));
    let (sent, received) = try_join!(tokio::spawn(send), tokio::spawn(receive)).unwrap();
    assert_eq!(sent.and(received).unwrap().0, b"spawned");
}

async fn receive_that_outlives_its_communicator_fails(fabric: &Fabric) {
    let job: [_; 2] = fabric.unaudited().await;
    let (ours, _theirs) = try_join!(job[0].dup(), job[1].dup()).unwrap();
    let [world, _other] = job;
    for comm in [ours, world] {
        let [mut posted, unposted] =
            [(); 2].map(|()| Box::pin(comm.peer(1).unwrap().recv_vec::<u8>(0)));
        post(posted.as_mut()).await;
        drop(comm);
        assert_err!(posted.await, Error::Closed);
        assert_err!(unposted.await, Error::Closed);
    }
}

async fn receive_that_outlives_its_communicator_takes_no_later_message(fabric: &Fabric) {
    let job: [_; 2] = fabric.ranks().await;
    let (ours, theirs) = try_join!(job[0].dup(), job[1].dup()).unwrap();
    let mut into = [0u8];
    let receive = ours.peer(1).unwrap().recv(0, &mut into);
    drop(ours);
    theirs.peer(0).unwrap().send(0, &[1u8]).await.unwrap();
    assert_err!(receive.await, Error::Closed);
}
