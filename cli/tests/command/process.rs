//! Runs the command with a deadline, and looks at the processes of its job.

use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use rustix::thread::{CpuSet, sched_getaffinity};

pub const TELPHER: &str = env!("CARGO_BIN_EXE_telpher");

/// Far longer than any test takes, and far shorter than the `sleep 1000` of a rank that the launcher failed to kill.
pub const DEADLINE: Duration = Duration::from_secs(120);

/// The prefixes of Telpher's settings, and of the variables that launchers set.
const JOB_VARIABLES: [&str; 10] = [
    "TELPHER_",
    "SLURM_",
    "PMI_",
    "PMIX_",
    "OMPI_",
    "TORCH",
    "MASTER_",
    "RANK",
    "WORLD_SIZE",
    "LOCAL_WORLD",
];

/// `program`, in a process group of its own, with its output captured and no settings inherited.
pub fn command(program: &str, args: &[&str]) -> Command {
    let mut command = Command::new(program);
    command.args(args).process_group(0);
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    for (name, _) in std::env::vars_os() {
        if JOB_VARIABLES.iter().any(|start| name.as_encoded_bytes().starts_with(start.as_bytes())) {
            command.env_remove(name);
        }
    }
    command
}

pub fn telpher(args: &[&str]) -> Command {
    command(TELPHER, args)
}

/// A job whose ranks each run a shell script.
pub fn script(ranks: usize, script: &str) -> Command {
    telpher(&["run", "-n", &ranks.to_string(), "--", "sh", "-c", script])
}

/// A shell script that has the command as `$0`.
pub fn shell(script: &str) -> Command {
    command("sh", &["-c", script, TELPHER])
}

pub trait Start {
    fn start(&mut self) -> Running;

    fn finish(&mut self) -> Finished {
        self.start().finish()
    }
}

impl Start for Command {
    fn start(&mut self) -> Running {
        let mut child = self.spawn().unwrap();
        let (out, err) = (lines_of(child.stdout.take()), lines_of(child.stderr.take()));
        Running { child, out, err }
    }
}

pub fn lines_of(stream: Option<impl Read + Send + 'static>) -> Receiver<String> {
    let (sender, lines) = channel();
    if let Some(stream) = stream {
        let mut lines = BufReader::new(stream).lines().map_while(Result::ok);
        thread::spawn(move || lines.try_for_each(|line| sender.send(line)));
    }
    lines
}

/// A process that is killed if the test fails before it ends.
pub struct Running {
    pub child: Child,
    pub out: Receiver<String>,
    err: Receiver<String>,
}

impl Running {
    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(self.pid(), signal).unwrap();
    }

    /// Skips output up to the next line that holds one of `marks`, and returns it from there on.
    #[track_caller]
    pub fn any_of(&self, marks: &[&str]) -> String {
        loop {
            let Ok(line) = self.out.recv_timeout(DEADLINE) else {
                panic!("no {marks:?} came; errors: {:#?}", self.err.try_iter().collect::<Vec<_>>());
            };
            if let Some(start) = marks.iter().find_map(|mark| line.find(mark)) {
                return line[start..].trim_end().into();
            }
        }
    }

    /// Skips output up to the next line that holds `mark`, and returns the rest of that line.
    #[track_caller]
    pub fn after(&self, mark: &str) -> String {
        self.any_of(&[mark]).split_off(mark.len())
    }

    /// The next `count` processes to announce themselves with a line `pid N`.
    #[track_caller]
    pub fn pids(&self, count: usize) -> Vec<Pid> {
        (0..count).map(|_| pid(&self.after("pid "))).collect()
    }

    #[track_caller]
    pub fn finish(mut self) -> Finished {
        let [out, err] = [&self.out, &self.err].map(|lines| {
            let mut text = String::new();
            loop {
                match lines.recv_timeout(DEADLINE) {
                    Ok(line) => text.extend([&line, "\n"]),
                    Err(RecvTimeoutError::Disconnected) => return text,
                    Err(RecvTimeoutError::Timeout) => panic!("it hangs, after writing: {text}"),
                }
            }
        });
        eventually("the command exits", || self.child.try_wait().unwrap().is_some());
        Finished { status: self.child.wait().unwrap().code(), out, err }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[derive(Debug)]
pub struct Finished {
    pub status: Option<i32>,
    pub out: String,
    pub err: String,
}

impl Finished {
    #[track_caller]
    pub fn exits(self, status: i32) -> Self {
        assert_eq!(self.status, Some(status), "\n{}{}", self.out, self.err);
        self
    }

    #[track_caller]
    pub fn says(self, message: &str) -> Self {
        assert!(self.err.contains(message), "no `{message}` in:\n{}", self.err);
        self
    }

    /// The lines of output that begin with `start`, sorted, since any rank may have been first.
    pub fn lines(&self, start: &str) -> Vec<&str> {
        let mut lines: Vec<_> = self.out.lines().filter(|line| line.starts_with(start)).collect();
        lines.sort_unstable();
        lines
    }
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < DEADLINE, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(5));
    }
}

/// The fields of `/proc/PID/stat` from the state on, or none if the process has been reaped.
pub fn stat(pid: Pid) -> Vec<String> {
    let stat = fs::read_to_string(format!("/proc/{}/stat", pid.as_raw_pid())).unwrap_or_default();
    let fields = stat.rsplit_once(')').map_or("", |(_, fields)| fields);
    fields.split_whitespace().map(String::from).collect()
}

pub fn is_alive(pid: Pid) -> bool {
    stat(pid).first().is_some_and(|state| state != "Z")
}

pub fn is_stopped(pid: Pid) -> bool {
    stat(pid).first().is_some_and(|state| state == "T")
}

pub fn pid(number: &str) -> Pid {
    Pid::from_raw(number.parse().unwrap()).unwrap()
}

pub fn parent(child: Pid) -> Pid {
    pid(&stat(child)[1])
}

/// This process's listening TCP sockets, as `ADDRESS:PORT` in the hexadecimal of `/proc/net/tcp`. IPv4 comes first.
pub fn listening_addresses() -> Vec<String> {
    let descriptors = fs::read_dir("/proc/self/fd").unwrap().flatten();
    let own: Vec<_> = descriptors.filter_map(|entry| fs::read_link(entry.path()).ok()).collect();
    let tables = ["tcp", "tcp6"].map(|table| fs::read_to_string(format!("/proc/net/{table}")));
    let address = |row: &str| {
        let row: Vec<_> = row.split_whitespace().collect();
        // State 0A is listening.
        (row[3] == "0A" && own.contains(&format!("socket:[{}]", row[9]).into()))
            .then(|| row[1].to_owned())
    };
    tables.iter().flatten().flat_map(|table| table.lines().skip(1)).filter_map(address).collect()
}

pub fn listens_beyond_loopback() -> bool {
    // An address is a series of little-endian words.
    let is_loopback = |ip: &str| {
        (ip.len() == 8 && ip.ends_with("7F")) || ip == "00000000000000000000000001000000"
    };
    !listening_addresses().iter().all(|address| is_loopback(address.split_once(':').unwrap().0))
}

pub fn allowed_cpus() -> Vec<usize> {
    let allowed = sched_getaffinity(None).unwrap();
    (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).collect()
}
