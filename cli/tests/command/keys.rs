//! Which key is used, and who may connect without a key.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use telpher::{Config, Launcher};

use crate::process::Start;
use crate::program::{Program, WithVariables, case};

/// Listens if its case is `listen`, and else connects to that address.
fn service() -> Program {
    Program::new(async || {
        if case() != "listen" {
            telpher::init().await?;
            return Ok(telpher::connect(case()).await?.close().await?);
        }
        let listener = telpher::listen("127.0.0.1:0").await?;
        println!("at {}", listener.address());
        std::future::pending().await
    })
}

#[test]
fn rank_connects_to_a_service_with_the_users_key_or_with_none() {
    let program = service();
    for key in ["", "open-sesame"] {
        let server = program.alone().case("listen").env("TELPHER_KEY", key).start();
        program.job(2, &[]).case(server.after("at ")).env("TELPHER_KEY", key).finish().exits(0);
    }
}

#[test]
fn keys_that_are_not_text_are_told_apart() {
    let (program, key) = (service(), OsStr::from_bytes);
    let server = program.alone().case("listen").env("TELPHER_KEY", key(b"\xff\xfe")).start();
    let mut client = program.alone();
    client.case(server.after("at ")).env("TELPHER_KEY", key(b" \xff\xfe\n")).finish().exits(0);
    client.env("TELPHER_KEY", key(b"\xfe\xfd")).finish().exits(1).says("the same key");
}

#[test]
fn launcher_does_not_print_its_variables_values() {
    let printed = format!("{:?}", Launcher::new("solver").env("TELPHER_KEY", "open-sesame"));
    assert!(printed.contains("TELPHER_KEY") && !printed.contains("sesame"), "{printed}");
    assert!(!format!("{:?}", Config::new().key("open-sesame")).contains("sesame"));
}

/// It takes root, or `sudo`, to become another user.
#[test]
fn listener_without_a_key_serves_only_its_own_user() {
    let program = Program::new(async || {
        if let Ok(address) = std::env::var("TELPHER_TEST_ADDRESS") {
            rustix::thread::set_thread_uid(rustix::process::Uid::from_raw(12345))?;
            return Ok(telpher::connect(address).await?.close().await?);
        }
        let listener = telpher::listen("127.0.0.1:0").await?;
        println!("at {}", listener.address());
        listener.accept().await?;
        Ok(listener.close().await?)
    });
    let other_user = |address| {
        let sudo: &[_] = if rustix::process::geteuid().is_root() { &[] } else { &["sudo", "-nE"] };
        program.under(&[sudo, &["env"]].concat()).env("TELPHER_TEST_ADDRESS", address).finish()
    };
    let closed = program.alone().start();
    other_user(closed.after("at ")).exits(1).says("another user");
    let open = program.alone().env("TELPHER_KEYLESS", "yes").start();
    other_user(open.after("at ")).exits(0);
}

#[test]
fn listener_without_a_key_takes_as_many_clients_as_it_has_descriptors_for() {
    let program = service();
    let mut limited = program.under(&["prlimit", "--nofile=40"]);
    let server = limited.case("listen").env("TELPHER_TRANSPORT", "tcp").start();
    let address = server.after("at ");
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let visit = async |_| telpher::connect(&address).await?.close().await;
    runtime.block_on(futures::future::try_join_all((0..100).map(visit))).unwrap();
}
