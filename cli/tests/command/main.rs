//! The `telpher` command, run as a user runs it.

mod bench;
mod check;
mod crowding;
mod endings;
mod joining;
mod process;
mod program;
mod streams;
mod survivors;
mod terminal;
mod usage;
