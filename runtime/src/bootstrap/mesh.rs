//! Choosing a transport for each pair of ranks, and connecting them.
//!
//! The transports are tried in turn, the fastest first. Each is opened only by the ranks that still
//! have a pair which could use it, so a job on one machine never touches an RDMA device. Every rank
//! sees every result, so all come to the same routes or the same error.

#![forbid(unsafe_code)]

use std::time::{Duration, Instant};

use telpher_shm::Arena;

use super::Meeting;
use super::card::{Attempts, Card, Opened};
use super::connecting::Connecting;
use crate::config::Settings;
use crate::network::Reach;
use crate::protocol::Route;
use crate::transport::in_process::InProcess;
use crate::transport::shm::Shm;
use crate::transport::tcp::Tcp;
use crate::transport::{Identity, PeerId, Transport};
use crate::{Communicator, Error, Result, TransportKind};

/// How long a rank with a core of its own looks for an answer before it sleeps. A sleep and its
/// wake-up cost about as much.
const SPIN: Duration = Duration::from_micros(50);
const LONGEST_SPIN: Duration = Duration::from_millis(1);

/// Connects this rank to every other, and starts it.
pub(crate) async fn connect(meeting: &mut dyn Meeting, settings: Settings) -> Result<Communicator> {
    let identity = meeting.identity();
    let cards = meeting.exchange(Card::of_this_rank(&settings).encode()).await?;
    let cards = decode_all(&cards, Card::decode)?;
    let mut mesh = Mesh::new(identity, &cards, &settings)?;
    for kind in [TransportKind::Shm, TransportKind::Rdma, TransportKind::Tcp] {
        mesh.try_transport(meeting, kind).await?;
    }
    // Nobody sends, or leaves, until everybody has stopped taking events outside the protocol.
    meeting.exchange(Vec::new()).await?;
    mesh.check_complete()?;

    let Mesh { transports, chosen, arena, uses_network, .. } = mesh;
    let routes = cards.iter().zip(chosen);
    let routes: Vec<_> =
        routes.map(|(card, transport)| Route { transport, allowance: card.allowance }).collect();
    let has_company = cards.len() > 1 && !cards[identity.me.index()].is_crowded_by(&cards);
    let spin = if has_company { SPIN } else { Duration::ZERO };
    let hosts = vec![0; cards.len()];
    let world =
        Communicator::start(identity.me, transports, &routes, &hosts, arena, &settings, spin)?;
    if uses_network {
        let round_trip = measure_round_trip(&world).await?;
        if has_company {
            world.set_spin((4 * round_trip).clamp(SPIN, LONGEST_SPIN));
        }
    }
    Ok(world)
}

async fn measure_round_trip(world: &Communicator) -> Result<Duration> {
    let steps = world.size().next_power_of_two().ilog2();
    let mut fastest = Duration::MAX;
    world.barrier().await?;
    for _ in 0..3 {
        // A rank can be one barrier ahead, so only two in a row must take a round trip.
        let start = Instant::now();
        world.barrier().await?;
        world.barrier().await?;
        fastest = fastest.min(start.elapsed() / steps);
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

/// Two ranks. The higher connects to the lower.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Pair {
    high: usize,
    low: usize,
}

struct Mesh<'a> {
    identity: Identity,
    cards: &'a [Card],
    settings: &'a Settings,
    arena: Arena,
    transports: Vec<Box<dyn Transport>>,
    /// For each rank, the index of the transport that reaches it.
    chosen: Vec<usize>,
    /// The transports that have been tried, which also says which pairs of the job have a link.
    trials: Vec<Trial>,
    uses_network: bool,
}

/// What became of one transport.
struct Trial {
    kind: TransportKind,
    opened: Vec<Opened>,
    attempts: Vec<Attempts>,
}

impl<'a> Mesh<'a> {
    fn new(identity: Identity, cards: &'a [Card], settings: &'a Settings) -> Result<Self> {
        let named = |(rank, card): (usize, &Card)| Some((rank, card.transport?));
        let mut named = cards.iter().enumerate().filter_map(named);
        if let Some((first, kind)) = named.next() {
            let cause = match named.find(|(_, other)| *other != kind) {
                Some((rank, other)) => {
                    Some(format!("rank {first} asks for it, and rank {rank} for {other}"))
                }
                None if kind == TransportKind::InProcess && cards.len() > 1 => {
                    Some("the ranks are processes of their own".to_owned())
                }
                None => None,
            };
            if let Some(cause) = cause {
                return Err(Error::Transport { transport: kind, cause });
            }
        }
        let me = identity.me.0;
        let to_itself = InProcess::mesh(me..me + 1, settings).map(|own| Box::new(own) as Box<_>);
        Ok(Self {
            identity,
            cards,
            settings,
            arena: Arena::new(),
            transports: to_itself.collect(),
            chosen: vec![0; cards.len()],
            trials: Vec::new(),
            uses_network: false,
        })
    }

