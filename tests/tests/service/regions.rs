//! Buffers that one peer may reach, between ranks and over connections.

use std::pin::pin;

use bytes::Bytes;
use telpher::datatype::{Datatype, Op};
use telpher::{Error, Peer, RegionHandle};
use telpher_harness::fabric::{Fabric, drop_after, poll_counts, poll_once, post, spawn};
use telpher_harness::payload::{Guarded, SENTINEL, assert_same, assert_untouched, pattern};
use telpher_harness::{assert_err, conformance};
use tokio::{join, try_join};

use crate::{accepted, assert_works, remote};

conformance!(
    pairs:
    region_takes_every_operation_of_a_window,
    read_only_region_refuses_writes_even_with_a_forged_handle,
    forged_handle_reaches_nothing_outside_its_region,
    revoked_region_fails_its_accesses_and_nothing_else,
    nothing_lands_after_a_region_is_revoked_in_mid_put,
    access_dropped_at_any_step_leaves_the_link_usable,
    revoking_frees_those_who_wait_for_a_lock,
);

mod of_a_listener {
    use super::handle_is_of_no_use_to_another_client;
    telpher_harness::service!(handle_is_of_no_use_to_another_client);
}

const FINGERPRINT: usize = 0;
const LEN: usize = 1;
const ID: usize = 2;
const FLAGS: usize = 3;

/// A handle with its words changed, as a peer could.
async fn forge(handle: RegionHandle, change: impl FnOnce(&mut [u64])) -> RegionHandle {
    let world = telpher::in_process(1).unwrap().remove(0);
    let itself = world.peer(0).unwrap();
    itself.send(0, &[handle]).await.unwrap();
    let bytes = itself.recv_vec::<u8>(0).await.unwrap().0;
    let mut words: Vec<_> = bytes.as_chunks().0.iter().map(|&w| u64::from_ne_bytes(w)).collect();
    change(&mut words);
    itself.send(0, &Vec::from_iter(words.into_iter().flat_map(u64::to_ne_bytes))).await.unwrap();
    itself.recv_vec(0).await.unwrap().0[0]
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: telpher::Result<T>) {
    assert_err!(result, Error::Region { .. });
}

async fn region_takes_every_operation_of_a_window(fabric: &Fabric) {
    let (a, b) = fabric.pair().await;
    for (owner, user) in [(&a, &b), (&b, &a)] {
        for len in fabric.lengths() {
            let region = owner.expose_mut(pattern(1, len + 3));
            let (there, mut into) = (remote::<u8>(user, &region).await, Guarded::new(len));
            there.target().get(3, into.inside()).await.unwrap();
            into.assert_holds(&pattern(1, len + 3)[3..]);
            there.target().put_notify(1, &pattern(2, len), 7).await.unwrap();
            assert_eq!(region.notified(7).await.unwrap().source(), owner.rank());
            assert_same(&region.revoke().await[1..=len], &pattern(2, len));
        }

        let region = owner.expose_mut(vec![10u64; 6]);
        assert_refused(user.region::<f64>(region.handle()).await);
        let (there, odd) = (remote::<u64>(user, &region).await, Datatype::of::<u64>());
        let (target, odd) = (there.target(), odd.vector(3, 1, 2).unwrap());
        target.put((1, &odd), &[1u64, 2, 3]).await.unwrap();
        target.accumulate(0, Op::Sum, &[5u64; 2]).await.unwrap();
        assert_eq!(target.fetch_add(2, 1).await.unwrap(), 10);
        assert_eq!(target.compare_and_swap(4, 10, 40).await.unwrap(), 10);
        let mut values = [0u64; 3];
        target.get((0, &odd), &mut values).await.unwrap();
        assert_eq!(values, [15, 11, 40]);
        assert_err!(target.put(6, &[0u64]).await, Error::OutOfBounds { .. });
        assert_eq!(region.revoke().await, [15, 6, 11, 2, 40, 3]);
    }
}

async fn read_only_region_refuses_writes_even_with_a_forged_handle(fabric: &Fabric) {
    let (a, b) = fabric.pair().await;
    let region = a.expose(Bytes::from_static(b"constant"));
    let forged = forge(region.handle(), |words| words[FLAGS] |= 2).await;
    for (handle, claims_to_be_writable) in [(region.handle(), false), (forged, true)] {
        let there = b.region::<u8>(handle).await.unwrap();
        assert_eq!(there.is_writable(), claims_to_be_writable);
        let (target, mut text) = (there.target(), [0u8; 8]);
        assert_refused(target.put(0, "variable").await);
        assert_refused(target.put((0, &Datatype::of::<u8>().vector(2, 1, 2).unwrap()), "xy").await);
        assert_refused(target.accumulate(0, Op::Sum, &[1u8]).await);
        assert_refused(target.swap(0, 1).await);
        assert_refused(target.compare_and_swap(0, b'c', 1).await);
        target.get(0, &mut text).await.unwrap();
        assert_eq!(&text, b"constant");
    }
    assert_eq!(region.revoke().await, "constant");
}

async fn forged_handle_reaches_nothing_outside_its_region(fabric: &Fabric) {
    let (a, b) = fabric.pair().await;
    let region = a.expose_mut(vec![SENTINEL; 64]);
    assert_refused(b.region::<u8>(RegionHandle::default()).await);
    assert_refused(a.region::<u8>(region.handle()).await);
    for (word, value) in [(FINGERPRINT, 12345), (LEN, u64::MAX), (ID, u64::MAX)] {
        assert_refused(b.region::<u8>(forge(region.handle(), |w| w[word] = value).await).await);
    }

    let longer = forge(region.handle(), |words| words[LEN] = 1 << 40).await;
    let another = forge(region.handle(), |words| words[ID] ^= 0x100).await;
    let accesses = [(longer, 60, 5), (longer, 1 << 39, 1), (longer, 64, 1 << 18), (another, 0, 1)];
    for (handle, at, len) in accesses {
        let (there, mut into) = (b.region::<u8>(handle).await.unwrap(), vec![7u8; len]);
        assert_refused(there.target().put(at, &into).await);
        assert_refused(there.target().get(at, &mut into).await);
        assert_eq!(into, vec![7; len]);
        assert_works((&a, &b)).await;
    }
    assert_untouched(&region.revoke().await);
}

