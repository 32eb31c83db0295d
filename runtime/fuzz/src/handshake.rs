//! `cargo fuzz run --sanitizer none handshake`, from the `runtime` directory.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| telpher::testing::fuzz_handshake(bytes));
