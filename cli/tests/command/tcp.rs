//! Whole jobs over TCP. What becomes of killed and paused ranks is in `survivors`.

use std::fs;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};

use crate::process::{Start, listens_beyond_loopback, telpher};
use crate::program::Program;

/// The port of this process's one IPv4 listener.
fn own_port() -> u16 {
    let descriptors = fs::read_dir("/proc/self/fd").unwrap().flatten();
    let own: Vec<_> = descriptors.filter_map(|entry| fs::read_link(entry.path()).ok()).collect();
    let port = |row: &str| {
        let row: Vec<_> = row.split_whitespace().collect();
        let is_ours = row[3] == "0A" && own.contains(&format!("socket:[{}]", row[9]).into());
        is_ours.then(|| u16::from_str_radix(row[1].split_once(':').unwrap().1, 16).unwrap())
    };
    fs::read_to_string("/proc/net/tcp").unwrap().lines().find_map(port).unwrap()
}

#[test]
fn check_passes_over_both_families() {
    for (ranks, network) in [("5", "auto"), ("2", "::1")] {
        let mut check = telpher(&["check", "-n", ranks, "--transport", "tcp"]);
        let done = check.env("TELPHER_NETWORK", network).finish().exits(0);
        assert_eq!(done.lines("checking"), [format!("checking {ranks} ranks over tcp")]);
        assert_eq!(done.err, "");
    }
}

#[test]
fn job_on_one_machine_listens_on_loopback_and_outlives_strangers_with_one_warning() {
    let program = Program::new(async || {
        let world = telpher::init().await?;
        assert!(!listens_beyond_loopback());
        if world.rank() == 0 {
            let port = own_port();
            let strangers = tokio::task::spawn_blocking(move || {
                for _ in 0..20 {
                    let mut stranger = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).unwrap();
                    stranger.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
                    assert_eq!(stranger.read(&mut [0]).unwrap(), 0);
                }
            });
            strangers.await?;
        }
        world.barrier().await?;
        Ok(world.close().await?)
    });
    let mut job = program.job(2, &[]);
    job.envs([("TELPHER_TRANSPORT", "tcp"), ("TELPHER_NETWORK", "0.0.0.0/0")]);
    let done = job.finish().exits(0).says("warning: rank 0 refused a connection from 127.0.0.1:");
    assert_eq!(done.says("it does not speak Telpher's protocol").err.lines().count(), 1);
}

#[test]
fn info_says_why_a_named_network_gives_no_address() {
    let shown = telpher(&["info"]).env("TELPHER_NETWORK", "nosuch0").finish().exits(0).out;
    for part in ["tcp: usable", "TELPHER_NETWORK is `nosuch0`", "127.0.0.1/8 on lo"] {
        assert!(shown.contains(part), "no `{part}` in {shown}");
    }
}
