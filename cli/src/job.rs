//! The job that `check` or `bench` runs in: started by the command itself, or by an outer launcher.

use anyhow::ensure;
use telpher::{Communicator, Config, TransportChoice, TransportKind};

/// The flags that say what job to run.
#[derive(clap::Args)]
pub struct Job {
    /// The number of ranks [default: 2, or as many as a launcher has started]
    #[arg(short = 'n', long, value_name = "N", value_parser = crate::rank_count)]
    ranks: Option<usize>,
    /// auto, shm, rdma or tcp [default: TELPHER_TRANSPORT, or auto]
    #[arg(long, value_name = "T")]
    transport: Option<TransportChoice>,
}

impl Job {
    /// How many ranks to start, if no launcher has.
    pub fn ranks(&self) -> usize {
        self.ranks.unwrap_or(2)
    }

    /// Whether `--transport` names `transport`.
    pub fn asks_for(&self, transport: TransportKind) -> bool {
        self.transport == Some(TransportChoice::Only(transport))
    }

    /// Joins the job. If no launcher started this process, it acts as the launcher and exits when the job ends.
    pub async fn join(&self) -> anyhow::Result<Communicator> {
        let world = Config::new().transport(self.transport).launch(self.ranks()).await?;
        let (asked, size) = (self.ranks.unwrap_or(world.size()), world.size());
        ensure!(asked == size, "-n asks for {asked} ranks, but the launcher has started {size}");
        Ok(world)
    }
}

/// Describes the job, such as "4 ranks over shm". Rank 0 connects to every other rank to find the transports. The other
/// ranks print nothing, so they get an empty string.
pub async fn describe(world: &Communicator) -> anyhow::Result<String> {
    if world.rank() != 0 {
        return Ok(String::new());
    }
    let mut transports = vec![];
    for rank in 1..world.size() {
        let transport = world.peer(rank)?.route().await?.transport().to_string();
        if !transports.contains(&transport) {
            transports.push(transport);
        }
    }
    Ok(match world.size() {
        1 => "1 rank".into(),
        size => format!("{size} ranks over {}", transports.join(" and ")),
    })
}
