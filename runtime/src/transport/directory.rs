//! Where the other ranks of a job can be reached, and why not.

#![forbid(unsafe_code)]

use foldhash::HashMap;

use super::TransportKind;
use crate::peer::PeerId;

/// A table with a row for each rank and a column for each transport, the best transport first.
pub(crate) struct Directory {
    pub me: PeerId,
    pub ranks: u32,
    pub columns: Vec<Column>,
}

/// One transport's addresses. Each rank takes eight bytes besides its address.
pub(crate) struct Column {
    pub kind: TransportKind,
    /// Its index among this rank's transports, or why this rank does not have it.
    own: Result<usize, String>,
    /// By rank. Empty if the transport needs no addresses.
    entries: Vec<StoredListing>,
    bytes: Vec<u8>,
}

/// What is known of one rank on one transport.
#[derive(Clone, Copy)]
pub(crate) enum Listing<'a> {
    At(&'a [u8]),
    /// The rank does not have the transport, for this reason.
    Absent(&'a str),
    /// The transport does not reach that far.
    Elsewhere,
}

#[derive(Clone, Copy)]
enum StoredListing {
    At { start: u32, len: u16 },
    Absent { start: u32, len: u16 },
    Elsewhere,
}

impl Directory {
    /// For ranks that this rank's only transport reaches without an address.
    pub fn local(me: PeerId, ranks: u32) -> Self {
        Self { me, ranks, columns: vec![Column::new(TransportKind::InProcess, Ok(0), [])] }
    }

    /// The transport's index and the peer's address in a column, or why the pair cannot use it.
    pub fn look_up(&self, column: usize, peer: PeerId) -> Result<(usize, &[u8]), String> {
        let Column { own, entries, bytes, .. } = &self.columns[column];
        let text = |start: u32, len: u16| &bytes[start as usize..][..len.into()];
        let on = |rank: PeerId, cause: &str| format!("on rank {}, {cause}", rank.0);
        match (own, entries.get(peer.index())) {
            (_, Some(StoredListing::Elsewhere)) => {
                Err("the ranks are on different hosts".to_owned())
            }
            (Err(cause), _) => Err(on(self.me, cause)),
            (_, Some(&StoredListing::Absent { start, len })) => {
                Err(on(peer, &String::from_utf8_lossy(text(start, len))))
            }
            (&Ok(index), Some(&StoredListing::At { start, len })) => Ok((index, text(start, len))),
            (&Ok(index), None) => Ok((index, &[])),
        }
    }
}

impl Column {
    pub fn new<'a>(
        kind: TransportKind,
        own: Result<usize, String>,
        listings: impl IntoIterator<Item = Listing<'a>>,
    ) -> Self {
        let mut bytes = Vec::new();
        let mut store = |text: &[u8]| {
            let (start, len) = (bytes.len() as u32, text.len().try_into().unwrap_or(u16::MAX));
            bytes.extend_from_slice(&text[..len.into()]);
            (start, len)
        };
        // Most ranks that lack a transport do so for the same reason.
        let mut causes = HashMap::default();
        let entry = |listing| match listing {
            Listing::At(address) => {
                let (start, len) = store(address);
                StoredListing::At { start, len }
            }
            Listing::Absent(cause) => {
                let (start, len) = *causes.entry(cause).or_insert_with(|| store(cause.as_bytes()));
                StoredListing::Absent { start, len }
            }
            Listing::Elsewhere => StoredListing::Elsewhere,
        };
        let entries = listings.into_iter().map(entry).collect();
        bytes.shrink_to_fit();
        Self { kind, own, entries, bytes }
    }

    /// Its index among this rank's transports.
    pub fn transport(&self) -> Option<usize> {
        self.own.as_ref().ok().copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_rank_has_its_own_address_or_reason_and_a_shared_reason_is_kept_once() {
        let listing = |rank| match rank {
            1 => Listing::At(b"here"),
            2 => Listing::Elsewhere,
            _ => Listing::Absent("there is no device"),
        };
        let column = |own| Column::new(TransportKind::Rdma, own, (0..1000).map(listing));
        let columns = vec![column(Ok(3)), column(Err("it is broken".to_owned()))];
        let directory = Directory { me: PeerId(0), ranks: 1000, columns };
        let cause = |column, rank| directory.look_up(column, PeerId(rank)).unwrap_err();
        assert_eq!(directory.look_up(0, PeerId(1)), Ok((3, &b"here"[..])));
        assert_eq!(cause(0, 999), "on rank 999, there is no device");
        assert_eq!(cause(1, 1), "on rank 0, it is broken");
        assert_eq!(cause(1, 2), "the ranks are on different hosts");
        assert_eq!((size_of::<StoredListing>(), directory.columns[0].bytes.len()), (8, 22));
    }
}
