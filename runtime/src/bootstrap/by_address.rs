//! The meeting of ranks that have been given an address of rank 0.
//!
//! With a key they meet there, by TCP. Without one they can meet only on one machine, through an
//! abstract socket that is named after the address, where the kernel vouches for the user.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::ops::RangeInclusive;

use super::client::{JoinOptions, MeetingClient};
use super::socket::{self, ListenSocket, ServerAddress};
use super::{rank_0, wire};
use crate::config::placement::HostAndPort;
use crate::{Error, Result};

/// The ports at which ranks meet if the port that they are given is taken. Linux gives out none above 60,999 by itself,
/// and people choose lower ports.
const SPARE_PORTS: RangeInclusive<u16> = 61_000..=65_535;

/// How many spare ports a job may use. Rank 0 listens at the first that is free, and the other ranks dial them all.
const CANDIDATES: u16 = 8;

/// Joins the meeting at `address`, or at a spare port of that machine if the address's port `is_taken`.
pub(super) async fn meet(
    options: JoinOptions,
    address: &HostAndPort,
    is_taken: bool,
) -> Result<MeetingClient> {
    let loopback = find_loopback(address, &options).await;
    let ports = if is_taken { spare_ports(address.port) } else { vec![address.port] };
    let at_port = |port| HostAndPort { port, ..address.clone() };
    let local = |port| loopback.map(|at| SocketAddr::new(at.ip(), port));
    let dial_address = |&port: &u16| match (options.key, local(port)) {
        (Some(_), _) => Ok(ServerAddress::Network(at_port(port))),
        (None, Some(at)) => Ok(ServerAddress::Local(socket_name(at))),
        (None, None) => Err(Error::startup(format!(
            "the meeting at {address} is not on loopback, so it needs a key: set TELPHER_KEY to \
             the same secret on every rank (`openssl rand -hex 16` makes one)"
        ))),
    };
    let addresses: Vec<_> = ports.iter().map(dial_address).collect::<Result<_>>()?;
    if options.rank != 0 {
        return options.join(&addresses).await;
    }
    // Rank 0 listens both ways, so that a rank that has a key when it should not, or the reverse, is told so.
    let open = |port| match local(port) {
        Some(at) => Ok(vec![ListenSocket::network(at)?, ListenSocket::local(&socket_name(at))?]),
        None => listen(&at_port(port)).map(|listener| vec![listener]),
    };
    // A second rank 0 of the same job must fail, and not take the next port.
    let own = is_taken.then(|| ListenSocket::local(&job_socket(&options, address))).transpose();
    let own = own.map_err(|cause| cannot_listen(address, &cause))?;
    let opened = ports[1..].iter().fold(open(ports[0]), |it, &port| it.or_else(|_| open(port)));
    let opened = opened.map_err(|cause| cannot_listen(&at_port(ports[0]), &cause))?;
    rank_0::serve(options, opened.into_iter().chain(own)).map(|(_, client)| client)
}

/// Jobs whose own ports are close together have none in common.
fn spare_ports(port: u16) -> Vec<u16> {
    let stride = SPARE_PORTS.len() as u16 / CANDIDATES;
    (0..CANDIDATES).map(|index| SPARE_PORTS.start() + port % stride + index * stride).collect()
}

/// As [`meet`], in a job that is known to be on one machine, whatever host the address names.
pub(super) async fn meet_here(options: JoinOptions, at: &HostAndPort) -> Result<MeetingClient> {
    let name = job_socket(&options, at);
    if options.rank != 0 {
        return options.join(&[ServerAddress::Local(name)]).await;
    }
    let listener = ListenSocket::local(&name).map_err(|cause| cannot_listen(at, &cause))?;
    rank_0::serve(options, [listener]).map(|(_, client)| client)
}

/// The loopback address that `address` stands for, if it does.
///
/// A machine's own name often resolves to loopback, although other machines know it by that name too. Ranks that have a
/// key may be on other machines, so for them a name is never loopback.
async fn find_loopback(address: &HostAndPort, options: &JoinOptions) -> Option<SocketAddr> {
    if options.key.is_some() && address.ip().is_none() {
        return None;
    }
    let found = crate::clock::timeout(options.time_limit, socket::resolve(address)).await;
    found.ok()?.ok()?.into_iter().filter(|found| found.ip().is_loopback()).min()
}

/// A name may not resolve until rank 0 is up, and an address may be that of a proxy or a NAT. Rank 0 cannot tell where
/// such connections will arrive, so it then listens everywhere.
fn listen(address: &HostAndPort) -> io::Result<ListenSocket> {
    match address.ip().map(|ip| ListenSocket::network((ip, address.port).into())) {
        Some(Ok(listener)) => Ok(listener),
        Some(Err(error)) if error.kind() != ErrorKind::AddrNotAvailable => Err(error),
        _ => ListenSocket::everywhere(address.port),
    }
}

fn job_socket(options: &JoinOptions, address: &HostAndPort) -> String {
    socket_name(format_args!("{}-{:08x}", address.port, wire::server_name(&options.job)))
}

fn socket_name(after: impl std::fmt::Display) -> String {
    format!("telpher-meeting-{after}")
}

fn cannot_listen(address: &HostAndPort, cause: &io::Error) -> Error {
    let is_in_use = cause.kind() == ErrorKind::AddrInUse;
    let hint = if is_in_use { "is another process rank 0 too? If not, " } else { "" };
    Error::startup(format!(
        "rank 0 cannot listen at {address}: {cause} ({hint}name another port in TELPHER_MEETING)"
    ))
}
