//! The `telpher` command.

fn main() {}
