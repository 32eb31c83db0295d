//! The sizes of a ring.

#![forbid(unsafe_code)]

use crate::vendor::Vendor;

/// A cache line: the size of a slot, and the alignment of a body in the bulk area.
pub(crate) const LINE: u32 = 64;

/// The bytes at the start of a ring that hold its consumer's status.
pub(crate) const STATUS_BYTES: u32 = 256;
/// Room for 4,096 grants. Its pages take memory only once they are used.
pub(crate) const GRANT_TABLE_BYTES: usize = 256 << 10;

const SLOTS: u32 = 256;
const MIN_SLOTS: u32 = 2;
const MAX_SLOTS: u32 = 1 << 16;
const MIN_BULK: u32 = 4 * LINE;
/// More than a core's own cache holds. A line that has left the caches of both ends is quick to write again, so on Zen
/// 4 a long message takes a third of the time that it takes through 256 KiB.
const MAX_BULK: u32 = 2 << 20;
/// Intel's shared cache is slow, so there a ring had better stay in the cores' own. On Ice Lake a long message takes
/// 12% less than through [`MAX_BULK`], and a strided one up to 30% less.
const CACHED_BULK: u32 = 256 << 10;
/// The bulk bytes for each slot, in a ring that has fewer slots than the default.
const BULK_PER_SLOT: u32 = 1 << 10;
/// The total of an endpoint's outgoing bulk areas, unless [`MIN_BULK_PER_PEER`] for each peer is more.
const ALL_BULK: u32 = 16 << 20;
/// The least bulk area, however many peers there are. Long messages take about 15% longer with it.
const MIN_BULK_PER_PEER: u32 = 64 << 10;
/// A message of this length takes 40% less time as one frame than by rendezvous.
const LONGEST_BODY: u32 = 64 << 10;

/// The number of slots and the bytes of the bulk area, both powers of two.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Geometry {
    slots: u32,
    bulk: u32,
}

impl Geometry {
    /// Checks sizes, which may come from a peer.
    pub fn new(slots: u32, bulk: u32) -> Option<Self> {
        let fits = |n: u32, least, most| n.is_power_of_two() && (least..=most).contains(&n);
        (fits(slots, MIN_SLOTS, MAX_SLOTS) && fits(bulk, MIN_BULK, MAX_BULK))
            .then_some(Self { slots, bulk })
    }

    /// Rings for `depth` frames to one of `peers`, shrunk if a link's two exceed `budget` bytes.
    pub fn choose(depth: Option<usize>, peers: u32, budget: u64, vendor: Vendor) -> Self {
        let clamp = |depth: usize| depth.clamp(MIN_SLOTS as usize, MAX_SLOTS as usize) as u32;
        let slots = depth.map_or(SLOTS, clamp).next_power_of_two();
        let most = if vendor == Vendor::Intel { CACHED_BULK } else { MAX_BULK };
        let share = 1 << (ALL_BULK / peers.max(1)).clamp(MIN_BULK_PER_PEER, most).ilog2();
        let wanted = if slots < SLOTS { slots * BULK_PER_SLOT } else { MAX_BULK };
        let mut chosen = Self { slots, bulk: wanted.min(share) };
        while chosen.link_bytes() as u64 > budget {
            if chosen.slots * LINE * 4 > chosen.bulk && chosen.slots > MIN_SLOTS {
                chosen.slots /= 2;
            } else if chosen.bulk > MIN_BULK {
                chosen.bulk /= 2;
            } else {
                break;
            }
        }
        chosen
    }

    /// The slot of the frame with this number. Each lap takes every slot once, in an order that defeats the hardware
    /// prefetcher. In ascending order, the consumer would prefetch the lines that the producer is about to write, which
    /// makes a stream a fifth slower.
    #[inline]
    pub fn place(self, number: u32) -> u32 {
        number.wrapping_mul(number.wrapping_mul(22).wrapping_add(1)) & (self.slots - 1)
    }

    #[inline]
    pub fn slots(self) -> u32 {
        self.slots
    }

    #[inline]
    pub fn bulk(self) -> u32 {
        self.bulk
    }

    /// At most a quarter of the bulk area, so that a drained ring has room for any frame although
    /// its consumer releases lazily and a body never wraps.
    #[inline]
    pub fn max_body(self) -> usize {
        LONGEST_BODY.min(self.bulk / 4) as usize
    }

    pub fn outgrows_cache(self) -> bool {
        self.bulk >= MAX_BULK / 2
    }

    pub fn ring_bytes(self) -> usize {
        (STATUS_BYTES + self.slots * LINE + self.bulk) as usize
    }

    pub fn link_bytes(self) -> usize {
        2 * self.ring_bytes()
    }

    pub fn bytes_with_tables(self) -> usize {
        self.link_bytes() + 2 * GRANT_TABLE_BYTES
    }
}
