//! Many connections from one process, and the ports and marks that the settings select.

use futures::future::try_join_all;
use rustix::process::{Resource, Rlimit, setrlimit};
use telpher::testing::{Hooks, Rules, connect};
use telpher::{Communicator, Config, TransportKind};
use telpher_harness::payload::{assert_same, pattern};
use telpher_harness::process::{descriptors, pinned};

use crate::{job, over_rdma};

/// The job's ranks only pass the address. Rank 0 listens, and rank 1 connects.
#[test]
fn client_makes_500_connections_under_limits_of_8_mib_and_1024_descriptors() {
    const CONNECTIONS: usize = 500;
    job(2, None, async |rank| {
        for (resource, limit) in [(Resource::Memlock, 8 << 20), (Resource::Nofile, 1024)] {
            setrlimit(resource, Rlimit { current: Some(limit), maximum: Some(limit) }).unwrap();
        }
        let world = Config::new().transport(TransportKind::Shm).init().await.unwrap();
        let (other, config) = (world.peer(1 - rank).unwrap(), over_rdma());
        if rank == 0 {
            let listener = config.listen("127.0.0.1:0").await.unwrap();
            other.send(0, &[listener.address().port()]).await.unwrap();
            for _ in 0..2 * CONNECTIONS {
                let (request, status) = listener.recv_vec::<u8>(0).await.unwrap();
                listener.peer(status.source()).unwrap().send(1, &request).await.unwrap();
            }
            world.barrier().await.unwrap();
        } else {
            let port = other.recv_vec::<u16>(0).await.unwrap().0[0];
            let echo = async |server: &telpher::Peer, seed| {
                let request = pattern(seed, 100);
                server.send(0, &request).await?;
                assert_same(&server.recv_vec::<u8>(1).await?.0, &request);
                Ok::<_, telpher::Error>(())
            };
            let mut servers = Vec::new();
            for number in 0..CONNECTIONS {
                let server = config.clone().connect(("127.0.0.1", port)).await.unwrap();
                assert_eq!(server.transport(), Some(TransportKind::Rdma));
                echo(servers.push_mut(server), number).await.unwrap();
            }
            try_join_all(servers.iter().zip(1..).map(|(server, seed)| echo(server, seed)))
                .await
                .unwrap();
            eprintln!("{} KiB pinned, {} descriptors", pinned() >> 10, descriptors());
            world.barrier().await.unwrap();
        }
        world.close().await.unwrap();
    });
}

#[test]
fn traffic_class_and_service_level_reach_the_card() {
    job(1, None, async |_| {
        let cards = [(); 2].map(|()| Hooks::new(Rules::default()));
        let marked = |card| over_rdma().rdma_hooks(card).traffic_class(104).service_level(3);
        let ranks = connect(&cards.clone().map(marked)).await.unwrap();
        for applied in cards.each_ref().map(Hooks::applied) {
            assert_eq!((applied.traffic_class, applied.service_level), (104, 3));
        }
        try_join_all(ranks.iter().map(Communicator::close)).await.unwrap();
    });
}
