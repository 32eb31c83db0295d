//! Starting a rank: opening its transports, and learning where the others are.
//!
//! It takes three exchanges, whatever the size of the job:
//!
//! 1. Endpoint info, which says where each rank runs and whether it has shared memory.
//! 2. Addresses on the network transports, and the lowest rank of each host. A rank opens RDMA only if some peer
//!    cannot share memory with it, and listens for TCP on loopback if all peers are on its host.
//! 3. Reports. Each rank has linked to the next, which proves the transports, and all fail if any rank has failed.
//!
//! Every other pair connects when it is first used.

use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;
use telpher_auth::{Key, codec};

use super::beacon::Beacon;
use super::endpoint_info::{EndpointInfo, NetworkAddresses};
use super::selection::{TransportSelection, unreachable};
use super::site::LocalMachine;
use super::{Meeting, World};
use crate::config::Settings;
use crate::driver::WaitPolicy;
use crate::ops::shared::Shared;
use crate::peer::PeerId;
use crate::transport::open::{KINDS, cause_of};
use crate::warning::{unused_device, warn};
use crate::{Error, Result, TransportKind, clock, descriptors};

/// A slow network lengthens the spin to four round trips, but no further than this.
const LONGEST_SPIN: Duration = Duration::from_millis(1);

/// Starts this rank, once every rank of the meeting can.
pub(crate) async fn connect(
    local: LocalMachine,
    meeting: &mut dyn Meeting,
    settings: Settings,
) -> Result<World> {
    let identity = meeting.identity();
    let me = identity.me;
    let mut selection = TransportSelection::new(identity, &settings, &local);
    let shm = selection.open(TransportKind::Shm, true);
    let beacon = (identity.ranks > 1).then(Beacon::new).transpose()?;
    let site = local.site.clone();
    let name = beacon.as_ref().map_or([0; 16], |beacon| beacon.name);
    let info = EndpointInfo::of_this_rank(&settings, site, shm, meeting.addresses(), name);
    selection.infos = allgather(meeting, &info).await?;
    let mut named = named_transport(&selection.infos)?;
    let first_on_host = find_host(&mut selection.infos, me.index(), |name| {
        beacon.as_ref().is_some_and(|beacon| beacon.reaches(name))
    });
    selection.settings.network.reached =
        selection.infos.iter().flat_map(|info| info.met_at.clone()).collect();
    let neighbours =
        selection.infos[..=me.index()].iter().filter(|it| it.site.machine == info.site.machine);
    selection.settings.host_cpus = neighbours.map(|it| it.cores.clone()).collect();

    let needs_rdma = selection.others().any(|info| !selection.shares_memory_with(info));
    let [_, network @ ..] = KINDS;
    let addresses =
        network.map(|kind| selection.open(kind, needs_rdma || kind != TransportKind::Rdma));
    let addresses = allgather(meeting, &NetworkAddresses { first_on_host, addresses }).await?;
    drop(beacon);
    let hosts: Vec<_> = addresses.iter().map(|theirs| theirs.first_on_host).collect();
    let directory = selection.directory(&addresses)?;
    drop(addresses);

    let mut report = selection.survey(&directory);
    let TransportSelection { transports, infos, allocator, .. } = selection;
    report.is_oversubscribed = info.is_oversubscribed_by(&infos);
    let can_spin = infos.len() > 1 && !report.is_oversubscribed;
    let wait_policy = match infos.len() {
        1 => WaitPolicy::SLEEPING,
        _ if can_spin => WaitPolicy::own_core(WaitPolicy::SPIN),
        _ => WaitPolicy::SHARING,
    };
    let spans_machines = infos.iter().any(|other| other.site.machine != info.site.machine);
    let world =
        World::start(transports, directory, hosts.into(), allocator, &settings, wait_policy);
    if let Ok(world) = &world {
        let hint = open_file_limit_hint(&infos).unwrap_or_default();
        world.shared.endpoint.with(|core| core.set_departure_hint(hint));
    }
    drop(infos);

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
    // No peer sends a message until it has this rank's report.
    let job = Key::from_passphrase(&identity.key).mac(&[b"telpher trace"]);
    if let Ok(Err(error)) = world.as_ref().map(|world| world.trace(&settings, job)) {
        report.failure.get_or_insert(format!("on rank {}, {error}", me.0));
        named = None;
    }
    let reports = allgather(meeting, &report).await?;
    let world = world?;
    let endpoint = &world.shared.endpoint;
    if let Some(cause) = report.failure.or_else(|| reports.iter().find_map(|r| r.failure.clone())) {
        return Err(match named {
            Some(transport) => Error::Transport { transport, cause },
            None => Error::Startup { cause },
        });
    }

    // The previous rank has its link to this one, so this end of it is at most one frame behind.
    world.shared.link(PeerId(me.0.checked_sub(1).unwrap_or(identity.ranks - 1))).await.ok();

    // Only the lowest rank with an unused device warns, for the whole job.
    match (reports.iter().position(|report| report.unused_device.is_some()), report.unused_device) {
        (Some(rank), Some(why)) if rank == me.index() => warn(unused_device(&why)),
        (None, _) if spans_machines => endpoint.with(|core| core.warn_of_next_fallback()),
        _ => {}
    }
    if can_spin {
        let round_trip = reports.iter().map(|report| report.round_trip).max().unwrap_or_default();
        let spin = round_trip.saturating_mul(4).clamp(WaitPolicy::SPIN, LONGEST_SPIN);
        endpoint.set_wait_policy(WaitPolicy::own_core(spin));
    } else if reports.iter().all(|report| report.is_oversubscribed) {
        _ = world.shared.is_oversubscribed.set(());
    }
    Ok(world)
}

