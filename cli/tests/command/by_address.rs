//! Ranks that are each given a rank, a size and an address.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::Command;

use crate::joining::{THREE, greet, greeted, greeter};
use crate::process::{DEADLINE, Running, Start, eventually, listens_beyond_loopback, telpher};
use crate::program::{Program, WithVariables, announce, case};

const KEY: &str = "TELPHER_KEY=open-sesame";

/// A bootstrap address on 127.0.0.2. Holding the same port on 127.0.0.1 keeps other tests from being given it.
struct Meeting {
    address: SocketAddr,
    held: TcpListener,
}

impl Meeting {
    fn new() -> Self {
        let held = TcpListener::bind("127.0.0.1:0").unwrap();
        Self { address: ([127, 0, 0, 2], held.local_addr().unwrap().port()).into(), held }
    }

    fn master(&self) -> String {
        format!("MASTER_ADDR={} MASTER_PORT={}", self.address.ip(), self.address.port())
    }

    /// Makes `command` rank `rank` of `ranks`, with the key.
    fn place(&self, mut command: Command, rank: usize, ranks: usize) -> Command {
        let place = format!("TELPHER_RANK={rank} TELPHER_SIZE={ranks} {KEY}");
        command.variables(&place).env("TELPHER_MEETING", self.address.to_string());
        command
    }

    fn rank(&self, program: &Program, rank: usize) -> Command {
        self.place(program.alone(), rank, 3)
    }

    /// A connection to rank 0, once it listens.
    fn connect(&self) -> TcpStream {
        let mut stream = None;
        eventually("rank 0 listens", || {
            stream = TcpStream::connect(self.address).ok();
            stream.is_some()
        });
        let stream = stream.unwrap();
        stream.set_read_timeout(Some(DEADLINE)).unwrap();
        stream
    }
}

/// Starts three ranks, the last first. `#` in `variables` stands for the rank.
fn start_three(program: &Program, variables: &str) -> [Running; 3] {
    [2, 1, 0]
        .map(|rank| program.alone().variables(&variables.replace('#', &rank.to_string())).start())
}

#[test]
fn every_kind_of_rank_variable_goes_with_either_kind_of_address() {
    let program = Program::new(async || greet(telpher::launch(5).await?).await);
    // Each job reuses the address of the one before.
    let meeting = Meeting::new();
    for place in [
        "TELPHER_RANK=# TELPHER_SIZE=3",
        "RANK=# WORLD_SIZE=3",
        "OMPI_COMM_WORLD_RANK=# OMPI_COMM_WORLD_SIZE=3",
        "SLURM_PROCID=# SLURM_NTASKS=8 SLURM_JOB_ID=1 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=3",
    ] {
        for address in [format!("TELPHER_MEETING={} {KEY}", meeting.address), meeting.master()] {
            assert_eq!(greeted(start_three(&program, &format!("{place} {address}"))), THREE);
        }
        let lost = program.alone().variables(&place.replace('#', "0")).finish().exits(1);
        lost.says("rank 0 of 3, but there is no launcher or address");
    }
}

#[test]
fn rank_0_may_come_first_or_last() {
    let program = Program::new(async || {
        announce();
        greet(telpher::init().await?).await
    });
    let meeting = Meeting::new();
    for order in [[0, 1, 2], [1, 0, 2], [2, 1, 0]] {
        let ranks = order.map(|rank| {
            let running = meeting.rank(&program, rank).start();
            running.pids(1);
            std::thread::sleep(std::time::Duration::from_millis(100));
            running
        });
        assert_eq!(greeted(ranks), THREE);
    }
}

#[test]
fn torchrun_keeps_its_port_and_one_machine_needs_no_key() {
    let program = Program::new(async || {
        let world = telpher::init().await?;
        assert!(!listens_beyond_loopback());
        greet(world).await
    });
    let meeting = Meeting::new();
    let store = TcpListener::bind(meeting.address).unwrap();
    let torchrun = "RANK=# WORLD_SIZE=3 TORCHELASTIC_RUN_ID=none TORCHELASTIC_USE_AGENT_STORE=True";
    let port = meeting.address.port();
    let everywhere = format!("MASTER_ADDR=0.0.0.0 MASTER_PORT={port} LOCAL_WORLD_SIZE=3");
    for rest in [meeting.master(), everywhere] {
        assert_eq!(greeted(start_three(&program, &format!("{torchrun} {rest}"))), THREE);
    }
    for untouched in [store, meeting.held] {
        untouched.set_nonblocking(true).unwrap();
        assert!(untouched.accept().is_err());
    }
}

