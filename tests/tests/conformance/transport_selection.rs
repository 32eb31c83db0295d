//! Which transport `auto` selects for a pair, the reasons that it reports, and when it warns.
//!
//! The ranks only pretend to be on several machines, so TCP is kept to loopback.

use futures::future::try_join_all;
use telpher::TransportKind::{Rdma, Shm, Tcp};
use telpher::testing::{Rank, start};
use telpher::{Communicator, Config, Error, Route};
use telpher_harness::fabric::Fabric;
use telpher_harness::{conformance, warnings};
use tokio::try_join;

const UNUSED: &str = "an RDMA device goes unused";

conformance!(@on tcp, of_ranks, Tcp, Threads:
    pairs_on_one_host_share_memory_and_others_fall_back_on_tcp
    pair_whose_shared_memory_fails_falls_back_on_tcp_and_says_why
    simultaneous_connects_that_fail_differently_agree_on_a_transport
    rank_that_no_transport_reaches_fails_every_ranks_start_with_each_cause
    named_transport_that_one_pair_cannot_use_fails_every_ranks_start
    job_gets_one_warning_of_devices_that_go_unused_between_machines
    no_warning_on_one_machine_or_without_a_device_or_for_a_named_transport
);

/// A rank that cannot open RDMA, even where there is a device.
fn rank_on(machine: usize) -> Rank {
    Rank::new(Config::new().network("127.0.0.1")).on_machine(machine).with_device(None)
}

async fn job(ranks: impl IntoIterator<Item = Rank>) -> Vec<Communicator> {
    start(ranks).await.into_iter().collect::<Result<_, _>>().unwrap()
}

async fn route(job: &[Communicator], from: usize, to: usize) -> Route {
    job[from].peer(to).unwrap().route().await.unwrap()
}

fn reason(route: &Route, transport: telpher::TransportKind) -> &str {
    route.passed_over().find(|(kind, _)| *kind == transport).unwrap().1
}

async fn link_every_pair(job: &[Communicator]) {
    let peers = job.iter().flat_map(|world| (0..job.len()).map(|rank| world.peer(rank).unwrap()));
    try_join_all(peers.map(async |peer| peer.route().await)).await.unwrap();
}

async fn pairs_on_one_host_share_memory_and_others_fall_back_on_tcp(_: &Fabric) {
    let job = job([0, 1, 0, 1].map(rank_on)).await;
    let (near, far) = (route(&job, 0, 2).await, route(&job, 0, 1).await);
    assert_eq!((near.to_string(), far.transport()), ("shm".to_owned(), Tcp));
    assert_eq!(Vec::from_iter(far.passed_over().map(|(kind, _)| kind)), [Shm, Rdma]);
    let expected = "tcp (not shm: the ranks are on different hosts; not rdma: on rank 0, ";
    assert!(far.to_string().starts_with(expected), "{far}");
    assert_eq!(route(&job, 0, 0).await.to_string(), "in-process");

    let hosts = try_join_all(job.iter().map(Communicator::split_by_host)).await.unwrap();
    let first = |host: &Communicator| (host.size(), host.peer(0).unwrap().world_rank());
    assert_eq!(Vec::from_iter(hosts.iter().map(first)), [(2, 0), (2, 1), (2, 0), (2, 1)]);
}

async fn pair_whose_shared_memory_fails_falls_back_on_tcp_and_says_why(_: &Fabric) {
    let job = job([rank_on(0), rank_on(0), rank_on(0).unreachable_on(&[Shm]), rank_on(0)]).await;
    let (dialer, acceptor) = (route(&job, 0, 2).await, route(&job, 2, 0).await);
    assert_eq!((dialer.transport(), acceptor.transport()), (Tcp, Tcp));
    assert!(reason(&dialer, Shm).contains("another network namespace, or gone"), "{dialer}");
    assert_eq!(reason(&acceptor, Shm), "rank 0 tried it first, and failed");
    assert!(reason(&dialer, Rdma).starts_with("on rank 0, it is not opened"), "{dialer}");
    assert_eq!(route(&job, 1, 3).await.transport(), Shm);
}

/// One end connects over shared memory while the other connects over TCP.
async fn simultaneous_connects_that_fail_differently_agree_on_a_transport(_: &Fabric) {
    for round in 0..40 {
        let is_unreachable = |rank| rank == round % 2 * 2;
        let rank =
            |rank| rank_on(0).unreachable_on(if is_unreachable(rank) { &[Shm] } else { &[] });
        let job = job((0..4).map(rank)).await;
        let [a, b] = [(0, 2), (2, 0)].map(|(from, to)| {
            let peer = job[from].peer(to).unwrap();
            tokio::spawn(async move {
                let mut heard = [0];
                peer.sendrecv(0, &[from], 0, &mut heard).await.unwrap();
                assert_eq!(heard, [to]);
                peer.transport().unwrap()
            })
        });
        let (a, b) = try_join!(a, b).unwrap();
        assert_eq!(a, b);
        try_join_all(job.iter().map(Communicator::close)).await.unwrap();
    }
    assert_eq!(warnings::count(""), 0);
}

