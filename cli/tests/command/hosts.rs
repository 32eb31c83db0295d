//! Ranks on two hosts, each of which is a network namespace.

use std::process::Command;

use rustix::process::geteuid;

use crate::joining::{greet, greeted, greeter};
use crate::process::Start;
use crate::program::Program;

/// Runs one rank on each of two hosts. The script `setup` prepares each host, and a veth pair with `addresses` then
/// joins them. The script in the variable `WRAPPER` starts the program.
fn on_two_hosts(program: &Program, addresses: [&str; 2], setup: &str) -> Command {
    let meeting = addresses[0].split_once('/').unwrap().0;
    let meeting = if meeting.contains(':') { format!("[{meeting}]") } else { meeting.into() };
    let script = format!(
        r#"set -e
        PATH=$PATH:/usr/sbin
        mount -t tmpfs none /run
        for host in 0 1; do
            ip netns add host$host
            ip -n host$host link set lo up
        done
        for host in 0 1; do ip netns exec host$host sh -ec "$SETUP"; done
        ip link add cable netns host0 type veth peer name cable netns host1
        for host in 0 1; do
            [ $host = 0 ] && address={} || address={}
            ip -n host$host address add $address dev cable nodad
            ip -n host$host link set cable up
        done
        for host in 0 1; do
            until ip -n host$host link show cable | grep -q 'state UP'; do sleep 0.05; done
        done
        export TELPHER_SIZE=2 TELPHER_MEETING={meeting}:7000 TELPHER_KEY=secret
        TELPHER_RANK=1 ip netns exec host1 sh -ec "$WRAPPER" rank "$@" &
        TELPHER_RANK=0 ip netns exec host0 sh -ec "$WRAPPER" rank "$@"
        wait $!"#,
        addresses[0], addresses[1],
    );
    let user: &[_] = if geteuid().is_root() { &[] } else { &["--map-root-user"] };
    let unshare =
        [&["unshare"], user, &["--net", "--mount", "sh", "-c", &script, "hosts"]].concat();
    let mut command = program.under(&unshare);
    command.env("SETUP", setup).env("WRAPPER", r#"exec "$@""#);
    command
}

const TWO: [&str; 2] = ["rank 0 of 2 heard [1]", "rank 1 of 2 heard [0]"];

#[test]
fn hosts_with_many_container_networks_use_the_one_on_which_they_met() {
    let program = greeter();
    let networks = "for n in 0 1 2 3 4 5 6 7 8 9; do
            ip link add docker$n type veth peer name inside$n
            ip address add 172.2$n.0.1/16 dev docker$n
            ip link set docker$n up; ip link set inside$n up
        done";
    for addresses in [["192.0.2.1/24", "192.0.2.2/24"], ["2001:db8::1/64", "2001:db8::2/64"]] {
        assert_eq!(greeted([on_two_hosts(&program, addresses, networks).start()]), TWO);
    }
}

/// Without `/proc`, the two hosts cannot be told apart by boot id or network namespace.
#[test]
fn hosts_that_look_alike_are_told_apart() {
    let program = Program::new(async || {
        let world = telpher::init().await?;
        assert_eq!(world.split_by_host().await?.size(), 1);
        greet(world).await
    });
    let mut job = on_two_hosts(&program, ["192.0.2.1/24", "192.0.2.2/24"], "");
    job.env("WRAPPER", r#"mount -t tmpfs none /proc; exec "$@""#);
    assert_eq!(greeted([job.start()]), TWO);
}
