//! The steps that turn a socket into a channel.
//!
//! The connector sends a greeting with its board, the link's rings and its arena. The acceptor
//! answers with a greeting, its board and its arena, or with a refusal. Before it says anything,
//! each side checks that the other belongs to the same user.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::fmt;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use rustix::io::Errno;

use crate::Options;
use crate::geometry::Geometry;
use crate::greeting::{self, Greeting};
use crate::heap::Heap;
use crate::link::Link;
use crate::segment::{Board, Lane};
use crate::socket::{Name, Socket};
use crate::switchboard::Channel;
use crate::vendor::VENDOR;
use telpher_memory::Arena;
use telpher_memory::Memfd;
use telpher_memory::PeerArena;
use telpher_memory::limits::{self, cannot};

/// Why a step has not been taken.
#[derive(Debug)]
pub(crate) enum Setback {
    /// A queue in the kernel is full. Nothing signals when it is no longer.
    Busy(io::Error),
    Failed(String),
}

impl From<io::Error> for Setback {
    fn from(error: io::Error) -> Self {
        Self::Failed(error.to_string())
    }
}

impl From<String> for Setback {
    fn from(cause: String) -> Self {
        Self::Failed(cause)
    }
}

/// A greeting with the right key, and what came with it.
pub(crate) struct Heard {
    greeting: Greeting,
    fds: std::vec::IntoIter<OwnedFd>,
    truncated: bool,
}

impl Heard {
    pub fn peer(&self) -> u32 {
        self.greeting.from
    }

    fn next_file(&mut self) -> io::Result<Memfd> {
        match self.fds.next() {
            Some(fd) => Memfd::adopt(fd),
            None if self.truncated => Err(cannot("receive shared memory")(Errno::MFILE)),
            None => Err(io::Error::other("the handshake came without shared memory")),
        }
    }
}

/// This endpoint's part in every handshake.
pub(crate) struct Host {
    options: Options,
    geometry: Geometry,
    cookie: Box<u64>,
    board: Memfd,
    pub arena: Arena,
    /// The peers that have a key of their own.
    pub invitations: BTreeMap<u32, [u8; 16]>,
}

impl fmt::Debug for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Host").field("options", &self.options).finish_non_exhaustive()
    }
}

impl Host {
    pub fn new(options: Options, arena: &Arena) -> io::Result<Self> {
        let geometry = Geometry::choose(options.depth, options.peers, limits::file_size(), *VENDOR);
        limits::check_file_size(geometry.link_bytes() as u64)?;
        let board = Memfd::create("telpher-board", Board::BYTES as u64)?;
        let cookie = Box::new(u64::from_ne_bytes(random()?));
        arena.share();
        Ok(Self {
            options,
            geometry,
            cookie,
            board,
            arena: arena.clone(),
            invitations: BTreeMap::new(),
        })
    }

    fn key_of(&self, peer: u32) -> [u8; 16] {
        self.invitations.get(&peer).copied().unwrap_or(self.options.key)
    }

    pub fn options(&self) -> &Options {
        &self.options
    }

    pub fn board(&self) -> io::Result<Board> {
        Board::map(&self.board)
    }

    pub fn dial(&self, name: Name) -> Result<Socket, Setback> {
        let socket = Socket::connect(name).map_err(|errno| match errno {
            Errno::CONNREFUSED => Setback::Failed(
                "the peer is on another machine, in another network namespace, or gone".to_owned(),
            ),
            errno => setback("connect", errno),
        })?;
        check_user(&socket)?;
        Ok(socket)
    }

    /// The connector's greeting. Returns the outgoing and the incoming lane.
    pub fn greet(&self, socket: &Socket, peer: u32) -> Result<[Lane; 2], Setback> {
        let rings = Memfd::create("telpher-rings", self.geometry.link_bytes() as u64)?;
        let lanes = Lane::pair(&rings, self.geometry)?;
        self.say(socket, peer, Some(&rings))?;
        Ok(lanes)
    }

