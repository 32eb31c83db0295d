//! The meeting of ranks that have been given an address of rank 0.
//!
//! With a key they meet there, by TCP. Without one they can meet only on one machine, through an
//! abstract socket that is named after the address, where the kernel vouches for the user.

#![forbid(unsafe_code)]

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::ops::RangeInclusive;

use super::door::{self, Address, Door};
use super::guest::{Guest, Invitation};
use super::{rank_0, wire};
use crate::config::Settings;
use crate::config::place::{HostAndPort, Place};
use crate::{Error, Result};

/// The ports at which ranks meet if the one that they are given is taken. Linux gives out none above 60,999 by itself,
/// and people choose lower ones.
const SPARE_PORTS: RangeInclusive<u16> = 61_000..=65_535;

/// How many of those a job may use. Rank 0 listens at the first that is free, and the others call them all.
const CHOICES: u16 = 8;

/// Takes this rank's seat at `address`, or at a spare port of that host if its own `is_taken`.
pub(super) async fn meet(
    place: &Place,
    (address, is_taken): (&HostAndPort, bool),
    settings: &Settings,
) -> Result<Guest> {
    let loopback = find_loopback(address, settings).await;
    let ports = if is_taken { spare_ports(address.port) } else { vec![address.port] };
    let choices: Vec<_> =
        ports.into_iter().map(|port| HostAndPort { port, ..address.clone() }).collect();
    let call = |choice: &HostAndPort| match (settings.key, loopback) {
        (Some(_), _) => Ok(Address::Network(choice.clone())),
        (None, Some(at)) => Ok(Address::Local(socket_name(SocketAddr::new(at.ip(), choice.port)))),
        (None, None) => {
            let cause = format!(
                "the meeting at {address} is not on loopback, so it needs a key: set TELPHER_KEY to \
                 the same secret on every rank (`openssl rand -hex 16` makes one)"
            );
            Err(Error::Startup { cause })
        }
    };
    // Behind both doors, a rank that has a key when it should not, or the reverse, is told so.
    let open =
        |choice: &HostAndPort| match loopback.map(|at| SocketAddr::new(at.ip(), choice.port)) {
            Some(at) => Door::network(at)
                .and_then(|(door, _)| Ok(vec![door, Door::local(&socket_name(at))?])),
            None => listen(choice).map(|door| vec![door]),
        };
    take_seat(place, choices.iter().map(call).collect::<Result<_>>()?, settings, || {
        // A second rank 0 of the same job must fail, and not take the next port.
        let own = is_taken.then(|| Door::local(&job_socket(place, address))).transpose();
        let own = own.map_err(|cause| cannot_listen(address, &cause))?;
        let doors = choices[1..]
            .iter()
            .fold(open(&choices[0]), |doors, next| doors.or_else(|_| open(next)));
        let doors = doors.map_err(|cause| cannot_listen(&choices[0], &cause))?;
        Ok(doors.into_iter().chain(own).collect())
    })
    .await
}

/// Jobs whose own ports are close together have none in common.
fn spare_ports(port: u16) -> Vec<u16> {
    let stride = SPARE_PORTS.len() as u16 / CHOICES;
    (0..CHOICES).map(|choice| SPARE_PORTS.start() + port % stride + choice * stride).collect()
}

/// As [`meet`], in a job that is known to be on one machine, whatever host the address names.
pub(super) async fn meet_here(
    place: &Place,
    address: &HostAndPort,
    settings: &Settings,
) -> Result<Guest> {
    let name = job_socket(place, address);
    let door = || Ok(vec![Door::local(&name).map_err(|cause| cannot_listen(address, &cause))?]);
    take_seat(place, vec![Address::Local(name.clone())], settings, door).await
}

async fn take_seat(
    place @ &Place { rank, ranks, .. }: &Place,
    addresses: Vec<Address>,
    &Settings { key, start_timeout: patience, .. }: &Settings,
    doors: impl FnOnce() -> Result<Vec<Door>>,
) -> Result<Guest> {
    if rank != 0 {
        let (job, host) = (place.job.clone(), "rank 0");
        return Invitation { rank, ranks, key, job, addresses, host, patience }.accept().await;
    }
    let doors = doors()?;
    let (host, guest) = rank_0::host(place, key, patience)?;
    doors.into_iter().for_each(|door| host.open(door));
    Ok(guest)
}

/// The loopback address that `address` stands for, if it does.
///
/// A machine's own name often resolves to one, although other machines know it by that name too.
/// Ranks that have a key may be on those, so for them a name is never loopback.
async fn find_loopback(address: &HostAndPort, settings: &Settings) -> Option<SocketAddr> {
    if settings.key.is_some() && address.ip().is_none() {
        return None;
    }
    let found = crate::clock::timeout(settings.start_timeout, door::resolve(address)).await;
    found.ok()?.ok()?.into_iter().filter(|found| found.ip().is_loopback()).min()
}

/// A name may not resolve until rank 0 is up, and an address may be that of a proxy or a NAT. Rank
/// 0 cannot tell where those calls will come in, so it takes them everywhere.
fn listen(address: &HostAndPort) -> io::Result<Door> {
    match address.ip().map(|ip| Door::network((ip, address.port).into())) {
        Some(Ok((door, _))) => Ok(door),
        Some(Err(error)) if error.kind() != ErrorKind::AddrNotAvailable => Err(error),
        _ => Door::everywhere(address.port),
    }
}

fn job_socket(place: &Place, address: &HostAndPort) -> String {
    socket_name(format_args!("{}-{:08x}", address.port, wire::host_name(&place.job)))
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
