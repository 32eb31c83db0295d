//! Endpoints under the resource limits of an unprivileged process.

use std::fs::File;
use std::io::ErrorKind;
use std::process::Command;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};
use std::{env, iter, thread};

use rustix::process::{Resource, Rlimit, Uid, geteuid, getrlimit, setrlimit};
use telpher_memory::Allocator;
use telpher_shm::{Endpoint, Options};

use crate::node::{DEADLINE, Node, frame, options, pair, settle};

/// Runs the body of the calling test in a process of its own, since limits are a process's.
fn alone(body: impl FnOnce()) {
    const MARK: &str = "TELPHER_TEST_ALONE";
    if env::var_os(MARK).is_some() {
        if geteuid().is_root() {
            rustix::thread::set_thread_uid(Uid::from_raw(61_000)).unwrap();
        }
        return body();
    }
    // Descriptors in flight are counted for the user, against the limit of whoever sends the next.
    static SERIAL: Mutex<()> = Mutex::new(());
    let _serial = SERIAL.lock().unwrap_or_else(PoisonError::into_inner);
    let mut test = Command::new(env::current_exe().unwrap());
    let output = test.args(["--exact", thread::current().name().unwrap()]).env(MARK, "").output();
    let report = String::from_utf8(output.unwrap().stdout).unwrap();
    assert!(report.contains("ok. 1 passed"), "{report}");
}

fn limit(resource: Resource, value: u64) {
    setrlimit(resource, Rlimit { current: Some(value), ..getrlimit(resource) }).unwrap();
}

/// Takes all descriptors but `free`.
fn leave_free(free: usize) -> Vec<File> {
    limit(Resource::Nofile, 100);
    let mut taken = Vec::from_iter(iter::from_fn(|| File::open("/dev/null").ok()));
    taken.truncate(taken.len() - free);
    taken
}

fn open_descriptors() -> usize {
    let taken = leave_free(0);
    100 - taken.len()
}

#[test]
fn any_shortage_of_descriptors_is_named_and_leaks_none() {
    alone(|| {
        let before = open_descriptors();
        let outcomes = [0, 1, 2, 3, 4, 5, 6, 7, 8].map(|free| {
            let (mut a, mut b) = (Node::new(options(0)), Node::new(options(1)));
            let _taken = leave_free(free);
            b.connect(&a);
            // Descriptors that this user's other processes have in flight can put a step off.
            let start = Instant::now();
            while b.connected.is_empty() && b.lost.is_empty() {
                assert!(start.elapsed() < DEADLINE);
                settle([&mut a, &mut b]);
            }
            if let Some((cause, _)) = b.lost.first() {
                assert!(cause.contains("100 open files") && cause.contains("ulimit -n"), "{cause}");
                return false;
            }
            assert!(a.try_send(1, &frame(5, 64)));
            settle([&mut b]);
            assert_eq!(b.frames, [frame(5, 64)]);
            assert_eq!(a.endpoint.expose(1, &a.allocator.allocate(1).unwrap()), None);
            true
        });
        assert!(outcomes.is_sorted() && !outcomes[0] && outcomes[8], "{outcomes:?}");
        assert_eq!(open_descriptors(), before);
    });
}

#[test]
fn a_listener_without_descriptors_says_so_and_recovers() {
    alone(|| {
        let (mut a, mut b) = (Node::new(options(0)), Node::new(options(1)));
        b.connect(&a);
        let taken = leave_free(0);
        settle([&mut a, &mut b]);
        assert!(b.lost[0].0.contains("refused: cannot accept"), "{:?}", b.lost);
        drop(taken);
        b.connect(&a);
        settle([&mut a, &mut b]);
        assert_eq!((a.connected, b.connected), (vec![1], vec![0]));
    });
}

#[test]
fn too_many_descriptors_in_flight_only_delay_a_connection() {
    alone(|| {
        limit(Resource::Nofile, 200);
        let (mut a, mut b) = (Node::new(options(0)), Node::new(options(1)));
        // Each greeting that nobody reads leaves three descriptors in flight.
        let deaf = Node::new(options(2));
        for _ in 0..100 {
            b.connect(&deaf);
            b.endpoint.disconnect(2);
        }
        b.connect(&a);
        for _ in 0..3 {
            assert!(b.is_readable(DEADLINE));
            settle([&mut a, &mut b]);
        }
        assert!(b.connected.is_empty() && b.lost.is_empty());

        drop(deaf);
        while b.connected.is_empty() {
            assert!(b.lost.is_empty(), "{:?}", b.lost);
            b.is_readable(Duration::from_millis(10));
            settle([&mut a, &mut b]);
        }
    });
}

#[test]
fn rings_and_block_file_keep_to_the_file_size_limit() {
    alone(|| {
        limit(Resource::Fsize, 2048);
        let (mut a, mut b) = pair();
        let longest = frame(5, a.endpoint.max_body(1).unwrap());
        assert!(a.try_send(1, &longest));
        settle([&mut b]);
        assert_eq!(b.frames, [longest]);
        assert_eq!(a.endpoint.expose(1, &a.allocator.allocate(1 << 20).unwrap()), None);

        limit(Resource::Fsize, 0);
        let error =
            Endpoint::open(Options { depth: None, ..options(0) }, &Allocator::new()).unwrap_err();
        assert!(error.kind() == ErrorKind::FileTooLarge && error.to_string().contains("ulimit -f"));
    });
}
