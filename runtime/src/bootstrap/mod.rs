//! How the ranks of a job find each other.

mod card;
mod connecting;
mod guest;
pub(crate) mod host;
pub(crate) mod in_process;
pub(crate) mod join;
pub(crate) mod local;
pub(crate) mod mesh;
#[cfg(test)]
mod tests;
mod wire;

use async_trait::async_trait;

use crate::Result;
use crate::config::variables::{self, Environment};
use crate::transport::Identity;

/// A slow channel among all ranks that exists before any link does.
#[async_trait]
pub(crate) trait Meeting: Send {
    fn identity(&self) -> Identity;

    /// Gives `card` to every rank, and returns every rank's, in rank order.
    ///
    /// It fails, naming the rank, if one leaves without taking part or does not come in time.
    async fn exchange(&mut self, card: Vec<u8>) -> Result<Vec<Vec<u8>>>;
}

/// Whether some launcher has given this process a place in a job.
pub(crate) fn is_launched(environment: &Environment) -> bool {
    let marks = [variables::RANK, variables::SIZE, variables::LAUNCHER];
    marks.into_iter().any(|name| environment.get(name).is_some())
}

/// Bytes that nobody can guess.
fn random() -> [u8; 16] {
    use rustix::rand::{GetRandomFlags, getrandom};

    let mut bytes = [0; 16];
    // A request this short is never cut off, and fails only on kernels too old to have memfds.
    rustix::io::retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))
        .expect("the kernel provides getrandom");
    bytes
}
