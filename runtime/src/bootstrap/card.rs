//! What ranks tell each other while they connect, and its encoding.

#![forbid(unsafe_code)]

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv6Addr};
use std::time::Duration;

use bytes::{Buf, BufMut};
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CpuSet, sched_getaffinity};

use super::site::Site;
use crate::TransportKind;
use crate::config::Settings;
use crate::transport::directory::Listing;
use crate::transport::open::KINDS;

/// A rank's introduction.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Card {
    /// The transport that it asks for by name.
    pub transport: Option<TransportKind>,
    pub site: Site,
    /// Whether shared memory will do decides what else is opened, so it comes first.
    pub shm: Opened,
    /// The two ends of its line to the meeting, if that crosses a network.
    pub met_at: Vec<IpAddr>,
    /// The name of its [`beacon`](super::beacon).
    pub beacon: [u8; 16],
    /// Its limit on open files.
    pub descriptors: u64,
    /// The cores that it may run on.
    cores: Vec<u16>,
    /// How many of them it can keep busy, which a container's quota may make fewer.
    parallelism: u32,
}

impl Card {
    pub fn of_this_rank(settings: &Settings, site: Site, shm: Opened, met_at: Vec<IpAddr>) -> Self {
        let allowed = sched_getaffinity(None).unwrap_or_else(|_| CpuSet::new());
        Self {
            transport: settings.transport,
            site,
            shm,
            met_at,
            beacon: [0; 16],
            descriptors: getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX),
            cores: (0..CpuSet::MAX_CPU).filter(|&i| allowed.is_set(i)).map(|i| i as u16).collect(),
            parallelism: std::thread::available_parallelism().map_or(1, |count| count.get() as u32),
        }
    }

    pub fn with_beacon(self, beacon: [u8; 16]) -> Self {
        Self { beacon, ..self }
    }

    pub fn accepts(&self, kind: TransportKind) -> bool {
        self.transport.is_none_or(|named| named == kind)
    }

    /// Whether the ranks that compete with this one for cores outnumber those cores.
    pub fn is_crowded_by(&self, cards: &[Self]) -> bool {
        let own: BTreeSet<_> = self.cores.iter().collect();
        let is_rival = |c: &&Self| {
            c.site.machine == self.site.machine && c.cores.iter().any(|c| own.contains(c))
        };
        let rivals: Vec<_> = cards.iter().filter(is_rival).collect();
        let cores: BTreeSet<_> = rivals.iter().flat_map(|card| &card.cores).collect();
        let quota = self.parallelism as usize;
        rivals.len() > if quota < own.len() { quota } else { cores.len() }
    }

    pub fn encode(&self) -> Vec<u8> {
        let place = |named| KINDS.iter().position(|&kind| kind == named).unwrap_or(KINDS.len());
        let mut out = vec![self.transport.map_or(u8::MAX, |named| place(named) as u8)];
        out.put_u32_le(self.parallelism);
        put_bytes(&mut out, &self.site.machine);
        put_bytes(&mut out, &self.site.namespace);
        self.shm.encode(&mut out);
        let octets = |ip: &IpAddr| match ip {
            IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
            IpAddr::V6(ip) => ip.octets(),
        };
        put_bytes(&mut out, &self.met_at.iter().flat_map(octets).collect::<Vec<_>>());
        out.put_slice(&self.beacon);
        out.put_u64_le(self.descriptors);
        self.cores.iter().for_each(|&core| out.put_u16_le(core));
        out
    }

    pub fn decode(mut bytes: &[u8]) -> Option<Self> {
        let bytes = &mut bytes;
        let place = Some(bytes.try_get_u8().ok()?).filter(|&place| place != u8::MAX);
        let kind = |place| KINDS.get(usize::from(place)).copied();
        let transport = place.map(|place| kind(place).unwrap_or(TransportKind::InProcess));
        let parallelism = bytes.try_get_u32_le().ok()?;
        let site = Site { machine: get_bytes(bytes)?.into(), namespace: get_bytes(bytes)?.into() };
        let shm = Opened::decode(bytes)?;
        let octets = get_bytes(bytes)?.as_chunks::<16>().0;
        let met_at = octets.iter().map(|&ip| Ipv6Addr::from(ip).to_canonical()).collect();
        let beacon = bytes.split_off(..16)?.try_into().ok()?;
        let descriptors = bytes.try_get_u64_le().ok()?;
        let cores = std::iter::from_fn(|| bytes.try_get_u16_le().ok()).collect();
        Some(Self { transport, site, shm, met_at, beacon, descriptors, cores, parallelism })
    }
}

