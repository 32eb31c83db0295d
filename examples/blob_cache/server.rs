//! The server: one task for each client, and a map that they share.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use telpher::{Error, Listener, Peer, Result};
use tokio::time::{sleep, timeout};

use crate::protocol::{MAX_VALUE_LEN, REPLY, REQUEST, REQUEST_TIMEOUT, Reply, Request};

/// The most values that the cache holds. When it is full, a store evicts an arbitrary value.
const CAPACITY: usize = 256;

/// How long a client may be idle before it is disconnected.
const IDLE_TIMEOUT: Duration = Duration::from_secs(600);

type Cache = Arc<Mutex<HashMap<u64, Arc<Vec<u8>>>>>;

/// Serves until the listener is closed.
pub async fn serve(listener: Listener) -> Result<()> {
    let cache = Cache::default();
    loop {
        let (client, cache) = (listener.accept().await?, cache.clone());
        tokio::spawn(async move {
            match serve_client(&client, &cache).await {
                Ok(()) => println!("server: disconnected client {}, which was slow", client.rank()),
                Err(Error::PeerClosed { .. } | Error::Closed) => {}
                Err(error) => println!("server: {error}"),
            }
        });
    }
}

/// Serves one client. Returns an error when the client disconnects, and `Ok` when it times out.
async fn serve_client(client: &Peer, cache: &Cache) -> Result<()> {
    loop {
        let (request, _) = tokio::select! {
            request = client.recv_value(REQUEST) => request?,
            () = sleep(IDLE_TIMEOUT) => return Ok(()),
        };
        // Dropping a get or put midway is safe, so a stuck client costs only this task.
        let reply = match timeout(REQUEST_TIMEOUT, answer(client, cache, request)).await {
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
            // The client chose the region's length, so check it before allocating.
            if region.target().len() > MAX_VALUE_LEN {
                return Ok(Reply::Refused(format!("a value may have {MAX_VALUE_LEN} bytes")));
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
