//! Finds the tests of a file. A test's path has its fabric before its name, so one invocation has to generate a module
//! with all of them, which an attribute on each test could not do.

use proc_macro::{Span, TokenStream};

/// Passes every `async fn(&Fabric)` and `async fn(&Pairs)` from here to the end of the module to `suite!`, whose
/// documentation lists the choices of `fabrics`.
///
/// It reads the source as rustfmt lays it out, and needs each signature on one line. A test that it misses is reported
/// as dead code.
#[proc_macro]
pub fn tests_below(fabrics: TokenStream) -> TokenStream {
    let here = Span::call_site();
    let source = std::fs::read_to_string(here.local_file().expect("no source file")).unwrap();
    let indent = " ".repeat(here.column() - 1);
    let below = source.lines().skip(here.line()).filter(|line| !line.is_empty());
    let module = below.map_while(|line| line.strip_prefix(&indent));
    let names_taking = |parameter| {
        let names = module.clone().filter_map(|line| test_name(line, parameter));
        names.collect::<Vec<_>>().join(", ")
    };
    let (tests, pairs) = (names_taking("&Fabric"), names_taking("&Pairs"));
    let pairs = if pairs.is_empty() { pairs } else { format!("; pairs: {pairs}") };
    format!("::telpher_harness::suite!({fabrics}: {tests} {pairs});").parse().unwrap()
}

/// The name of the `async fn` that `line` begins, if it returns nothing and its only parameter has the type `parameter`.
fn test_name<'a>(line: &'a str, parameter: &str) -> Option<&'a str> {
    let (name, rest) = line.strip_prefix("async fn ")?.split_once('(')?;
    let (_, types) = rest.strip_suffix(") {")?.split_once(": ")?;
    (types == parameter).then_some(name)
}
