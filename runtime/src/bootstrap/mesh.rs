//! Starting a rank: opening its transports, and learning where the others are.
//!
//! It takes three exchanges, whatever the size of the job:
//!
//! 1. Cards, which say where each rank runs and whether it has shared memory.
//! 2. The lowest rank of each one's host, and addresses on the network transports. A rank opens RDMA only if some peer cannot share memory with
//!    it, and TCP on loopback if all are on its host.
//! 3. Reports. Each rank has linked to the next, which proves the transports, and all fail if one has.
//!
//! Every other pair connects when it is first used.

#![forbid(unsafe_code)]

use std::time::{Duration, Instant};

use bytes::Buf;

use super::beacon::Beacon;
use super::card::{Card, Opened, Report};
use super::opening::{Opening, unreachable};
use super::site::Surroundings;
use super::{Meeting, World};
use crate::config::Settings;
use crate::driver::{Driven, WaitPolicy};
use crate::ops::rma::flush::Flush;
use crate::ops::shared::Shared;
use crate::peer::PeerId;
use crate::protocol::OpId;
use crate::transport::open::KINDS;
use crate::warning::{unused_device, warn};
use crate::{Error, Result, TransportKind, clock, descriptors};

/// The most that a slow network lengthens the spin to.
const LONGEST_SPIN: Duration = Duration::from_millis(1);

/// Starts this rank, once every rank of the meeting can.
pub(crate) async fn connect(meeting: &mut dyn Meeting, settings: Settings) -> Result<World> {
    connect_in(Surroundings::of_this_process(), meeting, settings).await
}

pub(crate) async fn connect_in(
    surroundings: Surroundings,
    meeting: &mut dyn Meeting,
    settings: Settings,
) -> Result<World> {
    let identity = meeting.identity();
    let me = identity.me;
    let mut opening = Opening::new(identity, &settings, &surroundings);
    let shm = opening.open(TransportKind::Shm, true);
    let beacon = (identity.ranks > 1).then(Beacon::new).transpose()?;
    let card = Card::of_this_rank(&settings, surroundings.site.clone(), shm, meeting.addresses());
    let card = card.with_beacon(beacon.as_ref().map_or([0; 16], |beacon| beacon.name));
    opening.cards = decode_all(&meeting.exchange(card.encode()).await?, Card::decode)?;
    let named = named_transport(&opening.cards)?;
    let host = find_host(&mut opening.cards, me.index(), |name| {
        beacon.as_ref().is_some_and(|beacon| beacon.reaches(name))
    });
    opening.settings.network.proven = opening.cards.iter().flat_map(|c| c.met_at.clone()).collect();

    let needs_rdma = opening.others().any(|card| !opening.shares_memory_with(card));
    let mut addresses = host.to_le_bytes().to_vec();
    for &kind in &KINDS[1..] {
        opening.open(kind, needs_rdma || kind != TransportKind::Rdma).encode(&mut addresses);
    }
    let decode = |mut bytes: &[u8]| {
        let host = bytes.try_get_u32_le().ok()?;
        Some((host, KINDS[1..].iter().map(|_| Opened::decode(&mut bytes)).collect::<Option<_>>()?))
    };
    let addresses = decode_all(&meeting.exchange(addresses).await?, decode)?;
    drop(beacon);
    let (hosts, addresses): (Vec<u32>, Vec<_>) = addresses.into_iter().unzip();
    let directory = opening.directory(&addresses)?;
    drop(addresses);

    let mut report = opening.survey(&directory);
    let Opening { transports, cards, arena, .. } = opening;
    report.is_crowded = card.is_crowded_by(&cards);
    let has_company = cards.len() > 1 && !report.is_crowded;
    let pace = match cards.len() {
        1 => WaitPolicy::SLEEPING,
        _ if has_company => WaitPolicy::spinning(WaitPolicy::SPIN),
        _ => WaitPolicy::SHARING,
    };
    let spans_machines = cards.iter().any(|other| other.site.machine != card.site.machine);
    let world = World::start(transports, directory, hosts.into(), arena, &settings, pace);
    if let Ok(world) = &world {
        world.shared.endpoint.with(|core| core.shortage = shortage(&cards).unwrap_or_default());
    }
    drop(cards);

    let next = PeerId((me.0 + 1) % identity.ranks);
    match &world {
        _ if report.failure.is_some() => {}
        Ok(world) => match try_link(&world.shared, next, settings.start_timeout).await {
            Ok(round_trip) => report.round_trip = round_trip,
            Err(cause) => report.failure = Some(unreachable(me, next, &cause)),
        },
        Err(error) => report.failure = Some(format!("on rank {}, {error}", me.0)),
    }
    if let (Ok(world), None, true) = (&world, &report.unused_device, spans_machines) {
        report.unused_device = world.shared.endpoint.with(|core| core.why_rdma_failed(next));
    }
    let reports = decode_all(&meeting.exchange(report.encode()).await?, Report::decode)?;
    let world = world?;
    if let Some(cause) = report.failure.or_else(|| reports.iter().find_map(|r| r.failure.clone())) {
        return Err(match named {
            Some(transport) => Error::Transport { transport, cause },
            None => Error::Startup { cause },
        });
    }

    // The rank before this one has its link, so this end is at most one frame behind.
    world.shared.link(PeerId(me.0.checked_sub(1).unwrap_or(identity.ranks - 1))).await.ok();

    // The lowest rank that has cause speaks for the job.
    match (reports.iter().position(|report| report.unused_device.is_some()), report.unused_device) {
        (Some(rank), Some(why)) if rank == me.index() => {
            warn(format_args!("{}", unused_device(&why)))
        }
        (None, _) if spans_machines => {
            world.shared.endpoint.with(|core| core.warns_of_fallback = true)
        }
        _ => {}
    }
    if has_company {
        let round_trip = reports.iter().map(|report| report.round_trip).max().unwrap_or_default();
        world.shared.endpoint.set_wait_policy(WaitPolicy::spinning(
            (4 * round_trip).clamp(WaitPolicy::SPIN, LONGEST_SPIN),
        ));
    } else if reports.iter().all(|report| report.is_crowded) {
        _ = world.shared.is_crowded.set(());
    }
    Ok(world)
}

