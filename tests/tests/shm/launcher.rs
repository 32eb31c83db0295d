//! The launcher as part of a program that has other things going on.

use std::fs::{self, File};
use std::io::Write;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;
use std::{process, thread};

use rustix::process::{WaitId, WaitIdOptions, waitid};
use telpher::Launcher;
use telpher_harness::block_on;

use crate::job::{deny_call, forbid_closing_from, in_subprocess, unshare};

fn script(script: &str) -> Launcher {
    Launcher::new("sh").args(["-c", script]).ranks(2)
}

/// This process stands in for one that has escaped the job with a rank's output.
#[test]
fn pipe_that_outlives_the_job_blocks_nothing_and_loses_nothing() {
    let stderr = in_subprocess(&[], || {
        let note = std::env::temp_dir().join(format!("telpher-test-{}", process::id()));
        let rank = r#"[ $TELPHER_RANK = 0 ] || exit 0
            echo $$ >"$NOTE"; while [ -e "$NOTE" ]; do sleep 0.01; done; printf unfinished >&2"#;
        let launcher = script(rank).env("NOTE", &note);
        let escape = thread::spawn(move || {
            loop {
                if let Some(pid) = fs::read_to_string(&note).unwrap_or_default().strip_suffix('\n')
                {
                    let pipe = File::options().write(true).open(format!("/proc/{pid}/fd/2"));
                    pipe.as_ref().unwrap().write_all(b"escaped\n").unwrap();
                    fs::remove_file(note).unwrap();
                    return pipe;
                }
                thread::sleep(Duration::from_millis(1));
            }
        });
        assert_eq!(block_on(launcher.run()).unwrap(), 0);
        drop(escape.join().unwrap());
    });
    assert!(stderr.as_deref().is_none_or(|text| text == "escaped\nunfinished"), "{stderr:?}");
}

#[test]
fn job_that_is_dropped_leaves_no_zombie() {
    in_subprocess(&[], || {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        let has_children = || waitid(WaitId::All, options).is_ok();
        block_on(async {
            let launcher = script("sleep 1000");
            let mut job = Box::pin(launcher.run());
            assert!(futures::poll!(&mut job).is_pending() && has_children());
        });
        while has_children() {
            thread::sleep(Duration::from_millis(1));
        }
    });
}

#[test]
fn reapers_without_close_range_close_only_what_is_open() {
    in_subprocess(&[], || {
        deny_call(libc::SYS_close_range, libc::ENOSYS);
        forbid_closing_from(500);
        assert_eq!(block_on(script("exit 3").run()).unwrap(), 3);
    });
}

#[test]
fn reapers_need_neither_close_range_nor_proc() {
    let hide = r#"mount -t tmpfs tmpfs /proc && exec "$0" "$@""#;
    in_subprocess(&unshare(&["--mount", "sh", "-c", hide]), || {
        deny_call(libc::SYS_close_range, libc::EPERM);
        forbid_closing_from(17_000);
        assert_eq!(block_on(script("exit 3").run()).unwrap(), 3);
    });
}

/// A fork handler may take a lock that another thread held when the reaper was forked.
#[test]
#[allow(unsafe_code)]
fn reapers_run_no_fork_handlers() {
    static LAUNCHER: AtomicU32 = AtomicU32::new(0);
    extern "C" fn before_fork() {
        if process::id() != LAUNCHER.load(Ordering::Relaxed) {
            // SAFETY: It has no preconditions.
            unsafe { libc::_exit(1) };
        }
    }
    in_subprocess(&[], || {
        LAUNCHER.store(process::id(), Ordering::Relaxed);
        // SAFETY: The handler is async-signal-safe.
        assert_eq!(unsafe { libc::pthread_atfork(Some(before_fork), None, None) }, 0);
        assert_eq!(block_on(script("true").run()).unwrap(), 0);
    });
}
