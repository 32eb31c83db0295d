//! The server: one task for each client, and a map that they share.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use telpher::{Error, Listener, Peer, Result};
use tokio::time::{sleep, timeout};

use crate::protocol::{LONGEST, PATIENCE, REPLY, REQUEST, Reply, Request};

/// The most values that it keeps. Past that it evicts one.
const CAPACITY: usize = 256;

/// How long a client may stay without asking for anything.
const IDLE: Duration = Duration::from_secs(600);

type Cache = Arc<Mutex<HashMap<u64, Arc<Vec<u8>>>>>;

/// Serves until the listener is closed.
pub async fn serve(listener: Listener) -> Result<()> {
    let cache = Cache::default();
    loop {
        let (client, cache) = (listener.accept().await?, cache.clone());
        tokio::spawn(async move {
            match attend(&client, &cache).await {
                Ok(()) => println!("server: sent away client {}, which was slow", client.rank()),
                Err(Error::PeerClosed { .. } | Error::Closed) => {}
                Err(error) => println!("server: {error}"),
            }
        });
    }
}

/// Answers one client until it goes, which is an error, or takes too long.
async fn attend(client: &Peer, cache: &Cache) -> Result<()> {
    loop {
        let (request, _) = tokio::select! {
            request = client.recv_value(REQUEST) => request?,
            () = sleep(IDLE) => return Ok(()),
        };
        // Dropping a get or put midway is safe, so a stuck client costs only this task.
        let reply = match timeout(PATIENCE, answer(client, cache, request)).await {
            Ok(Err(error @ (Error::Region { .. } | Error::OutOfBounds { .. }))) => {
                Reply::Refused(error.to_string())
            }
            Ok(reply) => reply?,
            Err(_) => return Ok(()),
        };
        client.send_value(REPLY, &reply).await?;
    }
}

async fn answer(client: &Peer, cache: &Cache, request: Request) -> Result<Reply> {
    match request {
        Request::Store { key, from } => {
            let region = client.region::<u8>(from).await?;
            // The length is the client's word.
            if region.target().len() > LONGEST {
                return Ok(Reply::Refused(format!("a value may have {LONGEST} bytes")));
            }
            let mut value = vec![0; region.target().len()];
            region.target().get(0, &mut value).await?;

            let mut cache = cache.lock().unwrap();
            if let Some(&victim) = cache.keys().next().filter(|_| cache.len() >= CAPACITY) {
                cache.remove(&victim);
            }
            cache.insert(key, Arc::new(value));
            Ok(Reply::Stored)
        }
        Request::Fetch { key, into } => {
            let Some(value) = cache.lock().unwrap().get(&key).cloned() else {
                return Ok(Reply::Missing);
            };
            client.region::<u8>(into).await?.target().put(0, &*value).await?;
            Ok(Reply::Found { len: value.len() })
        }
    }
}
