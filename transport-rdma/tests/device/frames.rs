//! Frames, and what they cost.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::ops::ControlFlow;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use telpher_rdma::{Config, Event, Hooks, Rules};

use crate::harness::{Node, Seen, alone, config, drive, mesh, next, pattern};
use crate::pair;

struct Counting;

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn frames_of_every_size_arrive_whole_and_in_order() {
    let _alone = alone();
    let nodes = &mut pair();
    let most = nodes[0].endpoint.max_body(1);
    let sizes: Vec<_> =
        (0..70).chain([4063, 4064, 4065, most - 33, 0, 1, most - 1, most, 0]).collect();
    let frame = |index: usize| ([index as u64, !0, 7], pattern(index as u64, sizes[index]));
    let mut sent = 0;
    drive(nodes, |nodes| {
        while sent < sizes.len() && nodes[0].send(1, frame(sent).0, &frame(sent).1) {
            sent += 1;
        }
        sent == sizes.len()
    });
    for (header, body) in (0..sizes.len()).map(frame) {
        assert_eq!(next(nodes, 1), Seen::Frame(header, body));
    }
}

#[test]
fn small_message_costs_one_inline_request_and_no_allocation_or_registration() {
    const ROUNDS: usize = 640;
    let _alone = alone();
    let nodes = &mut pair();
    let started = Instant::now();
    let one_way = |nodes: &mut [Node], from: usize| {
        assert!(nodes[from].send(1 - from as u32, [0; 3], &[7; 8]));
        nodes[from].endpoint.submit();
        let mut arrived = false;
        while !arrived {
            assert!(started.elapsed() < Duration::from_secs(60));
            nodes[1 - from].endpoint.poll(|_, event| {
                arrived |= event == Event::Frame([0; 3], &[7; 8]);
                ControlFlow::Continue(())
            });
        }
    };
    (0..2).for_each(|from| one_way(nodes, from));

    let (before, allocations) = (nodes[0].hooks.counts(), ALLOCATIONS.get());
    (0..2 * ROUNDS).for_each(|step| one_way(nodes, step % 2));
    assert_eq!(ALLOCATIONS.get(), allocations);
    let after = nodes[0].hooks.counts();
    assert_eq!(after.requests - before.requests, ROUNDS);
    assert_eq!(after.inline - before.inline, ROUNDS);
    assert_eq!(after.signaled - before.signaled, ROUNDS / 64);
    assert_eq!(after.steps, before.steps);
}

#[test]
fn frames_sent_before_one_submit_share_a_request() {
    let _alone = alone();
    let nodes = &mut pair();
    let before = nodes[0].hooks.counts();
    (0..200).for_each(|number| assert!(nodes[0].send(1, [number; 3], &[1; 8])));
    nodes[0].endpoint.submit();
    assert_eq!(nodes[0].hooks.counts().requests - before.requests, 1);
    (0..200).for_each(|number| assert_eq!(next(nodes, 1), Seen::Frame([number; 3], vec![1; 8])));
}

#[test]
fn inline_limit_of_the_device_is_found_and_kept_to() {
    const PREFIX: usize = 32;
    let _alone = alone();
    for inline in [0, 101, 400] {
        let hooks = Hooks::new(Rules { inline, ..Rules::default() });
        let nodes = &mut mesh([Config { hooks, ..config(0, 2) }, config(1, 2)]);
        let before = nodes[0].hooks.counts().inline;
        // Each message takes the slot that the last one has just left, if that went inline.
        let sizes = PREFIX..=(inline + 1).max(PREFIX + 1);
        for total in sizes.clone() {
            drive(nodes, |nodes| nodes[0].send(1, [0; 3], &pattern(total as u64, total - PREFIX)));
        }
        for total in sizes {
            assert_eq!(next(nodes, 1), Seen::Frame([0; 3], pattern(total as u64, total - PREFIX)));
        }
        let longest_inline = PREFIX + nodes[0].hooks.counts().inline - before - 1;
        match inline {
            0 => assert_eq!(nodes[0].hooks.counts().inline, 0),
            101 => assert!((96..=101).contains(&longest_inline), "{longest_inline}"),
            _ => assert!((220..=400).contains(&longest_inline), "{longest_inline}"),
        }
    }
}

#[test]
fn frame_wakes_a_sleeper() {
    let _alone = alone();
    let started = Instant::now();
    let sides = pair().into_iter().zip([1, 0]).map(|(node, peer)| {
        std::thread::spawn(move || {
            let nodes = &mut [node];
            for round in 0..500 {
                assert!(started.elapsed() < Duration::from_secs(60), "wake-ups are lost");
                drive(nodes, |nodes| nodes[0].send(peer, [round; 3], &[]));
                assert_eq!(next(nodes, 0), Seen::Frame([round; 3], vec![]));
            }
            drive(nodes, |nodes| nodes[0].endpoint.is_drained(peer));
        })
    });
    sides.collect::<Vec<_>>().into_iter().for_each(|side| side.join().unwrap());
}

#[test]
fn panic_while_filling_a_frame_costs_no_slot_or_credit() {
    let _alone = alone();
    let nodes = &mut mesh([crate::tiny(0, 2), crate::tiny(1, 2)]);
    for _ in 0..10 {
        let send =
            || nodes[0].endpoint.send(1, [0; 3], 8, |_| std::panic::resume_unwind(Box::new(())));
        assert!(catch_unwind(AssertUnwindSafe(send)).is_err());
    }
    assert!(nodes[0].send(1, [1; 3], b"whole"));
    assert_eq!(next(nodes, 1), Seen::Frame([1; 3], b"whole".to_vec()));
}
