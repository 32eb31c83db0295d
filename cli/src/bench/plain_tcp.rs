//! The baseline for the TCP transport: a ping-pong on a bare tokio socket, between the same ranks.

use std::net::Ipv4Addr;

use anyhow::Result;
use telpher::Communicator;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use super::timer::Timer;
use super::work::Pair;

impl Pair<'_> {
    pub async fn plain_tcp(self, len: usize, timer: &mut Timer<'_>) -> Result<()> {
        let mut stream = connect(self.world).await?;
        stream.set_nodelay(true)?;
        while let Some(steps) = timer.next_trial().await? {
            for sends in self.turns(steps) {
                if sends {
                    stream.write_all(&self.from[..len]).await?;
                } else {
                    stream.read_exact(&mut self.into[..len]).await?;
                }
            }
        }
        Ok(())
    }
}

/// A connection between two ranks of one machine.
async fn connect(world: &Communicator) -> Result<TcpStream> {
    let (peer, mut port) = (world.peer(1 - world.rank())?, [0_u16]);
    if world.rank() == 0 {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        peer.send(0, &[listener.local_addr()?.port()]).await?;
        // This receive fails if the other rank fails, whereas `accept` would wait for ever.
        peer.recv(0, &mut port).await?;
        Ok(listener.accept().await?.0)
    } else {
        peer.recv(0, &mut port).await?;
        let stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port[0])).await?;
        peer.send(0, &port).await?;
        Ok(stream)
    }
}
