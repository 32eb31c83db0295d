//! The transport as a user names it.

use std::fmt;
use std::str::FromStr;

use super::variables::TRANSPORT;
use crate::{Error, TransportKind};

/// The value of a `--transport` flag: `auto`, `shm`, `rdma` or `tcp`, in any case.
///
/// ```
/// use telpher::{Config, TransportChoice, TransportKind};
///
/// let choice: TransportChoice = "RDMA".parse()?;
/// assert_eq!(choice, TransportChoice::Only(TransportKind::Rdma));
/// let config = Config::new().transport(choice);
/// # Ok::<(), telpher::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum TransportChoice {
    /// The best transport that works, for each pair of ranks.
    #[default]
    Auto,
    /// This transport, or an error that says why it cannot be used.
    Only(TransportKind),
}

impl TransportChoice {
    pub(super) fn named(name: &str) -> Option<Self> {
        let kinds = [TransportKind::Shm, TransportKind::Rdma, TransportKind::Tcp];
        let mut choices = kinds.map(Self::Only).into_iter().chain([Self::Auto]);
        choices.find(|choice| choice.to_string().eq_ignore_ascii_case(name.trim()))
    }

    pub(super) fn only(self) -> Option<TransportKind> {
        match self {
            Self::Auto => None,
            Self::Only(kind) => Some(kind),
        }
    }
}

impl FromStr for TransportChoice {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        Self::named(name).ok_or_else(|| Error::Setting {
            name: "the transport",
            value: name.into(),
            expected: TRANSPORT.expected.into(),
        })
    }
}

impl fmt::Display for TransportChoice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.pad("auto"),
            Self::Only(kind) => kind.fmt(f),
        }
    }
}

/// Lets [`Config::transport`](crate::Config::transport) take a plain [`TransportKind`].
impl From<TransportKind> for Option<TransportChoice> {
    fn from(kind: TransportKind) -> Self {
        Some(TransportChoice::Only(kind))
    }
}
