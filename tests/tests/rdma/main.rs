//! What only RDMA can get wrong, through the public API and with ranks as processes.

mod connections;
mod links;
mod memory;
mod work_requests;

use std::time::Duration;
use std::{env, process};

use telpher::testing::{Hooks, Rules};
use telpher::{Communicator, Config, Launcher, TransportKind};
use telpher_harness::block_on;

/// For one rank, on a strict card and without the liveness probe.
fn over_rdma() -> Config {
    Config::new().transport(TransportKind::Rdma).rdma_hooks(Hooks::new(Rules::default()))
}

async fn join(config: Config) -> Communicator {
    let world = config.init().await.unwrap();
    let other = world.peer((world.rank() + 1) % world.size()).unwrap();
    assert_eq!(other.transport(), Some(TransportKind::Rdma));
    world
}

/// Runs the calling test again as each of `ranks` processes, which run `main` with their rank. All
/// must succeed, except that the rank `victim` must be killed.
fn job(ranks: usize, victim: Option<usize>, main: impl AsyncFnOnce(usize)) {
    const FINISHED: i32 = 42;
    if let Ok(rank) = env::var("TELPHER_RANK") {
        let _watchdog = telpher_harness::process::watchdog(Duration::from_secs(240));
        block_on(main(rank.parse().unwrap()));
        process::exit(FINISHED);
    }
    // The shell hides the victim's death from the launcher, which would end the others.
    let victim = victim.unwrap_or(ranks);
    let script = format!(
        r#""$0" "$@" >/dev/null; [ $? = $((TELPHER_RANK == {victim} ? 137 : {FINISHED})) ]"#
    );
    let arguments = telpher_harness::process::this_test(&["-c", &script]);
    let status = block_on(Launcher::new("sh").args(arguments).ranks(ranks).run());
    assert_eq!(status.unwrap(), 0);
}
