//! The meeting of ranks that have been given an address of rank 0.
//!
//! With a key they meet there, by TCP. Without one they can meet only on one machine, through an
//! abstract socket that is named after the address, where the kernel vouches for the user.

#![forbid(unsafe_code)]

use std::io::{self, ErrorKind};
use std::net::SocketAddr;

use super::door::{self, Address, Door};
use super::guest::{Guest, Invitation};
use super::rank_0;
use crate::config::Settings;
use crate::config::place::{HostAndPort, Place};
use crate::{Error, Result};

/// Takes this rank's seat at `address`.
pub(super) async fn meet(
    place: &Place,
    address: &HostAndPort,
    settings: &Settings,
) -> Result<Guest> {
    let loopback = find_loopback(address, settings).await;
    let called = match (settings.key, loopback) {
        (Some(_), _) => Address::Network(address.clone()),
        (None, Some(loopback)) => Address::Local(socket_name(loopback)),
        (None, None) => {
            let cause = format!(
                "the meeting at {address} is not on loopback, so it needs a key: set TELPHER_KEY to \
                 the same secret on every rank (`openssl rand -hex 16` makes one)"
            );
            return Err(Error::Startup { cause });
        }
    };
    take_seat(place, called, settings, || {
        // Behind both doors, a rank that has a key when it should not, or the reverse, is told so.
        let doors = match loopback {
            Some(at) => Door::network(at)
                .and_then(|(door, _)| Ok(vec![door, Door::local(&socket_name(at))?])),
            None => listen(address).map(|door| vec![door]),
        };
        doors.map_err(|cause| cannot_listen(address, &cause))
    })
    .await
}

/// As [`meet`], in a job that is known to be on one machine, whatever host the address names.
pub(super) async fn meet_here(
    place: &Place,
    address: &HostAndPort,
    settings: &Settings,
) -> Result<Guest> {
    let name = socket_name(address.port);
    let door = || Ok(vec![Door::local(&name).map_err(|cause| cannot_listen(address, &cause))?]);
    take_seat(place, Address::Local(name.clone()), settings, door).await
}

async fn take_seat(
    &Place { rank, ranks, .. }: &Place,
    address: Address,
    &Settings { key, start_timeout: patience, .. }: &Settings,
    doors: impl FnOnce() -> Result<Vec<Door>>,
) -> Result<Guest> {
    if rank != 0 {
        return Invitation { rank, ranks, key, address, host: "rank 0", patience }.accept().await;
    }
    let doors = doors()?;
    let (host, guest) = rank_0::host(ranks, key, patience)?;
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
    let found = tokio::time::timeout(settings.start_timeout, door::resolve(address)).await;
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
