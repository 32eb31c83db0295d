//! However an endpoint ends, it leaves nothing behind.

use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use telpher_rdma::{Access, Atomic, Config, Hooks, Remote, Rules};

use crate::harness::{Node, Seen, alone, config, drive, mesh, next, this_test_again};
use crate::{pinned, tiny};

/// What this process holds, as the kernel sees it.
#[derive(Debug, PartialEq, Eq)]
struct Holdings {
    descriptors: usize,
    pinned: usize,
    objects: Vec<usize>,
}

impl Holdings {
    fn now() -> Self {
        // The kernel files each object under the thread that made it.
        let thread = fs::read_link("/proc/thread-self").unwrap();
        let own = format!(" pid {} ", thread.file_name().unwrap().display());
        let count = |kind| {
            let listed = Command::new("rdma").args(["resource", "show", kind]).output().unwrap();
            assert!(listed.status.success());
            String::from_utf8_lossy(&listed.stdout).matches(&own).count()
        };
        Self {
            objects: ["qp", "cq", "mr", "pd", "cm_id"].map(count).into(),
            descriptors: fs::read_dir("/proc/self/fd").unwrap().count(),
            pinned: pinned(),
        }
    }

    /// librdmacm opens its own context once, and keeps it.
    fn baseline() -> Self {
        drop(Node::open(config(0, 2)));
        Self::now()
    }
}

/// Drops `nodes`, and fails rather than hangs.
fn drop_promptly(nodes: Vec<Node>) {
    let (done, wait) = std::sync::mpsc::channel();
    thread::spawn(move || {
        drop(nodes);
        done.send(())
    });
    wait.recv_timeout(Duration::from_secs(10)).expect("the teardown hangs or panics");
}

#[test]
fn holdings_show_what_a_link_takes() {
    let _alone = alone();
    let before = Holdings::baseline();
    let nodes = crate::pair();
    let during = Holdings::now();
    assert!(during.descriptors > before.descriptors && during.pinned > before.pinned);
    assert!(during.objects.iter().zip(&before.objects).all(|(now, then)| now > then), "{during:?}");
    drop_promptly(nodes);
    assert_eq!(Holdings::now(), before);
}

#[test]
fn failure_at_any_step_of_setting_up_is_reported_and_leaves_nothing() {
    let _alone = alone();
    let before = Holdings::baseline();
    for failing in 0..2 {
        let clean = crate::pair();
        let steps = clean[failing as usize].hooks.counts().steps;
        assert!(steps > 20);
        drop(clean);
        for step in 0..steps {
            let opened = (0..2).map(|rank| {
                let failing_step = (rank == failing).then_some(step);
                let hooks = Hooks::new(Rules { failing_step, ..Rules::default() });
                Node::try_open(Config { hooks, ..tiny(rank, 2) })
            });
            let cause = match opened.collect::<Result<Vec<_>, _>>() {
                Err(error) => error.to_string(),
                Ok(mut nodes) => {
                    let address = nodes[0].endpoint.contact();
                    nodes[1].endpoint.connect(0, address);
                    // The connector always gets `Lost`, whichever side has failed.
                    let ended = |node: &Node| matches!(node.seen.back(), Some((_, Seen::Lost(_))));
                    drive(&mut nodes, |nodes| ended(&nodes[1]) && ended(&nodes[failing as usize]));
                    let seen = format!("{:?}", nodes[failing as usize].seen);
                    drop_promptly(nodes);
                    seen
                }
            };
            assert!(cause.contains("injected failure"), "step {step} of rank {failing}: {cause}");
        }
    }
    assert_eq!(Holdings::now(), before);
}

#[test]
fn either_side_can_be_dropped_at_any_point_of_the_handshake() {
    let _alone = alone();
    let before = Holdings::baseline();
    for dropped in 0..2 {
        for steps in 0.. {
            let impatient =
                |rank| Config { connect_timeout: Duration::from_secs(2), ..tiny(rank, 2) };
            let mut nodes = vec![Node::open(impatient(0)), Node::open(impatient(1))];
            let address = nodes[0].endpoint.contact();
            nodes[1].endpoint.connect(0, address);
            for step in 0..steps {
                // A pause, so that each step finds the next event, and the last leaves it untaken.
                nodes[1 - step % 2].endpoint.service();
                nodes[1 - step % 2].poll();
                thread::sleep(Duration::from_millis(5));
            }
            let connected = nodes.iter().all(|node| !node.seen.is_empty());
            drop_promptly(vec![nodes.remove(dropped)]);
            if dropped == 0 {
                drive(&mut nodes, |nodes| matches!(nodes[0].seen.back(), Some((_, Seen::Lost(_)))));
            }
            drop_promptly(nodes);
            if connected {
                break;
            }
            assert!(steps < 100, "the handshake makes no progress");
        }
    }
    assert_eq!(Holdings::now(), before);
}

