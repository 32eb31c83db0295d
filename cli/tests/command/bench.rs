//! `telpher bench`: its rows, not its times.

use crate::process::{Start, TELPHER, telpher};

#[track_caller]
fn cases(args: &[&str]) -> Vec<String> {
    let done = telpher(args).finish().exits(0);
    let case = |row: &str| match row.split(',').collect::<Vec<_>>()[..] {
        [case, time, "ns"] if time.parse::<f64>().unwrap() > 0.0 => case.to_owned(),
        _ => panic!("`{row}` is not a row"),
    };
    done.out.lines().map(case).collect()
}

#[test]
fn every_case_gives_one_row() {
    let all = cases(&["bench", "--csv"]);
    let counts = [
        ("latency/", 9),
        ("stream/", 3),
        ("match/", 1),
        ("pack/", 5),
        ("typed/", 5),
        ("rma/", 6),
        ("unbatched/", 1),
        ("sum/", 4),
        ("coll/", 9),
        ("service/", 2),
    ];
    for (group, count) in counts {
        assert_eq!(all.iter().filter(|case| case.starts_with(group)).count(), count, "{all:?}");
    }
}

#[test]
fn prefix_and_rank_count_select_the_cases() {
    assert_eq!(cases(&["bench", "--csv", "--", "rma/put"]), ["rma/put-8", "rma/put-1M"]);
    let crowded = ["crowded/barrier", "crowded/allreduce-8"];
    assert_eq!(cases(&["bench", "-n", "3", "--csv"]), crowded);
    assert_eq!(cases(&["run", "-n", "3", TELPHER, "bench", "--csv"]), crowded);
    telpher(&["bench", "latnecy/"]).finish().exits(1).says("latency/8, ");
    telpher(&["bench", "-n", "1"]).finish().exits(1).says("at least two ranks");
}

#[test]
fn tcp_is_timed_beside_a_bare_socket() {
    let rows = cases(&["bench", "--csv", "--transport", "tcp", "tcp/8"]);
    assert_eq!(rows, ["tcp/8", "tcp/8+tokio", "tcp/8+multi-thread", "tcp/8+multi-thread+tokio"]);
}

#[test]
fn pages_are_timed_beside_a_memcpy() {
    assert_eq!(
        cases(&["bench", "--csv", "pages/"]),
        ["pages/get", "pages/get+memcpy", "pages/put"]
    );
}

#[test]
fn terminal_shows_progress_and_a_table() {
    let (job, _keyboard) = crate::terminal::in_terminal(&[TELPHER, "bench", "rma/put-1M"]);
    let shown = job.finish().exits(0).out;
    for part in ["2 ranks over shm", "░", "rma/put-1M", "B/s"] {
        assert!(shown.contains(part), "no `{part}` in {shown}");
    }
}
