//! An endpoint that records its events.

use std::ops::ControlFlow::Continue;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use telpher_memory::Allocator;
use telpher_shm::{Endpoint, Event, Header, Options};

pub const DEADLINE: Duration = Duration::from_secs(60);

pub struct Node {
    pub endpoint: Endpoint,
    pub allocator: Allocator,
    pub me: u32,
    pub connected: Vec<u32>,
    pub frames: Vec<(Header, Vec<u8>)>,
    /// The cause, and the number of frames that came first.
    pub lost: Vec<(String, usize)>,
}

pub fn options(me: u32) -> Options {
    Options {
        me,
        peers: 4,
        key: [1; 16].into(),
        version: 1,
        depth: Some(4),
        first_frame: u32::MAX - 9,
    }
}

impl Node {
    pub fn new(options: Options) -> Self {
        let allocator = Allocator::new();
        let endpoint = Endpoint::open(options, &allocator).unwrap();
        Self {
            endpoint,
            allocator,
            me: options.me,
            connected: vec![],
            frames: vec![],
            lost: vec![],
        }
    }

    pub fn connect(&mut self, other: &Self) {
        self.endpoint.connect(other.me, other.endpoint.address());
    }

    pub fn poll(&mut self) -> bool {
        self.endpoint.poll(|peer, event| {
            match event {
                Event::Connected => self.connected.push(peer),
                Event::Frame(header, body) => self.frames.push((header, body.to_vec())),
                Event::Room => {}
                Event::Lost(cause) => self.lost.push((cause, self.frames.len())),
            }
            Continue(())
        })
    }

    pub fn is_readable(&self, within: Duration) -> bool {
        let fds = &mut [PollFd::new(&self.endpoint, PollFlags::IN)];
        poll(fds, Some(&Timespec::try_from(within).unwrap())).unwrap() == 1
    }

    /// Sleeps until there is an event. Nothing but the descriptor ends the sleep.
    pub fn wait(&mut self) {
        self.endpoint.arm();
        if !self.poll() {
            assert!(self.is_readable(DEADLINE), "a wake-up was lost");
            self.endpoint.service();
        }
        self.endpoint.disarm();
    }

    pub fn try_send(&mut self, peer: u32, (header, body): &(Header, Vec<u8>)) -> bool {
        let sent = self.endpoint.send(peer, *header, body.len(), |to| to.copy_from_slice(body));
        self.endpoint.submit();
        sent
    }

    pub fn raw_connection(&self) -> UnixStream {
        let name = u128::from_be_bytes(self.endpoint.address().try_into().unwrap());
        let address = SocketAddr::from_abstract_name(format!("telpher-{name:032x}")).unwrap();
        let stream = UnixStream::connect_addr(&address).unwrap();
        stream.set_read_timeout(Some(DEADLINE)).unwrap();
        stream
    }
}

/// Runs the nodes until none has anything left to do.
pub fn settle<const N: usize>(mut nodes: [&mut Node; N]) {
    let start = Instant::now();
    let step = |node: &mut &mut Node| node.endpoint.service() | node.poll();
    while nodes.iter_mut().map(step).filter(|&busy| busy).count() > 0 {
        assert!(start.elapsed() < DEADLINE);
    }
}

pub fn pair() -> (Node, Node) {
    let (mut a, mut b) = (Node::new(options(0)), Node::new(options(1)));
    b.connect(&a);
    settle([&mut a, &mut b]);
    assert_eq!((&a.connected, &b.connected), (&vec![1], &vec![0]));
    (a, b)
}

pub fn frame(number: usize, max_body: usize) -> (Header, Vec<u8>) {
    let len = [0, 8, 32, 33, number * 37 % max_body, max_body][number % 6];
    ([number as u64, !0, 7], (number..number + len).map(|n| n as u8).collect())
}
