//! Lets a test be the program that its ranks run.

use std::process::Command;

use futures::future::LocalBoxFuture;
use rustix::process::{Signal, getpid, kill_process};

use crate::process::{TELPHER, command};

const IS_PROGRAM: &str = "TELPHER_TEST_PROGRAM";
const CASE: &str = "TELPHER_TEST_CASE";

/// The status of a job whose first failure was a `SIGKILL`.
pub const KILLED: i32 = 137;

/// The test binary, told to run only the current test.
pub struct Program(Vec<String>);

impl Program {
    /// In the test process, returns a way to start this test as a program. In that program, runs `main` and exits.
    pub fn new(main: impl AsyncFnOnce() -> anyhow::Result<()>) -> Self {
        Self::erased(Box::pin(async { main().await }))
    }

    fn erased(main: LocalBoxFuture<'_, anyhow::Result<()>>) -> Self {
        if std::env::var_os(IS_PROGRAM).is_some() {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            let result = runtime.unwrap().block_on(main);
            std::process::exit(result.map_err(|error| eprintln!("{error:#}")).is_err().into());
        }
        let binary = std::env::current_exe().unwrap().display().to_string();
        let test = std::thread::current().name().unwrap().to_owned();
        Self(vec![binary, test, "--exact".into(), "--nocapture".into(), "--quiet".into()])
    }

    /// The program by itself.
    pub fn alone(&self) -> Command {
        self.under(&["env"])
    }

    /// The program as `ranks` ranks of `telpher run`, each under `wrapper`.
    pub fn job(&self, ranks: usize, wrapper: &[&str]) -> Command {
        self.under(&[&[TELPHER, "run", "-n", &ranks.to_string(), "--"], wrapper].concat())
    }

    /// The program as a job whose other ranks go on when one fails.
    pub fn keep_going(&self, ranks: usize) -> Command {
        self.under(&[TELPHER, "run", "--keep-going", "-n", &ranks.to_string(), "--"])
    }

    pub fn under(&self, wrapper: &[&str]) -> Command {
        let mut command = command(wrapper[0], &wrapper[1..]);
        command.args(&self.0).env(IS_PROGRAM, "1");
        command
    }
}

pub trait WithVariables {
    /// Sets what [`case`] returns in the program.
    fn case(&mut self, case: impl ToString) -> &mut Self;
    /// Sets variables from words such as `RANK=0 WORLD_SIZE=2`.
    fn variables(&mut self, assignments: &str) -> &mut Self;
}

impl WithVariables for Command {
    fn case(&mut self, case: impl ToString) -> &mut Self {
        self.env(CASE, case.to_string())
    }

    fn variables(&mut self, assignments: &str) -> &mut Self {
        self.envs(assignments.split(' ').map(|word| word.split_once('=').unwrap()))
    }
}

pub fn case() -> String {
    std::env::var(CASE).unwrap()
}

/// This process's rank, before it has joined.
pub fn rank() -> usize {
    std::env::var("TELPHER_RANK").unwrap().parse().unwrap()
}

/// Prints the line that `Running::pids` waits for.
pub fn announce() {
    println!("pid {}", std::process::id());
}

pub fn raise(signal: Signal) {
    kill_process(getpid(), signal).unwrap();
}
