//! Clients that are killed, paused or busy, and links that fall silent.

use std::pin::pin;
use std::time::{Duration, Instant};

use rustix::process::Signal;
use telpher::{Config, Error, Listener, Peer, RegionHandle, TransportKind};
use telpher_harness::assert_err;
use tokio::time::{sleep, timeout};

use crate::loopback::set_loopback;
use crate::roles::{Client, Network, run_roles};

on_every_transport!(
    killed_client_fails_whatever_needs_it_within_a_second,
    client_that_is_paused_or_computing_is_not_dead,
    client_that_closes_and_exits_at_once_loses_no_tail,
);

const LONG: usize = 4 << 20;

/// The shortest link time-out that the settings allow.
const LINK_TIMEOUT: Duration = Duration::from_secs(2);

async fn handle_from(peer: &Peer) -> RegionHandle {
    peer.recv_vec(2).await.unwrap().0[0]
}

async fn wait_for(victim: &Peer, case: &str) -> telpher::Result<()> {
    let region = victim.region::<u8>(handle_from(victim).await).await?;
    match case {
        "receive" => victim.recv(1, &mut [0u8]).await.map(drop),
        "probe" => victim.probe(1).await.map(drop),
        "long send" => victim.send(1, &vec![0u8; LONG]).await,
        "long receive" => victim.recv(0, &mut vec![0u8; LONG]).await.map(drop),
        "full queue" => loop {
            victim.send(1, &[0u8; 1000]).await?;
        },
        "put" => region.target().put(0, &[1u8]).await,
        // Over shared memory these succeed for as long as the owner is only stopped.
        "get" => loop {
            region.target().get(0, &mut [0u8]).await?;
        },
        _ => region.target().lock().await.map(drop),
    }
}

fn killed_client_fails_whatever_needs_it_within_a_second(kind: TransportKind) {
    let server = async |listener: Listener| {
        let _process = Client::start(&listener, "bystander");
        let (bystander, mut delays) = (listener.accept().await.unwrap(), Vec::new());
        for case in
            ["receive", "probe", "long send", "long receive", "full queue", "put", "get", "lock"]
        {
            let (process, victim) =
                (Client::start(&listener, case), listener.accept().await.unwrap());
            victim.probe(2).await.unwrap();
            process.pause().await;
            let mut operation = pin!(wait_for(&victim, case));
            assert!(timeout(Duration::from_millis(100), &mut operation).await.is_err(), "{case}");
            let start = Instant::now();
            process.signal(Signal::KILL);
            let error = operation.await.unwrap_err();
            delays.push(start.elapsed());
            let name = format!("peer {} at {} is lost", victim.rank(), victim.address().unwrap());
            assert!(error.to_string().starts_with(&name), "{case}: {error}");
            bystander.sendrecv(0, &[1u8], 0, &mut [0u8]).await.unwrap();
        }
        delays.sort();
        eprintln!("{kind}: {delays:.1?}");
        // If detection relied on a time-out, every case would be slow. A busy machine may delay one case.
        assert!(delays[delays.len() - 2] < Duration::from_secs(1));
    };
    run_roles(Network::Shared, Config::new().transport(kind), server, async |connect, case| {
        let server = connect().await;
        while case == "bystander" && server.sendrecv(0, &[1u8], 0, &mut [0u8]).await.is_ok() {}
        let (data, region) = (vec![0u8; LONG], server.expose_mut(vec![0u8]));
        let mut unfinished = server.requests();
        unfinished.send(&server, 0, &data);
        _ = server.send(2, &[region.handle()]).await;
        server.closed().await;
    });
}

fn client_that_is_paused_or_computing_is_not_dead(kind: TransportKind) {
    let server = async |listener: Listener| {
        let (process, peer) = (Client::start(&listener, "busy"), listener.accept().await.unwrap());
        let region = peer.region::<u64>(handle_from(&peer).await).await.unwrap();
        let long = vec![7u8; LONG];
        let pause_and_receive = async {
            process.pause().await;
            sleep(Duration::from_secs(3)).await;
            process.signal(Signal::CONT);
            // Its region is served meanwhile.
            assert_eq!(region.target().fetch_add(0, 1).await?, 41);
            assert_eq!(peer.try_probe(0)?, None);
            peer.recv_vec::<u64>(0).await
        };
        assert_eq!(tokio::try_join!(peer.send(0, &long), pause_and_receive).unwrap().1.0, [42]);
        process.finish().await;
    };
    let config = Config::new().transport(kind).link_timeout(LINK_TIMEOUT);
    run_roles(Network::Shared, config, server, async |connect, _| {
        let server = connect().await;
        let region = server.expose_mut(vec![41u64]);
        server.send(2, &[region.handle()]).await.unwrap();
        std::thread::sleep(Duration::from_secs(60));
        assert!(server.recv_vec::<u8>(0).await.unwrap().0 == vec![7; LONG]);
        server.send(0, &region.revoke().await).await.unwrap();
        server.close().await.unwrap();
    });
}

fn client_that_closes_and_exits_at_once_loses_no_tail(kind: TransportKind) {
    let server = async |listener: Listener| {
        let (process, peer) = (Client::start(&listener, "hasty"), listener.accept().await.unwrap());
        peer.send(1, "never read").await.unwrap();
        std::thread::sleep(Duration::from_secs(1));
        for number in 0..1000 {
            assert_eq!(peer.recv_vec::<i32>(0).await.unwrap().0, [number]);
        }
        assert_err!(peer.probe(0).await, Error::PeerClosed { .. });
        process.finish().await;
    };
    run_roles(Network::Shared, Config::new().transport(kind), server, async |connect, _| {
        let server = connect().await;
        server.probe(1).await.unwrap();
        for number in 0..1000 {
            server.send(0, &[number]).await.unwrap();
        }
        server.close().await.unwrap();
    });
}

/// The RDMA transport's own tests cover a silent RDMA link.
#[test]
fn silent_tcp_link_fails_both_sides_though_they_only_receive() {
    let assert_lost = async |peer: Peer| {
        // The default would be thirty seconds.
        let result = timeout(10 * LINK_TIMEOUT, peer.recv(0, &mut [0u8])).await;
        assert!(matches!(result, Ok(Err(Error::PeerLost { .. }))), "{result:?}");
    };
    let server = async |listener: Listener| {
        let (process, peer) = (Client::start(&listener, "waits"), listener.accept().await.unwrap());
        peer.probe(1).await.unwrap();
        set_loopback(false);
        assert_lost(peer).await;
        process.finish().await;
    };
    let config = Config::new().transport(TransportKind::Tcp).link_timeout(LINK_TIMEOUT);
    run_roles(Network::Own, config, server, async |connect, _| {
        let server = connect().await;
        server.send(1, "").await.unwrap();
        assert_lost(server).await;
    });
}
