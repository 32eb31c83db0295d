//! The `telpher` command, run as a user runs it.

mod bench;
mod blocking;
mod by_address;
mod check;
mod descriptors;
mod endings;
mod exits;
mod first_use;
mod hosts;
mod joining;
mod keys;
mod kills;
mod oversubscription;
mod pmi;
mod process;
mod program;
mod recovery;
mod streams;
mod survivors;
mod tcp;
mod terminal;
mod traces;
mod usage;
