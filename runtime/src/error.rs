//! The one error type of the API.

#![forbid(unsafe_code)]

use std::io;
use std::sync::Arc;

use crate::TransportKind;

/// A `Result` whose error is Telpher's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an operation failed.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting has a value that cannot be used.
    #[error("{name} cannot be `{value}`: {expected}")]
    #[non_exhaustive]
    Setting {
        /// The setting, as its environment variable is called.
        name: &'static str,
        /// The value that it was given.
        value: String,
        /// What it should be.
        expected: String,
    },

    /// A transport that is needed cannot be used.
    #[error("the {transport} transport is unusable: {cause}")]
    #[non_exhaustive]
    Transport {
        /// The transport.
        transport: TransportKind,
        /// Why, and what to do about it.
        cause: String,
    },

    /// The job could not be started or joined.
    #[error("cannot start the job: {cause}")]
    #[non_exhaustive]
    Startup {
        /// Why, and what to do about it.
        cause: String,
    },

    /// The operating system refused something.
    #[error("cannot {action}: {cause}")]
    #[non_exhaustive]
    System {
        /// What Telpher tried to do.
        action: String,
        /// The system's answer.
        cause: Arc<io::Error>,
    },
}

impl Error {
    pub(crate) fn system(action: impl Into<String>, cause: impl Into<io::Error>) -> Self {
        Self::System { action: action.into(), cause: Arc::new(cause.into()) }
    }
}