#[test]
fn second_init_works_on_another_runtime_while_rank_0_is_late() {
    let program = Program::new(async || {
        let first = telpher::init().await?;
        assert!(!listens_beyond_loopback());
        if first.rank() == 0 {
            std::thread::sleep(std::time::Duration::from_millis(200));
        }
        let second = || {
            tokio::runtime::Runtime::new()?.block_on(async { greet(telpher::init().await?).await })
        };
        tokio::task::spawn_blocking(second).await??;
        Ok(first.close().await?)
    });
    let meeting = Meeting::new();
    assert_eq!(greeted([0, 1, 2].map(|rank| meeting.rank(&program, rank).start())), THREE);
}

#[test]
fn programs_can_follow_each_other_at_one_address() {
    let program = Program::new(async || {
        let world = telpher::init().await?;
        let lingers = world.rank() == 0;
        greet(world).await?;
        std::thread::sleep(std::time::Duration::from_millis(if lingers { 200 } else { 0 }));
        Ok(())
    });
    let (meeting, twice) = (Meeting::new(), ["sh", "-c", "\"$0\" \"$@\" && \"$0\" \"$@\""]);
    let ranks = [0, 1, 2].map(|rank| meeting.place(program.under(&twice), rank, 3).start());
    assert_eq!(greeted(ranks), THREE.map(|line| [line; 2]).as_flattened());
}

#[test]
fn rank_that_never_comes_is_named_on_every_other() {
    let program = greeter();
    let meeting = Meeting::new();
    let short_timeout =
        |rank| meeting.rank(&program, rank).env("TELPHER_START_TIMEOUT", "3s").start();
    for rank in [1, 2].map(short_timeout) {
        let done = rank.finish().exits(1).says("rank 0 did not join within 3s");
        done.says(&format!("nothing answers at {}", meeting.address));
    }
    // The first rank to time out fails the whole job.
    let default_timeout = meeting.rank(&program, 0).start();
    meeting.connect();
    for rank in [short_timeout(2), default_timeout] {
        rank.finish().exits(1).says("rank 1 did not join within 3s");
    }
}

#[test]
fn refused_clients_are_told_why_and_the_job_goes_on() {
    let program = greeter();
    let meeting = Meeting::new();
    let rank_0 = meeting.rank(&program, 0).start();

    let mut foreign = meeting.connect();
    foreign.write_all(b"GET ").unwrap();
    assert_eq!(foreign.read(&mut [0]).unwrap(), 0);
    let mut newer = meeting.connect();
    newer.write_all(b"TLPH\xff\xff").unwrap();
    assert_eq!(newer.read_to_end(&mut vec![]).unwrap(), 6);
    let _silent = meeting.connect();

    for (mistake, refusal) in [
        ("TELPHER_KEY=open-barley", "does not hold the same key"),
        ("TELPHER_KEY=", "does not hold the same key"),
        ("TELPHER_SIZE=4", "rank 1 was told of 4 ranks, but the job has 3"),
        ("TELPHER_RANK=0", "is another process rank 0 too?"),
    ] {
        let refused = meeting.rank(&program, 1).variables(mistake).finish().exits(1).says(refusal);
        assert!(!refused.err.contains("open-"), "{}", refused.err);
    }

    let mut duplicates = [1, 1].map(|rank| meeting.rank(&program, rank).start());
    eventually("a duplicate is refused", || {
        duplicates.rotate_left(1);
        duplicates[0].child.try_wait().unwrap().is_some()
    });
    let [refused, joined] = duplicates;
    refused.finish().exits(1).says("another process has already joined as rank 1");

    assert_eq!(greeted([joined, meeting.rank(&program, 2).start()]), THREE[1..]);
    let done = rank_0.finish().exits(0).says("it does not speak Telpher's protocol");
    done.says("it speaks version 65535").says("does not hold the same key");
}

#[test]
fn silent_connections_do_not_use_up_rank_0s_descriptors() {
    let program = greeter();
    let (meeting, low_limit) =
        (Meeting::new(), ["sh", "-c", "ulimit -Sn 64 && exec \"$0\" \"$@\""]);
    let rank_0 = meeting.place(program.under(&low_limit), 0, 3).start();
    let _silent: Vec<_> = (0..200).map(|_| meeting.connect()).collect();
    let [one, two] = [1, 2].map(|rank| meeting.rank(&program, rank).start());
    assert_eq!(greeted([rank_0, one, two]), THREE);
}

