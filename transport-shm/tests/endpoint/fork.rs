//! A child that is forked, and does not `exec`, shares all that its parent has mapped and opened.

#![allow(unsafe_code)]

use std::panic::{AssertUnwindSafe, catch_unwind};

use rustix::process::{Pid, WaitOptions, waitpid};

use crate::node::{DEADLINE, frame, pair, settle};

/// Gives a child its copy of `value`, and returns the parent's once the child has ended.
fn after_a_child<T>(value: T, child: impl FnOnce(T)) -> T {
    // SAFETY: The child takes no lock but the allocator's, which the C library keeps usable.
    let Some(pid) = Pid::from_raw(unsafe { libc::fork() }) else {
        let failed = catch_unwind(AssertUnwindSafe(|| child(value))).is_err();
        // SAFETY: It has no preconditions.
        unsafe { libc::_exit(failed.into()) }
    };
    let (_, status) = waitpid(Some(pid), WaitOptions::empty()).unwrap().unwrap();
    assert_eq!(status.exit_status(), Some(0));
    value
}

#[test]
fn a_child_that_drops_everything_leaves_its_parents_links_and_blocks_alone() {
    let (a, mut b) = pair();
    let (mut buffer, window) = (a.allocator.allocate(4).unwrap(), a.allocator.allocate(4).unwrap());
    buffer.bytes_mut().copy_from_slice(b"mine");
    let offsets = [&buffer, &window].map(|block| a.endpoint.expose(1, block).unwrap());

    let (mut a, buffer, _window) = after_a_child((a, buffer, window), drop);

    assert_eq!(buffer.bytes(), b"mine");
    b.endpoint.read_block(0, offsets[0], &mut [0; 4]).unwrap();
    b.endpoint.map(0, offsets[1], 4).unwrap();
    a.endpoint.arm();
    assert!(b.try_send(0, &frame(1, 64)) && a.is_readable(DEADLINE));
    settle([&mut a, &mut b]);
    assert_eq!((a.frames.len(), a.lost, b.lost), (1, vec![], vec![]));
}

/// The destructors of an endpoint's owner say goodbye, and wait for the answer.
#[test]
fn a_child_can_neither_send_nor_take_its_parents_frames_and_wake_ups() {
    let (mut a, mut b) = pair();
    a.endpoint.arm();
    assert!(b.try_send(0, &frame(1, 64)));

    let mut a = after_a_child(a, |mut a| {
        assert!(!a.try_send(1, &frame(2, 64)) && !a.endpoint.service() && !a.poll());
        a.endpoint.disarm();
        a.endpoint.disconnect(1);
    });

    assert!(a.is_readable(DEADLINE));
    settle([&mut a, &mut b]);
    assert_eq!((a.frames, b.frames, b.lost), (vec![frame(1, 64)], vec![], vec![]));
}

#[test]
fn a_childs_blocks_are_not_its_parents_next_ones() {
    let (a, _b) = pair();
    let a = after_a_child(a, |a| {
        let mut block = a.allocator.allocate(4).unwrap();
        block.bytes_mut().fill(1);
        std::mem::forget(block);
    });
    assert_eq!(a.allocator.allocate(4).unwrap().bytes(), [0; 4]);
}
