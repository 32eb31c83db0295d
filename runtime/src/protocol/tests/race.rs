//! A receive that is dropped on one thread while another matches it, in every order under loom.

use loom::sync::{Arc, Mutex};

use super::actor::{Actor, descriptor, locked};
use super::network::{Capability, Network};
use crate::config::Settings;
use crate::protocol::Core;

fn receive(core: &mut Core) -> Actor {
    Actor::receive(core, None, None)
}

#[test]
fn receive_dropped_while_another_thread_matches_it_loses_nothing() {
    let model = || {
        let network = Network::new(1, 8);
        let core =
            Arc::new(Mutex::new(network.cores(Capability::Frames, &Settings::default()).remove(0)));
        let (driver_core, wires) = (core.clone(), network.clone());
        let driver = loom::thread::spawn(move || {
            for tag in 0..2 {
                let data = telpher_datatype::View::from("data");
                assert!(locked(&mut driver_core.lock().unwrap(), |c| c
                    .try_send(&descriptor(0, tag, 4), &data)));
                assert!(wires.lock().deliver(0, 0));
                locked(&mut driver_core.lock().unwrap(), |core| core.poll(&mut ()));
            }
        });

        let mut first = receive(&mut core.lock().unwrap());
        let mut outcomes = Vec::from_iter(first.poll(&mut core.lock().unwrap(), 1));
        if outcomes.is_empty() {
            first.cancel(&mut core.lock().unwrap());
        }
        driver.join().unwrap();
        let core = &mut *core.lock().unwrap();
        outcomes.extend(std::iter::from_fn(|| receive(core).poll(core, 1)));
        let tags: Vec<_> =
            outcomes.into_iter().map(|outcome| outcome.unwrap().0.unwrap().tag()).collect();
        assert_eq!(tags, [0, 1]);
    };
    // The core does not fit the stack that loom gives its first thread.
    loom::model(move || {
        loom::thread::Builder::new().stack_size(1 << 17).spawn(model).unwrap().join().unwrap();
    });
}
