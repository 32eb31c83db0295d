//! Ranks as tasks, in the settings that users' tests and simulations have.

use std::time::Duration;

use futures::future::try_join_all;
use telpher::datatype::Op;
use telpher::{Any, Buffer, Claim, Communicator, Error, Peer, Requests, Stencil, Window};
use telpher_harness::assert_err;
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
    let transfer = async { tokio::try_join!(send, b.recv_vec::<u8>(Any)) };
    timeout(2 * hour, transfer).await.unwrap().unwrap();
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
    let tasks = telpher::in_process(200).unwrap().into_iter().map(|world| async move {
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
    });
    let tokens = timeout(Duration::from_secs(60), try_join_all(tasks.map(tokio::spawn)))
        .await
        .unwrap()
        .unwrap();
    assert_eq!(*tokens[0].as_ref().unwrap(), (0..200).sum());
}

#[tokio::test]
async fn member_without_a_link_hears_of_a_communicator_dropped_long_ago() {
    let ranks = telpher::in_process(8).unwrap();
    let pair = async || {
        let color = |world: &Communicator| usize::from([2, 5].contains(&world.rank()));
        let splits = ranks.iter().map(|world| world.split(color(world), 0));
        let mut all = try_join_all(splits).await.unwrap();
        (all.swap_remove(5), all.swap_remove(2))
    };
    let kept = pair().await;
    let dropped = [pair().await.0, pair().await.0, pair().await.0, pair().await.0];
    for _ in 0..300 {
        try_join_all(ranks.iter().map(Communicator::dup)).await.unwrap();
    }
    assert!(ranks[5].peer(2).unwrap().transport().is_none(), "the two have a link");

    // The first broadcast receives while the link is being made. The others are a receive, a short send and a long send
    // on the finished link.
    for (world, (root, len)) in dropped.iter().zip([(0, 1), (0, 1), (1, 1), (1, 1 << 20)]) {
        let result =
            timeout(Duration::from_secs(60), world.broadcast(root, &mut vec![0u8; len])).await;
        let result = result.expect("nothing ended the wait");
        assert_err!(result, Error::CollectiveAbandoned { rank: 2, .. });
    }
    tokio::try_join!(kept.0.barrier(), kept.1.barrier()).unwrap();
}

#[test]
fn no_ranks_or_no_runtime_is_an_error() {
    assert_err!(telpher::in_process(2), Error::Startup { .. });
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    let _inside = runtime.enter();
    for ranks in [0, usize::MAX] {
        assert_err!(telpher::in_process(ranks), Error::Startup { .. });
    }
}

/// The handles' auto traits, checked at compile time.
const _: () = {
    const fn handle<T: Clone + Send + Sync + 'static>() {}
    const fn movable<T: Send + Sync>() {}
    handle::<(Communicator, Peer, Window<f64>, Error)>();
    movable::<(Claim, Buffer<f64>, Requests<'_>)>();
};

/// A future behind a trait object has only the auto traits that the object names.
#[tokio::test]
async fn futures_can_be_shared_between_threads() {
    fn shareable<F: Future + Send + Sync>(future: F) -> F {
        future
    }
    let world = telpher::in_process(1).unwrap().remove(0);
    let (me, mut sum) = (world.peer(0).unwrap(), [0]);
    shareable(me.send_buffered(0, &[7u8])).await.unwrap();
    assert_eq!(shareable(me.recv_vec::<u8>(0)).await.unwrap().0, [7]);
    shareable(world.allreduce(Op::Sum, &[3], &mut sum)).await.unwrap();
    let grid = shareable(world.grid([1], [true])).await.unwrap();
    shareable(grid.ghost_plan::<u8>([1], 1, Stencil::Star)).await.unwrap();
    let window = shareable(world.window::<i32>(1)).await.unwrap();
    shareable(window.on(0).unwrap().put(0, &sum)).await.unwrap();
    assert_eq!(shareable(window.on(0).unwrap().load(0)).await.unwrap(), 3);
    shareable(world.barrier()).await.unwrap();
    shareable(world.close()).await.unwrap();
}

#[tokio::test]
async fn hang_report_names_the_communicator_and_the_root() {
    let ranks = telpher::in_process(3).unwrap();
    let (_, first, last) =
        tokio::try_join!(ranks[0].split(0, 0), ranks[1].split(1, 0), ranks[2].split(1, 0)).unwrap();
    let mut values = [0];
    let _waiting = telpher_harness::fabric::posted(first.broadcast(1, &mut values)).await;
    let _agreeing = telpher_harness::fabric::posted(last.agree(true)).await;
    let reports = [first.hang_report(), last.hang_report()];
    let names =
        reports.each_ref().map(|it| it.split_once(" on ").unwrap().1.lines().next().unwrap());
    assert!(
        reports[0].contains("a message from rank 2 in `broadcast` with root 1 on "),
        "{reports:?}"
    );
    assert!(reports[1].contains("rank 1 in `agree` on "), "{reports:?}");
    assert!(
        names[0].ends_with("(from `split`, of world ranks 1-2)") && names[0] == names[1],
        "{reports:?}"
    );
}

#[tokio::test]
async fn recv_vec_makes_each_skipped_field_by_its_default_even_if_it_has_no_size() {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
    use telpher::datatype::Element;

    static TOKENS: AtomicUsize = AtomicUsize::new(0);
    struct Token;
    impl Default for Token {
        fn default() -> Self {
            TOKENS.fetch_add(1, Relaxed);
            Self
        }
    }
    #[derive(Element)]
    struct Inner(#[telpher(skip)] Token);
    #[derive(Element)]
    struct Outer(u32, [Inner; 2]);

    let me = telpher::in_process(1).unwrap()[0].clone();
    me.peer(0).unwrap().send(0, &[1u32, 2, 3]).await.unwrap();
    let (values, _) = me.recv_vec::<Outer>(0).await.unwrap();
    assert_eq!((values[2].0, TOKENS.load(Relaxed)), (3, 6));
}
