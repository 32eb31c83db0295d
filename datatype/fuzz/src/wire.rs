//! `cargo fuzz run --sanitizer none wire`, from the `datatype` directory.
#![no_main]

mod check;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| check::wire_form(bytes));