#[test]
fn something_else_at_the_address_is_an_error_and_is_not_given_the_key() {
    let program = greeter();
    let meeting = Meeting::new();
    let server = TcpListener::bind(meeting.address).unwrap();
    let rank = meeting.rank(&program, 1).start();
    let mut heard = vec![];
    let (mut stream, _) = server.accept().unwrap();
    stream.write_all(b"HTTP").unwrap();
    stream.read_to_end(&mut heard).unwrap();
    assert!(heard.starts_with(b"TLPH") && !String::from_utf8_lossy(&heard).contains("sesame"));
    rank.finish().exits(1).says("it does not speak Telpher's protocol");
    meeting.rank(&program, 0).finish().exits(1).says("name another port");
}

#[test]
fn meeting_off_loopback_needs_a_key() {
    let program = greeter();
    let meeting = Meeting::new();
    let everywhere = format!("TELPHER_KEY= TELPHER_MEETING=0.0.0.0:{}", meeting.address.port());
    for rank in [0, 1] {
        let done = meeting.rank(&program, rank).variables(&everywhere).finish();
        done.exits(1).says("set TELPHER_KEY");
    }
}

#[test]
fn key_can_come_from_the_builder_and_is_never_shown() {
    let program = Program::new(async || {
        let config = telpher::Config::new().key("open-sesame");
        assert!(format!("{config:?}").contains("key: Some(Key(..))"));
        let config = if crate::program::rank() == 0 { telpher::Config::new() } else { config };
        greet(config.init().await?).await
    });
    let meeting = Meeting::new();
    let ranks = [(0, KEY), (1, "TELPHER_KEY="), (2, "TELPHER_KEY=overridden")];
    let start = |(rank, key)| meeting.rank(&program, rank).variables(key).start();
    assert_eq!(greeted(ranks.map(start)), THREE);
    assert_eq!(greeted([program.job(3, &[]).start()]), THREE);

    let info = telpher(&["info"]).variables(KEY).finish().exits(0);
    assert!(!(info.out + &info.err).contains("sesame"));
}

#[test]
fn check_and_bench_join_the_job() {
    let meeting = Meeting::new();
    for (args, line) in [
        (&["check"][..], "checking 2 ranks"),
        (&["bench", "--csv", "latency/8+asleep"], "latency/8+asleep,"),
    ] {
        let [first, second] = [0, 1].map(|rank| meeting.place(telpher(args), rank, 2).start());
        assert_eq!(first.finish().exits(0).lines(line).len(), 1);
        assert_eq!(second.finish().exits(0).out, "");
    }
}

#[test]
fn batch_script_is_one_process_and_can_start_a_job() {
    let program = Program::new(async || match &*case() {
        "init" => greet(telpher::init().await?).await,
        _ => greet(telpher::launch(3).await?).await,
    });
    let meeting = Meeting::new();
    let script = format!("SLURM_JOB_ID=1 SLURM_NTASKS=8 SLURM_PROCID=0 {}", meeting.master());
    let [init, launch] = ["init", "launch"].map(|case| format!("TELPHER_TEST_CASE={case}"));
    for around in [&script, "RANK=2"] {
        let alone = |case| program.alone().variables(around).variables(case).start();
        assert_eq!(greeted([alone(&init)]), ["rank 0 of 1 heard [0]"]);
        assert_eq!(greeted([alone(&launch)]), THREE);
    }
    let task = format!("{script} SLURM_STEP_NUM_TASKS=8 PMI_FD=0 PMI_RANK=0 PMI_SIZE=8 {init}");
    assert_eq!(greeted([program.job(3, &[]).variables(&task).start()]), THREE);
}

