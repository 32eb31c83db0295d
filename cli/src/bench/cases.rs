//! The benchmark's cases. A name with a `+` is a variant of the case without that suffix.

use std::time::Duration;

use super::layouts::Layout;

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

/// The messages that a stream has in flight.
pub const IN_FLIGHT: usize = 64;

/// Several times as long as a waiting rank polls before it sleeps.
pub const PAUSE: Duration = Duration::from_millis(5);

pub const TASK_ROUND_TRIPS: usize = 32_000;

pub const OVERLAPPED: usize = 16 * MIB;
pub const COMPUTATION: Duration = Duration::from_millis(50);

pub const PAGES: usize = 256;
pub const PAGE: usize = 64 * KIB;

pub struct Case {
    pub name: &'static str,
    /// How many times one trial does the work.
    pub steps: usize,
    pub work: Work,
}

impl Case {
    /// Whether it runs in a task spawned on tokio's default runtime, as every `+multi-thread` variant does.
    pub fn is_multi_thread(&self) -> bool {
        self.name.contains("+multi-thread")
    }

    /// Whether it runs on a thread that has no runtime.
    pub fn is_blocking(&self) -> bool {
        self.name.contains("+blocking")
    }
}

/// One step of a case. A number is a length in bytes, unless it says otherwise.
#[derive(Clone, Copy)]
pub enum Work {
    /// One round trip.
    PingPong(usize),
    /// A ping-pong while each rank has this many receives posted, and as many unexpected messages, with other tags.
    Busy(usize),
    /// This many tasks on each rank, which share [`TASK_ROUND_TRIPS`] round trips. Each has a tag of its own.
    Tasks(usize),
    /// A send of [`OVERLAPPED`] bytes in a request set, timed at its receiver. The sender computes for [`COMPUTATION`]:
    /// before it awaits the set if this is `true`, and otherwise after.
    Overlap(bool),
    /// A ping-pong between pool buffers, which the operations own.
    Owned(usize),
    /// A ping-pong on a bare tokio socket, without Telpher.
    PlainTcp(usize),
    /// An 8-byte ping-pong over a connection whose server also has this many idle clients.
    Service(usize),
    /// A ping-pong in which each sender first computes for [`PAUSE`]. That time is not counted.
    Asleep(usize),
    /// A ping-pong with a datatype on both sides.
    Typed(Layout),
    /// [`IN_FLIGHT`] messages, each with buffers of its own, and then one empty reply.
    Stream(usize),
    /// This many receives with different tags, matched in reverse order.
    Match(usize),
    /// Like [`Work::Match`], with receives from any source.
    MatchAny(usize),
    /// This many messages with different tags, which arrive first and are received in reverse order.
    Unexpected(usize),
    /// Like [`Work::Unexpected`], with receives from any source.
    UnexpectedAny(usize),
    /// A timer of 1 ms, while a message of this length arrives on its thread. The figure is the 99th
    /// percentile of its lateness.
    Lateness(usize),
    /// Packing and unpacking, with no message.
    Pack(Layout),
    Put(usize),
    Get(usize),
    FetchAdd,
    /// A sum of doubles into a window.
    Accumulate(usize),
    /// This many puts to scattered words, in one batch.
    Scatter(usize),
    /// Like [`Work::Scatter`], with no batch and all puts in flight at once.
    ScatterUnbatched(usize),
    /// One list of [`PAGES`] scattered pages, between arenas on a connection.
    Pages(Move),
    /// Adding one array to another, with no message.
    Sum(Number, usize),
    Barrier,
    /// A sum of doubles over all ranks.
    Allreduce(usize),
    /// A broadcast from each rank in turn, so that the time is a latency and no root can run ahead.
    Broadcast(usize),
    /// The length is that of one rank's block.
    Allgather(usize),
    /// The length is that of one block.
    Alltoall(usize),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Move {
    Get,
    Put,
    /// A copy of the same pages within one process.
    Memcpy,
}

#[derive(Clone, Copy)]
pub enum Number {
    F32,
    I16,
    I32,
    I64,
}

impl Work {
    /// The operations in one step. A case's figure is the time for one.
    pub fn operations(self) -> usize {
        use Work::*;
        match self {
            PingPong(_) | Busy(_) | Owned(_) | PlainTcp(_) | Service(_) | Asleep(_) | Typed(_) => 2,
            Tasks(_) => 2 * TASK_ROUND_TRIPS,
            Stream(_) => IN_FLIGHT,
            Match(depth) | MatchAny(depth) | Unexpected(depth) | UnexpectedAny(depth) => depth,
            Scatter(count) | ScatterUnbatched(count) => count,
            Overlap(_) | Lateness(_) | Pack(_) | Put(_) | Get(_) | FetchAdd | Accumulate(_)
            | Pages(_) | Sum(..) | Barrier | Allreduce(_) | Broadcast(_) | Allgather(_)
            | Alltoall(_) => 1,
        }
    }

