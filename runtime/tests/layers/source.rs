//! Finds a crate's modules, and the paths that each names.
//!
//! It reads tokens and not a syntax tree, so that it also sees the paths inside macros.

use std::collections::BTreeMap;
use std::ptr;

use proc_macro2::{Delimiter, Group, TokenStream, TokenTree};

/// Gives the text of a file, by its path under `src/`.
type Files<'a> = &'a dyn Fn(&str) -> Option<String>;

/// The modules by their full names, such as `crate::ops::rma`. Those that only tests compile are left out.
#[derive(Default)]
pub struct Source {
    pub modules: BTreeMap<String, Module>,
}

#[derive(Default)]
pub struct Module {
    pub paths: Vec<NamedPath>,
    /// Whether it holds anything but `mod` and `use`.
    pub has_items: bool,
}

pub struct NamedPath {
    pub segments: Vec<String>,
    /// The name that it is imported under, if it is in a `use`.
    binding: Option<String>,
    /// The file and line.
    pub location: String,
}

impl Source {
    pub fn read(files: Files<'_>) -> Self {
        let mut source = Self::default();
        source.read_file(files, "crate");
        source
    }

    /// Every module that `path` leads through when `from` names it, following re-exports.
    pub fn modules_on(&self, from: &str, path: &NamedPath) -> Vec<String> {
        let mut visited = Vec::new();
        self.follow(from, &[path], &mut visited);
        visited
    }

    /// Follows the last path of `stack`, to which the others have led. Returns the module in which it ends.
    fn follow(&self, from: &str, stack: &[&NamedPath], visited: &mut Vec<String>) -> String {
        let mut module = from.to_owned();
        for segment in &stack[stack.len() - 1].segments {
            let child = format!("{module}::{segment}");
            let imports = self.modules[&module].paths.iter().filter(|it| it.binding.is_some());
            // An import does not resolve through itself, though it may bind a name that is in its path.
            let mut imports = imports.filter(|&it| !stack.iter().any(|&outer| ptr::eq(outer, it)));
            module = match segment.as_str() {
                "crate" => segment.clone(),
                "self" => continue,
                "super" => module.rsplit_once("::").expect("it has a parent").0.to_owned(),
                "*" => {
                    visited.extend(self.modules.keys().filter(|it| is_child(it, &module)).cloned());
                    break;
                }
                _ if self.modules.contains_key(&child) => child,
                _ => match imports.find(|it| it.binding.as_ref() == Some(segment)) {
                    Some(import) => self.follow(&module, &[stack, &[import]].concat(), visited),
                    None => break,
                },
            };
            visited.push(module.clone());
        }
        module
    }

    fn read_file(&mut self, files: Files<'_>, module: &str) {
        let stem = module.strip_prefix("crate::").unwrap_or("lib").replace("::", "/");
        let names = [format!("{stem}.rs"), format!("{stem}/mod.rs")];
        let found = names.iter().find_map(|name| Some((name, files(name)?)));
        let (file, text) = found.unwrap_or_else(|| panic!("{module} has no file"));
        self.scan(files, module, file, text.parse().expect("the file is Rust"));
    }