#[test]
fn job_does_not_take_the_ranks_of_another_at_the_same_address() {
    let program = greeter();
    let meeting = Meeting::new();
    for (place, name) in [
        ("OMPI_COMM_WORLD_RANK=# OMPI_COMM_WORLD_SIZE=3", "PMIX_NAMESPACE"),
        ("SLURM_PROCID=# SLURM_JOB_ID=1 SLURM_STEP_NUM_TASKS=3", "SLURM_STEP_ID"),
        ("SLURM_PROCID=# SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=3", "SLURM_JOB_ID"),
        ("RANK=# WORLD_SIZE=3", "TORCHELASTIC_RUN_ID"),
        ("RANK=# WORLD_SIZE=3 TORCHELASTIC_RUN_ID=none", "MASTER_PORT"),
        // A wrapper has passed the launcher's numbers on.
        (
            "TELPHER_RANK=# TELPHER_SIZE=3 OMPI_COMM_WORLD_RANK=# OMPI_COMM_WORLD_SIZE=3",
            "PMIX_NAMESPACE",
        ),
        ("TELPHER_RANK=# TELPHER_SIZE=3", "TELPHER_JOB"),
    ] {
        let start = |job: u32, rank: &str| {
            let rest = format!("TELPHER_MEETING={} {KEY} {name}={job}", meeting.address);
            program.alone().variables(&place.replace('#', rank)).variables(&rest).start()
        };
        let early = ["0", "2"].map(|rank| start(7, rank));
        start(8, "1").finish().exits(1).says("another job");
        assert_eq!(greeted(early.into_iter().chain([start(7, "1")])), THREE, "{name}");
    }
}

#[test]
fn torchrun_jobs_do_not_need_each_others_ports() {
    let program = greeter();
    let beside = |meeting: &Meeting| {
        let port = meeting.address.port().checked_add(100)?;
        TcpListener::bind((meeting.address.ip(), port)).ok()
    };
    let (meeting, other_store) = std::iter::repeat_with(Meeting::new)
        .find_map(|meeting| beside(&meeting).map(|store| (meeting, store)))
        .unwrap();
    let torchrun = "RANK=# WORLD_SIZE=3 TORCHELASTIC_USE_AGENT_STORE=True MASTER_ADDR=127.0.0.2";
    // Two jobs with the same master port first try the same bootstrap port.
    let ports = [meeting.address.port(), other_store.local_addr().unwrap().port()];
    let jobs = [(ports[0], "a"), (ports[0], "b"), (ports[1], "a")].map(|(port, id)| {
        let job = format!("MASTER_PORT={port} TORCHELASTIC_RUN_ID={id} TELPHER_KEY={id}");
        start_three(&program, &format!("{torchrun} {job}"))
    });
    for job in jobs {
        assert_eq!(greeted(job), THREE);
    }
}

#[test]
fn rank_of_an_unknown_launcher_is_not_taken_for_a_lone_process() {
    let program = Program::new(async || greet(telpher::launch(2).await?).await);
    for variables in ["PMIX_RANK=0 PMIX_NAMESPACE=prterun-a-1@1", "PMI_RANK=1", "ALPS_APP_PE=0"] {
        program.alone().variables(variables).finish().exits(1).says("TELPHER_SIZE");
    }
    let place = "PMIX_RANK=# PMIX_NAMESPACE=prterun-a-1@1 TELPHER_SIZE=3";
    let meeting = Meeting::new();
    assert_eq!(greeted(start_three(&program, &format!("{place} {}", meeting.master()))), THREE);
}

#[test]
fn pmi_variables_of_a_slurm_shell_are_not_those_of_its_programs() {
    let program = Program::new(async || greet(telpher::launch(3).await?).await);
    let shell = "SLURM_JOB_ID=7 PMI_RANK=0 PMI_SIZE=1 PMI_FD=99 PMI_JOBID=7.4294967290";
    let own = "SLURM_PROCID=0 SLURM_STEP_ID=4294967290 SLURM_STEP_NUM_TASKS=1";
    assert_eq!(greeted([program.alone().variables(shell).variables(own).start()]), THREE);
    let (task, meeting) = ("SLURM_PROCID=# SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=3", Meeting::new());
    let ranks = start_three(&program, &format!("{shell} {task} {}", meeting.master()));
    assert_eq!(greeted(ranks), THREE);
}

#[test]
fn rank_with_paused_time_waits_for_a_late_one() {
    let program = Program::new(async || {
        if crate::program::rank() == case().parse::<usize>()? {
            std::thread::sleep(std::time::Duration::from_millis(200));
        }
        tokio::time::pause();
        greet(telpher::init().await?).await
    });
    for late in [0, 2] {
        let meeting = Meeting::new();
        let ranks = [0, 1, 2].map(|rank| meeting.rank(&program, rank).case(late).start());
        assert_eq!(greeted(ranks), THREE);
        assert_eq!(greeted([program.job(3, &[]).case(late).start()]), THREE);
    }
}
