//! A client: it fetches random keys, checks what it finds, and stores what is missing.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use telpher::{Config, Error, Peer};
use tokio::time::{sleep, timeout};

use crate::protocol::{MAX_VALUE_LEN, REPLY, REQUEST, REQUEST_TIMEOUT, Reply, Request};

const KEYS: u64 = 32;

/// How many times to try to connect, with a [`PAUSE`] after each failure.
const ATTEMPTS: u32 = 50;
const PAUSE: Duration = Duration::from_millis(200);

/// Prints a line for each value.
pub async fn run(config: &Config, address: &str, rounds: u64) -> Result<()> {
    let mut server = connect(config, address).await?;
    for _ in 0..rounds {
        let key = fastrand::u64(..KEYS);
        let result = timeout(REQUEST_TIMEOUT, use_value(&server, key)).await;
        match result.context("the server is stuck")? {
            Ok(outcome) => println!("{outcome} {key}"),
            Err(error) => match error.downcast_ref() {
                Some(Error::PeerLost { .. } | Error::PeerClosed { .. }) => {
                    eprintln!("client: {error}");
                    server = connect(config, address).await?;
                }
                _ => return Err(error),
            },
        }
    }
    Ok(server.close().await?)
}

async fn connect(config: &Config, address: &str) -> telpher::Result<Peer> {
    for _ in 1..ATTEMPTS {
        match config.connect(address).await {
            Err(Error::Connect { kind: std::io::ErrorKind::ConnectionRefused, .. }) => {
                sleep(PAUSE).await
            }
            result => return result,
        }
    }
    config.connect(address).await
}

async fn use_value(server: &Peer, key: u64) -> Result<&'static str> {
    let region = server.expose_mut(vec![0u8; MAX_VALUE_LEN]);
    let reply = ask(server, Request::Fetch { key, into: region.handle() }).await?;
    let region = region.revoke().await;
    if let Reply::Found { len } = reply {
        ensure!(region.get(..len) == Some(&value_of(key)), "the value of {key} is wrong");
        return Ok("fetched");
    }
    let value = server.expose(value_of(key));
    ask(server, Request::Store { key, from: value.handle() }).await?;
    Ok("stored")
}

async fn ask(server: &Peer, request: Request) -> Result<Reply> {
    server.send_value(REQUEST, &request).await?;
    match server.recv_value(REPLY).await?.0 {
        Reply::Refused(why) => bail!("the server has refused: {why}"),
        reply => Ok(reply),
    }
}

/// Every client works out the same value for a key.
fn value_of(key: u64) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(key);
    let mut value = vec![0; random.usize(MAX_VALUE_LEN / 16..=MAX_VALUE_LEN)];
    random.fill(&mut value);
    value
}