    fn scan(&mut self, files: Files<'_>, module: &str, file: &str, stream: TokenStream) {
        let tokens = Vec::from_iter(stream);
        let (mut rest, mut paths, mut has_items) = (&tokens[..], Vec::new(), false);
        while let [first, ..] = rest {
            let location = format!("{file}:{}", first.span().start().line);
            let len = match (text(first).as_str(), &rest[1..]) {
                ("#", [TokenTree::Group(attribute), item @ ..]) if excludes(attribute) => {
                    2 + item_len(item)
                }
                ("#", [TokenTree::Group(_), ..]) => 2,
                ("#", [bang, TokenTree::Group(_), ..]) if text(bang) == "!" => 3,
                ("pub", [TokenTree::Group(_), next, ..]) if is_declaration(next) => 2,
                ("pub" | ";", _) => 1,
                ("mod", [name, body, ..]) => {
                    let child = format!("{module}::{name}");
                    match body {
                        TokenTree::Group(body) => self.scan(files, &child, file, body.stream()),
                        _ => self.read_file(files, &child),
                    }
                    3
                }
                ("use", tree @ [next, ..]) if text(next) != "<" => {
                    let tree = tree.split(|token| text(token) == ";").next().unwrap_or(tree);
                    flatten(tree, Vec::new(), &location, &mut paths);
                    1 + tree.len()
                }
                _ => {
                    has_items = true;
                    if let TokenTree::Group(group) = first {
                        self.scan(files, module, file, group.stream());
                    }
                    let mut segments = vec![text(first)];
                    let mut after = rest[1..].as_chunks().0.iter();
                    while let (TokenTree::Ident(_), Some([a, b, TokenTree::Ident(name)])) =
                        (first, after.next())
                        && [a, b].map(text) == [":", ":"]
                    {
                        segments.push(name.to_string());
                    }
                    let len = 3 * segments.len() - 2;
                    let path = NamedPath { segments, binding: None, location };
                    paths.extend((len > 1).then_some(path));
                    len
                }
            };
            rest = &rest[len..];
        }
        let module = self.modules.entry(module.to_owned()).or_default();
        module.paths.append(&mut paths);
        module.has_items |= has_items;
    }
}

/// Empty for a group.
fn text(token: &TokenTree) -> String {
    if let TokenTree::Group(_) = token { String::new() } else { token.to_string() }
}

fn is_declaration(token: &TokenTree) -> bool {
    matches!(text(token).as_str(), "mod" | "use")
}

fn is_child(module: &str, parent: &str) -> bool {
    module.rsplit_once("::").is_some_and(|(before, _)| before == parent)
}

/// Turns a `use` tree into one path for each of its leaves.
fn flatten(
    tree: &[TokenTree],
    mut segments: Vec<String>,
    location: &str,
    out: &mut Vec<NamedPath>,
) {
    for token in tree.iter().take_while(|token| text(token) != "as") {
        if let TokenTree::Group(group) = token {
            let branches = Vec::from_iter(group.stream());
            for branch in branches.split(|token| text(token) == ",").filter(|it| !it.is_empty()) {
                flatten(branch, segments.clone(), location, out);
            }
            return;
        }
        segments.extend(Some(text(token)).filter(|text| text != ":"));
    }
    let name = tree.last().map(text).filter(|name| name != "self");
    let binding = name.or_else(|| segments.iter().rfind(|name| *name != "self").cloned());
    out.push(NamedPath { segments, binding, location: location.to_owned() });
}

/// Whether `attribute` is a `cfg` that holds only for tests, fuzzers or rustdoc.
fn excludes(attribute: &Group) -> bool {
    fn is_excluded(predicate: &[TokenTree]) -> bool {
        let [name, TokenTree::Group(arguments)] = predicate else {
            return matches!(predicate, [name] if ["test", "fuzzing", "doc"].contains(&&*text(name)));
        };
        let arguments = Vec::from_iter(arguments.stream());
        let mut arguments = arguments.split(|token| text(token) == ",");
        match text(name).as_str() {
            "cfg" | "all" => arguments.any(is_excluded),
            "any" => arguments.all(is_excluded),
            _ => false,
        }
    }
    let tokens = Vec::from_iter(attribute.stream());
    tokens.first().is_some_and(|name| text(name) == "cfg") && is_excluded(&tokens)
}

/// The number of tokens in the item, statement or field at the start of `tokens`.
fn item_len(tokens: &[TokenTree]) -> usize {
    let mut is_item = false;
    let ends = |token: &TokenTree| {
        is_item |= ["fn", "impl", "struct", "enum", "trait", "type"].contains(&&*text(token));
        match token {
            TokenTree::Group(group) => group.delimiter() == Delimiter::Brace,
            _ => text(token) == ";" || text(token) == "," && !is_item,
        }
    };
    tokens.iter().position(ends).map_or(tokens.len(), |last| last + 1)
}