    fn allows(&self, pair: Pair, kind: TransportKind) -> bool {
        self.accepts(pair.high, kind) && self.accepts(pair.low, kind)
    }

    fn accepts(&self, rank: usize, kind: TransportKind) -> bool {
        self.cards[rank].transport.is_none_or(|named| named == kind)
    }

    fn is_linked(&self, pair: Pair) -> bool {
        self.trials.iter().any(|trial| trial.attempts[pair.high].has_reached(pair.low))
    }

    /// This rank's pairs that have no link yet.
    fn own_unlinked(&self) -> impl Iterator<Item = Pair> {
        let me = self.identity.me.index();
        let others = (0..self.cards.len()).filter(move |&other| other != me);
        let pairs = others.map(move |other| Pair { high: other.max(me), low: other.min(me) });
        pairs.filter(|&pair| !self.is_linked(pair))
    }

    /// The first pair among `ranks`, which are in order, that has no link yet.
    fn first_unlinked(&self, ranks: impl Iterator<Item = usize> + Clone) -> Option<Pair> {
        // Counting spares a look at each pair of a rank that has reached all below it.
        let reached = |high: usize| -> usize {
            self.trials.iter().map(|trial| trial.attempts[high].count_reached()).sum()
        };
        ranks.clone().filter(|&high| reached(high) < high).find_map(|high| {
            let lower = ranks.clone().take_while(|&low| low < high);
            lower.map(|low| Pair { high, low }).find(|&pair| !self.is_linked(pair))
        })
    }

    fn open(&self, kind: TransportKind) -> Result<Box<dyn Transport>> {
        match kind {
            #[cfg(feature = "rdma")]
            TransportKind::Rdma => {
                Ok(Box::new(crate::transport::rdma::Rdma::open(self.identity, self.settings)?))
            }
            #[cfg(not(feature = "rdma"))]
            TransportKind::Rdma => Err(Error::Transport {
                transport: kind,
                cause: "this program was built without Telpher's `rdma` feature".to_owned(),
            }),
            TransportKind::Tcp => {
                let is_local = self.cards.iter().all(|card| card.machine == self.cards[0].machine);
                let reach = if is_local { Reach::Loopback } else { Reach::Network };
                Ok(Box::new(Tcp::open(self.identity, self.settings, reach)?))
            }
            _ => Ok(Box::new(Shm::open(self.identity, self.settings, &self.arena)?)),
        }
    }

    /// Links every pair that is still without a link and can use `kind`.
    async fn try_transport(
        &mut self,
        meeting: &mut dyn Meeting,
        kind: TransportKind,
    ) -> Result<()> {
        let me = self.identity.me.index();
        let willing = (0..self.cards.len()).filter(|&rank| self.accepts(rank, kind));
        if self.cards.iter().all(|card| card.transport != Some(kind))
            && self.first_unlinked(willing).is_none()
        {
            return Ok(());
        }
        let pairs: Vec<_> = self.own_unlinked().filter(|&pair| self.allows(pair, kind)).collect();
        let is_named = self.settings.transport == Some(kind);
        let is_needed = is_named || !pairs.is_empty();
        let transport = is_needed.then(|| self.open(kind));
        let opened = match &transport {
            Some(Ok(transport)) => Ok(transport.address()),
            Some(Err(Error::Transport { cause, .. })) => Err(cause.clone()),
            Some(Err(error)) => Err(error.to_string()),
            None => Err("it was not needed".to_owned()),
        };
        let opened = decode_all(&meeting.exchange(Opened(opened).encode()).await?, Opened::decode)?;
        let transport = match transport {
            Some(Err(error)) if is_named => return Err(error),
            transport => transport.and_then(Result::ok),
        };
        // A rank that has just returned its error will take no further part.
        for (rank, (card, Opened(opened))) in self.cards.iter().zip(&opened).enumerate() {
            if let (true, Err(cause)) = (card.transport == Some(kind), opened) {
                let cause = format!("on rank {rank}, {cause}");
                return Err(Error::Transport { transport: kind, cause });
            }
        }

        let mut connecting =
            Connecting::new(transport, self.cards.len(), self.settings.start_timeout)?;
        let lower = pairs.iter().filter(|pair| pair.high == me);
        let lower =
            lower.filter_map(|p| Some((PeerId(p.low as u32), &opened[p.low].0.as_ref().ok()?[..])));
        let attempts = connecting.connect(lower).await;
        let attempts = connecting.during(meeting.exchange(attempts.encode())).await?;
        let attempts = decode_all(&attempts, Attempts::decode)?;
        let mine = pairs.iter().filter(|pair| attempts[pair.high].has_reached(pair.low));
        let mine: Vec<_> = mine.map(|pair| pair.high + pair.low - me).collect();
        connecting.expect(&mine).await?;
        connecting.during(meeting.exchange(Vec::new())).await?;

        if let Some(transport) = connecting.finish(&mine)?.filter(|_| !mine.is_empty()) {
            mine.iter().for_each(|&rank| self.chosen[rank] = self.transports.len());
            self.transports.push(transport);
        }
        let has_linked_any = attempts.iter().any(|attempts| attempts.count_reached() != 0);
        self.uses_network |= kind != TransportKind::Shm && has_linked_any;
        self.trials.push(Trial { kind, opened, attempts });
        Ok(())
    }

