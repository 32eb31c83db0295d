//! A rank's child that does not `exec`, over any transport.

#![allow(unsafe_code)]

use std::panic::{AssertUnwindSafe, catch_unwind};

use rustix::process::{Pid, WaitOptions, waitpid};
use telpher::Communicator;

/// Runs `work` on a child's copy of `state`, waits for the child, and gives `state` back.
pub fn in_forked_child<T>(state: T, work: impl FnOnce(T)) -> T {
    // SAFETY: No other thread holds a lock that the child takes, but for the allocator's, which the
    // C library keeps usable.
    let Some(child) = Pid::from_raw(unsafe { libc::fork() }) else {
        let has_failed = catch_unwind(AssertUnwindSafe(|| work(state))).is_err();
        // SAFETY: It has no preconditions.
        unsafe { libc::_exit(has_failed.into()) }
    };
    let (_, status) = waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap();
    assert_eq!(status.exit_status(), Some(0), "{status:?}");
    state
}

/// Has each of two ranks fork a child that drops its handles, and then checks that the rank's own handles still work.
pub async fn outlive_a_child_that_drops_everything(world: Communicator) {
    const LEN: usize = 100_000;
    let (me, other) = (world.rank(), 1 - world.rank());
    let (window, mut buffer) = (world.window::<u8>(1).await.unwrap(), world.buffer(LEN).unwrap());
    window.write(0, &[me as u8 + 1]).unwrap();
    buffer.fill(me as u8 + 1);
    world.barrier().await.unwrap();

    let (window, buffer, world) = in_forked_child((window, buffer, world), drop);

    world.barrier().await.unwrap();
    let (peer, mut read) = (world.peer(other).unwrap(), [0_u8]);
    window.on(other).unwrap().get(0, &mut read).await.unwrap();
    let ((sent, _), received) = tokio::join!(peer.send_owned(0, buffer), peer.recv_vec::<u8>(0));
    let received = sent.and(received).unwrap().0;
    assert!(read == [other as u8 + 1] && received == vec![other as u8 + 1; LEN]);
    world.barrier().await.unwrap();
    world.close().await.unwrap();
}
