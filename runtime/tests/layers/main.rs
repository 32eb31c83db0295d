//! Fails on an import that goes against the runtime's layers.

mod source;

use std::fs;
use std::path::Path;

use source::Source;

const LAYERS: &[Layers] = &[
    Layers {
        parent: "crate",
        only_reexports: true,
        rows: &[
            "testing",
            "blocking rpc",
            "api",
            "launch",
            "bootstrap collectives",
            "ops",
            "driver",
            "protocol",
            "transport",
            "config memory trace",
            "call_tag error network route stats",
            "clock descriptors libpmix message_pack peer status tag_mask warning",
        ],
    },
    Layers {
        parent: "crate::protocol",
        only_reexports: true,
        rows: &[
            "core",
            "agreement connect context membership rma tagged",
            "cx report",
            "link",
            "group",
            "wire",
            "budget data",
            "table",
        ],
    },
    Layers { parent: "crate::protocol::tagged", only_reexports: true, rows: &["receiver sender"] },
    Layers { parent: "crate::protocol::rma", only_reexports: true, rows: &["origin target"] },
];

/// The crates that only some modules may name, with those modules.
const ADAPTERS: &[(&str, &[&str])] = &[
    ("telpher_shm", &["crate::transport::shm"]),
    ("telpher_tcp", &["crate::transport::tcp"]),
    // The settings carry the device's test hooks from `testing` to the adapter.
    ("telpher_rdma", &["crate::transport::rdma", "crate::config", "crate::testing"]),
];

/// The order of one module's children.
struct Layers {
    parent: &'static str,
    /// The parent's own file may hold nothing but `mod` and `use`.
    only_reexports: bool,
    /// From the top down. A child may import the rows below its own, and no other child of its own row.
    rows: &'static [&'static str],
}

impl Layers {
    /// The child of the parent that `module` is, or is inside.
    fn child<'a>(&self, module: &'a str) -> Option<&'a str> {
        module.strip_prefix(self.parent)?.strip_prefix("::")?.split("::").next()
    }

    fn row(&self, child: &str) -> Option<usize> {
        self.rows.iter().position(|row| row.split(' ').any(|name| name == child))
    }

    fn check(&self, source: &Source, found: &mut Vec<String>) {
        let parent = self.parent;
        for name in self.rows.iter().flat_map(|row| row.split(' ')) {
            if !source.modules.contains_key(&format!("{parent}::{name}")) {
                found.push(format!("{parent}::{name} is in the table, but is no module"));
            }
        }
        if self.only_reexports && source.modules[parent].has_items {
            found.push(format!("{parent} may only re-export"));
        }
        for (name, module) in &source.modules {
            let Some(from) = self.child(name) else { continue };
            let Some(row) = self.row(from) else {
                found.push(format!("{parent}::{from} is missing from the table"));
                continue;
            };
            for path in &module.paths {
                let visited = source.modules_on(name, path);
                let is_against = |to: &&str| *to != from && self.row(to).is_some_and(|r| r <= row);
                if let Some(to) = visited.iter().filter_map(|it| self.child(it)).find(is_against) {
                    found.push(format!("{}: {from} may not import {to}", path.location));
                }
            }
        }
    }
}

fn violations(source: &Source, layers: &[Layers]) -> Vec<String> {
    let mut found = Vec::new();
    layers.iter().for_each(|layers| layers.check(source, &mut found));
    for (name, module) in &source.modules {
        for (transport, adapters) in ADAPTERS {
            let is_inside = |adapter| format!("{name}::").starts_with(&format!("{adapter}::"));
            for path in module.paths.iter().filter(|path| path.segments[0] == *transport) {
                if !adapters.iter().any(is_inside) {
                    found.push(format!("{}: only its adapter may name {transport}", path.location));
                }
            }
        }
    }
    found.dedup();
    found
}

#[test]
fn imports_follow_the_layers() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let source = Source::read(&|file| fs::read_to_string(root.join(file)).ok());
    let found = violations(&source, LAYERS);
    assert!(found.is_empty(), "{}", found.join("\n"));
}

/// The violations in a small crate, after `code` has been added to `file`.
fn violations_with(file: &str, code: &str) -> Vec<String> {
    let read = |name: &str| {
        let base = match name {
            "lib.rs" => "mod high; mod low; pub use high::{Top as Alias}; pub use low::Core;",
            "high.rs" => "pub struct Top; pub use crate::low::Core;",
            "low/mod.rs" => "mod core; mod left; mod right; mod base; pub use self::core::Core;",
            "low.rs" => return None,
            _ => "",
        };
        Some(format!("{base}{}", if name == file { code } else { "" }))
    };
    let layers = [
        Layers { parent: "crate", only_reexports: true, rows: &["high", "low"] },
        Layers {
            parent: "crate::low",
            only_reexports: true,
            rows: &["core", "left right", "base"],
        },
    ];
    violations(&Source::read(&read), &layers)
}

#[test]
fn every_form_of_violation_is_caught() {
    for (code, expected) in [
        ("use crate::high::Top;", "low/left.rs:1: low may not import high"),
        ("use super::super::high;", "low may not import high"),
        ("use crate::{low::base, high::{self as other}};", "low may not import high"),
        ("fn f() -> Vec<crate::high::Top> {}", "low may not import high"),
        ("fn f() { use crate::Alias; }", "low may not import high"),
        ("impl crate::Alias {}", "low may not import high"),
        ("use crate::high::Core;", "low may not import high"),
        ("use crate::*;", "low may not import high"),
        ("macro_rules! m { () => { $crate::high::Top } }", "low may not import high"),
        ("#[cfg(any(test, feature = \"x\"))] use crate::high;", "low may not import high"),
        ("#[cfg(test)] fn f<A, B>() {} use crate::high;", "low may not import high"),
        ("struct S { #[cfg(test)] a: u8, b: crate::Alias }", "low may not import high"),
        ("use super::right::Thing;", "left may not import right"),
        ("mod inner { use super::super::right; }", "left may not import right"),
        ("use crate::low as up; type T = up::right::Thing;", "left may not import right"),
        ("use super::Core;", "left may not import core"),
        ("use crate::Core;", "left may not import core"),
        ("fn f() { telpher_shm::open() }", "only its adapter may name telpher_shm"),
        ("use ::telpher_tcp as tcp;", "only its adapter may name telpher_tcp"),
    ] {
        let found = violations_with("low/left.rs", code);
        assert!(found.iter().any(|it| it.ends_with(expected)), "{code}: {found:?}");
    }
    assert_eq!(violations_with("lib.rs", "mod new;"), ["crate::new is missing from the table"]);
    assert_eq!(violations_with("low/mod.rs", "fn f() {}"), ["crate::low may only re-export"]);
}

#[test]
fn downward_imports_documentation_and_tests_are_allowed() {
    for code in [
        "use super::base::Thing; use std::fmt::*;",
        "use delegate::delegate; macro_rules! m { () => {} } pub(crate) use self::m;",
        "use tokio::time::sleep; use crate::low::left::tokio;",
        "/// See [`crate::high::Top`].\nfn f() { \"crate::high\" }",
        "#[cfg(doc)] use crate::{high, Alias};",
        "#[cfg(test)] mod tests { use crate::high::Top; }",
        "#[cfg(any(test, fuzzing))] #[inline] pub fn f<A, B>(top: crate::Alias) {}",
    ] {
        assert_eq!(violations_with("low/left.rs", code), [""; 0], "{code}");
    }
}