    /// Fails if any pair has no link, giving the reasons of this rank's own if it has one.
    fn check_complete(&self) -> Result<()> {
        let any = || self.first_unlinked(0..self.cards.len());
        let Some(pair) = self.own_unlinked().next().or_else(any) else { return Ok(()) };
        let tried = self.trials.iter().filter(|trial| self.allows(pair, trial.kind));
        let tried: Vec<_> = tried.map(|trial| (trial.kind, trial.cause(pair))).collect();
        let ranks = format!("rank {} cannot reach rank {}", pair.high, pair.low);
        Err(match &tried[..] {
            [(transport, cause)] => {
                Error::Transport { transport: *transport, cause: format!("{ranks}: {cause}") }
            }
            _ => {
                let causes = tried.iter().map(|(kind, cause)| format!("; over {kind}, {cause}"));
                Error::Startup { cause: ranks + &causes.collect::<String>() }
            }
        })
    }
}

impl Trial {
    fn cause(&self, pair: Pair) -> String {
        let unopened = [pair.high, pair.low].into_iter().find_map(|rank| {
            Some(format!("on rank {rank}, {}", self.opened[rank].0.as_ref().err()?))
        });
        unopened.unwrap_or_else(|| self.attempts[pair.high].cause(pair.low).to_owned())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_mesh(me: u32, ranks: u32, test: impl FnOnce(Mesh<'_>)) {
        let settings = Settings::default();
        let card = Card::of_this_rank(&settings).encode();
        let cards: Vec<_> = (0..ranks).map(|_| Card::decode(&card).unwrap()).collect();
        test(
            Mesh::new(Identity { me: PeerId(me), ranks, key: [0; 16] }, &cards, &settings).unwrap(),
        );
    }

    /// A list of its pairs would take 80 GB.
    #[test]
    fn rank_of_a_vast_job_lists_only_its_own_pairs() {
        with_mesh(7, 100_000, |mesh| {
            assert_eq!(mesh.own_unlinked().count(), 99_999);
            assert_eq!(mesh.first_unlinked(0..100_000), Some(Pair { high: 1, low: 0 }));
        });
    }

    #[test]
    fn pair_that_no_transport_has_linked_is_found_by_a_rank_outside_it() {
        with_mesh(0, 20, |mut mesh| {
            for (kind, parity) in [(TransportKind::Shm, 0), (TransportKind::Rdma, 1)] {
                let attempts_of = |high: usize| {
                    let mut attempts = Attempts::default();
                    let lower = (parity..high).step_by(2).filter(|&low| (high, low) != (17, 9));
                    lower.for_each(|low| attempts.record(low, Ok(())));
                    attempts
                };
                let attempts = (0..20).map(attempts_of).collect();
                mesh.trials.push(Trial { kind, opened: vec![], attempts });
            }
            assert_eq!(mesh.own_unlinked().next(), None);
            assert_eq!(mesh.first_unlinked(0..20), Some(Pair { high: 17, low: 9 }));
            assert_eq!(mesh.first_unlinked((0..20).filter(|&rank| rank != 9)), None);
        });
    }
}
