//! Ranks under a stand-in for a PMI server, which is stricter than the real ones in `tests/cluster`.

use std::collections::{HashMap, HashSet};
use std::io::{BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::sync::{Arc, Mutex};

use crate::joining::{THREE, greet, greeted, greeter};
use crate::process::{Running, Start, eventually, listens_beyond_loopback};
use crate::program::{Program, WithVariables};

/// Both limits include the terminating zero, as in PMI.
const LONGEST_KEY: usize = 16;
const LONGEST_VALUE: usize = 12;

#[derive(Default)]
struct ServerState {
    ranks: usize,
    /// The commands that it refuses.
    refused: &'static [&'static str],
    /// Values that have been put, which become visible at the next barrier.
    pending: HashMap<String, String>,
    store: HashMap<String, String>,
    names: HashSet<String>,
    in_barrier: Vec<UnixStream>,
    /// The commands of each rank.
    commands: HashMap<usize, Vec<String>>,
}

impl ServerState {
    fn answer(&mut self, rank: usize, line: &str, mut to: &UnixStream) {
        let words: HashMap<_, _> =
            line.split(' ').map(|word| word.split_once('=').unwrap()).collect();
        let command = words["cmd"];
        self.commands.entry(rank).or_default().push(command.into());
        // The reply's further words, or `None` if the command fails.
        let (reply, result) = match command {
            "init" => ("response_to_init", Some("pmi_version=1 pmi_subversion=1".into())),
            "get_maxes" => {
                ("maxes", Some(format!("keylen_max={LONGEST_KEY} vallen_max={LONGEST_VALUE}")))
            }
            "get_my_kvsname" => ("my_kvsname", Some("kvsname=job".into())),
            "put" => {
                let (key, value) = (words["key"], words["value"]);
                let fits = key.len() < LONGEST_KEY && value.len() < LONGEST_VALUE;
                let is_new = self.pending.insert(key.into(), value.into()).is_none();
                ("put_result", (fits && is_new && words["kvsname"] == "job").then(String::new))
            }
            "get" => ("get_result", self.store.get(words["key"]).map(|v| format!("value={v}"))),
            "publish_name" => {
                ("publish_result", self.names.insert(words["service"].into()).then(String::new))
            }
            "lookup_name" => {
                ("lookup_result", self.names.get(words["service"]).map(|_| "port=x".into()))
            }
            "finalize" => ("finalize_ack", Some(String::new())),
            "barrier_in" => return self.enter_barrier(to),
            _ => panic!("PMI has no `{command}`"),
        };
        let _ = match result.filter(|_| !self.refused.contains(&command)) {
            Some(words) => writeln!(to, "cmd={reply} rc=0 {words}"),
            None => writeln!(to, "cmd={reply} rc=-1 msg=no"),
        };
    }

    fn enter_barrier(&mut self, rank: &UnixStream) {
        self.in_barrier.push(rank.try_clone().unwrap());
        if self.in_barrier.len() == self.ranks {
            self.store = self.pending.clone();
            self.in_barrier.drain(..).for_each(|mut rank| _ = writeln!(rank, "cmd=barrier_out"));
        }
    }
}

struct Server(Arc<Mutex<ServerState>>);

impl Server {
    fn new(ranks: usize, refused: &'static [&'static str]) -> Self {
        Self(Arc::new(Mutex::new(ServerState { ranks, refused, ..ServerState::default() })))
    }

    /// Starts a rank, with its socket as standard input. Like the real servers, it hangs up after
    /// `finalize`.
    fn start(&self, command: &mut Command, rank: usize) -> Running {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let (state, ranks) = (self.0.clone(), self.0.lock().unwrap().ranks);
        std::thread::spawn(move || {
            for line in BufReader::new(&ours).lines().map_while(Result::ok) {
                state.lock().unwrap().answer(rank, &line, &ours);
                if line == "cmd=finalize" {
                    break;
                }
            }
        });
        command.variables(&format!("PMI_FD=0 PMI_RANK={rank} PMI_SIZE={ranks}"));
        command.stdin(OwnedFd::from(theirs)).start()
    }

    fn commands(&self, rank: usize) -> Vec<String> {
        self.0.lock().unwrap().commands.get(&rank).cloned().unwrap_or_default()
    }
}

