//! Whole jobs over TCP. Killed and paused ranks are tested in `survivors`.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};

use crate::process::{Start, listening_addresses, listens_beyond_loopback, telpher};
use crate::program::Program;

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
fn job_on_one_machine_listens_on_loopback_and_refuses_foreign_clients_with_one_warning() {
    let program = Program::new(async || {
        let world = telpher::init().await?;
        assert!(!listens_beyond_loopback());
        if world.rank() == 0 {
            let port =
                u16::from_str_radix(listening_addresses()[0].split_once(':').unwrap().1, 16)?;
            let foreign_clients = tokio::task::spawn_blocking(move || {
                for _ in 0..20 {
                    let mut client = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).unwrap();
                    client.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
                    assert_eq!(client.read(&mut [0]).unwrap(), 0);
                }
            });
            foreign_clients.await?;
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
