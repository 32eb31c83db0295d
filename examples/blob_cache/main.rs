//! A cache of large values: a server, and clients that are killed and restarted while the others go on.
//!
//! Requests and replies are short serde values. The data moves one-sidedly: a client exposes its
//! buffer as a region, and the server gets a value from it or puts one into it.

mod client;
mod demonstration;
mod protocol;
mod server;

use anyhow::Result;
use clap::{Parser, Subcommand};
use telpher::{Config, TransportChoice};

/// Runs a server with clients of its own, or just one of the two.
#[derive(Parser)]
struct Args {
    #[command(subcommand)]
    role: Option<Role>,
    /// The number of clients to start
    #[arg(long, value_name = "N", default_value_t = 3)]
    clients: usize,
    /// How many times to kill one
    #[arg(long, value_name = "N", default_value_t = 5)]
    kills: usize,
    /// auto, shm, rdma or tcp
    #[arg(long, value_name = "T", global = true)]
    transport: Option<TransportChoice>,
}

#[derive(Subcommand)]
enum Role {
    /// Serve at ADDRESS. Off loopback, set TELPHER_KEY on both sides.
    Server { address: String },
    /// Store and fetch values at ADDRESS, check them, and reconnect if the server goes
    Client {
        address: String,
        /// Stop after this many values
        #[arg(long, value_name = "N", default_value_t = u64::MAX, hide_default_value = true)]
        rounds: u64,
    },
}

#[tokio::main]
async fn main() -> Result<()> {
    let args = Args::parse();
    let config = Config::new().transport(args.transport);
    match args.role {
        Some(Role::Server { address }) => {
            let listener = config.listen(address).await?;
            println!("listening at {}", listener.address());
            Ok(server::serve(listener).await?)
        }
        Some(Role::Client { address, rounds }) => client::run(&config, &address, rounds).await,
        None => demonstration::run(&config, args.clients, args.kills).await,
    }
}