#[test]
fn ranks_join_twice_and_ask_no_more_of_the_launcher_in_a_larger_job() {
    let program = Program::new(async || {
        let (first, second) = (telpher::launch(5).await?, telpher::init().await?);
        assert!(!listens_beyond_loopback());
        greet(second).await?;
        Ok(first.close().await?)
    });
    let [small, large] = [3, 9].map(|ranks| {
        let server = Server::new(ranks, &[]);
        let running: Vec<_> =
            (0..ranks).map(|rank| server.start(&mut program.alone(), rank)).collect();
        let lines = greeted(running);
        assert_eq!(lines.len(), ranks);
        assert!(lines.iter().all(|line| line.contains(&format!("of {ranks}"))));
        assert!((0..ranks).all(|rank| server.commands(rank).last().unwrap() == "finalize"));
        [0, 1, ranks - 1].map(|rank| server.commands(rank))
    });
    assert_eq!(small, large);
}

#[test]
fn rank_that_never_comes_is_named_on_every_other() {
    let program = greeter();
    for (refused, missing, cause) in [
        (&[][..], 0, "rank 0 did not join within 3s"),
        (&[], 1, "rank 1 did not join within 3s"),
        (&["publish_name"], 1, "some rank did not join within 3s"),
    ] {
        let server = Server::new(3, refused);
        let present = [1 - missing, 2];
        let start = |rank| server.start(program.alone().env("TELPHER_START_TIMEOUT", "3s"), rank);
        for rank in present.map(start) {
            rank.finish().exits(1).says(cause);
        }
        // The launcher must see that the job has failed.
        assert!(present.iter().all(|&rank| !server.commands(rank).contains(&"finalize".into())));
    }
}

#[test]
fn rank_that_is_only_late_is_waited_for() {
    let program = greeter();
    let server = Server::new(3, &[]);
    let start = |rank| server.start(program.alone().env("TELPHER_START_TIMEOUT", "20s"), rank);
    let [first, second] = [1, 2].map(start);
    eventually("both have published their names", || server.0.lock().unwrap().names.len() == 2);
    assert_eq!(greeted([first, second, start(0)]), THREE);
}

#[test]
fn key_that_the_user_gives_counts_too() {
    let program = greeter();
    let start =
        |server: &Server, rank, key| server.start(program.alone().env("TELPHER_KEY", key), rank);
    let server = Server::new(3, &[]);
    assert_eq!(greeted([0, 1, 2].map(|rank| start(&server, rank, "same"))), THREE);
    let server = Server::new(2, &[]);
    let _rank_0 = start(&server, 0, "one");
    start(&server, 1, "another").finish().exits(1).says("does not hold the same key");
}

#[test]
fn launcher_that_refuses_is_an_error_that_does_not_show_the_key() {
    let program = greeter();
    for refused in [&["init"], &["get_maxes"], &["put"]] {
        let done = Server::new(2, refused).start(&mut program.alone(), 0).finish().exits(1);
        let expected =
            format!("cannot start the job: the launcher's PMI server refused `{}`\n", refused[0]);
        assert_eq!(done.err, expected);
    }
}

#[test]
fn descriptor_that_is_not_the_launchers_is_an_error() {
    let program = Program::new(async || {
        let (own, _other_end) = UnixStream::pair()?;
        let duplicate =
            |number: String| rustix::io::fcntl_dupfd_cloexec(&own, number.parse().unwrap());
        let _taken = std::env::var("TELPHER_TEST_OWN").ok().map(duplicate).transpose()?;
        greet(telpher::init().await?).await
    });
    let rank = |variables| {
        program.alone().variables("PMI_RANK=1 PMI_SIZE=2").variables(variables).finish()
    };
    for variables in ["PMI_FD=0", "PMI_FD=200", "PMI_FD=200 TELPHER_TEST_OWN=200"] {
        rank(variables).exits(1).says("which is not the launcher's socket");
    }
}

#[test]
fn second_program_of_one_rank_is_refused() {
    let program = greeter();
    let (server, twice) = (Server::new(2, &[]), ["sh", "-c", "\"$0\" \"$@\" && \"$0\" \"$@\""]);
    for rank in [0, 1].map(|rank| server.start(&mut program.under(&twice), rank)) {
        rank.finish().exits(1).says("has another process joined as this rank?");
    }
}