async fn rank_that_no_transport_reaches_fails_every_ranks_start_with_each_cause(_: &Fabric) {
    let unreachable = || rank_on(0).unreachable_on(&[Shm, Tcp]);
    for result in start([rank_on(0), rank_on(0), unreachable(), rank_on(0)]).await {
        let Err(Error::Startup { cause, .. }) = result else { panic!("{result:?}") };
        let parts = ["rank 1 cannot reach rank 2", "over shm, ", "over rdma, ", "over tcp, "];
        assert!(parts.iter().all(|part| cause.contains(part)), "{cause}");
    }
}

async fn named_transport_that_one_pair_cannot_use_fails_every_ranks_start(_: &Fabric) {
    let rank = |machine| Rank::new(Config::new().transport(Shm)).on_machine(machine);
    for result in start([0, 0, 0, 1].map(rank)).await {
        let Err(Error::Transport { transport: Shm, cause, .. }) = result else {
            panic!("{result:?}")
        };
        assert!(cause.ends_with("the ranks are on different hosts"), "{cause}");
    }
}

async fn job_gets_one_warning_of_devices_that_go_unused_between_machines(_: &Fabric) {
    let device = |machine| rank_on(machine).with_device(Some("mlx5_0"));
    link_every_pair(&job([rank_on(0), device(1), device(1), device(2), device(2)]).await).await;
    warnings::expect("", 1).await;
    let why = "rank 1 has mlx5_0, and reaches rank 0 over tcp: on rank 1, ";
    assert_eq!(warnings::count(&format!("{UNUSED}: {why}")), 1);
}

async fn no_warning_on_one_machine_or_without_a_device_or_for_a_named_transport(_: &Fabric) {
    let device = |rank: Rank| rank.with_device(Some("mlx5_0"));
    let over_tcp =
        |machine| Rank::new(Config::new().network("127.0.0.1").transport(Tcp)).on_machine(machine);
    link_every_pair(&job([rank_on(0), rank_on(0).unreachable_on(&[Shm])].map(device)).await).await;
    link_every_pair(&job([0, 1].map(rank_on)).await).await;
    link_every_pair(&job([0, 1].map(over_tcp).map(device)).await).await;
    assert_eq!(warnings::count(""), 0);
}

/// These need a device, and TCP listens at its address.
#[cfg(feature = "rdma")]
mod with_device {
    use super::*;

    conformance!(@on rdma, of_ranks, Rdma, Threads:
        pairs_that_cannot_share_memory_use_rdma
        pairs_whose_rdma_fails_fall_back_on_tcp_with_one_warning
        rank_warns_once_of_rdma_that_fails_only_after_the_start
    );

    fn rank_on(machine: usize) -> Rank {
        Rank::new(Config::new()).on_machine(machine)
    }

    async fn pairs_that_cannot_share_memory_use_rdma(_: &Fabric) {
        let job =
            job([rank_on(0), rank_on(0), rank_on(0).unreachable_on(&[Shm]), rank_on(1)]).await;
        let (far, near) = (route(&job, 1, 3).await, route(&job, 0, 2).await);
        assert_eq!(far.to_string(), "rdma (not shm: the ranks are on different hosts)");
        assert_eq!(near.transport(), Rdma);
        assert!(reason(&near, Shm).contains("or gone"), "{near}");
        assert_eq!(route(&job, 0, 1).await.transport(), Shm);
        assert_eq!(warnings::count(""), 0);
    }

    async fn pairs_whose_rdma_fails_fall_back_on_tcp_with_one_warning(_: &Fabric) {
        let job = job((0..4).map(|machine| rank_on(machine).unreachable_on(&[Rdma]))).await;
        let fallen = route(&job, 0, 2).await;
        assert_eq!(fallen.transport(), Tcp);
        assert!(reason(&fallen, Rdma).contains("the connection was refused"), "{fallen}");
        link_every_pair(&job).await;
        warnings::expect("", 1).await;
        assert_eq!(warnings::count(&format!("{UNUSED}: rank 0 reaches rank 1 over tcp")), 1);
    }

    async fn rank_warns_once_of_rdma_that_fails_only_after_the_start(_: &Fabric) {
        // The ring reaches ranks 2 and 4 by shared memory.
        let rank = |(rank, machine)| match rank {
            2 | 4 => rank_on(machine).unreachable_on(&[Rdma]),
            _ => rank_on(machine),
        };
        let job = job([0, 1, 1, 2, 2, 3].into_iter().enumerate().map(rank)).await;
        assert_eq!(warnings::count(""), 0);
        for to in [2, 4] {
            assert_eq!(route(&job, 0, to).await.transport(), Tcp);
        }
        warnings::expect("", 1).await;
        assert_eq!(warnings::count(UNUSED), 1);
    }
}
