//! Errors that say what to do about them.

#![forbid(unsafe_code)]

use std::net::IpAddr;
use std::{fmt, io};

use crate::locked_memory;

/// A `Result` whose error is this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an endpoint could not be opened, or memory not registered.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// No device can serve this endpoint. The text says why.
    #[error("{0}")]
    Unusable(String),

    /// The address that was asked for does not lead to a device.
    #[error("{address} does not belong to an active InfiniBand or RoCE port ({usable})")]
    WrongAddress {
        /// The address.
        address: IpAddr,
        /// Which addresses do.
        usable: String,
    },

    /// More memory would be pinned than this process may lock.
    #[error(
        "cannot register {} for RDMA: the locked-memory limit is {}{} (raise it with `ulimit -l`)",
        Bytes(*needed),
        Bytes(*limit),
        if needed <= limit { format!(", and {} is in use", Bytes(*pinned)) } else { String::new() }
    )]
    LockedMemory {
        /// The bytes that were to be registered.
        needed: usize,
        /// The limit, in bytes.
        limit: usize,
        /// The bytes that the process had pinned already, or had set aside for links.
        pinned: usize,
    },

    /// The kernel or the device refused something.
    #[error("cannot {action}: {cause}{}", advice(cause))]
    System {
        /// What was tried.
        action: &'static str,
        /// The answer.
        cause: io::Error,
    },
}

impl Error {
    /// Whether asking for less memory may succeed.
    pub(crate) fn is_lack_of_memory(&self) -> bool {
        match self {
            Self::System { cause, .. } => cause.kind() == io::ErrorKind::OutOfMemory,
            error => matches!(error, Self::LockedMemory { .. }),
        }
    }

    /// Blames the locked-memory limit for a failed registration, if it is to blame.
    pub(crate) fn explain_registration(self, needed: usize) -> Self {
        let (limit, pinned) = (locked_memory::limit(), locked_memory::pinned());
        match &self {
            Self::System { cause, .. }
                if matches!(cause.raw_os_error(), Some(libc::ENOMEM | libc::EPERM))
                    && needed.saturating_add(pinned) > limit =>
            {
                Self::LockedMemory { needed, limit, pinned }
            }
            _ => self,
        }
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match &error {
            Error::LockedMemory { .. } => io::ErrorKind::OutOfMemory,
            Error::System { cause, .. } => cause.kind(),
            _ => io::ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}

fn advice(cause: &io::Error) -> String {
    match (cause.raw_os_error(), locked_memory::limit()) {
        // Most cards pin their queues too.
        (Some(libc::ENOMEM), limit) if limit != usize::MAX => {
            format!(" (the locked-memory limit is {}; raise it with `ulimit -l`)", Bytes(limit))
        }
        (Some(libc::EACCES), _) => " (check the permissions of /dev/infiniband)".into(),
        (Some(libc::EMFILE), _) => " (raise the limit with `ulimit -n`)".into(),
        _ => String::new(),
    }
}

/// Shows a size exactly, in the largest unit that divides it.
pub(crate) struct Bytes(pub usize);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [(30, "GiB"), (20, "MiB"), (10, "KiB")];
        match units.iter().find(|(shift, _)| self.0 != 0 && self.0.trailing_zeros() >= *shift) {
            Some((shift, unit)) => write!(f, "{} {unit}", self.0 >> shift),
            None => write!(f, "{} bytes", self.0),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn locked_memory_error_mentions_what_is_in_use_only_if_that_matters() {
        let message =
            |needed| Error::LockedMemory { needed, limit: 8 << 20, pinned: 4608 << 10 }.to_string();
        assert_eq!(
            message(64 << 20),
            "cannot register 64 MiB for RDMA: the locked-memory limit is 8 MiB \
             (raise it with `ulimit -l`)"
        );
        assert_eq!(
            message(4 << 20),
            "cannot register 4 MiB for RDMA: the locked-memory limit is 8 MiB, and 4608 KiB is in \
             use (raise it with `ulimit -l`)"
        );
    }
}
