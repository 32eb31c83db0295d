//! What Telpher's own tests need beyond the API.

#![forbid(unsafe_code)]

use futures::future::join_all;

use crate::bootstrap::{local, mesh};
pub use crate::protocol::Audit;
use crate::{Communicator, Config, Result};

/// Connects one rank for each of `configs`, within this process but over the real transports.
///
/// # Errors
/// The first rank's error, if any fails.
pub async fn connect(configs: &[Config]) -> Result<Vec<Communicator>> {
    let ranks = local::meetings(configs.len() as u32).into_iter().zip(configs);
    let ranks = ranks
        .map(async |(mut meeting, config)| mesh::connect(&mut meeting, config.resolve()?).await);
    join_all(ranks).await.into_iter().collect()
}
