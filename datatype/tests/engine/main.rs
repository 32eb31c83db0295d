//! The crate through its public interface. One binary, so that it links once.

mod arrays;
mod bounds;
mod guarded;
#[path = "../model/mod.rs"]
mod model;
mod properties;
mod reductions;
mod segments;
mod signatures;
mod strategies;
mod structs;
mod wire;

use telpher_datatype::{Datatype, Isa, Plain, View, bytes_of_mut, zeroed_vec};

fn u8s() -> Datatype {
    Datatype::of::<u8>()
}

fn i32s() -> Datatype {
    Datatype::of::<i32>()
}

fn f64s() -> Datatype {
    Datatype::of::<f64>()
}

/// Each of `cases` with each instruction set.
fn on_every_isa<T: Copy>(cases: impl Iterator<Item = T>) -> impl Iterator<Item = (T, Isa)> {
    cases.flat_map(|case| Isa::available().map(move |isa| (case, isa)))
}

/// What a receiver of contiguous `T`s gets.
fn received<'a, T: Plain>(view: impl Into<View<'a>>) -> Vec<T> {
    let view = view.into();
    let mut values = zeroed_vec(view.len() / size_of::<T>()).unwrap();
    view.pack(0, bytes_of_mut(&mut values));
    values
}

/// `levels` nested structs, each holding two of the previous level: a tiny description with 2^`levels` runs.
fn doubling(levels: u32) -> Datatype {
    (0..levels).fold(u8s().hvector(2, 1, 2).unwrap(), |inner, _| {
        Datatype::structure(&[(1, 0, &inner), (1, 6, &u8s()), (1, 2, &inner)]).unwrap()
    })
}
