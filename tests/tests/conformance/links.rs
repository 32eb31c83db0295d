//! Pairs that connect on first use, and what ranks learn of those that they have no link to.

use std::pin::pin;

use futures::future::{join_all, try_join_all};
use telpher::{Any, Communicator, Error};
use telpher_harness::fabric::{Fabric, poll_once, post, posted, spawn, wait_until};
use telpher_harness::payload::{assert_same, pattern};
use telpher_harness::{assert_err, one_sided};
use tokio::{join, try_join};

use crate::closing::kill;

one_sided!(
    pair_that_never_talks_has_no_link,
    simultaneous_connects_between_all_ranks_leave_one_link_for_each_pair,
    first_sends_keep_their_order_and_short_ones_need_no_receive,
    buffered_first_send_is_delivered_by_closing,
    first_use_of_a_rank_that_has_closed_says_so,
    first_use_of_a_dead_rank_says_so,
    receive_from_any_rank_hears_of_a_death_without_a_link,
    receive_from_any_rank_ends_once_all_have_closed_together,
    member_without_a_link_hears_that_a_collective_was_dropped,
    receives_from_any_rank_take_each_message_of_two_senders_once,
);

/// The ranks that `world` has a link to, itself aside.
fn linked(world: &Communicator) -> Vec<usize> {
    let is_linked = |&rank: &usize| world.peer(rank).unwrap().transport().is_some();
    (0..world.size()).filter(|&rank| rank != world.rank()).filter(is_linked).collect()
}

async fn pair_that_never_talks_has_no_link(fabric: &Fabric) {
    let ranks: [_; 6] = fabric.ranks().await;
    assert_eq!(ranks.each_ref().map(linked), [[1, 5], [0, 2], [1, 3], [2, 4], [3, 5], [0, 4]]);

    ranks[0].peer(3).unwrap().send(0, "first").await.unwrap();
    assert_eq!(ranks[3].recv_vec::<u8>(Any).await.unwrap().0, b"first");
    // A probe is a use too, since it must fail if its peer dies.
    assert!(ranks[5].peer(2).unwrap().try_probe(0).unwrap().is_none());
    let is_made = || (linked(&ranks[2]).len(), linked(&ranks[5]).len()) == (3, 3);
    wait_until("both have the link", is_made).await;
    assert_eq!([0, 1, 3, 4].map(|rank| linked(&ranks[rank]).len()), [3, 2, 3, 2]);
}

async fn simultaneous_connects_between_all_ranks_leave_one_link_for_each_pair(fabric: &Fabric) {
    let ranks: [_; 6] = fabric.ranks().await;
    let greet_all = |world: Communicator| async move {
        let greet = async |rank: usize| {
            let (peer, mut heard) = (world.peer(rank)?, [0]);
            peer.sendrecv(0, &[world.rank()], 0, &mut heard).await?;
            assert_eq!(heard, [rank]);
            Ok::<_, Error>(peer.transport().unwrap())
        };
        try_join_all((0..world.size()).map(greet)).await.unwrap()
    };
    let kinds = join_all(ranks.clone().map(greet_all).map(spawn)).await;
    assert!((0..6).all(|a| (0..6).all(|b| kinds[a][b] == kinds[b][a])), "{kinds:?}");
}

async fn first_sends_keep_their_order_and_short_ones_need_no_receive(fabric: &Fabric) {
    let ranks: [_; 4] = fabric.ranks_with(fabric.roomy_config()).await;
    let longest_short = pattern(0, fabric.eager_limit().min(256));
    ranks[3].peer(1).unwrap().send(0, &longest_short).await.unwrap();
    assert_same(&ranks[1].recv_vec::<u8>(0).await.unwrap().0, &longest_short);

    let (to, messages) = (ranks[0].peer(2).unwrap(), fabric.lengths().into_iter().enumerate());
    let messages: Vec<_> = messages.map(|(number, len)| pattern(number, len)).collect();
    let receive = async {
        for message in &messages {
            assert_same(&ranks[2].recv_vec::<u8>(Any).await?.0, message);
        }
        Ok(())
    };
    try_join!(try_join_all(messages.iter().map(|message| to.send(0, message))), receive).unwrap();
}

async fn buffered_first_send_is_delivered_by_closing(fabric: &Fabric) {
    let ranks: [_; 4] = fabric.unaudited().await;
    let (to, long) = (ranks[0].peer(2).unwrap(), pattern(0, 100_000));
    to.send_buffered(0, "short").await.unwrap();
    to.send_buffered(0, &long).await.unwrap();
    let receive = async {
        assert_eq!(ranks[2].recv_vec::<u8>(Any).await?.0, b"short");
        assert_same(&ranks[2].recv_vec::<u8>(Any).await?.0, &long);
        Ok(())
    };
    try_join!(ranks[0].close(), receive).unwrap();
}

