//! Registered memory: its pieces in every operation, its grants, and lists of pages.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;
use telpher::{Buffer, Error, Peer};
use telpher_harness::fabric::{Fabric, drop_after, poll_counts, poll_once, post, wait_until};
use telpher_harness::payload::{SENTINEL, assert_same, assert_untouched, pattern};
use telpher_harness::{assert_err, conformance};
use tokio::{join, try_join};

use crate::{accepted, assert_works, remote};

conformance!(
    pages_of_a_window_are_moved_as_those_of_a_region_are;
    pairs:
    peer_sees_what_the_owner_writes_to_an_exposed_arena,
    scattered_pages_are_put_and_got_with_a_notification,
    bad_page_fails_its_list_before_anything_moves,
    revoked_grant_fails_a_list_and_gives_its_buffers_back,
    nothing_lands_in_a_piece_or_beside_it_after_a_revocation,
    get_that_races_a_revocation_never_completes_with_later_bytes,
    list_dropped_at_any_step_frees_its_memory_and_leaves_the_link_usable,
    every_kind_of_owned_buffer_is_sent_into_every_other,
    piece_is_sent_whole_or_not_at_all_if_either_future_is_dropped,
    slice_that_changes_after_its_send_is_dropped_never_arrives_changed,
    revoking_other_regions_disturbs_no_transfer,
    loop_that_keeps_dropping_an_owned_receive_ends,
    large_arena_is_made_outside_any_runtime,
    mapped_files_are_read_and_written_by_a_peer,
);

mod of_a_listener {
    use super::one_arena_serves_many_clients_and_outlives_its_listener;
    telpher_harness::service!(one_arena_serves_many_clients_and_outlives_its_listener);
}

/// Long enough to be registered for one transfer.
const PINNED: usize = (1 << 20) + 8;

async fn filled(peer: &Peer, bytes: &[u8]) -> Buffer<u8> {
    let mut buffer = peer.arena(bytes.len()).await.unwrap().1;
    buffer.copy_from_slice(bytes);
    buffer
}

/// Memory of the program's own, which says when it is dropped.
struct Tracked(Vec<u8>, Arc<AtomicBool>);