    /// Reads the other side's greeting, once it is there.
    pub fn hear(&self, socket: &Socket) -> Option<Result<Heard, String>> {
        let mut bytes = [0; greeting::LONGEST];
        let message = socket.receive(&mut bytes)?;
        let Options { me, peers, version, .. } = self.options;
        Some(Greeting::decode(&bytes[..message.len], version).and_then(|greeting| {
            let Greeting { from, to, .. } = greeting;
            // One comparison of whole numbers, whose time does not tell where they differ.
            if u128::from_ne_bytes(greeting.key) != u128::from_ne_bytes(self.key_of(from)) {
                Err("the key is another job's".to_owned())
            } else if to != me || from == me || from >= peers {
                Err(format!("rank {from} has asked for rank {to} and reached rank {me} of {peers}"))
            } else {
                Ok(Heard { greeting, fds: message.fds.into_iter(), truncated: message.truncated })
            }
        }))
    }

    /// Makes the channel that a greeting offers, or, given the connector's `lanes`, confirms.
    pub fn open(
        &self,
        socket: Socket,
        mut heard: Heard,
        lanes: Option<[Lane; 2]>,
    ) -> Result<Channel<Link>, String> {
        let parts = (|| {
            let board = Board::map(&heard.next_file()?)?;
            let rings = match lanes {
                Some(lanes) => (lanes, self.options.first_frame),
                None => {
                    let [theirs, ours] = Lane::pair(&heard.next_file()?, heard.greeting.geometry)?;
                    ([ours, theirs], heard.greeting.first)
                }
            };
            io::Result::Ok((board, rings, socket.credentials()?.pid))
        })();
        let (board, (lanes, first), pid) = parts.map_err(|error| self.refuse(&socket, error))?;
        // Frames need no arena, so it gives way when descriptors run short. Numbers are handed out
        // from the lowest, so a high one means that many are taken.
        let affordable =
            |file: &Memfd| (file.as_fd().as_raw_fd() as u64) < limits::descriptors() / 2;
        let arena = heard.next_file().ok().filter(affordable).map(PeerArena::new);
        let link = Link { socket, heap: Heap::try_out(pid, heard.greeting.cookie), arena };
        let channel = Channel::new(link, lanes, first, board, self.options.me);
        channel.publish_reach();
        Ok(channel)
    }

    /// The acceptor's greeting.
    pub fn answer(&self, socket: &Socket, peer: u32) -> Result<(), Setback> {
        self.say(socket, peer, None)
    }

    /// Tells the other side why it gets no link, and returns that reason.
    pub fn refuse(&self, socket: &Socket, reason: impl ToString) -> String {
        let reason = reason.to_string();
        let _ = socket.send(&greeting::refusal(self.options.version, &reason), &[]);
        reason
    }

    fn say(&self, socket: &Socket, to: u32, rings: Option<&Memfd>) -> Result<(), Setback> {
        let Options { me: from, version, first_frame: first, .. } = self.options;
        let (geometry, key) = (self.geometry, self.key_of(to));
        let cookie = [&raw const *self.cookie as u64, *self.cookie];
        let bytes = Greeting { key, from, to, geometry, first, cookie }.encode(version);
        let files = [Some(self.board.as_fd()), rings.map(AsFd::as_fd), self.arena.share()];
        let fds: Vec<_> = files.into_iter().flatten().collect();
        socket.send(&bytes, &fds).map_err(|errno| match errno {
            // The other side may have said why before it hung up.
            Errno::PIPE if let Some(Err(cause)) = self.hear(socket) => Setback::Failed(cause),
            errno => setback("pass on shared memory", errno),
        })
    }
}

pub(crate) fn check_user(socket: &Socket) -> io::Result<()> {
    let (ours, theirs) = (rustix::process::geteuid().as_raw(), socket.credentials()?.user);
    if ours == theirs {
        return Ok(());
    }
    Err(io::Error::other(format!("memory is not shared between users {ours} and {theirs}")))
}

pub(crate) fn random<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())
        .map_err(cannot("get random bytes"))?;
    Ok(bytes)
}

fn setback(action: &'static str, errno: Errno) -> Setback {
    match errno {
        // A full backlog, or more descriptors in flight, among all processes of this user, than
        // this one may have open. Many ranks that connect at once bring about both.
        Errno::AGAIN | Errno::TOOMANYREFS => Setback::Busy(cannot(action)(errno)),
        _ => cannot(action)(errno).into(),
    }
}
