//! Descriptors are counted for the whole process, so this is a program of one test.

#[expect(dead_code, reason = "it serves the other tests too")]
#[path = "endpoint/node.rs"]
mod node;

use std::net::TcpStream;
use std::process::Command;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use self::node::*;

fn descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

fn those_of_a_child() -> Vec<u8> {
    Command::new("ls").arg("/proc/self/fd").output().unwrap().stdout
}

#[test]
fn descriptors_come_back_are_not_inherited_and_may_run_out() {
    let (before, inherited) = (descriptors(), those_of_a_child());
    let mut nodes = [0, 1].map(|me| Node::open(options(me, 3)));
    let (unlinked, addresses) = (descriptors(), [nodes[0].address(), nodes[1].address()]);
    assert_eq!(unlinked, before + 2 * 4);

    nodes[0].endpoint.connect(1, &addresses[1..]);
    link(&mut nodes, 1, 0);
    drop(TcpStream::connect(addresses[0]).unwrap());
    drive(&mut nodes, |_| descriptors() == unlinked + 2);
    assert_eq!(those_of_a_child(), inherited);
    nodes[0].endpoint.disconnect(1);
    lost(&mut nodes, 1);
    assert_eq!(descriptors(), unlinked);

    let mut late = Node::open(options(2, 3));
    late.endpoint.connect(0, &addresses[..1]);
    let limit = getrlimit(Resource::Nofile);
    // Waiting takes a limit no lower than the number of nodes.
    setrlimit(Resource::Nofile, Rlimit { current: Some(2), ..limit }).unwrap();
    nodes[1].endpoint.connect(2, &[late.address()]);
    let causes = [refusal(&mut nodes, 0), lost(&mut nodes, 1)];
    setrlimit(Resource::Nofile, limit).unwrap();
    assert!(causes.iter().all(|cause| cause.contains("ulimit -n")), "{causes:?}");
    nodes[1] = late;
    assert_eq!(next(&mut nodes, 1), Seen::Connected(0));

    drop(nodes);
    assert_eq!(descriptors(), before);
}
