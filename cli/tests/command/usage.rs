//! Bad flags and settings, and `info`.

use crate::process::{Start, TELPHER, script, telpher};

#[test]
fn bad_flags_are_refused_with_the_reason() {
    for (line, reason) in [
        ("run true", "--ranks <N>"),
        ("run -n 2", "<PROGRAM>"),
        ("run -n 0 true", "from 1 to 4096"),
        ("run -n 4097 true", "from 1 to 4096"),
        ("run -n two true", "from 1 to 4096"),
        ("run -n 2 --transport pigeon true", "auto, shm, rdma or tcp"),
        ("check --seconds soon", "a number of seconds"),
        ("check --seconds=-1", "a number of seconds"),
        ("bench -n 0", "from 1 to 4096"),
        ("run -n 2 --bnid true", "--bind"),
    ] {
        telpher(&line.split(' ').collect::<Vec<_>>()).finish().exits(2).says(reason);
    }
}

#[test]
fn bad_setting_is_reported_once_and_starts_nothing() {
    let others = ["check", "bench", "info"].map(|name| telpher(&[name]));
    for mut command in [script(4, "echo started")].into_iter().chain(others) {
        let done = command.env("TELPHER_EAGER_LIMIT", "lots").finish().exits(1);
        let done = done.says("TELPHER_EAGER_LIMIT cannot be `lots`");
        assert_eq!((done.err.lines().count(), &*done.out), (1, ""));
    }
}

#[test]
fn transport_flag_beats_the_variable() {
    let mut run =
        telpher(&["run", "-n", "1", "--transport", "SHM", "printenv", "TELPHER_TRANSPORT"]);
    assert_eq!(run.env("TELPHER_TRANSPORT", "rdma").finish().exits(0).out, "shm\n");
}

#[test]
fn info_shows_the_transports_and_the_settings_in_force() {
    let done = telpher(&["info"]).env("TELPHER_EAGER_LIMIT", "2k").finish().exits(0);
    let shown = done.out.split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(shown.contains("shm: usable"), "{shown}");
    assert!(shown.contains("TELPHER_EAGER_LIMIT 2 KiB"), "{shown}");
    assert!(shown.contains(&format!("instructions {}", telpher::datatype::Isa::detect())));
}

#[test]
fn machine_without_the_rdma_libraries_says_so_in_info_and_nowhere_else() {
    let broken = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join("broken-libraries");
    std::fs::create_dir_all(&broken).unwrap();
    std::fs::write(broken.join("libibverbs.so.1"), "").unwrap();
    let without = |args| telpher(args).env("LD_LIBRARY_PATH", &broken).finish().exits(0);

    let shown = without(&["info"]).out.split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(shown.contains("rdma: unusable cause no RDMA device can be used without"), "{shown}");
    assert!(
        shown.contains("libibverbs.so.1") && shown.contains("install `libibverbs1`"),
        "{shown}"
    );
    assert_eq!(without(&["check"]).err, "");
}

#[test]
fn misspelt_variable_is_one_warning_for_the_whole_job() {
    let done = telpher(&["check", "-n", "3"]).env("TELPHER_EAGER_LIMT", "1k").finish().exits(0);
    assert_eq!(done.says("warning: TELPHER_EAGER_LIMT is not a setting").err.lines().count(), 1);
}

#[test]
fn transport_that_is_named_and_unusable_is_an_error_with_the_cause() {
    for args in [
        &["check", "--transport", "rdma"][..],
        &["check", "--transport", "rdma", "-n", "1"],
        &["bench", "--transport", "rdma"],
        &["run", "-n", "2", "--transport", "rdma", TELPHER, "check"],
    ] {
        // Even on a machine that has a device, the loopback address does not belong to it.
        let done = telpher(args).env("TELPHER_NETWORK", "127.0.0.1").finish().exits(1);
        assert_eq!(done.says("the rdma transport is unusable: ").says("device").out, "");
    }
}
