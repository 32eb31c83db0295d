//! What only RDMA can get wrong, through the public API and with ranks as processes.

mod connections;
mod in_place;
mod links;
mod memory;
mod work_requests;

use std::time::Duration;
use std::{env, process};

use rustix::process::{Resource, Rlimit, setrlimit};
use telpher::testing::{Counts, Hooks, Rules};
use telpher::{Communicator, Config, Launcher, TransportKind};
use telpher_harness::block_on;

/// For one rank, on a strict card and without the liveness probe.
fn over_rdma() -> Config {
    Config::new().transport(TransportKind::Rdma).rdma_hooks(Hooks::new(Rules::default()))
}

fn limit_locked_memory(bytes: u64) {
    setrlimit(Resource::Memlock, Rlimit { current: Some(bytes), maximum: Some(bytes) }).unwrap();
}

/// What two cards together have been asked for since they had the counts `before`.
fn since(before: [Counts; 2], cards: &[Hooks; 2]) -> Counts {
    let after = cards.each_ref().map(Hooks::counts);
    let more = |field: fn(&Counts) -> usize| {
        after.iter().map(field).sum::<usize>() - before.iter().map(field).sum::<usize>()
    };
    Counts {
        steps: more(|counts| counts.steps),
        registrations: more(|counts| counts.registrations),
        doorbells: more(|counts| counts.doorbells),
        requests: more(|counts| counts.requests),
        writes: more(|counts| counts.writes),
        reads: more(|counts| counts.reads),
        fenced: more(|counts| counts.fenced),
        sends: more(|counts| counts.sends),
        sent_bytes: more(|counts| counts.sent_bytes),
        ..Counts::default()
    }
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