    /// Whether both ranks must be on one machine.
    pub fn needs_loopback(self) -> bool {
        matches!(self, Self::PlainTcp(_) | Self::Service(_) | Self::Pages(_))
    }

    /// The part of an operation's time that is not counted.
    pub fn pause(self) -> Duration {
        if matches!(self, Self::Asleep(_)) { PAUSE } else { Duration::ZERO }
    }

    /// The bytes that one operation moves, where that is enough for a bandwidth to mean something.
    pub fn bulk(self) -> Option<usize> {
        use Work::*;
        match self {
            PingPong(len)
            | Owned(len)
            | PlainTcp(len)
            | Stream(len)
            | Put(len)
            | Get(len)
            | Accumulate(len)
            | Allreduce(len)
            | Broadcast(len)
            | Allgather(len)
            | Alltoall(len)
            | Sum(_, len) => Some(len).filter(|&len| len >= KIB),
            Pages(_) => Some(PAGES * PAGE),
            _ => None,
        }
    }
}

const fn case(name: &'static str, steps: usize, work: Work) -> Case {
    Case { name, steps, work }
}

pub const TWO_RANKS: &[Case] = &[
    case("latency/8", 20_000, Work::PingPong(8)),
    case("latency/8+busy", 20_000, Work::Busy(100)),
    case("latency/1K", 10_000, Work::PingPong(KIB)),
    case("latency/64K", 1000, Work::PingPong(64 * KIB)),
    case("latency/1M", 100, Work::PingPong(MIB)),
    case("latency/1M+owned", 100, Work::Owned(MIB)),
    case("latency/8+asleep", 30, Work::Asleep(8)),
    case("stream/8", 2000, Work::Stream(8)),
    case("stream/64K", 30, Work::Stream(64 * KIB)),
    case("stream/1M", 3, Work::Stream(MIB)),
    case("match/10000", 1, Work::Match(10_000)),
    case("pack/every-other-f64", 40, Work::Pack(Layout::EveryOther)),
    case("typed/every-other-f64", 20, Work::Typed(Layout::EveryOther)),
    case("pack/x-face", 40, Work::Pack(Layout::XFace)),
    case("typed/x-face", 20, Work::Typed(Layout::XFace)),
    case("pack/y-face", 40, Work::Pack(Layout::YFace)),
    case("typed/y-face", 20, Work::Typed(Layout::YFace)),
    case("pack/indexed-xyz", 40, Work::Pack(Layout::IndexedXyz)),
    case("typed/indexed-xyz", 20, Work::Typed(Layout::IndexedXyz)),
    case("pack/particles", 40, Work::Pack(Layout::Particles)),
    case("typed/particles", 20, Work::Typed(Layout::Particles)),
    case("rma/put-8", 20_000, Work::Put(8)),
    case("rma/get-8", 20_000, Work::Get(8)),
    case("rma/put-1M", 100, Work::Put(MIB)),
    case("rma/fetch-add", 20_000, Work::FetchAdd),
    case("rma/accumulate-1M", 30, Work::Accumulate(MIB)),
    case("rma/scatter-put-8", 10, Work::Scatter(4096)),
    case("unbatched/scatter-put-8", 1, Work::ScatterUnbatched(4096)),
    case("sum/f32-8K", 20_000, Work::Sum(Number::F32, 8 * KIB)),
    case("sum/i16-8K", 20_000, Work::Sum(Number::I16, 8 * KIB)),
    case("sum/i32-8K", 20_000, Work::Sum(Number::I32, 8 * KIB)),
    case("sum/i64-8K", 20_000, Work::Sum(Number::I64, 8 * KIB)),
    case("coll/barrier", 20_000, Work::Barrier),
    case("coll/allreduce-8", 20_000, Work::Allreduce(8)),
    case("coll/allreduce-1M", 50, Work::Allreduce(MIB)),
    case("coll/broadcast-8", 20_000, Work::Broadcast(8)),
    case("coll/broadcast-1M", 100, Work::Broadcast(MIB)),
    case("coll/allgather-8", 20_000, Work::Allgather(8)),
    case("coll/allgather-1M", 50, Work::Allgather(MIB)),
    case("coll/alltoall-8", 20_000, Work::Alltoall(8)),
    case("coll/alltoall-1M", 50, Work::Alltoall(MIB)),
    case("service/8", 5000, Work::Service(0)),
    case("service/8+idle-peers", 5000, Work::Service(500)),
    case("latency/8+blocking", 20_000, Work::PingPong(8)),
    case("latency/8+multi-thread", 20_000, Work::PingPong(8)),
];

/// Cases for two ranks that run only if they are asked for, since they take long or much memory, or
/// repeat another case briefly for an emulated device.
pub const ON_REQUEST: &[Case] = &[
    case("depth/posted-1000", 100, Work::Match(1000)),
    case("depth/posted-100000", 1, Work::Match(100_000)),
    case("depth/posted-any-1000", 100, Work::MatchAny(1000)),
    case("depth/posted-any-100000", 1, Work::MatchAny(100_000)),
    case("depth/unexpected-1000", 100, Work::Unexpected(1000)),
    case("depth/unexpected-100000", 1, Work::Unexpected(100_000)),
    case("depth/unexpected-any-1000", 100, Work::UnexpectedAny(1000)),
    case("depth/unexpected-any-100000", 1, Work::UnexpectedAny(100_000)),
    case("brief/latency-8", 500, Work::PingPong(8)),
    case("brief/put-1M", 4, Work::Put(MIB)),
    case("brief/get-pages", 1, Work::Pages(Move::Get)),
    case("pages/get", 20, Work::Pages(Move::Get)),
    case("pages/get+memcpy", 20, Work::Pages(Move::Memcpy)),
    case("pages/put", 20, Work::Pages(Move::Put)),
    case("tasks/1+multi-thread", 1, Work::Tasks(1)),
    case("tasks/64+multi-thread", 1, Work::Tasks(64)),
    case("overlap/16M", 1, Work::Overlap(false)),
    case("overlap/16M+computing", 1, Work::Overlap(true)),
    case("timer/idle", 1, Work::Lateness(0)),
    case("timer/during-1G", 1, Work::Lateness(1 << 30)),
];

/// The extra cases for two ranks under `--transport tcp`. Each `+tokio` is the baseline for the case before it.
pub const TCP: &[Case] = &[
    case("tcp/8", 5000, Work::PingPong(8)),
    case("tcp/8+tokio", 5000, Work::PlainTcp(8)),
    case("tcp/1M", 100, Work::PingPong(MIB)),
    case("tcp/1M+tokio", 100, Work::PlainTcp(MIB)),
    case("tcp/8+multi-thread", 5000, Work::PingPong(8)),
    case("tcp/8+multi-thread+tokio", 5000, Work::PlainTcp(8)),
];

pub const CROWDED: &[Case] = &[
    case("crowded/barrier", 30, Work::Barrier),
    case("crowded/allreduce-8", 30, Work::Allreduce(8)),
];
