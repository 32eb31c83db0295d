//! A peer that breaks the protocol, which takes reaching into its endpoint. They need a device.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use super::{Config, Endpoint, Event};
use crate::credits::Credits;
use crate::{Hooks, Rules, wire};

/// Has rank 1 do `mischief` once it is connected, and returns all that rank 0 then reports.
fn victim_of(mischief: impl FnOnce(&mut Endpoint)) -> Vec<String> {
    let [mut victim, mut rogue] = [0, 1].map(|rank| {
        let config = Config {
            rank,
            ranks: 2,
            key: [0; 16],
            version: 0,
            address: None,
            queue_depth: Some(4),
            connect_timeout: Duration::from_secs(30),
            link_timeout: Duration::from_secs(30),
            connections: None,
            first_sequence: 0,
            hooks: Hooks::new(Rules::default()),
        };
        Endpoint::open(config).unwrap()
    });
    rogue.connect(0, victim.contact());
    let (started, mut mischief, mut seen) = (Instant::now(), Some(mischief), Vec::new());
    while !seen.last().is_some_and(|event: &String| event.starts_with("Lost")) {
        assert!(started.elapsed() < Duration::from_secs(30), "{seen:?}");
        rogue.service();
        rogue.poll(|_, _| ControlFlow::Continue(()));
        if let Some(mischief) = mischief.take_if(|_| rogue.is_connected(0)) {
            mischief(&mut rogue);
            rogue.submit();
        }
        victim.service();
        victim.poll(|_, event| {
            seen.extend((event != Event::Connected).then(|| format!("{event:?}")));
            ControlFlow::Continue(())
        });
    }
    seen
}

#[test]
fn malformed_message_ends_the_link_and_nothing_after_it_is_believed() {
    let seen = victim_of(|rogue| {
        assert!(rogue.send(0, [1; 3], 0, |_| ()) && rogue.send(0, [2; 3], 8, |_| ()));
        let (_, len) = rogue.links.up(0).unwrap().pair.open_send().unwrap();
        *len = 2 * wire::PREFIX + 7;
        rogue.submit();
        assert!(rogue.send(0, [3; 3], 0, |_| ()));
    });
    assert_eq!(seen, ["Frame([1, 1, 1], [])", r#"Lost("the peer sent a malformed message")"#]);
}

#[test]
fn returning_a_credit_that_was_never_spent_ends_the_link() {
    let seen = victim_of(|rogue| {
        let link = rogue.links.up(0).unwrap();
        link.credits = Credits::new(4, 4);
        link.credits.receive(0, true).unwrap();
        assert!(rogue.send(0, [1; 3], 0, |_| ()));
    });
    assert_eq!(seen.last().unwrap(), r#"Lost("the peer has overdrawn its credits")"#);
}