async fn handle_is_of_no_use_to_another_client(fabric: &Fabric) {
    let listener = fabric.listen(fabric.config()).await;
    let (friend, thief) = (accepted(fabric, &listener).await, accepted(fabric, &listener).await);
    let (secret, own) = (friend.0.expose_mut(b"secret".to_vec()), thief.0.expose(vec![0u8]));
    assert_refused(thief.1.region::<u8>(secret.handle()).await);

    let mut fingerprint = 0;
    forge(own.handle(), |words| fingerprint = words[FINGERPRINT]).await;
    let stolen = forge(secret.handle(), |words| words[FINGERPRINT] = fingerprint).await;
    let (there, mut text) = (thief.1.region::<u8>(stolen).await.unwrap(), [0u8; 6]);
    assert_refused(there.target().get(0, &mut text).await);
    assert_refused(there.target().put(0, "stolen").await);
    assert_eq!(text, [0; 6]);
    // The other client's lock and notification have no effect.
    let _lock = there.target().lock().await;
    assert_refused(there.target().put_notify(0, "s", 0).await);
    post(pin!(secret.notified(0))).await;

    let there = remote::<u8>(&friend.1, &secret).await;
    let _lock = try_join!(there.target().lock(), there.target().get(0, &mut text)).unwrap();
    assert_eq!(&text, b"secret");
    assert_works((&thief.0, &thief.1)).await;
}

async fn revoked_region_fails_its_accesses_and_nothing_else(fabric: &Fabric) {
    let (a, b) = fabric.pair().await;
    let (revoked, dropped) = (a.expose_mut(vec![1u8; 8]), a.expose_mut(vec![1u8; 8]));
    let stale = [remote::<u8>(&b, &revoked).await, remote::<u8>(&b, &dropped).await];
    stale[0].target().put_notify(0, &[1u8], 0).await.unwrap();
    drop((revoked.revoke().await, dropped));
    let fresh = a.expose_mut(vec![2u8; 8]);
    let there = remote::<u8>(&b, &fresh).await;
    for stale in &stale {
        let (mut before, mut refused, mut after) = ([0u8], [0u8], [0u8]);
        let results = join!(
            there.target().get(0, &mut before),
            stale.target().get(0, &mut refused),
            stale.target().put(0, &[9u8]),
            there.target().get(0, &mut after),
        );
        results.0.and(results.3).unwrap();
        assert_refused(results.1);
        assert_refused(results.2);
        assert_refused(stale.target().lock().await);
        assert_eq!([before, refused, after], [[2], [0], [2]]);
    }
    assert_eq!(fresh.revoke().await, [2; 8]);
}

async fn nothing_lands_after_a_region_is_revoked_in_mid_put(fabric: &Fabric) {
    let (a, b) = fabric.pair().await;
    let data = vec![1u8; 2 * fabric.long()];
    for polls in poll_counts() {
        let region = a.expose_mut(vec![0u8; data.len()]);
        let there = remote::<u8>(&b, &region).await;
        let mut put = pin!(futures::future::maybe_done(there.target().put(0, &data)));
        for _ in 0..polls {
            _ = poll_once(put.as_mut()).await;
        }
        let mut buffer = region.revoke().await;
        let is_whole = buffer == data;
        buffer.fill(SENTINEL);
        put.as_mut().await;
        assert_works((&a, &b)).await;
        assert_untouched(&buffer);
        match put.take_output().unwrap() {
            Ok(()) => return assert!(is_whole && polls > 0),
            refused => assert_refused(refused),
        }
    }
}

async fn access_dropped_at_any_step_leaves_the_link_usable(fabric: &Fabric) {
    let (a, b) = fabric.pair().await;
    for len in [8, fabric.eager_limit() + 1, fabric.long()] {
        let region = a.expose_mut(vec![0u8; len]);
        let there = remote::<u8>(&b, &region).await;
        for polls in poll_counts() {
            let mut data = vec![1u8; len];
            let put = drop_after(polls, there.target().put(0, &data)).await;
            let got = drop_after(polls, there.target().get(0, &mut data)).await;
            data.fill(SENTINEL);
            there.target().get(len - 1, &mut [0u8]).await.unwrap();
            assert_untouched(&data);
            if let (Some(put), Some(got)) = (put, got) {
                put.and(got).unwrap();
                break;
            }
        }
        assert_same(&region.revoke().await, &vec![1; len]);
    }
}

async fn revoking_frees_those_who_wait_for_a_lock(fabric: &Fabric) {
    let (a, b) = fabric.pair().await;
    let region = a.expose_mut(vec![0u8]);
    let there = remote::<u8>(&b, &region).await;
    let lock = there.target().lock().await.unwrap();
    let (user, handle): (Peer, _) = (b.clone(), region.handle());
    let waiter = spawn(async move {
        let there = user.region::<u8>(handle).await?;
        let _lock = there.target().lock().await?;
        there.target().put(0, &[1u8]).await
    });
    fabric.settle().await;
    assert_eq!(region.revoke().await, [0]);
    assert_refused(waiter.await);
    drop(lock);
}
