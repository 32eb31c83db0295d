//! Jobs whose ranks may open few descriptors.

use crate::process::{Start, TELPHER};
use crate::program::Program;

fn all_to_all() -> Program {
    Program::new(async || {
        let world = telpher::init().await?;
        let mut blocks = vec![0u8; 1000 * world.size()];
        world.alltoall(telpher::InPlace, &mut blocks).await?;
        for rank in 0..world.size() {
            world.peer(rank)?.send(0, "").await?;
        }
        for rank in 0..world.size() {
            world.peer(rank)?.recv_vec::<u8>(0).await?;
        }
        Ok(world.barrier().await?)
    })
}

#[test]
fn low_soft_limit_is_raised() {
    let program = all_to_all();
    for transport in ["auto", "tcp"] {
        let mut job = program.job(32, &["prlimit", "--nofile=36:"]);
        job.env("TELPHER_TRANSPORT", transport).finish().exits(0);
    }
}

#[test]
fn low_hard_limit_is_named_in_every_error() {
    let program = all_to_all();
    for transport in ["auto", "tcp"] {
        let run = [TELPHER, "run", "--keep-going", "-n", "32", "--", "prlimit", "--nofile=36"];
        let err = program.under(&run).env("TELPHER_TRANSPORT", transport).finish().exits(1).err;
        let errors: Vec<_> = err.lines().filter(|line| !line.starts_with("telpher: ")).collect();
        assert!(errors.len() == 32 && errors.iter().all(|e| e.contains("ulimit -n")), "{err}");
    }
}
