//! The locked-memory limit, memory that is freed and allocated again, and child processes.

use std::process::Command;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use telpher::{Error, TransportKind};
use telpher_harness::fork::outlive_a_child_that_drops_everything;
use telpher_harness::payload::{assert_same, pattern};
use telpher_harness::process::pinned;

use crate::{job, join, limit_locked_memory, over_rdma};

#[test]
fn rank_that_may_lock_no_memory_fails_every_rank_with_the_limit_and_the_need() {
    job(2, None, async |rank| {
        if rank == 1 {
            limit_locked_memory(0);
        }
        let error = over_rdma().init().await.unwrap_err();
        let cause = "cannot register 12 KiB for RDMA: the locked-memory limit is 0 bytes";
        assert!(matches!(error, Error::Transport { .. }), "{error}");
        assert!(error.to_string().contains(cause), "{error}");
    });
}

#[test]
fn job_on_one_machine_needs_no_locked_memory_and_loads_no_library() {
    job(2, None, async |rank| {
        limit_locked_memory(0);
        let world = telpher::init().await.unwrap();
        assert_eq!(world.peer(1 - rank).unwrap().transport(), Some(TransportKind::Shm));
        assert!(!std::fs::read_to_string("/proc/self/maps").unwrap().contains("libibverbs"));
        world.close().await.unwrap();
    });
}

#[test]
fn soft_limit_is_raised_to_the_hard_one() {
    job(2, None, async |_| {
        setrlimit(Resource::Memlock, Rlimit { current: Some(0), maximum: Some(4 << 20) }).unwrap();
        let world = join(over_rdma()).await;
        assert_eq!(getrlimit(Resource::Memlock).current, Some(4 << 20));
        world.close().await.unwrap();
    });
}

#[test]
fn message_and_window_far_above_the_limit_work() {
    const LEN: usize = 64 << 20;
    job(2, None, async |rank| {
        limit_locked_memory([8 << 20, 64 << 10][rank]);
        let world = join(over_rdma()).await;
        let (peer, data) = (world.peer(1 - rank).unwrap(), pattern(0, LEN));
        match rank {
            0 => peer.send(0, &data).await.unwrap(),
            _ => assert_same(&peer.recv_vec::<u8>(0).await.unwrap().0, &data),
        }

        let window = world.window::<u8>(LEN).await.unwrap();
        let (tail, mut read) = (pattern(rank, 100_000), vec![0; 100_000]);
        let (target, at) = (window.on(1 - rank).unwrap(), LEN - tail.len());
        target.put(at, &tail).await.unwrap();
        target.get(at, &mut read).await.unwrap();
        assert_same(&read, &tail);
        world.barrier().await.unwrap();
        world.close().await.unwrap();
    });
}

/// Together the buffers are several times the limit, so this also shows that they are unpinned.
#[test]
fn memory_that_is_freed_and_allocated_again_carries_fresh_data() {
    const LEN: usize = 256 << 10;
    job(2, None, async |rank| {
        let world = join(over_rdma()).await;
        let (peer, before) = (world.peer(1 - rank).unwrap(), pinned());
        for round in 0..100 {
            let (data, mut buffer) = (pattern(round, LEN), world.buffer::<u8>(LEN).unwrap());
            assert!((before + LEN..=before + 2 * LEN).contains(&pinned()));
            if rank == 0 {
                buffer.copy_from_slice(&data);
                peer.send_owned(0, buffer).await.0.unwrap();
                peer.send_owned(1, data).await.0.unwrap();
            } else {
                let (received, buffer) = peer.recv_owned(0, buffer).await;
                assert_same(&buffer[..received.unwrap().len()], &data);
                assert_same(&peer.recv_vec::<u8>(1).await.unwrap().0, &data);
            }
        }
        world.close().await.unwrap();
    });
}

#[test]
fn children_started_during_a_transfer_inherit_nothing_and_harm_nothing() {
    const LEN: usize = 640 << 10;
    job(2, None, async |rank| {
        let world = join(over_rdma()).await;
        let (peer, mut buffer) = (world.peer(1 - rank).unwrap(), world.buffer::<u8>(LEN).unwrap());
        for round in 0..20 {
            let data = pattern(round, LEN);
            let transfer = async {
                if rank == 0 {
                    buffer.copy_from_slice(&data);
                    peer.send_owned(0, buffer).await
                } else {
                    let (result, buffer) = peer.recv_owned(0, buffer).await;
                    (result.map(drop), buffer)
                }
            };
            // With a new PATH, the standard library has to use a real `fork`.
            let child = async {
                Command::new("ls").args(["-l", "/proc/self/fd"]).env("PATH", "/bin").output()
            };
            let ((result, returned), child) = tokio::join!(transfer, child);
            result.unwrap();
            buffer = returned;
            assert_same(&buffer, &data);
            let child = child.unwrap();
            let listing = String::from_utf8(child.stdout).unwrap();
            assert!(child.status.success() && listing.contains("pipe:"), "{listing}");
            let ours = ["infiniband", "anon_inode", "memfd"];
            assert!(!ours.iter().any(|name| listing.contains(name)), "{listing}");
        }
        world.close().await.unwrap();
    });
}

#[test]
fn forked_child_that_drops_everything_harms_nothing() {
    job(2, None, async |_| outlive_a_child_that_drops_everything(join(over_rdma()).await).await);
}
