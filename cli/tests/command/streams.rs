//! What a rank is given: variables, standard streams, descriptors and cores.

use std::io::{Read, Write};
use std::process::Stdio;

use crate::process::{Start, TELPHER, allowed_cpus, command, script, shell, telpher};

#[test]
fn each_rank_is_told_its_rank_and_size() {
    let done = script(3, "echo $TELPHER_RANK of $TELPHER_SIZE").finish().exits(0);
    assert_eq!(done.lines(""), ["0 of 3", "1 of 3", "2 of 3"]);
}

#[test]
fn arguments_after_the_program_are_its_own() {
    let done = telpher(&["run", "-n", "1", "printf", "<%s>", "-n", "a b", "", "--help"]).finish();
    assert_eq!(done.exits(0).out, "<-n><a b><><--help>\n");
}

#[test]
fn only_rank_0_reads_standard_input() {
    let mut job = script(3, "echo $TELPHER_RANK: $(cat)").stdin(Stdio::piped()).start();
    job.child.stdin.take().unwrap().write_all(b"some\ninput\n").unwrap();
    assert_eq!(job.finish().exits(0).lines(""), ["0: some input", "1:", "2:"]);
}

#[test]
fn lines_of_different_ranks_are_never_mixed() {
    // `sed` writes in blocks, and its last line is longer than a pipe holds.
    let lines = "{ seq 20000; printf '%0200000d\\n' 0; } | sed \"s/^/$TELPHER_RANK /\"";
    let done = script(4, &format!("{lines}; {lines} >&2")).finish().exits(0);
    let expected: Vec<_> =
        (1..=20000).map(|n| n.to_string()).chain(["0".repeat(200_000)]).collect();
    for text in [&done.out, &done.err] {
        for rank in ["0 ", "1 ", "2 ", "3 "] {
            assert!(text.lines().filter_map(|line| line.strip_prefix(rank)).eq(&expected));
        }
    }
}

#[test]
fn output_and_errors_that_share_a_file_stay_in_order() {
    let rank =
        "[ $TELPHER_RANK = 0 ] || for n in $(seq 1 2 99); do echo $n; echo $((n+1)) >&2; done";
    let done = shell(&format!("\"$0\" run -n 2 sh -c '{rank}' 2>&1")).finish().exits(0);
    assert!(done.out.lines().eq((1..=100).map(|n| n.to_string())), "{}", done.out);
}

#[test]
fn unfinished_line_is_shown_while_the_rank_waits() {
    let mut job = script(2, "[ $TELPHER_RANK = 1 ] || { printf 'name? '; read n; printf $n; }");
    let (mut output, writer) = std::io::pipe().unwrap();
    let mut running = job.stdin(Stdio::piped()).stdout(writer).start();
    drop(job);
    let mut input = running.child.stdin.take().unwrap();
    let user = std::thread::spawn(move || {
        let mut seen = vec![0; 6];
        output.read_exact(&mut seen).unwrap();
        input.write_all(b"ada\n").unwrap();
        output.read_to_end(&mut seen).unwrap();
        seen
    });
    running.finish().exits(0);
    assert_eq!(user.join().unwrap(), b"name? ada");
}

#[test]
fn reader_that_goes_away_ends_the_job() {
    assert_eq!(shell("\"$0\" run -n 2 yes | head -n 1").finish().exits(0).out, "y\n");
}

#[test]
fn output_is_kept_for_a_slow_reader() {
    let done = shell("\"$0\" run -n 2 seq 10000 | { sleep 3; wc -l; }").finish().exits(0);
    assert_eq!(done.out, "20000\n");
}

#[test]
fn ranks_inherit_nothing_of_the_launchers_own() {
    let inspect = "ls /proc/self/fd; grep -E '^Sig(Blk|Ign)' /proc/self/status; ulimit -n";
    let [alone, launched] = ["", "\"$0\" run -n 1"].map(|launcher| {
        // A shell makes its background jobs ignore these signals, and this test may run as such a job.
        let start = format!("env --default-signal=INT,QUIT {launcher}");
        shell(&format!("ulimit -Sn 50; {start} sh -c \"{inspect}\"")).finish().exits(0).out
    });
    assert_eq!(launched, alone);
}

#[test]
fn ranks_may_outnumber_the_soft_limit_on_open_files() {
    let done = shell("ulimit -Sn 32; \"$0\" run -n 64 echo here").finish().exits(0);
    assert_eq!(done.out.lines().count(), 64);
}

#[test]
fn bound_ranks_share_out_the_allowed_cpus() {
    let allowed = allowed_cpus();
    // The last CPU alone, and the last two.
    for cpus in [1, 2].map(|count| &allowed[allowed.len().saturating_sub(count)..]) {
        let list: Vec<_> = cpus.iter().map(ToString::to_string).collect();
        let show = ["sed", "-n", "s/^Cpus_allowed_list:\t//p", "/proc/self/status"];
        let run = [TELPHER, "run", "-n", "4", "--bind"];
        let done = command("taskset", &["-c", &list.join(",")]).args(run).args(show).finish();
        let done = done.exits(0);
        for cpu in &list {
            assert_eq!(done.out.lines().filter(|line| line == cpu).count(), 4 / list.len());
        }
    }
}
