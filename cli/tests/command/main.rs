//! The `telpher` command, run as a user runs it.

mod bench;
mod by_address;
mod check;
mod crowding;
mod endings;
mod first_use;
mod joining;
mod pmi;
mod process;
mod program;
mod streams;
mod survivors;
mod tcp;
mod terminal;
mod usage;
