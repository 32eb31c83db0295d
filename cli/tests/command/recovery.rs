//! The exit status of a job that goes on without some of its ranks.

use rustix::process::Signal;
use telpher::Config;
use telpher::datatype::Op;

use crate::process::Start;
use crate::program::{KILLED, Program, WithVariables, case, raise};

#[test]
fn program_that_starts_its_own_ranks_succeeds_only_if_they_recover() {
    let program = Program::new(async || {
        let world = Config::new().keep_going(true).launch(4).await?;
        assert!(world.agree(true).await?.value);
        if world.rank() == 0 {
            raise(Signal::KILL);
        }
        assert!(world.barrier().await.is_err());
        if case() == "stop" {
            return Ok(());
        }
        let rest = world.shrink().await?;
        println!("sum {}", rest.allreduce_one(Op::Sum, world.rank()).await?);
        anyhow::ensure!(case() != "fail" || rest.rank() != 1, "a survivor fails");
        Ok(rest.close().await?)
    });
    assert_eq!(program.alone().case("recover").finish().exits(0).lines("sum"), ["sum 6"; 3]);
    program.alone().case("stop").finish().exits(KILLED);
    program.alone().case("fail").finish().exits(1);
}

#[test]
fn rank_that_has_only_dropped_a_communicator_still_fails_the_job() {
    let program = Program::new(async || {
        let world = Config::new().keep_going(true).launch(3).await?;
        if let Some(part) = Some(world.dup().await?).filter(|_| world.rank() != 2) {
            assert_eq!(part.shrink().await?.size(), 2);
        }
        world.barrier().await?;
        anyhow::ensure!(world.rank() != 2, "it cannot write its results");
        Ok(())
    });
    program.alone().finish().exits(1).says("it cannot write its results");
}
