//! Ranks as tasks, in the settings that users' tests and simulations have.

use std::time::Duration;

use futures::future::try_join_all;
use telpher::{Any, Buffer, Claim, Communicator, Error, Peer, Requests, Window};
use tokio::time::{Instant, sleep, timeout};

#[tokio::test(start_paused = true)]
async fn paused_time_advances_only_by_the_programs_own_sleeps() {
    let ranks = telpher::in_process(2).unwrap();
    let (a, b) = (ranks[0].peer(1).unwrap(), ranks[1].peer(0).unwrap());
    let (start, hour) = (Instant::now(), Duration::from_secs(3600));
    timeout(hour, b.recv_vec::<u8>(Any)).await.unwrap_err();

    let send = async {
        sleep(hour).await;
        a.send(0, &vec![0u8; 8 << 20]).await
    };
    timeout(2 * hour, async { tokio::try_join!(send, b.recv_vec::<u8>(Any)) })
        .await
        .unwrap()
        .unwrap();
    assert_eq!(start.elapsed(), 2 * hour);
}

#[test]
fn ranks_need_neither_timers_nor_io() {
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    runtime.block_on(async {
        let ranks = telpher::in_process(2).unwrap();
        try_join_all(ranks.iter().map(Communicator::barrier)).await.unwrap();
        drop(ranks);
        tokio::task::yield_now().await;
    });
}

#[tokio::test(flavor = "multi_thread")]
async fn token_goes_round_two_hundred_ranks() {
    let tasks = telpher::in_process(200).unwrap().into_iter().map(|world| {
        tokio::spawn(async move {
            let (rank, size, mut token) = (world.rank(), world.size(), [0]);
            if rank > 0 {
                world.recv(0, &mut token).await?;
            }
            world.peer((rank + 1) % size)?.send(0, &[token[0] + rank]).await?;
            if rank == 0 {
                world.recv(0, &mut token).await?;
            }
            world.barrier().await?;
            world.close().await.map(|()| token[0])
        })
    });
    let tokens = timeout(Duration::from_secs(60), try_join_all(tasks)).await.unwrap().unwrap();
    assert_eq!(*tokens[0].as_ref().unwrap(), (0..200).sum());
}

#[test]
fn no_ranks_or_no_runtime_is_an_error() {
    assert!(matches!(telpher::in_process(2), Err(Error::Startup { .. })));
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    let _inside = runtime.enter();
    for ranks in [0, usize::MAX] {
        assert!(matches!(telpher::in_process(ranks), Err(Error::Startup { .. })));
    }
}

/// It is checked by being compiled.
const _: () = {
    const fn handle<T: Clone + Send + Sync + 'static>() {}
    const fn movable<T: Send + Sync>() {}
    handle::<(Communicator, Peer, Window<f64>, Error)>();
    movable::<(Claim, Buffer<f64>, Requests<'_>)>();
};
