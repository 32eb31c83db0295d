//! A server in this process, with client processes that it kills and restarts one after another.

use std::process::Stdio;

use anyhow::{Context, Result};
use futures::future::try_join_all;
use telpher::Config;
use tokio::io::{AsyncBufReadExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout, Command};

use crate::server;

/// How many values every client must handle between two kills.
const VALUES_BETWEEN_KILLS: usize = 4;

struct Client {
    process: Child,
    lines: Lines<BufReader<ChildStdout>>,
}

impl Client {
    /// Runs this program again, with the same flags.
    fn start(address: &str) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(std::env::args_os().skip(1)).args(["client", address]);
        let mut process = command.stdout(Stdio::piped()).kill_on_drop(true).spawn()?;
        let output = process.stdout.take().context("the client has no output")?;
        Ok(Self { process, lines: BufReader::new(output).lines() })
    }

    async fn work(&mut self) -> Result<()> {
        for _ in 0..VALUES_BETWEEN_KILLS {
            self.lines.next_line().await?.context("a client has failed")?;
        }
        Ok(())
    }
}

pub async fn run(config: &Config, count: usize, kills: usize) -> Result<()> {
    let listener = config.listen("127.0.0.1:0").await?;
    let address = listener.address().to_string();
    tokio::spawn(server::serve(listener.clone()));

    let mut clients: Vec<_> = (0..count).map(|_| Client::start(&address)).collect::<Result<_>>()?;
    for victim in (0..count).cycle().take(kills) {
        try_join_all(clients.iter_mut().map(Client::work)).await?;
        clients[victim].process.kill().await?;
        clients[victim] = Client::start(&address)?;
    }
    try_join_all(clients.iter_mut().map(Client::work)).await?;
    for client in &mut clients {
        anyhow::ensure!(client.process.try_wait()?.is_none(), "a client has failed");
        client.process.kill().await?;
    }
    listener.close().await?;
    println!("{count} clients went on through {kills} kills, and every value was right");
    Ok(())
}
