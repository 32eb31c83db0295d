//! Runs the calling test as a job of real processes, and confines them as containers do.

use std::process::{Command, Stdio};
use std::{env, io};

use libc::{BPF_ABS, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_LD, BPF_RET, BPF_W};
use rustix::process::{
    DumpableBehavior, PTracer, Resource, Rlimit, geteuid, set_dumpable_behavior, set_ptracer,
    setrlimit,
};
use telpher::{Communicator, Config, Launcher, TransportChoice};
use telpher_harness::block_on;
use telpher_harness::process::this_test;

/// Set in the child process that [`in_subprocess`] starts.
const INSIDE: &str = "TELPHER_TEST_INSIDE";

/// An unprivileged user id, which need not belong to any account.
pub const USER: u32 = 61_000;

/// Runs `body` in a child process, under `wrapper`. Returns the child's standard error in the parent, and `None` in the
/// child.
pub fn in_subprocess(wrapper: &[&str], body: impl FnOnce()) -> Option<String> {
    if env::var_os(INSIDE).is_some() {
        body();
        return None;
    }
    let mut command = Command::new("timeout");
    command.arg("120").args(this_test(wrapper)).env(INSIDE, "").stdin(Stdio::null());
    let output = command.output().unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    assert!(output.status.success() && stdout.contains("1 passed"), "{stdout}{stderr}");
    Some(stderr)
}

/// Starts this test as `ranks` ranks, each under `wrapper`.
pub fn launcher(wrapper: &[&str], ranks: usize) -> Launcher {
    let words = this_test(wrapper);
    Launcher::new(&words[0]).args(&words[1..]).ranks(ranks)
}

/// Runs `body` in every rank, given its number, and expects this many lines that warn of a fallback.
pub fn run(wrapper: &[&str], ranks: usize, warnings: usize, body: impl AsyncFnOnce(usize)) {
    let stderr = in_subprocess(&[], || match rank() {
        Some(rank) => block_on(body(rank)),
        None => assert_eq!(block_on(launcher(wrapper, ranks).run()).unwrap(), 0),
    });
    if let Some(stderr) = stderr {
        assert_eq!(stderr.lines().count(), warnings, "{stderr}");
        assert!(stderr.lines().all(|line| line.contains("process_vm_readv")), "{stderr}");
    }
}

pub fn rank() -> Option<usize> {
    Launcher::started_this_process().then(|| env::var("TELPHER_RANK").unwrap().parse().unwrap())
}

pub async fn try_join() -> telpher::Result<Communicator> {
    Config::new().transport("shm".parse::<TransportChoice>().unwrap()).init().await
}

/// The `unshare` command for `namespaces`, which takes a user namespace too unless this is root.
pub fn unshare<'a>(namespaces: &[&'a str]) -> Vec<&'a str> {
    let user = if geteuid().is_root() { &[][..] } else { &["--map-root-user"] };
    [&["unshare"], user, namespaces].concat()
}

/// Drops root, which is exempt from ptrace rules and some limits, and allows sibling processes to read this one's
/// memory.
#[allow(unsafe_code)]
pub fn drop_privileges() {
    if geteuid().is_root() {
        // SAFETY: Neither call takes a pointer. Unlike rustix's, they act on every thread.
        assert_eq!(unsafe { [libc::setgid(USER), libc::setuid(USER)] }, [0, 0]);
    }
    set_dumpable_behavior(DumpableBehavior::Dumpable).unwrap();
    // It fails on a kernel without Yama, which does not need it.
    let _ = set_ptracer(PTracer::Any);
}

pub fn limit(resource: Resource, value: u64) {
    setrlimit(resource, Rlimit { current: Some(value), maximum: Some(value) }).unwrap();
}

/// Has `process_vm_readv` fail with `errno` on this thread, and on those that it starts.
pub fn deny_single_copy(errno: i32) {
    deny_call(libc::SYS_process_vm_readv, errno);
}

pub fn deny_call(call: libc::c_long, errno: i32) {
    filter(&mut [
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ, 1, call as u32),
        step(BPF_RET, 0, libc::SECCOMP_RET_ERRNO | errno as u32),
        step(BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ]);
}

/// Kills a process that closes a descriptor with this number or a higher one.
pub fn forbid_closing_from(descriptor: u32) {
    let low_word = if cfg!(target_endian = "big") { 4 } else { 0 };
    let argument = std::mem::offset_of!(libc::seccomp_data, args) as u32 + low_word;
    filter(&mut [
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ, 3, libc::SYS_close as u32),
        step(BPF_LD | BPF_W | BPF_ABS, 0, argument),
        step(BPF_JMP | BPF_JGE, 1, descriptor),
        step(BPF_RET, 0, libc::SECCOMP_RET_KILL_PROCESS),
        step(BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ]);
}

fn step(code: u32, skipped_if_false: u8, k: u32) -> libc::sock_filter {
    libc::sock_filter { code: code as u16, jt: 0, jf: skipped_if_false, k }
}

#[allow(unsafe_code)]
fn filter(steps: &mut [libc::sock_filter]) {
    let filter = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true).unwrap();
    let mode = libc::c_ulong::from(libc::SECCOMP_MODE_FILTER);
    // SAFETY: The kernel copies the filter, whose steps are alive and as many as it says.
    let result = unsafe { libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const filter) };
    assert_eq!(result, 0, "{}", io::Error::last_os_error());
}
