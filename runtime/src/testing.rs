//! What Telpher's own tests need beyond the API.

#![forbid(unsafe_code)]

use futures::future::join_all;
#[cfg(feature = "rdma")]
pub use telpher_rdma::{Counts, Hooks, Rules};

use crate::bootstrap::{local, mesh};
pub use crate::protocol::Audit;
use crate::{Communicator, Config, Result};

/// Connects one rank for each of `configs`, within this process but over the real transports.
///
/// A rank that names no RDMA hooks gets a strict card's default rules, which stop the liveness probe.
///
/// # Errors
/// The first rank's error, if any fails.
pub async fn connect(configs: &[Config]) -> Result<Vec<Communicator>> {
    let ranks = local::meetings(configs.len() as u32).into_iter().zip(configs);
    let ranks = ranks.map(async |(mut meeting, config)| {
        #[cfg(feature = "rdma")]
        let config = match config.rdma_hooks {
            Some(_) => config.clone(),
            None => config.clone().rdma_hooks(Hooks::new(Rules::default())),
        };
        mesh::connect(&mut meeting, config.resolve()?).await
    });
    join_all(ranks).await.into_iter().collect()
}
