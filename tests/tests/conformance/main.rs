//! The promises of the API, checked on every transport with the default limits and with tiny ones.
//!
//! A test's path is its subject, its fabric and its behaviour: `order::shm_tiny::…`. After each, the
//! harness checks that descriptors, credits, records and buffers have all come back.

mod atomics;
mod batches;
mod cancellation;
mod closing;
mod collectives;
mod communicators;
mod departures;
mod elements;
mod halos;
mod layouts;
mod limits;
mod links;
mod matching;
mod messages;
mod neighbours;
mod order;
mod overlap;
mod packers;
mod ports;
mod progress;
mod recovery;
mod reference;
mod requests;
mod returns;
mod synchronisation;
mod target_layouts;
mod transport_selection;
mod unpolled;
mod windows;
