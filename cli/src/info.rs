//! `telpher info`.

use std::io::{self, Write};
use std::process::ExitCode;

use telpher::datatype::Isa;
use telpher::{Config, Error, Launcher, TransportKind};

pub fn run() -> anyhow::Result<ExitCode> {
    let settings = Config::new().describe()?;
    let machine = [
        ("cores".to_owned(), Launcher::cores()?.to_string()),
        ("vector instructions".to_owned(), Isa::detect().to_string()),
    ];
    section(concat!("telpher ", env!("CARGO_PKG_VERSION")), &machine)?;
    for transport in [TransportKind::Shm, TransportKind::Rdma, TransportKind::Tcp] {
        let (state, facts) = match transport.describe() {
            Ok(facts) => ("usable", facts),
            Err(Error::Transport { cause, .. }) => ("unusable", vec![("cause".into(), cause)]),
            Err(error) => ("unusable", vec![("cause".into(), error.to_string())]),
        };
        section(&format!("\n{transport}: {state}"), &facts)?;
    }
    section("\nsettings", &settings)?;
    Ok(ExitCode::SUCCESS)
}

fn section(title: &str, facts: &[(String, String)]) -> io::Result<()> {
    let width = facts.iter().map(|(name, _)| name.len()).max().unwrap_or(0);
    let mut out = io::stdout().lock();
    writeln!(out, "{title}")?;
    facts.iter().try_for_each(|(name, value)| writeln!(out, "  {name:width$}  {value}"))
}