/// Each round has 28 links end with frames and a read in flight, and events untaken.
#[test]
fn thousand_links_dropped_with_traffic_in_flight_leave_nothing() {
    let _alone = alone();
    let before = Holdings::baseline();
    let started = Instant::now();
    for round in 0..36 {
        assert!(started.elapsed() < Duration::from_secs(300));
        let mut nodes = mesh((0..8).map(|rank| tiny(rank, 8)));
        let regions: Vec<_> =
            nodes.iter().map(|node| node.expose(&[0; 8192], Access::Read)).collect();
        for (rank, node) in nodes.iter_mut().enumerate() {
            node.endpoint.arm();
            let into = node.lend(&[0; 8192]);
            for peer in (0..8).filter(|&peer| peer != rank) {
                assert!(node.send(peer as u32, [0; 3], &[1; 8]));
                assert!(node.read_into(peer as u32, regions[peer].region.remote(), &into, [0; 2]));
                node.endpoint.submit();
            }
        }
        drop(regions);
        // Some links end one by one, and the others with their endpoints.
        (0..round % 8).for_each(|peer| nodes[7].endpoint.disconnect(peer));
        drop_promptly(nodes);
    }
    assert_eq!(Holdings::now(), before);
}

#[test]
fn endpoint_dropped_with_own_atomics_in_flight_leaves_nothing() {
    let _alone = alone();
    let before = Holdings::baseline();
    for polls in 0..8 {
        let mut node = Node::open(tiny(0, 2));
        let word = node.expose(&[0; 8], Access::Atomic);
        node.endpoint.arm();
        (0..16)
            .for_each(|_| node.endpoint.own_atomic(word.region.remote(), Atomic::Add(1), [0; 2]));
        for _ in 0..polls {
            thread::sleep(Duration::from_millis(5));
            node.poll();
        }
        drop(word);
        drop_promptly(vec![node]);
    }
    assert_eq!(Holdings::now(), before);
}

#[test]
fn failure_at_any_step_of_making_the_loopback_is_reported_and_leaves_nothing() {
    let _alone = alone();
    let before = Holdings::baseline();
    // Returns the outcome, and the steps that the atomic took.
    let attempt = |failing_step| {
        let hooks = Hooks::new(Rules { failing_step, ..Rules::default() });
        let mut nodes = vec![Node::open(Config { hooks, ..tiny(0, 2) })];
        let word = nodes[0].expose(&[0; 8], Access::Atomic);
        let first = nodes[0].hooks.counts().steps;
        nodes[0].endpoint.own_atomic(word.region.remote(), Atomic::Add(1), [0; 2]);
        let outcome = (next(&mut nodes, 0), first..nodes[0].hooks.counts().steps);
        drop_promptly(nodes);
        outcome
    };
    let (seen, steps) = attempt(None);
    assert_eq!((seen, steps.len()), (Seen::OwnAtomic([0; 2], Ok(0)), 5));
    for step in steps {
        let seen = attempt(Some(step)).0;
        let is_injected = |cause: &str| cause.contains("injected failure");
        assert!(matches!(&seen, Seen::OwnAtomic(_, Err(cause)) if is_injected(cause)), "{seen:?}");
    }
    assert_eq!(Holdings::now(), before);
}

/// It runs in a process of its own, since what it leaks stays pinned.
#[test]
fn queue_pair_that_cannot_be_destroyed_keeps_all_that_it_may_touch() {
    const APART: &str = "TELPHER_TEST_APART";
    if env::var_os(APART).is_none() {
        let output = this_test_again().env(APART, "1").output().unwrap();
        let text = String::from_utf8_lossy(&output.stdout);
        return assert!(output.status.success() && text.contains("1 passed"), "{text}");
    }
    for ends_the_link_first in [true, false] {
        let hooks = Hooks::new(Rules { destroys: false, ..Rules::default() });
        let before = pinned();
        let mut nodes = mesh([Config { hooks, ..tiny(0, 2) }, tiny(1, 2)]);
        let the_peers = (pinned() - before) / 2;

        let into = nodes[0].lend(&[0; 8192]);
        assert!(nodes[0].read_into(1, Remote::default(), &into, [7; 2]));
        let all = pinned();
        if ends_the_link_first {
            nodes[0].endpoint.disconnect(1);
            assert_eq!(next(&mut nodes, 0), Seen::Transferred([7; 2], false));
        } else {
            nodes[0].endpoint.own_atomic(Remote::default(), Atomic::Add(1), [0; 2]);
        }
        drop_promptly(nodes);
        assert!(into.reclaim().is_err());
        // The device can touch the loopback's page only if an atomic was in flight.
        let unused = if ends_the_link_first { rustix::param::page_size() } else { 0 };
        assert_eq!(pinned(), all - the_peers - unused);
    }
}
