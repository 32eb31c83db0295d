//! Reductions of 8 KiB, beside the obvious loop as the compiler builds it for the baseline instruction set.

use std::hint::black_box;

use telpher_datatype::{
    Datatype, Isa, Op, Reducible, Reduction, bytes_of, bytes_of_mut, zeroed_vec,
};

use crate::Table;

const BYTES: usize = 8 << 10;

/// Both operands start `skew` bytes past a page.
fn dense<T: Reducible>(table: &Table, op: Op, skew: usize, by_hand: impl Fn(T, T) -> T) {
    let name = format!("reduce/{op}/{}{}", T::OPERAND, if skew > 0 { "/unaligned" } else { "" });
    if !table.wants(&name) {
        return;
    }
    let mut storage = zeroed_vec::<T>(3 * BYTES / size_of::<T>()).unwrap();
    let start = storage.as_ptr().align_offset(4096) + skew / size_of::<T>();
    let (into, from) =
        storage[start..][..2 * BYTES / size_of::<T>()].split_at_mut(BYTES / size_of::<T>());
    let isas: Vec<_> = Isa::available().skip(1).collect();
    table.row(&name, &isas, |isa| {
        let (into, from) = black_box((&mut *into, &*from));
        let Some(isa) = isa else {
            return into.iter_mut().zip(from).for_each(|(a, b)| *a = by_hand(*a, *b));
        };
        let reduction = Reduction::of::<T>(black_box(op)).unwrap().with_isa(isa);
        reduction.apply(bytes_of(from), bytes_of_mut(into)).unwrap();
    });
}

/// A sum into `BLOCK` of every `STRIDE` doubles.
fn fused<const BLOCK: usize, const STRIDE: usize>(table: &Table) {
    let name = format!("reduce/fused/{BLOCK} of {STRIDE} f64");
    if !table.wants(&name) {
        return;
    }
    let count = 16384 / STRIDE;
    let layout = Datatype::of::<f64>().vector(count, BLOCK, STRIDE as isize).unwrap();
    let (mut into, from) = (vec![0.0; count * STRIDE], vec![0.0; count * BLOCK]);
    let sum = Reduction::of::<f64>(Op::Sum).unwrap();
    let sums: Vec<_> = Isa::available().skip(1).map(|isa| sum.with_isa(isa)).collect();
    table.row(&name, &sums, |sum| {
        let (into, from) = black_box((&mut into[..], &from[..]));
        if let Some(sum) = sum {
            let mut reducer = layout.view_mut(into).unwrap().reducer(sum).unwrap();
            return reducer.reduce(0, bytes_of(from)).unwrap();
        }
        let (rows, blocks) = (into.as_chunks_mut::<STRIDE>().0, from.as_chunks::<BLOCK>().0);
        for (into, from) in rows.iter_mut().zip(blocks) {
            into.iter_mut().zip(from).for_each(|(a, b)| *a += b);
        }
    });
}

pub fn run(table: &Table) {
    table.heading("reduce", &Vec::from_iter(Isa::available().skip(1).map(|isa| isa.to_string())));
    for skew in [0, 16] {
        dense(table, Op::Sum, skew, |a: f32, b| a + b);
        dense(table, Op::Sum, skew, i16::wrapping_add);
    }
    dense(table, Op::Sum, 0, i32::wrapping_add);
    dense(table, Op::Sum, 0, i64::wrapping_add);
    dense(table, Op::Sum, 0, |a: f64, b| a + b);
    dense(table, Op::Product, 0, u8::wrapping_mul);
    dense(table, Op::Max, 0, u64::max);
    dense(table, Op::Min, 0, f64::min);
    dense(table, Op::LogicalAnd, 0, |a: i32, b| (a != 0 && b != 0).into());
    #[cfg(feature = "half")]
    {
        dense(table, Op::Sum, 0, |a: half::f16, b| a + b);
        dense(table, Op::Sum, 0, |a: half::bf16, b| a + b);
    }
    #[cfg(feature = "num-complex")]
    dense(table, Op::Product, 0, |a: num_complex::Complex32, b| a * b);

    fused::<1, 2>(table);
    fused::<3, 5>(table);
    fused::<128, 130>(table);
}
