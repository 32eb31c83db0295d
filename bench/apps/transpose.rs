//! Redistributes an N by N complex matrix that is held in slabs of rows, as a parallel FFT does.
//!
//! `slab/N` regroups it into slabs of columns, with subarrays on both sides. `full/N` also transposes each block in the
//! receiving layout. One step goes there and back.

use telpher::datatype::{Datatype, Order};
use telpher::{Communicator, Result};
use telpher_apps::{is_wanted, mix, print_checksum, run, time};

type Complex = [f64; 2];

async fn case(world: &Communicator, n: usize, calls: usize, is_full: bool) -> Result<()> {
    let name = format!("{}/{n}", if is_full { "full" } else { "slab" });
    if !is_wanted(&name) {
        return Ok(());
    }
    let (me, size, complex) = (world.rank(), world.size(), Datatype::of::<Complex>());
    let first = |rank: usize| rank * n / size;
    let len = |rank| first(rank + 1) - first(rank);
    let m = len(me);

    // Each peer's block has a layout and a byte offset. One structure strings them together.
    let (mut rows, mut columns) = (vec![], vec![]);
    for r in 0..size {
        rows.push((0, complex.subarray(&[m, n], &[m, len(r)], &[0, first(r)], Order::C)?));
        columns.push(if is_full {
            (16 * first(r) as isize, complex.strided(&[len(r), m], &[16, 16 * n as isize])?)
        } else {
            (0, complex.subarray(&[n, m], &[len(r), m], &[first(r), 0], Order::C)?)
        });
    }
    let join = |blocks: &[(isize, Datatype)]| {
        Datatype::structure(&Vec::from_iter(blocks.iter().map(|(at, layout)| (1, *at, layout))))
    };
    let (rows, columns) = (join(&rows)?, join(&columns)?);
    let counts: Vec<usize> = (0..size).map(|r| m * len(r)).collect();

    let indices = (0..m * n).map(|i| (first(me) * n + i) as f64);
    let mut a: Vec<Complex> = indices.map(|index| [index, -index]).collect();
    let mut b = vec![[0.0; 2]; m * n];
    time(world, &name, calls, 1, async || {
        let (from, into) = (rows.view(&a)?, columns.view_mut(&mut b)?);
        world.alltoall_varying::<Complex>(from, &counts, into, &counts).await?;
        for value in &mut b {
            value[1] += 1.0;
        }
        let (from, into) = (columns.view(&b)?, rows.view_mut(&mut a)?);
        world.alltoall_varying::<Complex>(from, &counts, into, &counts).await
    })
    .await?;

    let hash = |(i, [re, im]): (usize, &Complex)| {
        mix(mix((i + me) as u64) ^ re.to_bits() ^ mix(im.to_bits()))
    };
    let checksum = a.iter().chain(&b).enumerate().map(hash).fold(0, u64::wrapping_add);
    print_checksum(world, &name, checksum).await
}

fn main() -> Result<()> {
    run(async |world| {
        for is_full in [false, true] {
            for (n, calls) in [(16, 2000), (64, 400), (256, 40), (1024, 1)] {
                case(world, n, calls, is_full).await?;
            }
        }
        Ok(())
    })
}
