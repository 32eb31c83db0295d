//! The protocol: matching, eager and rendezvous messages, credits, one-sided handlers and frames.
//!
//! [`Core`] is one state machine for each endpoint, and each file adds one step of the protocol to
//! it. It has no clock or thread, does no I/O but through the transport trait, and runs none of the
//! user's code. Whatever must happen outside it, such as a wake-up, it leaves for its caller. Its one
//! wait is for another thread to [leave a latch](Core::leave_latches).

#![forbid(unsafe_code)]

mod access;
mod arrival;
#[cfg(any(test, feature = "test-hooks"))]
mod audit;
mod bundle;
mod close;
mod collectives;
mod connections;
mod counters;
mod credit;
mod data;
mod dial;
mod effects;
mod envelope;
mod events;
mod failure;
mod fifo;
mod frame;
mod groups;
mod hang_up;
mod inbound;
mod inflow;
mod layouts;
mod linger;
mod link;
mod links;
mod listen;
mod locks;
mod lot;
mod matcher;
mod outbound;
mod part;
mod queues;
mod receive;
mod regions;
mod rematch;
mod rendezvous;
mod report;
mod roll;
mod routes;
mod scratch;
mod send;
mod stamp;
mod streams;
mod table;
#[cfg(any(test, fuzzing))]
pub(crate) mod tests;
mod transfer;
mod untold;
mod waiters;
mod work;

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use slab::Slab;

use self::access::{Access, Reading};
pub(crate) use self::access::{AccessDescriptor, AccessPath, Stage};
use self::arrival::Message;
#[cfg(feature = "test-hooks")]
pub use self::audit::Audit;
use self::bundle::Bundle;
use self::collectives::Fault;
use self::connections::Connections;
pub(crate) use self::connections::{LISTENER, Session};
pub(crate) use self::credit::Credit;
pub(crate) use self::data::{
    AnyDestination, AnySource, Appetite, Destination, Recipient, Source, check_fit,
};
use self::dial::Dial;
pub(crate) use self::effects::Notice;
use self::effects::{Alarms, Garbage, Warning};
pub(crate) use self::envelope::{Context, Envelope, Pattern};
pub(crate) use self::frame::MatchHeader;
use self::groups::{Choice, Scope};
pub(crate) use self::groups::{Group, Member};
use self::link::Link;
use self::links::Links;
pub(crate) use self::lot::BatchPause;
use self::lot::Lot;
use self::matcher::{Posted, Unexpected};
use self::part::Part;
pub(crate) use self::part::{PartAccess, WindowId};
use self::receive::Receive;
pub(crate) use self::receive::ReceiveKind;
use self::rematch::Holders;
pub(crate) use self::rematch::Receipt;
pub(crate) use self::report::Unfinished;
use self::roll::Roll;
pub(crate) use self::roll::TICK;
use self::scratch::Scratch;
pub(crate) use self::send::SendDescriptor;
pub(crate) use self::stamp::{CollectiveArgs, CollectiveKind, CollectiveTag};
pub(crate) use self::streams::StreamEnd;
pub(crate) use self::table::OpId;
use self::table::Table;
use self::transfer::Transfers;
use self::untold::Untold;
use self::waiters::Waiters;
pub(crate) use self::waiters::{Waiter, WaiterId};
use self::work::Job;
use crate::Error;
use crate::config::Settings;
use crate::memory::{Owned, Shape};
use crate::peer::PeerId;
use crate::transport::Transport;
use crate::transport::directory::Directory;

pub(crate) struct Core {
    me: PeerId,
    limits: Limits,
    pub transports: Vec<Box<dyn Transport>>,
    links: Links,
    pub waiters: Waiters,

    directory: Directory,
    dials: HashMap<PeerId, Dial>,
    made_links: usize,
    has_tcp_links: bool,
    roll: Roll,
    /// `None` in a job.
    connections: Option<Connections>,
    /// The connections that are closing by themselves.
    hanging_up: Vec<PeerId>,
    pub alarms: Alarms,
    /// The next link that RDMA fails to make gives a warning.
    pub warns_of_fallback: bool,
    /// Which rank has too few descriptors for a link to every other, if any has. Errors about a rank that has
    /// gone end with this.
    pub shortage: String,

    sends: Table<send::Send>,
    receives: Table<Receive>,
    accesses: Table<Access>,
    /// The memory of operations that own theirs.
    buffers: Slab<Option<Owned>>,
    /// The receives whose pages a device has, with what it takes to make them a buffer again.
    lent: HashMap<OpId, Shape>,
    scratch: Scratch,
    buffered_bytes: usize,
    warned_of_budget: bool,

    messages: Slab<Message>,
    transfers: Transfers,
    /// Transfers that would read the sender's heap if its segments stopped coming. Some have ended.
    watched: Vec<(PeerId, OpId)>,
    posted: Posted,
    probes: Posted,
    unexpected: Unexpected,
    holders: Option<Holders>,
    /// Numbers both arrivals and postings.
    next_order: u64,

    /// By the context of a communicator's messages, or of a part's notifications.
    scopes: HashMap<Context, Scope>,
    last_context: Context,
    choices: Vec<Choice>,
    /// The scopes whose collectives are broken, or that have a deserter.
    broken_scopes: usize,
    untold: Untold,

    parts: HashMap<WindowId, Part>,
    next_window: u64,
    /// The links whose next order has found a latch taken.
    awaiting_latches: Vec<PeerId>,
    queued_orders: usize,

    lots: Table<Lot>,
    /// The bytes that batches hold, open or queued.
    batched: usize,
    /// The links whose lots wait for that to shrink.
    cramped_links: BTreeSet<PeerId>,
    spare_bundles: Vec<Bundle>,
    warned_of_batch: bool,

