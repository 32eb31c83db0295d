//! The `telpher` command, run as a user runs it.

mod endings;
mod process;
mod streams;
mod terminal;
mod usage;
