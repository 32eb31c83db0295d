//! Programs that are not async.

use std::time::Duration;

use telpher::Error;
use telpher::blocking::Wait;
use telpher::datatype::Op;

use crate::process::Start;
use crate::program::Program;

fn solve() -> anyhow::Result<()> {
    let world = telpher::launch(3).wait()?;
    let (rank, size) = (world.rank(), world.size());
    let (right, left) = (world.peer((rank + 1) % size)?, world.peer((rank + size - 1) % size)?);
    let (data, mut into) = (vec![rank; 1 << 20], vec![0; 1 << 20]);
    async { futures::try_join!(right.send(0, &data), left.recv(0, &mut into)) }.wait()?;
    assert!(into.iter().all(|&value| value == left.rank()));
    // The others stop polling and sleep meanwhile.
    std::thread::sleep(Duration::from_millis(if rank == 1 { 100 } else { 0 }));
    let other_thread = || world.allreduce_one(Op::Sum, rank).wait();
    println!("sum {}", std::thread::scope(|scope| scope.spawn(other_thread).join().unwrap())?);
    Ok(world.close().wait()?)
}

#[test]
fn job_runs_on_threads_that_have_no_runtime() {
    let program = Program::new(async || std::thread::spawn(solve).join().unwrap());
    for transport in ["shm", "tcp"] {
        let done = program.alone().env("TELPHER_TRANSPORT", transport).finish().exits(0);
        assert_eq!(done.lines("sum"), ["sum 3"; 3]);
    }
}

fn is_refused() -> bool {
    matches!(async { Ok(()) }.wait(), Err(Error::CannotBlock { .. }))
}

#[test]
fn blocking_is_refused_in_async_code_and_allowed_where_tokio_allows_it() {
    assert!(async { Ok(is_refused()) }.wait().unwrap() && !is_refused());
    let single = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let multi = tokio::runtime::Runtime::new().unwrap();
    for runtime in [&single, &multi] {
        runtime.block_on(async {
            assert!(is_refused());
            assert!(tokio::spawn(async { is_refused() }).await.unwrap());
            assert!(!tokio::task::spawn_blocking(is_refused).await.unwrap());
        });
    }
    assert!(!multi.block_on(async { tokio::task::block_in_place(is_refused) }));
}

#[test]
fn runtime_that_is_entered_and_never_run_holds_up_nothing() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let _context = runtime.enter();
    let ranks = telpher::in_process(2).unwrap();
    ranks[0].close().wait().unwrap();
    assert!(matches!(ranks[1].barrier().wait(), Err(Error::PeerClosed { rank: 0, .. })));
}