/// Waits for the link to `peer`. Returns its round trip if it crosses a network, or why it failed.
async fn try_link(shared: &Shared, peer: PeerId, limit: Duration) -> Result<Duration, String> {
    match clock::timeout(limit, network_round_trip(shared, peer)).await {
        Ok(Ok(round_trip)) => Ok(round_trip),
        Ok(Err(Error::PeerLost { cause, .. })) => Err(cause),
        Ok(Err(error)) => Err(error.to_string()),
        Err(_) => Err("there was no answer within TELPHER_START_TIMEOUT".to_owned()),
    }
}

/// Links to `peer`, and measures the round trip to it. That is zero unless it crosses a network.
async fn network_round_trip(shared: &Shared, peer: PeerId) -> Result<Duration> {
    let transport = shared.link(peer).await?.transport();
    if matches!(transport, TransportKind::InProcess | TransportKind::Shm) {
        return Ok(Duration::ZERO);
    }
    let mut fastest = Duration::MAX;
    for _ in 0..4 {
        let start = Instant::now();
        Driven::new(&shared.endpoint, Flush { peer, key: OpId::UNSET }).await?;
        fastest = fastest.min(start.elapsed());
    }
    Ok(fastest)
}

fn decode_all<T>(cards: &[Vec<u8>], decode: impl Fn(&[u8]) -> Option<T>) -> Result<Vec<T>> {
    let malformed = |rank| Error::Startup { cause: format!("rank {rank} sent a malformed card") };
    cards
        .iter()
        .enumerate()
        .map(|(rank, card)| decode(card).ok_or_else(|| malformed(rank)))
        .collect()
}

/// The transport that ranks ask for by name. They must all mean the same one.
fn named_transport(cards: &[Card]) -> Result<Option<TransportKind>> {
    let mut named = cards.iter().enumerate().filter_map(|(rank, c)| Some((rank, c.transport?)));
    let Some((first, transport)) = named.next() else { return Ok(None) };
    let cause = match named.find(|(_, other)| *other != transport) {
        Some((rank, other)) => format!("rank {first} asks for it, and rank {rank} for {other}"),
        None if transport == TransportKind::InProcess && cards.len() > 1 => {
            "the ranks are processes of their own".to_owned()
        }
        None => return Ok(Some(transport)),
    };
    Err(Error::Transport { transport, cause })
}

/// The lowest rank on the host of `me`. Ranks that only look as if they were there get another site.
fn find_host(cards: &mut [Card], me: usize, reaches: impl Fn([u8; 16]) -> bool) -> u32 {
    let site = cards[me].site.clone();
    for (rank, card) in cards.iter_mut().enumerate() {
        if rank != me && card.site == site && !reaches(card.beacon) {
            card.site.machine.extend(b" (a copy)");
        }
    }
    cards.iter().position(|card| card.site == site).unwrap_or(me) as u32
}

/// What to add to errors, if some rank may have too few descriptors for a link to every other.
fn shortage(cards: &[Card]) -> Option<String> {
    let (limit, rank) = cards.iter().map(|card| card.descriptors).zip(0..).min()?;
    let (rank, needed): (u32, _) = (rank, descriptors::for_job(cards.len() as u32));
    (limit < needed).then(|| {
        format!(
            " (rank {rank} may have only {limit} files open, and links to all ranks can take {needed}: \
             raise the hard limit of `ulimit -n`)"
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bootstrap::site::Site;

    #[test]
    fn ranks_have_one_host_only_under_one_kernel_and_in_one_network_namespace() {
        let card = |(machine, namespace): (&str, &str)| {
            let site = Site { machine: machine.into(), namespace: namespace.into() };
            Card::of_this_rank(&Settings::default(), site, Opened(Ok(Vec::new())), Vec::new())
        };
        let sites = [("a", "1"), ("b", "1"), ("a", "2"), ("b", "1"), ("a", "1"), ("a", "1")];
        // The last is on a copy of the first's machine.
        let cards = || (0..).zip(sites).map(|(rank, site)| card(site).with_beacon([rank; 16]));
        let host =
            |me| find_host(&mut Vec::from_iter(cards()), me, |[rank, ..]| (rank == 5) == (me == 5));
        assert_eq!([0, 1, 2, 3, 4, 5].map(host), [0, 1, 2, 1, 0, 5]);
    }
}
