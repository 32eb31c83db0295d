//! Every `TELPHER_*` variable: its name, how it is read, and which values it can have.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::PathBuf;
use std::sync::{LazyLock, Once};
use std::time::Duration;

use telpher_auth::Key;

use super::placement::Placement;
use super::{MAX_CONNECTION_ID, Settings, TransportChoice};
use crate::network::Network;
use crate::warning::warn;
use crate::{Error, Result};

// These tell a process which job it belongs to, and as which rank.
pub(crate) const RANK: &str = "TELPHER_RANK";
pub(crate) const SIZE: &str = "TELPHER_SIZE";
pub(crate) const LAUNCHER: &str = "TELPHER_LAUNCHER";
pub(crate) const MEETING: &str = "TELPHER_MEETING";
pub(crate) const JOB: &str = "TELPHER_JOB";
pub(crate) const LAUNCHER_KEY: &str = "TELPHER_LAUNCHER_KEY";
pub(crate) const KEY: &str = "TELPHER_KEY";

pub(super) const TRANSPORT: Variable<TransportChoice> = Variable {
    name: "TELPHER_TRANSPORT",
    expected: "it must be auto, shm, rdma or tcp",
    parse: TransportChoice::named,
    allows: |_| true,
    show: ToString::to_string,
};
pub(super) const EAGER_LIMIT: Variable<usize> = size("TELPHER_EAGER_LIMIT");
pub(super) const UNEXPECTED_BYTES: Variable<usize> = size("TELPHER_UNEXPECTED_BYTES");
pub(super) const UNEXPECTED_MESSAGES: Variable<usize> = Variable {
    name: "TELPHER_UNEXPECTED_MESSAGES",
    expected: "it must be a count from 1 to 1073741824",
    allows: |messages| (1..=1 << 30).contains(messages),
    ..QUEUE_DEPTH
};
pub(super) const BUFFERED_BYTES: Variable<usize> = size("TELPHER_BUFFERED_BYTES");
pub(super) const RECV_VEC_LIMIT: Variable<usize> = size("TELPHER_RECV_VEC_LIMIT");
pub(super) const QUEUE_DEPTH: Variable<usize> = Variable {
    name: "TELPHER_QUEUE_DEPTH",
    expected: "it must be a count from 4 to 65536",
    parse: parse_size,
    allows: |frames| (4..=1 << 16).contains(frames),
    show: ToString::to_string,
};
pub(super) const NETWORK: Variable<String> = Variable {
    name: "TELPHER_NETWORK",
    expected: "it must name interfaces, subnets or addresses, such as eth0 or ib0,10.1.0.0/16",
    parse: |text| Some(text.into()),
    allows: |text| Network::parse(text).is_some(),
    show: |text| Network::parse(text).map_or_else(|| text.clone(), |network| network.to_string()),
};
pub(super) const TRAFFIC_CLASS: Variable<u8> = Variable {
    name: "TELPHER_TRAFFIC_CLASS",
    expected: "it must be a number from 0 to 255, such as 104 or 0x68, or a DSCP, such as dscp 26",
    parse: parse_traffic_class,
    allows: |_| true,
    show: ToString::to_string,
};
pub(super) const SERVICE_LEVEL: Variable<u8> = Variable {
    name: "TELPHER_SERVICE_LEVEL",
    expected: "it must be a number from 0 to 15",
    parse: parse_byte,
    allows: |&level| level <= 15,
    show: ToString::to_string,
};
pub(super) const PINNED_BUDGET: Variable<usize> = Variable {
    expected: "it must be a size of at least 64 KiB, such as 4M or 1 GiB",
    allows: |&bytes| bytes >= 64 << 10,
    ..size("TELPHER_PINNED_BUDGET")
};
pub(super) const LINK_TIMEOUT: Variable<Duration> = Variable {
    name: "TELPHER_LINK_TIMEOUT",
    expected: "it must be a time from 2 seconds to 12 hours, such as 30 or 5 min",
    allows: |time| (Duration::from_secs(2)..=Duration::from_hours(12)).contains(time),
    ..START_TIMEOUT
};
pub(super) const START_TIMEOUT: Variable<Duration> = Variable {
    name: "TELPHER_START_TIMEOUT",
    expected: "it must be a time from 1 ms to 30 days, such as 90, 500ms or 5 min",
    parse: parse_time,
    allows: |time| (Duration::from_millis(1)..=Duration::from_hours(30 * 24)).contains(time),
    show: |time| humantime::format_duration(*time).to_string(),
};
pub(super) const CONNECT_TIMEOUT: Variable<Duration> =
    Variable { name: "TELPHER_CONNECT_TIMEOUT", ..START_TIMEOUT };
