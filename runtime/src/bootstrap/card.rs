//! What ranks tell each other while they connect, and its encoding.

#![forbid(unsafe_code)]

use std::collections::{BTreeMap, BTreeSet};

use bytes::{Buf, BufMut};
use rustix::thread::{CpuSet, sched_getaffinity};

use crate::TransportKind;
use crate::config::Settings;
use crate::protocol::Credit;

const KINDS: [Option<TransportKind>; 5] = [
    None,
    Some(TransportKind::InProcess),
    Some(TransportKind::Shm),
    Some(TransportKind::Rdma),
    Some(TransportKind::Tcp),
];

/// A rank's introduction.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Card {
    /// The transport that it asks for by name.
    pub transport: Option<TransportKind>,
    pub allowance: Credit,
    /// The same for all ranks under one kernel.
    pub machine: Vec<u8>,
    /// The cores that it may run on.
    cores: Vec<u16>,
    /// How many of them it can keep busy, which a container's quota may make fewer.
    parallelism: u32,
}

impl Card {
    pub fn of_this_rank(settings: &Settings) -> Self {
        let allowed = sched_getaffinity(None).unwrap_or_else(|_| CpuSet::new());
        Self {
            transport: settings.transport,
            allowance: settings.allowance(),
            machine: std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default(),
            cores: (0..CpuSet::MAX_CPU).filter(|&i| allowed.is_set(i)).map(|i| i as u16).collect(),
            parallelism: std::thread::available_parallelism().map_or(1, |count| count.get() as u32),
        }
    }

    /// Whether the ranks that compete with this one for cores outnumber those cores.
    pub fn is_crowded_by(&self, cards: &[Self]) -> bool {
        let own: BTreeSet<_> = self.cores.iter().collect();
        let is_rival =
            |c: &&Self| c.machine == self.machine && c.cores.iter().any(|c| own.contains(c));
        let rivals: Vec<_> = cards.iter().filter(is_rival).collect();
        let cores: BTreeSet<_> = rivals.iter().flat_map(|card| &card.cores).collect();
        let quota = self.parallelism as usize;
        rivals.len() > if quota < own.len() { quota } else { cores.len() }
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut out =
            vec![KINDS.iter().position(|&kind| kind == self.transport).unwrap_or(0) as u8];
        out.put_u64_le(self.allowance.messages as u64);
        out.put_u64_le(self.allowance.bytes as u64);
        out.put_u32_le(self.parallelism);
        put_bytes(&mut out, &self.machine);
        self.cores.iter().for_each(|&core| out.put_u16_le(core));
        out
    }

    pub fn decode(mut bytes: &[u8]) -> Option<Self> {
        let transport = *KINDS.get(usize::from(bytes.try_get_u8().ok()?))?;
        let mut size = || usize::try_from(bytes.try_get_u64_le().ok()?).ok();
        let allowance = Credit { messages: size()?, bytes: size()? };
        let parallelism = bytes.try_get_u32_le().ok()?;
        let machine = get_bytes(&mut bytes)?.to_vec();
        let cores = std::iter::from_fn(|| bytes.try_get_u16_le().ok()).collect();
        Some(Self { transport, allowance, machine, cores, parallelism })
    }
}

/// A rank's address on one transport, or why it has none.
pub(super) struct Opened(pub Result<Vec<u8>, String>);

impl Opened {
    pub fn encode(&self) -> Vec<u8> {
        match &self.0 {
            Ok(address) => [&[0], &address[..]].concat(),
            Err(cause) => [&[1], cause.as_bytes()].concat(),
        }
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        match bytes.split_first()? {
            (0, address) => Some(Self(Ok(address.to_vec()))),
            (_, cause) => Some(Self(Err(String::from_utf8_lossy(cause).into_owned()))),
        }
    }
}

/// What became of a rank's attempts to reach lower ranks over one transport.
#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Attempts {
    /// A bit for each rank.
    reached: Vec<u8>,
    /// Each cause of failure, with the ranks that it holds for.
    failures: BTreeMap<String, Vec<u8>>,
}

impl Attempts {
    pub fn record(&mut self, rank: usize, result: Result<(), String>) {
        let bits = match result {
            Ok(()) => &mut self.reached,
            Err(cause) => self.failures.entry(cause).or_default(),
        };
        bits.resize(bits.len().max(rank / 8 + 1), 0);
        bits[rank / 8] |= 1 << (rank % 8);
    }

    pub fn has_reached(&self, rank: usize) -> bool {
        has_bit(&self.reached, rank)
    }

    pub fn count_reached(&self) -> usize {
        self.reached.iter().map(|byte| byte.count_ones() as usize).sum()
    }

    pub fn cause(&self, rank: usize) -> &str {
        let failure = self.failures.iter().find(|(_, ranks)| has_bit(ranks, rank));
        failure.map_or("it was not tried", |(cause, _)| cause)
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut out = Vec::new();
        put_bytes(&mut out, &self.reached);
        for (cause, ranks) in &self.failures {
            put_bytes(&mut out, cause.as_bytes());
            put_bytes(&mut out, ranks);
        }
        out
    }

    pub fn decode(mut bytes: &[u8]) -> Option<Self> {
        let mut attempts = Self { reached: get_bytes(&mut bytes)?.to_vec(), ..Self::default() };
        while !bytes.is_empty() {
            let cause = String::from_utf8_lossy(get_bytes(&mut bytes)?).into_owned();
            attempts.failures.insert(cause, get_bytes(&mut bytes)?.to_vec());
        }
        Some(attempts)
    }
}

fn has_bit(bits: &[u8], index: usize) -> bool {
    bits.get(index / 8).is_some_and(|byte| byte >> (index % 8) & 1 == 1)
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
        let (transport, allowance) = (Some(TransportKind::Rdma), Credit { messages: 1, bytes: 2 });
        Card { transport, allowance, machine: machine.into(), cores: cores.to_vec(), parallelism }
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

        let mut attempts = Attempts::default();
        attempts.record(9, Ok(()));
        attempts.record(2, Err("refused".to_owned()));
        let bytes = attempts.encode();
        assert_eq!(Attempts::decode(&bytes[..bytes.len() - 1]), None);
        let attempts = Attempts::decode(&bytes).unwrap();
        assert!(attempts.has_reached(9) && !attempts.has_reached(2));
        assert_eq!(attempts.cause(2), "refused");
    }
}