/// A rank's address on one transport, or why it has none.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Opened(pub Result<Vec<u8>, String>);

impl Opened {
    pub fn listing(&self) -> Listing<'_> {
        self.0.as_ref().map_or_else(|cause| Listing::Absent(cause), |address| Listing::At(address))
    }

    pub fn encode(&self, out: &mut Vec<u8>) {
        out.put_u8(self.0.is_ok().into());
        put_bytes(out, self.0.as_ref().map_or_else(String::as_bytes, Vec::as_slice));
    }

    pub fn decode(bytes: &mut &[u8]) -> Option<Self> {
        Some(Self(match bytes.try_get_u8().ok()? {
            0 => Err(get_text(bytes)?),
            _ => Ok(get_bytes(bytes)?.to_vec()),
        }))
    }
}

/// How a rank has fared with its first link.
#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Report {
    /// Why the job cannot start.
    pub failure: Option<String>,
    /// Why its machine's RDMA device goes unused.
    pub unused_device: Option<String>,
    /// Of that link, if it crosses a network.
    pub round_trip: Duration,
    /// Whether it has to share its core.
    pub is_crowded: bool,
}

impl Report {
    pub fn encode(&self) -> Vec<u8> {
        let mut out = Vec::new();
        out.put_u32_le(self.round_trip.as_micros().try_into().unwrap_or(u32::MAX));
        out.put_u8(self.is_crowded.into());
        for text in [&self.failure, &self.unused_device] {
            put_bytes(&mut out, text.as_deref().unwrap_or_default().as_bytes());
        }
        out
    }

    pub fn decode(mut bytes: &[u8]) -> Option<Self> {
        let round_trip = Duration::from_micros(bytes.try_get_u32_le().ok()?.into());
        let is_crowded = bytes.try_get_u8().ok()? != 0;
        let mut text = || Some(Some(get_text(&mut bytes)?).filter(|text| !text.is_empty()));
        Some(Self { failure: text()?, unused_device: text()?, round_trip, is_crowded })
    }
}

fn get_text(bytes: &mut &[u8]) -> Option<String> {
    Some(String::from_utf8_lossy(get_bytes(bytes)?).into_owned())
}

fn put_bytes(out: &mut Vec<u8>, bytes: &[u8]) {
    out.put_u32_le(bytes.len() as u32);
    out.put_slice(bytes);
}

fn get_bytes<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let len = bytes.try_get_u32_le().ok()?;
    bytes.split_off(..len as usize)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn card(machine: &str, cores: &[u16], parallelism: u32) -> Card {
        let site = Site { machine: machine.into(), namespace: "net".into() };
        let (transport, shm) = (Some(TransportKind::Rdma), Opened(Err("unwanted".to_owned())));
        let met_at = vec![[192, 0, 2, 1].into(), Ipv6Addr::LOCALHOST.into()];
        Card {
            transport,
            site,
            shm,
            met_at,
            beacon: [7; 16],
            descriptors: 1024,
            cores: cores.to_vec(),
            parallelism,
        }
    }

    #[test]
    fn ranks_are_crowded_only_when_they_outnumber_the_cores_that_they_share() {
        let is_crowded = |cards: &[Card]| cards[0].is_crowded_by(cards);
        assert!(!is_crowded(&[card("a", &[0], 1), card("a", &[1], 1)]), "bound");
        assert!(!is_crowded(&[card("a", &[0, 1], 2), card("a", &[0, 1], 2)]), "free");
        assert!(!is_crowded(&[card("a", &[0], 1), card("b", &[0], 1)]), "two machines");
        assert!(is_crowded(&[card("a", &[0], 1), card("a", &[0], 1)]), "one core");
        assert!(is_crowded(&[card("a", &[0, 1], 1), card("a", &[0, 1], 1)]), "a quota of one");
    }

    #[test]
    fn cards_survive_their_encoding_and_cut_ones_are_refused() {
        let card = card("machine", &[3, 700], 2);
        assert_eq!(Card::decode(&card.encode()[..26]), None);
        assert_eq!(Card::decode(&card.encode()), Some(card));

        let (failure, round_trip) = (Some("refused".to_owned()), Duration::from_micros(7));
        let report = Report { failure, unused_device: None, round_trip, is_crowded: true };
        let bytes = report.encode();
        assert_eq!(Report::decode(&bytes[..bytes.len() - 1]), None);
        assert_eq!(Report::decode(&bytes), Some(report));
    }
}