/// Zero turns the report off.
pub(super) const HANG_REPORT: Variable<Duration> = Variable {
    name: "TELPHER_HANG_REPORT",
    expected: "it must be off, or a time from 1 ms to 30 days, such as 90, 500ms or 5 min",
    parse: |text| match parse_switch(text) {
        Some(false) => Some(Duration::ZERO),
        _ => parse_time(text),
    },
    allows: |time| time.is_zero() || (START_TIMEOUT.allows)(time),
    show: |time| if time.is_zero() { AUTO.into() } else { (START_TIMEOUT.show)(time) },
};
pub(super) const MAX_CONNECTIONS: Variable<usize> = Variable {
    name: "TELPHER_MAX_CONNECTIONS",
    expected: "it must be a count from 1 to 1048576",
    allows: |count| (1..=MAX_CONNECTION_ID).contains(count),
    ..QUEUE_DEPTH
};
pub(super) const MAX_HANDSHAKES: Variable<usize> =
    Variable { name: "TELPHER_MAX_HANDSHAKES", ..MAX_CONNECTIONS };
pub(crate) const KEYLESS: Variable<bool> = Variable {
    name: "TELPHER_KEYLESS",
    expected: "it must be yes or no",
    parse: parse_switch,
    allows: |_| true,
    show: |&is_on| if is_on { "yes" } else { "no" }.into(),
};

pub(super) const TRACE: Variable<PathBuf> = Variable {
    name: "TELPHER_TRACE",
    expected: "it must be off, or the name of a file, such as trace.json",
    parse: |text| match parse_switch(text) {
        Some(is_on) => (!is_on).then(PathBuf::new),
        // A name that is not UTF-8 has been altered, and would be another file's.
        None => (!text.contains(char::REPLACEMENT_CHARACTER)).then(|| text.into()),
    },
    allows: |_| true,
    show: |path| {
        if path.as_os_str().is_empty() { AUTO.into() } else { path.display().to_string() }
    },
};
pub(super) const KEEP_GOING: Variable<bool> = Variable { name: "TELPHER_KEEP_GOING", ..KEYLESS };

/// Only the launcher reads this variable.
pub(crate) const GRACE: Variable<Duration> = Variable {
    name: "TELPHER_GRACE",
    expected: "it must be a time of at most 30 days, such as 0, 90 or 5 min",
    allows: |time| *time <= Duration::from_hours(30 * 24),
    ..START_TIMEOUT
};

/// The variables that are not behind a setting. The datatype crate's tests read the last.
const OTHERS: [&str; 9] =
    [RANK, SIZE, LAUNCHER, LAUNCHER_KEY, MEETING, JOB, KEY, GRACE.name, "TELPHER_DATATYPE_CASES"];

static KNOWN: LazyLock<Vec<String>> = LazyLock::new(|| {
    let settings = Settings::default().description.into_iter().map(|(name, _)| name);
    settings.chain(OTHERS.map(String::from)).collect()
});

/// The value that leaves a setting to Telpher, as if the variable were not set.
const AUTO: &str = "auto";

/// The variable behind one setting.
pub(crate) struct Variable<T> {
    pub name: &'static str,
    pub expected: &'static str,
    parse: fn(&str) -> Option<T>,
    allows: fn(&T) -> bool,
    show: fn(&T) -> String,
}

impl<T> Variable<T> {
    /// The builder's value, or else the variable's. A bad variable is an error either way.
    pub fn choose(&self, built: Option<T>, environment: &Environment) -> Result<Option<T>> {
        let refuse =
            |value| Error::Setting { name: self.name, value, expected: self.expected.into() };
        let typed = environment
            .get(self.name)
            .filter(|text| !text.eq_ignore_ascii_case(AUTO))
            .map(|text| (self.parse)(text).filter(self.allows).ok_or_else(|| refuse(text.into())))
            .transpose()?;
        match built {
            Some(value) if !(self.allows)(&value) => Err(refuse((self.show)(&value))),
            built => Ok(built.or(typed)),
        }
    }
}

/// Chooses the value of one setting after another, and describes each choice.
pub(super) struct Reader<'a> {
    pub env: &'a Environment,
    pub description: Vec<(String, String)>,
}

impl Reader<'_> {
    /// Reads a setting that has no default.
    pub fn optional<T>(&mut self, variable: Variable<T>, built: Option<T>) -> Result<Option<T>> {
        let value = variable.choose(built, self.env)?;
        let shown = value.as_ref().map_or_else(|| AUTO.into(), variable.show);
        self.description.push((variable.name.into(), shown));
        Ok(value)
    }

    pub fn or<T>(&mut self, variable: Variable<T>, built: Option<T>, default: T) -> Result<T> {
        let value = variable.choose(built, self.env)?.unwrap_or(default);
        self.description.push((variable.name.into(), (variable.show)(&value)));
        Ok(value)
    }
}

const fn size(name: &'static str) -> Variable<usize> {
    Variable {
        name,
        expected: "it must be a size, such as 4096, 64k or 1.5 MiB",
        parse: parse_size,
        allows: |_| true,
        show: show_size,
    }
}

