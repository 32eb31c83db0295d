//! What the rings cost by themselves: `cargo bench -p telpher-shm`, on two free cores.
//!
//! Each figure is the median ratio to a bare exchange of one cache line, measured just before it.

use std::hint::spin_loop;
use std::ops::ControlFlow::{Break, Continue};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::thread;
use std::time::Instant;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use telpher_memory::Allocator;
use telpher_shm::{Endpoint, Event, Options};

const IDLE_PEERS: u32 = 500;
const TRIALS: usize = 15;

/// The name, the bytes of a message, and the messages before each reply.
const CASES: [(&str, usize, u32); 6] = [
    ("latency/8", 8, 1),
    ("latency/1K", 1 << 10, 1),
    ("latency/64K", 64 << 10, 1),
    ("stream/8", 8, 64),
    ("stream/1K", 1 << 10, 64),
    ("stream/64K", 64 << 10, 64),
];

#[derive(Default)]
#[repr(align(256))]
struct Line(AtomicU64);

struct Side<'a> {
    me: u32,
    endpoint: Endpoint,
    lines: &'a [Line; 2],
    trips: u64,
    from: Vec<u8>,
    into: Vec<u8>,
}

impl Side<'_> {
    fn floor(&mut self) {
        self.trips += 1;
        let [ours, theirs] = [self.me, 1 - self.me].map(|side| &self.lines[side as usize].0);
        if self.me == 0 {
            ours.store(self.trips, Release);
        }
        #[allow(clippy::missing_spin_loop, reason = "a pause would be part of the figure")]
        while theirs.load(Acquire) < self.trips {}
        ours.store(self.trips, Release);
    }

    fn send(&mut self, len: usize) {
        let peer = 1 - self.me;
        for piece in self.from[..len].chunks(self.endpoint.max_body(peer).unwrap()) {
            while !self.endpoint.send(peer, [0; 3], piece.len(), |to| to.copy_from_slice(piece)) {
                spin_loop();
            }
            self.endpoint.submit();
        }
    }

    fn receive(&mut self, len: usize) {
        let mut done = 0;
        while done < len {
            self.endpoint.poll(|_, event| {
                if let Event::Frame(_, body) = event {
                    self.into[done..][..body.len()].copy_from_slice(body);
                    done += body.len();
                }
                if done < len { Continue(()) } else { Break(()) }
            });
        }
    }

    fn round(&mut self, len: usize, window: u32) {
        let reply = if window == 1 { len } else { 1 };
        if self.me == 0 {
            (0..window).for_each(|_| self.send(len));
            self.receive(reply);
        } else {
            (0..window).for_each(|_| self.receive(len));
            self.send(reply);
        }
    }

    fn time(&mut self, rounds: u32, mut round: impl FnMut(&mut Self)) -> f64 {
        let start = Instant::now();
        (0..rounds).for_each(|_| round(self));
        start.elapsed().as_secs_f64() * 1e9 / f64::from(rounds)
    }

    fn run(mut self, idle: u32) {
        let allowed = sched_getaffinity(None).unwrap();
        let mut cpus = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu));
        let mut own = CpuSet::new();
        own.set(cpus.nth(self.me as usize).expect("two cores are needed"));
        sched_setaffinity(None, &own).unwrap();

        for (name, len, window) in CASES {
            let rounds = 1 + 4000 / window / (1 + len as u32 / 4096);
            let mut trials = [(); TRIALS].map(|()| {
                let floor = self.time(4000, Self::floor) / 2.0;
                let ns =
                    self.time(rounds, |side| side.round(len, window)) / f64::from(window.max(2));
                (ns / floor, ns)
            });
            trials.sort_by(|a, b| a.0.total_cmp(&b.0));
            let (ratio, ns) = trials[TRIALS / 2];
            if self.me == 0 {
                println!("{name:12} {idle:3} idle peers {ns:8.0} ns {ratio:7.2} x a cache line");
            }
        }
    }
}

fn open(me: u32) -> Endpoint {
    // The connector sizes the rings, and the busy one gets those of a small job.
    let peers = if me == 1 { 2 } else { 2 + IDLE_PEERS };
    let options =
        Options { me, peers, key: [0; 16].into(), version: 0, depth: None, first_frame: 0 };
    Endpoint::open(options, &Allocator::new()).unwrap()
}

fn connect_to_hub(me: u32, hub: &mut Endpoint) -> Endpoint {
    let mut spoke = open(me);
    spoke.connect(0, hub.address());
    while hub.service() | spoke.service() {}
    spoke
}

fn main() {
    for idle in [0, IDLE_PEERS] {
        let (lines, mut hub) = (Default::default(), open(0));
        let busy = connect_to_hub(1, &mut hub);
        let _idle = Vec::from_iter((2..2 + idle).map(|me| connect_to_hub(me, &mut hub)));
        thread::scope(|scope| {
            for (me, endpoint) in (0..).zip([hub, busy]) {
                let (from, into) = (vec![1; 64 << 10], vec![1; 64 << 10]);
                let side = Side { me, endpoint, lines: &lines, trips: 0, from, into };
                scope.spawn(move || side.run(idle));
            }
        });
    }
}
