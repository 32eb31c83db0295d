//! Processes that a rank starts.

use std::process::Command;

use telpher::Error;
use telpher::blocking::Wait;
use telpher_harness::assert_err;
use telpher_harness::fork::{in_forked_child, outlive_a_child_that_drops_everything};

use crate::job::{run, try_join};

#[test]
fn forked_child_that_drops_everything_harms_nothing() {
    run(&[], 2, 0, async |_| {
        outlive_a_child_that_drops_everything(try_join().await.unwrap()).await
    });
}

#[test]
fn forked_child_is_refused_a_blocking_wait() {
    run(&[], 2, 0, async |rank| {
        let world = try_join().await.unwrap();
        let fork = || {
            in_forked_child(&world, |world| {
                let peer = world.peer(1 - rank).unwrap();
                assert_err!(peer.send(0, "short").wait(), Error::CannotBlock { .. });
                assert_err!(peer.recv(1, &mut [0u8]).wait(), Error::CannotBlock { .. });
                assert_err!(world.barrier().wait(), Error::CannotBlock { .. });
            })
        };
        std::thread::scope(|scope| scope.spawn(fork).join().unwrap()).close().await.unwrap();
    });
}

#[test]
fn children_started_during_a_transfer_hold_no_descriptor_of_ours() {
    const LEN: usize = 64 << 20;
    let descriptors_of_a_child = || {
        // With a new PATH, the standard library has to use a real `fork`.
        let child = Command::new("ls").arg("/proc/self/fd").env("PATH", "/bin").output().unwrap();
        assert!(child.status.success());
        String::from_utf8(child.stdout).unwrap()
    };
    run(&[], 2, 0, async |rank| {
        let inherited = descriptors_of_a_child();
        let world = try_join().await.unwrap();
        let (peer, _window) = (world.peer(1 - rank).unwrap(), world.window::<u8>(1).await.unwrap());
        let (data, mut into) = (vec![rank as u8 + 1; LEN], vec![0_u8; LEN]);
        let children = async {
            for _ in 0..50 {
                tokio::task::yield_now().await;
                assert_eq!(descriptors_of_a_child(), inherited);
            }
        };
        tokio::join!(peer.sendrecv(0, &data, 0, &mut into), children).0.unwrap();
        assert!(into == vec![2 - rank as u8; LEN]);
        world.close().await.unwrap();
    });
}