/// Every suffix is a power of 1024: nobody who types `64KB` for a buffer means 64,000.
fn parse_size(text: &str) -> Option<usize> {
    parse_size::Config::new().with_binary().parse_size(text).ok()?.try_into().ok()
}

fn show_size(&bytes: &usize) -> String {
    [(30, "GiB"), (20, "MiB"), (10, "KiB")]
        .into_iter()
        .find(|&(shift, _)| bytes != 0 && bytes.trailing_zeros() >= shift)
        .map_or_else(|| bytes.to_string(), |(shift, unit)| format!("{} {unit}", bytes >> shift))
}

fn parse_byte(text: &str) -> Option<u8> {
    match text.to_lowercase().strip_prefix("0x") {
        Some(digits) => u8::from_str_radix(digits, 16).ok(),
        None => text.parse().ok(),
    }
}

/// Switches are set up by DSCP, which is the top six bits of the class.
fn parse_traffic_class(text: &str) -> Option<u8> {
    match text.to_lowercase().strip_prefix("dscp") {
        Some(dscp) => parse_byte(dscp.trim_start_matches([' ', '=', ':']))?.checked_mul(4),
        None => parse_byte(text),
    }
}

fn parse_switch(text: &str) -> Option<bool> {
    match &*text.to_lowercase() {
        "yes" | "true" | "on" | "1" => Some(true),
        "no" | "false" | "off" | "none" | "0" => Some(false),
        _ => None,
    }
}

/// A bare number counts seconds. Case is ignored, so `5M` is not five months.
fn parse_time(text: &str) -> Option<Duration> {
    match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(&text.to_lowercase()).ok(),
    }
}

/// The variables of a process. An empty variable counts as not set.
///
/// The type is not `Debug`, since it holds the key.
#[derive(Default)]
pub(crate) struct Environment {
    texts: BTreeMap<String, String>,
    /// The key, if it is not valid UTF-8. Lossy conversion could make two such keys equal.
    raw_key: Option<Key>,
}

impl Environment {
    pub fn of_this_process() -> Self {
        std::env::vars_os().collect()
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.texts.get(name).map(|value| value.trim()).filter(|value| !value.is_empty())
    }

    pub fn has(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    pub fn key(&self) -> Result<Option<Key>> {
        match self.get(KEY) {
            // A user who writes `auto` expects Telpher to generate a secret, and it does not.
            Some(text) if text.eq_ignore_ascii_case(AUTO) => {
                Err(Error::setting(KEY, text, "a secret of your own, or not be set"))
            }
            secret => Ok(self.raw_key.or(secret.map(|text| Key::from_passphrase(text.as_bytes())))),
        }
    }

    pub(super) fn unknown_names(&self) -> impl Iterator<Item = &str> {
        let is_unknown = |name: &&String| {
            name.starts_with("TELPHER_")
                && !name.starts_with("TELPHER_TEST_")
                && !KNOWN.contains(name)
        };
        self.texts.keys().filter(is_unknown).map(String::as_str)
    }

    /// Warns once for the whole job, whose ranks share their environment.
    pub(super) fn warn_of_unknown_names(&self) {
        static WARNED: Once = Once::new();
        if Placement::read(self).ok().flatten().is_none_or(|placement| placement.rank == 0) {
            WARNED.call_once(|| {
                for name in self.unknown_names() {
                    let advice = advice(name);
                    warn(format_args!("{name} is not a setting, and is ignored ({advice})"));
                }
            });
        }
    }
}

/// What to do about a name that is not a setting.
pub(super) fn advice(unknown: &str) -> String {
    /// A name that needs more edits than this is not taken for a typo.
    const MAX_TYPOS: usize = 3;
    KNOWN
        .iter()
        .map(|known| (strsim::osa_distance(unknown, known), known))
        .min()
        .filter(|&(typos, known)| typos <= MAX_TYPOS && 3 * typos + "TELPHER_".len() < known.len())
        .map_or("`telpher info` lists them".into(), |(_, known)| format!("did you mean {known}?"))
}

/// A later variable replaces an earlier one of the same name.
impl<N: AsRef<OsStr>, V: AsRef<OsStr>> FromIterator<(N, V)> for Environment {
    fn from_iter<I: IntoIterator<Item = (N, V)>>(variables: I) -> Self {
        let text = |text: &OsStr| text.to_string_lossy().into_owned();
        let (mut texts, mut raw_key) = (BTreeMap::new(), None);
        for (name, value) in variables {
            let (name, value) = (name.as_ref(), value.as_ref());
            if name == KEY {
                let bytes = value.as_encoded_bytes().trim_ascii();
                raw_key = value.to_str().is_none().then(|| Key::from_passphrase(bytes));
            }
            texts.insert(text(name), text(value));
        }
        Self { texts, raw_key }
    }
}