    fuel: isize,
    should_give_way: bool,
    chores: VecDeque<Job>,
    /// The links that have something to send.
    scheduled: VecDeque<PeerId>,
    /// A bit for each transport that has been given frames since its last `submit`.
    unsubmitted: u32,
    first_transport: usize,
    streak: u8,
    listens: u8,
    full_links: usize,
    refused: bool,

    /// Whether any peer, or this side, has closed or gone.
    has_had_trouble: bool,
    /// What operations fail with, once this endpoint has begun to close.
    closing: Option<Error>,
    /// How long it has been closing, up to the warning about that.
    closing_ticks: u32,
    ended_links: usize,
    /// Receives from any rank wait only for what this rank has sent to itself.
    awaits_itself: bool,
    /// How many buffered sends and dropped batches were lost, and why the first was.
    undelivered: Option<(usize, Error)>,

    garbage: Vec<Garbage>,
    notices: Vec<Notice>,
}

struct Limits {
    eager: usize,
    buffered_bytes: usize,
    /// What each peer may have waiting here.
    allowance: Credit,
    link_timeout: Duration,
}

impl Core {
    /// The first of `transports` has a link from this rank to itself. The link to its successor is begun
    /// by the first [`work`](Self::work).
    pub fn new(
        transports: Vec<Box<dyn Transport>>,
        directory: Directory,
        settings: &Settings,
    ) -> Self {
        let (ranks, mut core) = (directory.ranks, Self::unlinked(transports, directory, settings));
        core.roll = Roll::new(ranks);
        core.open_scope(Context::WORLD, Arc::new(Group::world(ranks as usize)));
        core.mend_ring();
        core
    }

    /// As [`new`](Self::new), for a listener or a client. It has no connection yet.
    pub fn for_connections(
        transports: Vec<Box<dyn Transport>>,
        directory: Directory,
        settings: &Settings,
    ) -> Self {
        let mut core = Self::unlinked(transports, directory, settings);
        core.connections = Some(Connections::new(core.me == LISTENER));
        // So a client runs out of peers to receive from, and a listener never does.
        let peers = BTreeSet::from([LISTENER, core.me]);
        let members = peers.into_iter().map(|peer| Member { peer, context: Context::WORLD });
        core.open_scope(Context::WORLD, Arc::new(Group::new(members.collect())));
        core
    }

    fn unlinked(
        transports: Vec<Box<dyn Transport>>,
        directory: Directory,
        settings: &Settings,
    ) -> Self {
        let Directory { me, ranks, .. } = directory;
        let bytes = settings.unexpected_bytes.min(Credit::MOST_BYTES);
        let allowance = Credit { messages: settings.unexpected_messages, bytes };
        let (eager, buffered_bytes) = (settings.eager_limit, settings.buffered_bytes);
        let mut to_itself = Link::new(me.0, eager, allowance);
        to_itself.measure(&*transports[0], me);
        let first_serial = if settings.near_wrap { u32::MAX - 10 } else { 0 };
        let mut core = Self {
            me,
            limits: Limits {
                eager,
                buffered_bytes,
                allowance,
                link_timeout: settings.link_timeout,
            },
            links: Links::new(ranks),
            transports,
            waiters: Waiters::default(),
            directory,
            dials: HashMap::default(),
            made_links: 0,
            has_tcp_links: false,
            roll: Roll::new(0),
            connections: None,
            hanging_up: Vec::new(),
            alarms: Alarms::default(),
            warns_of_fallback: false,
            shortage: String::new(),
            sends: Table::new(first_serial),
            receives: Table::new(first_serial),
            accesses: Table::new(first_serial),
            buffers: Slab::new(),
            lent: HashMap::default(),
            scratch: Scratch::default(),
            buffered_bytes: 0,
            warned_of_budget: false,
            messages: Slab::new(),
            transfers: Transfers::default(),
            watched: Vec::new(),
            posted: Posted::default(),
            probes: Posted::default(),
            unexpected: Unexpected::default(),
            holders: None,
            next_order: 0,
            scopes: HashMap::default(),
            last_context: Context(first_serial << 2),
            choices: Vec::new(),
            broken_scopes: 0,
            untold: Untold::default(),
            parts: HashMap::default(),
            next_window: first_serial.into(),
            awaiting_latches: Vec::new(),
            queued_orders: 0,
            lots: Table::new(first_serial),
            batched: 0,
            cramped_links: BTreeSet::new(),
            spare_bundles: Vec::new(),
            warned_of_batch: false,
            fuel: 0,
            should_give_way: false,
            chores: VecDeque::new(),
            scheduled: VecDeque::new(),
            unsubmitted: 0,
            first_transport: 0,
            streak: 0,
            listens: 0,
            full_links: 0,
            refused: false,
            has_had_trouble: false,
            closing: None,
            closing_ticks: 0,
            ended_links: 0,
            awaits_itself: false,
            undelivered: None,
            garbage: Vec::new(),
            notices: Vec::new(),
        };
        core.links.insert(me, to_itself);
        core.bring_up(me, 0, allowance);
        core
    }

    pub fn me(&self) -> PeerId {
        self.me
    }

    /// The ranks that have a link, in any state. This is one of them.
    fn peers(&self) -> impl Iterator<Item = PeerId> + use<> {
        self.links.peers()
    }

    #[inline]
    fn next_order(&mut self) -> u64 {
        self.next_order += 1;
        self.next_order
    }
}

/// The settings of this module's property tests: the same cases in every run.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