impl AsMut<[u8]> for Tracked {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

impl Drop for Tracked {
    fn drop(&mut self) {
        self.1.store(true, Ordering::SeqCst);
    }
}

async fn peer_sees_what_the_owner_writes_to_an_exposed_arena(fabric: &Fabric) {
    const LEN: usize = 50_000;
    let (a, b) = fabric.pair().await;
    for (arena, mut values) in [a.arena(LEN).await.unwrap(), a.register_mut(vec![0u32; LEN]).await]
    {
        let mut last = values.split_off(LEN - 1000);
        let region = a.expose(arena.slice(10..));
        let there = remote::<u32>(&b, &region).await;
        let (target, at) = (there.target(), arena.slice(10..).offset_of(&last).unwrap());
        assert_eq!((target.len(), at, there.is_writable()), (LEN - 10, LEN - 1010, false));
        for round in 1..4 {
            values.fill(round);
            last.fill(round + 100);
            let mut seen = vec![0; target.len()];
            target.get(0, &mut seen).await.unwrap();
            assert!(seen[..at] == values[10..] && seen[at..] == last[..]);
        }
        assert_err!(target.put(0, &[1]).await, Error::Region { .. });
        assert_err!(target.put_owned(0, vec![1u32]).await.0, Error::Region { .. });
        assert_eq!(region.revoke().await.len(), LEN - 10);
        assert_err!(target.get(0, &mut [0]).await, Error::Region { .. });
    }
}

async fn scattered_pages_are_put_and_got_with_a_notification(fabric: &Fabric) {
    let (a, b) = fabric.pair().await;
    for (page, count) in [(1, 700), (1000, 300), (70_000, 9), (300_000, 2)] {
        let (data, offsets) =
            (pattern(page, page * count), (0..count).map(|it| it * 11 % count * page));
        let mut around = filled(&a, &vec![SENTINEL; data.len() + 20]).await;
        let (before, mut inside) = (around.split_to(10), around);
        let after = inside.split_off(data.len());
        let region = a.expose_mut(inside);
        let there = remote::<u8>(&b, &region).await;

        let pages = offsets.clone().zip(filled(&b, &data).await.into_chunks(page));
        let (result, mut pages) = there.target().put_pages(pages, Some(1)).await;
        result.unwrap();
        region.notified(1).await.unwrap();
        pages.iter_mut().for_each(|page| page.fill(0));
        let (result, pages) = there.target().get_pages(offsets.clone().zip(pages), Some(2)).await;
        result.unwrap();
        region.notified(2).await.unwrap();
        assert_same(&pages.iter().flat_map(|page| page.iter().copied()).collect::<Vec<_>>(), &data);

        // Vectors work too, and so do no pages and empty ones.
        let vectors = [(page, vec![0u8; page]), (data.len(), vec![]), (0, vec![0; 1])];
        let (result, vectors) = there.target().get_pages(vectors, None).await;
        result.unwrap();
        there.target().get_pages::<Vec<u8>>([], None).await.0.unwrap();
        let inside = region.revoke().await;
        assert_eq!(vectors, [&inside[page..2 * page], &[], &inside[..1]]);
        offsets
            .zip(data.chunks(page))
            .for_each(|(at, page)| assert_same(&inside[at..][..page.len()], page));
        [before, after].iter().for_each(|guard| assert_untouched(guard));
    }
}

async fn pages_of_a_window_are_moved_as_those_of_a_region_are(fabric: &Fabric) {
    const PAGE: usize = 10_000;
    let [zero, one] = &fabric.ranks().await;
    let (near, far) = try_join!(zero.window::<u32>(0), one.window::<u32>(4 * PAGE)).unwrap();
    for mut memory in [zero.buffer::<u32>(3 * PAGE).unwrap(), zero.arena(3 * PAGE).await.unwrap().1]
    {
        memory.iter_mut().zip(1..).for_each(|(value, number)| *value = number);
        let (target, offsets) = (near.on(1).unwrap(), [3 * PAGE, 0, PAGE]);
        let pages = offsets.into_iter().zip(memory.into_chunks(PAGE));
        let (result, mut pages) = target.put_pages(pages, Some(5)).await;
        result.unwrap();
        far.notified(5).await.unwrap();
        let mut values = vec![0; 4 * PAGE];
        far.read(0, &mut values).unwrap();
        assert_eq!(offsets.map(|at| values[at] as usize), [1, PAGE + 1, 2 * PAGE + 1]);

        let (result, page) = target.get_owned(PAGE / 2, pages.remove(0)).await;
        result.unwrap();
        assert!(page[..] == values[PAGE / 2..][..PAGE]);
    }
    try_join!(near.fence(), far.fence()).unwrap();
}

async fn bad_page_fails_its_list_before_anything_moves(fabric: &Fabric) {
    let (a, b) = fabric.pair().await;
    let region = a.expose_mut(vec![0u32; 10]);
    let there = remote::<u32>(&b, &region).await;
    let (result, pages) =
        there.target().put_pages([(0, vec![1u32]), (9, vec![2, 2])], Some(0)).await;
    assert_err!(result, Error::OutOfBounds { at: 9, count: 2, .. });
    assert_eq!(pages, [&[1][..], &[2, 2]]);
    assert_err!(there.target().put_owned(0, vec![1f32]).await.0, Error::WindowType { .. });
    assert_works((&a, &b)).await;
    post(pin!(region.notified(0))).await;
    assert_eq!(region.revoke().await, [0; 10]);
}

async fn revoked_grant_fails_a_list_and_gives_its_buffers_back(fabric: &Fabric) {
    let (a, b) = fabric.pair().await;
    let (mut memory, mut page) = (filled(&a, &[1; 200_000]).await, filled(&b, &[2; 100_000]).await);
    let (kept, address) = (a.expose_mut(memory.split_to(100_000)), page.as_ptr());
    for _ in 0..3 {
        let region = a.expose_mut(memory);
        assert_works((&a, &b)).await;
        let stale = remote::<u8>(&b, &region).await;
        memory = region.revoke().await;
        let mut result;
        (result, page) = stale.target().put_owned(0, page).await;
        assert_err!(result, Error::Region { .. });
        (result, page) = stale.target().get_owned(0, page).await;
        assert_err!(result, Error::Region { .. });
        (result, page) = remote::<u8>(&b, &kept).await.target().get_owned(0, page).await;
        result.unwrap();
        assert_same(&page, &[1; 100_000]);
        page.fill(2);
    }
    assert_same(&memory, &[1; 100_000]);
    assert_eq!(page.as_ptr(), address);
}

async fn nothing_lands_in_a_piece_or_beside_it_after_a_revocation(fabric: &Fabric) {
    let (a, b) = fabric.pair().await;
    let len = fabric.long();
    let (mut piece, mut data) =
        (filled(&a, &vec![SENTINEL; len + 100]).await, filled(&b, &vec![1; len]).await);
    let neighbour = piece.split_off(len);
    for polls in poll_counts() {
        let region = a.expose_mut(piece);
        assert_works((&a, &b)).await;
        let there = remote::<u8>(&b, &region).await;
        let mut put = pin!(futures::future::maybe_done(there.target().put_owned(0, data)));
        for _ in 0..polls {
            _ = poll_once(put.as_mut()).await;
        }
        piece = region.revoke().await;
        let is_whole = piece.iter().all(|&byte| byte == 1);
        piece.fill(SENTINEL);
        put.as_mut().await;
        assert_works((&a, &b)).await;
        [&piece, &neighbour].iter().for_each(|memory| assert_untouched(memory));
        let result;
        (result, data) = put.take_output().unwrap();
        match result {
            Ok(()) => return assert!(is_whole && polls > 0),
            refused => assert_err!(refused, Error::Region { .. }),
        }
    }
}

async fn get_that_races_a_revocation_never_completes_with_later_bytes(fabric: &Fabric) {
    let (a, b) = fabric.pair().await;
    let data = pattern(3, fabric.long());
    let (mut memory, mut into) = (filled(&a, &data).await, filled(&b, &data).await);
    for polls in poll_counts() {
        memory.copy_from_slice(&data);
        into.fill(0);
        let region = a.expose(memory);
        assert_works((&a, &b)).await;
        let there = remote::<u8>(&b, &region).await;
        let mut get = pin!(futures::future::maybe_done(there.target().get_owned(0, into)));
        for _ in 0..polls {
            _ = poll_once(get.as_mut()).await;
        }
        memory = region.revoke().await;
        memory.fill(SENTINEL);
        get.as_mut().await;
        let result;
        (result, into) = get.take_output().unwrap();
        assert!(!into.windows(16).any(|bytes| bytes == [SENTINEL; 16]), "it saw later bytes");
        match result {
            Ok(()) => return assert_same(&into, &data),
            refused => assert_err!(refused, Error::Region { .. }),
        }
    }
}

async fn list_dropped_at_any_step_frees_its_memory_and_leaves_the_link_usable(fabric: &Fabric) {
    let (a, b) = fabric.pair().await;
    let (len, page) = (fabric.long(), 32 << 10);
    let region = a.expose_mut(vec![1u8; len]);
    let there = remote::<u8>(&b, &region).await;
    for is_put in [false, true] {
        for polls in poll_counts() {
            let is_freed = Arc::new(AtomicBool::new(false));
            let (_, memory) = b.register_mut(Tracked(vec![1; len], is_freed.clone())).await;
            let pages = (0..).step_by(page).zip(memory.into_chunks(page));
            let ended = match is_put {
                true => drop_after(polls, there.target().put_pages(pages, None)).await,
                false => drop_after(polls, there.target().get_pages(pages, None)).await,
            };
            let result = ended.map(|(result, _)| result.unwrap());
            assert_works((&a, &b)).await;
            wait_until("the memory is freed", || is_freed.load(Ordering::SeqCst)).await;
            if result.is_some() {
                break;
            }
        }
    }
    assert_same(&region.revoke().await, &vec![1; len]);
}

async fn every_kind_of_owned_buffer_is_sent_into_every_other(fabric: &Fabric) {
    /// Sends `data` three times, and returns it.
    async fn send<B: telpher::OwnedBuffer>((a, b): (&Peer, &Peer), data: B, expected: &[u8]) -> B {
        let vector = vec![SENTINEL; expected.len() + 5];
        let address = vector.as_ptr();
        let ((sent, data), (received, vector)) =
            join!(a.send_owned(0, data), b.recv_owned(0, vector));
        assert_eq!((sent.and(received).unwrap().len(), vector.as_ptr()), (expected.len(), address));
        assert_same(&vector[..expected.len()], expected);
        assert_untouched(&vector[expected.len()..]);

        let mut piece = filled(b, &vec![SENTINEL; expected.len() + 5]).await;
        let neighbour = piece.split_to(5);
        let ((sent, data), (received, piece)) =
            join!(a.send_owned(0, data), b.recv_owned(0, piece));
        sent.and(received).unwrap();
        assert_same(&piece, expected);
        assert_untouched(&neighbour);

        let ((sent, data), received) = join!(a.send_owned(0, data), b.recv_vec::<u8>(0));
        assert_same(&sent.and(received).unwrap().0, expected);
        data
    }

    let (a, b) = fabric.pair().await;
    for len in [0, 100, 70_000, PINNED] {
        let (data, pair) = (pattern(len, len), (&a, &b));
        let (vector, bytes) = (data.clone(), Bytes::from(data.clone()));
        let addresses = [vector.as_ptr(), bytes.as_ptr()];
        let (vector, bytes) = (send(pair, vector, &data).await, send(pair, bytes, &data).await);
        assert_eq!([vector.as_ptr(), bytes.as_ptr()], addresses);
        let piece = filled(&a, &[&[0; 3], &data[..]].concat()).await.split_off(3);
        send(pair, send(pair, piece, &data).await.freeze(), &data).await;
        send(pair, a.register(bytes).await.slice(len / 9..), &data[len / 9..]).await;
        send(pair, a.register_mut(vector).await.1, &data).await;
    }
}

async fn piece_is_sent_whole_or_not_at_all_if_either_future_is_dropped(fabric: &Fabric) {
    let (a, b) = fabric.pair().await;
    let data = pattern(4, PINNED);
    let shared = filled(&a, &data).await.freeze();
    for polls in poll_counts() {
        let receive = async {
            let dropped = drop_after(polls, b.recv_owned(0, vec![0u8; PINNED])).await;
            let is_done = dropped.is_some();
            let (result, values) = match dropped {
                Some(received) => received,
                None => b.recv_owned(0, vec![0u8; PINNED]).await,
            };
            result.unwrap();
            assert_same(&values, &data);
            is_done
        };
        let ((sent, _), was_received) = join!(a.send_owned(0, shared.clone()), receive);
        sent.unwrap();

        let send = async {
            let sent = drop_after(polls, a.send_owned(0, data.clone())).await;
            a.send(0, "next").await.unwrap();
            sent.map(|(result, _)| result.unwrap()).is_some()
        };
        let (was_sent, (result, values)) = join!(send, b.recv_owned(0, vec![0u8; PINNED]));
        match result.unwrap().len() {
            4 => assert!(!was_sent && values.starts_with(b"next")),
            _ => {
                assert_same(&values, &data);
                assert_eq!(b.recv_vec::<u8>(0).await.unwrap().0, b"next");
            }
        }
        if was_received && was_sent {
            return;
        }
    }
}

async fn loop_that_keeps_dropping_an_owned_receive_ends(fabric: &Fabric) {
    let (a, b) = fabric.pair().await;
    let data = pattern(6, PINNED);
    let receive = async {
        loop {
            // The first poll matches the message and asks for it.
            if let Some(received) = drop_after(1, b.recv_owned(0, vec![0u8; PINNED])).await {
                return received;
            }
            tokio::time::sleep(std::time::Duration::from_millis(1)).await;
        }
    };
    let ((sent, _), (received, values)) = join!(a.send_owned(0, data.clone()), receive);
    sent.and(received).unwrap();
    assert_same(&values, &data);
}

async fn large_arena_is_made_outside_any_runtime(fabric: &Fabric) {
    let (a, _b) = fabric.pair().await;
    let make = || {
        futures::executor::block_on(async {
            [a.arena::<u8>(PINNED).await.unwrap().1, a.register_mut(vec![0; PINNED]).await.1]
        })
    };
    let made = std::thread::scope(|scope| scope.spawn(make).join().unwrap());
    assert_eq!(made.map(|memory| memory.len()), [PINNED; 2]);
}

#[expect(unsafe_code, reason = "a file is mapped as a user would map it")]
async fn mapped_files_are_read_and_written_by_a_peer(fabric: &Fabric) {
    let (a, b) = fabric.pair().await;
    let (data, file) = (pattern(8, 256 << 10), tempfile::tempfile().unwrap());
    file.set_len(data.len() as u64).unwrap();
    // SAFETY: no other process has the file, and one mapping is used at a time.
    let mapping = unsafe { memmap2::MmapMut::map_mut(&file) }.unwrap();
    let region = a.expose_mut(a.register_mut(mapping).await.1);
    let there = remote::<u8>(&b, &region).await;
    let (result, mut page) = there.target().put_owned(0, filled(&b, &data).await).await;
    result.unwrap();
    drop(region.revoke().await);

    // SAFETY: as above.
    let mapping = unsafe { memmap2::Mmap::map(&file) }.unwrap();
    let region = a.expose(a.register::<u8>(mapping).await);
    page.fill(0);
    let (result, page) = remote::<u8>(&b, &region).await.target().get_owned(0, page).await;
    result.unwrap();
    assert_same(&page, &data);
}

async fn slice_that_changes_after_its_send_is_dropped_never_arrives_changed(fabric: &Fabric) {
    let (a, b) = fabric.pair().await;
    let data = pattern(7, fabric.long());
    let mut memory = filled(&a, &data).await;
    for polls in poll_counts() {
        let send = async {
            let sent = drop_after(polls, a.send(0, &memory[..])).await;
            memory.fill(SENTINEL);
            a.send(0, "next").await.unwrap();
            sent.map(Result::unwrap).is_some()
        };
        let (was_sent, first) = join!(send, b.recv_vec::<u8>(0));
        let first = first.unwrap().0;
        if was_sent || first != b"next" {
            assert_same(&first, &data);
            assert_eq!(b.recv_vec::<u8>(0).await.unwrap().0, b"next");
        }
        if was_sent {
            return;
        }
        memory.copy_from_slice(&data);
    }
}

/// On soft-RoCE each revocation restarts the queue pairs that the other transfers are on.
async fn revoking_other_regions_disturbs_no_transfer(fabric: &Fabric) {
    let (a, b) = fabric.pair().await;
    let data = pattern(5, fabric.long());
    let (shared, other) =
        (filled(&a, &data).await.freeze(), filled(&a, &[0; 100_000]).await.freeze());
    let region = a.expose_mut(data.clone());
    let there = remote::<u8>(&b, &region).await;
    let transfers = async {
        let mut into = filled(&b, &data).await;
        for _ in 0..3 {
            let mut borrowed = vec![0; data.len()];
            there.target().put(0, &data).await.unwrap();
            there.target().get(0, &mut borrowed).await.unwrap();
            assert_same(&borrowed, &data);
            into.fill(0);
            let result;
            (result, into) = there.target().get_owned(0, into).await;
            result.unwrap();
            assert_same(&into, &data);
            let ((sent, _), received) = join!(a.send_owned(0, shared.clone()), b.recv_vec::<u8>(0));
            assert_same(&sent.and(received).unwrap().0, &data);
        }
    };
    let churn = async {
        loop {
            drop(a.expose(other.clone()));
            tokio::time::sleep(std::time::Duration::from_millis(2)).await;
        }
    };
    tokio::select! {
        () = transfers => {}
        () = churn => {}
    }
}

async fn one_arena_serves_many_clients_and_outlives_its_listener(fabric: &Fabric) {
    const PAGE: usize = 20_000;
    let listener = fabric.listen(fabric.config()).await;
    let (arena, mut memory) = listener.arena::<u8>(4 * PAGE).await.unwrap();
    let data = pattern(6, 4 * PAGE);
    memory.copy_from_slice(&data);
    let mut clients = Vec::new();
    for index in 0..4 {
        let (client, server) = accepted(fabric, &listener).await;
        clients.push((client.expose(arena.slice(index * PAGE..)), server));
    }
    // One piece goes from connection to connection.
    let mut page = clients[0].1.arena::<u8>(PAGE).await.unwrap().1;
    for ((region, server), expected) in clients.into_iter().zip(data.chunks(PAGE)) {
        let result;
        (result, page) = remote::<u8>(&server, &region).await.target().get_owned(0, page).await;
        result.unwrap();
        assert_same(&page, expected);
    }
    listener.close().await.unwrap();
    drop(listener);
    assert_same(&memory, &data);
}

#[test]
fn pieces_split_and_join_as_slices_do() {
    telpher_harness::fabric::alone(async {
        let world = telpher::in_process(1).unwrap().remove(0);
        let (arena, mut all) = world.register_mut(Vec::from_iter(0..10u16)).await;
        let (first, last) = (all.split_to(3), all.split_off(4));
        assert_eq!([&first[..], &all, &last], [&[0, 1, 2][..], &[3, 4, 5, 6], &[7, 8, 9]]);
        assert_eq!([&first, &last].map(|it| arena.slice(1..).offset_of(it)), [None, Some(6)]);
        assert_eq!((arena.slice(..9).offset_of(&last), arena.offset_of(&[7])), (None, None));
        let first = all.unsplit(first).unwrap_err();
        all.unsplit(last).unwrap();
        assert_eq!(all.freeze().slice(2..=4).slice(1..)[..], [6, 7]);
        assert_eq!(
            first.into_chunks(2).map(|it| it.to_vec()).collect::<Vec<_>>(),
            [&[0, 1][..], &[2]]
        );

        let (_, mut nothing) = world.arena::<[u64; 0]>(5).await.unwrap();
        assert_eq!((nothing.split_off(2).len(), nothing.len()), (3, 2));
        assert_err!(world.arena::<u64>(usize::MAX / 4).await, Error::System { .. });
        assert_err!(world.arena::<u8>(1 << 50).await, Error::System { .. });
    });
}
