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

use telpher_datatype::{Datatype, Plain, View, bytes_of_mut, zeroed_vec};

fn i32s() -> Datatype {
    Datatype::of::<i32>()
}

fn f64s() -> Datatype {
    Datatype::of::<f64>()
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
    (0..levels).fold(Datatype::of::<u8>().hvector(2, 1, 2).unwrap(), |inner, _| {
        let parts = [(1, 0, &inner), (1, 6, &Datatype::of::<u8>()), (1, 2, &inner)];
        Datatype::structure(&parts).unwrap()
    })
}
