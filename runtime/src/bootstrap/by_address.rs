//! The meeting of ranks that have been given an address of rank 0.
//!
//! With a key they meet there, by TCP. Without one they can meet only on one machine, through an
//! abstract socket that is named after the address, where the kernel vouches for the user.

#![forbid(unsafe_code)]

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::ops::RangeInclusive;

use super::client::{JoinOptions, MeetingClient};
use super::socket::{self, ListenSocket, ServerAddress};
use super::{rank_0, wire};
use crate::config::Settings;
use crate::config::placement::{HostAndPort, Placement};
use crate::{Error, Result};

/// The ports at which ranks meet if the port that they are given is taken. Linux gives out none above 60,999 by itself,
/// and people choose lower ports.
const SPARE_PORTS: RangeInclusive<u16> = 61_000..=65_535;

/// How many spare ports a job may use. Rank 0 listens at the first that is free, and the other ranks dial them all.
const CANDIDATES: u16 = 8;

/// Joins the meeting at `address`, or at a spare port of that machine if the address's port `is_taken`.
pub(super) async fn meet(
    place: &Placement,
    (address, is_taken): (&HostAndPort, bool),
    settings: &Settings,
) -> Result<MeetingClient> {
    let loopback = find_loopback(address, settings).await;
    let ports = if is_taken { spare_ports(address.port) } else { vec![address.port] };
    let at_port = |port| HostAndPort { port, ..address.clone() };
    let local = |port| loopback.map(|at| SocketAddr::new(at.ip(), port));
    let dial_address = |&port: &u16| match (settings.key, local(port)) {
        (Some(_), _) => Ok(ServerAddress::Network(at_port(port))),
        (None, Some(at)) => Ok(ServerAddress::Local(socket_name(at))),
        (None, None) => {
            let cause = format!(
                "the meeting at {address} is not on loopback, so it needs a key: set TELPHER_KEY to \
                 the same secret on every rank (`openssl rand -hex 16` makes one)"
            );
            Err(Error::Startup { cause })
        }
    };
    // Rank 0 listens both ways, so that a rank that has a key when it should not, or the reverse, is told so.
    let open = |port| match local(port) {
        Some(at) => Ok(vec![ListenSocket::network(at)?.0, ListenSocket::local(&socket_name(at))?]),
        None => listen(&at_port(port)).map(|listener| vec![listener]),
    };
    let open_first_free = || {
        // A second rank 0 of the same job must fail, and not take the next port.
        let own = is_taken.then(|| ListenSocket::local(&job_socket(place, address))).transpose();
        let own = own.map_err(|cause| cannot_listen(address, &cause))?;
        let opened = ports[1..].iter().fold(open(ports[0]), |it, &port| it.or_else(|_| open(port)));
        let opened = opened.map_err(|cause| cannot_listen(&at_port(ports[0]), &cause))?;
        Ok(opened.into_iter().chain(own).collect())
    };
    let addresses = ports.iter().map(dial_address).collect::<Result<_>>()?;
    join_meeting(place, addresses, settings, open_first_free).await
}

/// Jobs whose own ports are close together have none in common.
fn spare_ports(port: u16) -> Vec<u16> {
    let stride = SPARE_PORTS.len() as u16 / CANDIDATES;
    (0..CANDIDATES).map(|index| SPARE_PORTS.start() + port % stride + index * stride).collect()
}

/// As [`meet`], in a job that is known to be on one machine, whatever host the address names.
pub(super) async fn meet_here(
    place: &Placement,
    address: &HostAndPort,
    settings: &Settings,
) -> Result<MeetingClient> {
    let name = job_socket(place, address);
    let listener =
        || Ok(vec![ListenSocket::local(&name).map_err(|cause| cannot_listen(address, &cause))?]);
    join_meeting(place, vec![ServerAddress::Local(name.clone())], settings, listener).await
}

async fn join_meeting(
    place @ &Placement { rank, ranks, .. }: &Placement,
    addresses: Vec<ServerAddress>,
    &Settings { key, start_timeout: time_limit, .. }: &Settings,
    listeners: impl FnOnce() -> Result<Vec<ListenSocket>>,
) -> Result<MeetingClient> {
    if rank != 0 {
        let (job, server) = (place.job.clone(), "rank 0");
        return JoinOptions { rank, ranks, key, job, addresses, server, time_limit }.join().await;
    }
    let listeners = listeners()?;
    let (server, client) = rank_0::serve(place, key, time_limit)?;
    listeners.into_iter().for_each(|listener| server.open(listener));
    Ok(client)
}

/// The loopback address that `address` stands for, if it does.
///
/// A machine's own name often resolves to loopback, although other machines know it by that name too. Ranks that have a
/// key may be on other machines, so for them a name is never loopback.
async fn find_loopback(address: &HostAndPort, settings: &Settings) -> Option<SocketAddr> {
    if settings.key.is_some() && address.ip().is_none() {
        return None;
    }
    let found = crate::clock::timeout(settings.start_timeout, socket::resolve(address)).await;
    found.ok()?.ok()?.into_iter().filter(|found| found.ip().is_loopback()).min()
}

/// A name may not resolve until rank 0 is up, and an address may be that of a proxy or a NAT. Rank 0 cannot tell where
/// such connections will arrive, so it then listens everywhere.
fn listen(address: &HostAndPort) -> io::Result<ListenSocket> {
    match address.ip().map(|ip| ListenSocket::network((ip, address.port).into())) {
        Some(Ok((listener, _))) => Ok(listener),
        Some(Err(error)) if error.kind() != ErrorKind::AddrNotAvailable => Err(error),
        _ => ListenSocket::everywhere(address.port),
    }
}

fn job_socket(place: &Placement, address: &HostAndPort) -> String {
    socket_name(format_args!("{}-{:08x}", address.port, wire::server_name(&place.job)))
}

fn socket_name(after: impl std::fmt::Display) -> String {
    format!("telpher-meeting-{after}")
}

fn cannot_listen(address: &HostAndPort, cause: &io::Error) -> Error {
    let hint = match cause.kind() {
        ErrorKind::AddrInUse => "is another process rank 0 too? If not, ",
        _ => "",
    };
    let cause = format!(
        "rank 0 cannot listen at {address}: {cause} ({hint}name another port in TELPHER_MEETING)"
    );
    Error::Startup { cause }
}
