//! Checks of a closing or dying peer that hold for ranks and for connections alike.

use telpher::{Any, Error, Peer, Result};

use crate::assert_err;
use crate::fabric::{Fabric, spawn};
use crate::payload::{assert_same, pattern};

/// Completes many sends to `to` before `from` receives any, runs `close`, and checks that they all arrive.
///
/// `close` ends the sender's side, either explicitly or by dropping the sender's other handles.
pub async fn assert_delivers_before_closing(
    fabric: &Fabric,
    (to, from): (Peer, Peer),
    close: impl Future<Output = ()> + Send + 'static,
) {
    from.send(1, "never read").await.unwrap();
    let long = pattern(0, fabric.long());
    let expected = long.clone();
    let send = spawn(async move {
        for number in 0..1000 {
            to.send(0, &[number]).await.unwrap();
        }
        to.send_buffered(0, &long).await.unwrap();
        close.await;
    });
    fabric.settle().await;
    for number in 0..1000 {
        assert_eq!(from.recv_vec::<i32>(0).await.unwrap().0, [number]);
    }
    assert_same(&from.recv_vec::<u8>(0).await.unwrap().0, &expected);
    assert_err!(from.recv_vec::<u8>(Any).await, Error::PeerClosed { rank, .. } if rank == from.rank());
    send.await;
}

/// Runs every kind of send, receive and probe that waits for `peer`, and checks that owned buffers come back intact.
pub async fn waiting_operations(peer: &Peer, long: &[u8]) -> [Result<()>; 7] {
    let results = tokio::join!(
        peer.send(0, long),
        peer.send_sync(0, ""),
        async {
            let (result, back) = peer.send_owned(0, long.to_vec()).await;
            assert_same(&back, long);
            result
        },
        async { peer.recv(0, &mut [0u8]).await.map(drop) },
        async {
            let (result, back) = peer.recv_owned(0, vec![7u8; 3]).await;
            assert_eq!(back, [7; 3]);
            result.map(drop)
        },
        async { peer.probe(0).await.map(drop) },
        async { peer.claim(0).await.map(drop) },
    );
    results.into()
}
