//! Layouts on which Open MPI, MPICH and the MPI standard agree: see `data/README.md`.
//!
//! `TELPHER_DATATYPE_CASES=FILE` runs the test on another file of that format. A relative path is looked for in the
//! crate's directory, where cargo runs tests, and then in the workspace's.

mod model;

use std::path::{Path, PathBuf};

use model::{Constructor, Spec, bounds_of, check_transfers};
use serde_json::Value;
use telpher_datatype::{Datatype, Distribution, Order, Primitive};

fn number<T: TryFrom<i64>>(value: &Value) -> T {
    value
        .as_i64()
        .and_then(|number| number.try_into().ok())
        .unwrap_or_else(|| panic!("bad number {value}"))
}

fn list<T>(value: &Value, entry: impl FnMut(&Value) -> T) -> Vec<T> {
    value.as_array().unwrap_or_else(|| panic!("bad list {value}")).iter().map(entry).collect()
}

fn distribution(spread: &Value, chunk: usize) -> Distribution {
    match (spread.as_str(), chunk) {
        (Some("none"), _) => Distribution::None,
        (Some("block"), 0) => Distribution::Block,
        (Some("block"), _) => Distribution::BlockOf(chunk),
        (Some("cyclic"), _) => Distribution::Cyclic(chunk.max(1)),
        _ => panic!("unknown distribution {spread}"),
    }
}

fn parse(json: &Value) -> Spec {
    if let Some(name) = json.as_str() {
        return Spec::Primitive(
            *Primitive::ALL.iter().find(|primitive| primitive.to_string() == name).expect(name),
        );
    }
    let kind = json["kind"].as_str().expect("a kind");
    let (count, offset) = (|key| number::<usize>(&json[key]), |key| number::<isize>(&json[key]));
    let (counts, at) =
        (|key| list(&json[key], number::<usize>), || list(&json["at"], number::<isize>));
    if kind == "struct" {
        let fields = counts("blocks").into_iter().zip(at()).zip(list(&json["of"], parse));
        return Spec::Struct(fields.map(|((count, at), of)| (count, at, of)).collect());
    }
    let bytes = kind.starts_with('h');
    let order = if json["order"] == "F" { Order::Fortran } else { Order::C };
    let constructor = match kind.trim_start_matches('h') {
        "contiguous" => Constructor::Contiguous { count: count("count") },
        "vector" => {
            let (count, block) = (count("count"), count("block"));
            Constructor::Vector { count, block, stride: offset("stride"), bytes }
        }
        "indexed" => Constructor::Indexed { blocks: counts("blocks"), at: at(), bytes },
        "indexed_block" => Constructor::IndexedBlock { block: count("block"), at: at(), bytes },
        "subarray" => {
            let [shape, part, start] = ["shape", "part", "start"].map(counts);
            Constructor::Subarray { shape, part, start, order }
        }
        "darray" => {
            let spread =
                (0..).zip(counts("chunk")).map(|(i, n)| distribution(&json["spread"][i], n));
            let (shape, grid, rank) = (counts("shape"), counts("grid"), count("rank"));
            Constructor::Darray { shape, spread: spread.collect(), grid, rank, order }
        }
        "resized" => Constructor::Resized { lower_bound: offset("lb"), extent: offset("extent") },
        _ => panic!("unknown kind {kind}"),
    };
    constructor.of(parse(&json["of"]))
}

fn check(case: &Value) {
    let spec = parse(&case["type"]);
    let bounds =
        ["size", "lb", "extent", "true_lb", "true_extent"].map(|key| number::<isize>(&case[key]));
    let runs = list(&case["runs"], |run| (number::<isize>(&run[0]), number::<usize>(&run[1])));
    let offsets: Vec<_> = runs.iter().flat_map(|&(at, len)| at..at + len as isize).collect();

    let one = spec.build().unwrap();
    assert_eq!(bounds_of(&one), bounds, "{one:?}");
    let all = one.contiguous(number(&case["count"])).unwrap();
    for layout in [&all, &Datatype::decode(&all.encode()).unwrap()] {
        let mut found = Vec::new();
        layout.runs().for_each(|at, len| found.push((at, len)));
        assert_eq!(found, runs, "{layout:?}");
    }
    check_transfers(&all, &offsets, &[1, 3, 7, 13, 101]);

    // The interpreter that the property tests trust is held to the same answers.
    assert_eq!(spec.type_map().bounds(), bounds, "the model of {one:?}");
    let model = Constructor::Contiguous { count: number(&case["count"]) }.of(spec).type_map();
    assert_eq!(model.offsets(), offsets, "the model of {one:?}");
}

#[test]
fn every_case_agrees() {
    let mut path = std::env::var_os("TELPHER_DATATYPE_CASES")
        .map_or("tests/data/cases.jsonl".into(), PathBuf::from);
    if !path.exists() {
        path = Path::new("..").join(path);
    }
    let text = std::fs::read_to_string(&path)
        .unwrap_or_else(|error| panic!("{}: {error}", path.display()));
    let cases: Vec<_> = text.lines().zip(1..).filter(|(line, _)| !line.trim().is_empty()).collect();
    assert!(!cases.is_empty(), "{} has no cases", path.display());

    let fails = |line: &str| {
        std::panic::catch_unwind(|| check(&serde_json::from_str(line).unwrap())).is_err()
    };
    let failed: Vec<_> =
        cases.iter().filter(|(line, _)| fails(line)).map(|(_, number)| number).collect();
    assert!(
        failed.is_empty(),
        "{} of {} cases disagree, on lines {failed:?}",
        failed.len(),
        cases.len()
    );
    println!("{} cases agree", cases.len());
}