/// Waits for the link to `peer`. Returns its round trip if it crosses a network, or why it failed.
async fn try_link(shared: &Shared, peer: PeerId, limit: Duration) -> Result<Duration, String> {
    let linked = clock::timeout(limit, network_round_trip(shared, peer)).await;
    linked.map_err(|_| "there was no answer within TELPHER_START_TIMEOUT")?.map_err(cause_of)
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
        shared.flush(peer).await?;
        fastest = fastest.min(start.elapsed());
    }
    Ok(fastest)
}

async fn allgather<T: Serialize + DeserializeOwned>(
    meeting: &mut dyn Meeting,
    own: &T,
) -> Result<Vec<T>> {
    let all = meeting.exchange(codec::encode(own)).await?;
    let malformed = |rank| Error::startup(format!("rank {rank} sent malformed endpoint info"));
    let decode = |(bytes, rank): (Vec<u8>, u32)| codec::decode(&bytes).map_err(|_| malformed(rank));
    all.into_iter().zip(0..).map(decode).collect()
}

/// The transport that ranks ask for by name. They must all mean the same one.
fn named_transport(infos: &[EndpointInfo]) -> Result<Option<TransportKind>> {
    let mut named = (0u32..).zip(infos).filter_map(|(rank, info)| Some((rank, info.transport()?)));
    let Some((first, transport)) = named.next() else { return Ok(None) };
    let cause = match named.find(|(_, other)| *other != transport) {
        Some((rank, other)) => format!("rank {first} asks for it, and rank {rank} for {other}"),
        None if transport == TransportKind::InProcess && infos.len() > 1 => {
            "the ranks are in separate processes".to_owned()
        }
        None => return Ok(Some(transport)),
    };
    Err(Error::Transport { transport, cause })
}

/// The lowest rank on the host of `me`. A rank whose site is equal, but whose beacon is out of reach, gets another
/// site.
fn find_host(infos: &mut [EndpointInfo], me: usize, reaches: impl Fn([u8; 16]) -> bool) -> u32 {
    let site = infos[me].site.clone();
    for (rank, info) in infos.iter_mut().enumerate() {
        if rank != me && info.site == site && !reaches(info.beacon) {
            info.site.machine.extend(b" (a copy)");
        }
    }
    infos.iter().position(|info| info.site == site).unwrap_or(me) as u32
}

/// What to add to errors, if some rank may have too few descriptors for a link to every other.
fn open_file_limit_hint(infos: &[EndpointInfo]) -> Option<String> {
    let (limit, rank) = infos.iter().map(|info| info.descriptors).zip(0u32..).min()?;
    let needed = descriptors::for_job(infos.len() as u32);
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
        let info = |(rank, (machine, namespace)): (u8, (&str, &str))| {
            let site = Site { machine: machine.into(), namespace: namespace.into() };
            EndpointInfo::of_this_rank(&Settings::default(), site, Ok(vec![]), vec![], [rank; 16])
        };
        let sites = [("a", "1"), ("b", "1"), ("a", "2"), ("b", "1"), ("a", "1"), ("a", "1")];
        // The last is on a copy of the first's machine.
        let infos = || (0..).zip(sites).map(info);
        let host =
            |me| find_host(&mut Vec::from_iter(infos()), me, |[rank, ..]| (rank == 5) == (me == 5));
        assert_eq!([0, 1, 2, 3, 4, 5].map(host), [0, 1, 2, 1, 0, 5]);
    }
}