/// The errors of a send, a receive and a route query, each the first use of rank `gone` by another rank.
async fn first_uses(ranks: [&Communicator; 3], gone: usize) -> [Error; 3] {
    let [a, b, c] = ranks.map(|world| world.peer(gone).unwrap());
    let results = join!(a.send(0, ""), b.recv_vec::<u8>(0), c.route());
    [results.0.unwrap_err(), results.1.unwrap_err(), results.2.unwrap_err()]
}

async fn first_use_of_a_rank_that_has_closed_says_so(fabric: &Fabric) {
    let ranks: [_; 6] = fabric.unaudited().await;
    ranks[5].close().await.unwrap();
    let errors = first_uses([&ranks[1], &ranks[2], &ranks[3]], 5).await;
    assert!(errors.iter().all(|e| matches!(e, Error::PeerClosed { rank: 5, .. })), "{errors:?}");
}

async fn first_use_of_a_dead_rank_says_so(fabric: &Fabric) {
    let mut ranks = fabric.connect(6, fabric.config()).await;
    kill(ranks.pop());
    let errors = first_uses([&ranks[1], &ranks[2], &ranks[3]], 5).await;
    assert!(errors.iter().all(|e| matches!(e, Error::PeerLost { rank: 5, .. })), "{errors:?}");
}

async fn receive_from_any_rank_hears_of_a_death_without_a_link(fabric: &Fabric) {
    let mut ranks = fabric.connect(7, fabric.config()).await;
    // The victim's neighbours close first, so the gossip ring must have been repaired for any rank to see it die.
    try_join!(ranks[2].close(), ranks[4].close()).unwrap();
    wait_until("rank 1 links to rank 3", || ranks[1].peer(3).unwrap().transport().is_some()).await;
    let victim = ranks.remove(3);

    let waiting = posted(ranks[0].recv_vec::<u8>(Any)).await;
    kill(victim);
    assert_err!(waiting.await, Error::PeerLost { rank: 3, .. });
    assert!(!linked(&ranks[0]).contains(&3));
    fabric.settle().await;
    assert!(poll_once(pin!(ranks[0].recv_vec::<u8>(Any))).await.is_pending(), "reported twice");
}

async fn receive_from_any_rank_ends_once_all_have_closed_together(fabric: &Fabric) {
    let ranks: [_; 7] = fabric.unaudited().await;
    let closing = try_join_all(ranks[1..].iter().map(Communicator::close));
    let (closed, received) = join!(closing, ranks[0].recv_vec::<u8>(Any));
    closed.unwrap();
    assert_err!(received, Error::NoPeers);
    assert!(ranks[1..].iter().all(|world| linked(world).len() <= 3), "closing has made links");
}

async fn member_without_a_link_hears_that_a_collective_was_dropped(fabric: &Fabric) {
    let ranks: [_; 4] = fabric.unaudited().await;
    post(pin!(ranks[0].barrier())).await;
    fabric.settle().await;
    assert_eq!(linked(&ranks[0]), [1, 3], "the abort has made links");
    // Rank 2 waits only for rank 0, and no other rank has entered the collective to pass the abort on.
    let result = ranks[2].broadcast(0, &mut [0u8]).await;
    assert_err!(result, Error::CollectiveAbandoned { rank: 0, .. });
}

/// On the mixed fabrics one sender is on each transport.
async fn receives_from_any_rank_take_each_message_of_two_senders_once(fabric: &Fabric) {
    let [world, near, far] = fabric.ranks().await;
    let each = fabric.times(10_000);
    let mut heard = vec![[0; 2]; 2 * each];
    let mut receives = world.requests();
    for into in &mut heard {
        receives.recv_any(0, into);
    }
    let sends = [near, far].map(|sender| {
        spawn(async move {
            for number in 0..each {
                sender.peer(0).unwrap().send(0, &[sender.rank(), number]).await.unwrap();
            }
        })
    });
    let mut sources = vec![0; 2 * each];
    while let Some(completion) = futures::StreamExt::next(&mut receives).await {
        sources[completion.index] = completion.result.unwrap().source();
    }
    drop(receives);
    join_all(sends).await;
    let mut next = [0; 3];
    for (source, message) in sources.into_iter().zip(heard) {
        assert_eq!(message, [source, next[source]]);
        next[source] += 1;
    }
    assert_eq!(next, [0, each, each]);
}
