//! A ping-pong over a connection, with rank 0 as the server.

use std::net::Ipv4Addr;

use anyhow::Result;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use telpher::{Config, Peer, TransportKind};

use super::timer::Timer;
use super::work::Pair;

impl Pair<'_> {
    pub async fn service(mut self, idle: usize, timer: &mut Timer<'_>) -> Result<()> {
        let transport = self.peer.route().await?.transport();
        // Rank 1 runs all of the clients, and over RDMA each client registers its own pools.
        let idle = if transport == TransportKind::Rdma { idle / 100 } else { idle };
        let limit = getrlimit(Resource::Nofile);
        setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit })?;

        let peers = self.connect(Config::new().transport(transport), 1 + idle).await?;
        self.peer = peers[idle].clone();
        self.ping_pong(8, timer).await
    }

    /// This side of `count` connections, each of which has been used once.
    pub async fn connect(&self, config: Config, count: usize) -> Result<Vec<Peer>> {
        let (mut peers, mut port) = (Vec::new(), [0_u16]);
        let listener = match self.world.rank() {
            0 => Some(config.listen((Ipv4Addr::LOCALHOST, 0)).await?),
            _ => None,
        };
        listener.iter().for_each(|listener| port[0] = listener.address().port());
        self.world.broadcast(0, &mut port).await?;
        for _ in 0..count {
            let peer = match &listener {
                Some(listener) => tokio::select! {
                    peer = listener.accept() => peer?,
                    error = self.peer.closed() => return Err(error.into()),
                },
                None => config.connect((Ipv4Addr::LOCALHOST, port[0])).await?,
            };
            peer.sendrecv(0, &[0_u16], 0, &mut [0_u16]).await?;
            peers.push(peer);
        }
        Ok(peers)
    }
}
