//! Conjugate gradients on the shifted Laplacian of a graph of N vertices, with an irregular partition.
//!
//! Each step exchanges ghost values while it multiplies by the local columns, and makes two allreduces. `cg/N` exchanges
//! them in a request set, and `cg/N+plan` by a halo plan.

use std::ops::Range;

use telpher::datatype::{Datatype, Op};
use telpher::{Communicator, InPlace, Peer, Result};
use telpher_apps::{is_wanted, mix, run, time, unit};

const STEPS: usize = 40;

/// This rank's rows. Every entry off the diagonal is -1.
#[derive(Default)]
struct Matrix {
    diagonal: Vec<f64>,
    /// The entries in this rank's own columns, in compressed sparse rows.
    starts: Vec<u32>,
    columns: Vec<u32>,
    /// The other entries, each with its row and its index among the ghosts.
    ghost_rows: Vec<u32>,
    ghost_columns: Vec<u32>,
}

/// The products have no bounds checks, so that the twins differ in their communication alone.
#[allow(unsafe_code)]
impl Matrix {
    #[inline(never)]
    fn multiply_own(&self, p: &[f64], q: &mut [f64]) {
        for (i, q) in q.iter_mut().enumerate() {
            let mut sum = self.diagonal[i] * p[i];
            for k in self.starts[i]..self.starts[i + 1] {
                // SAFETY: `partition` makes starts that lie within the columns, and columns below the number of rows.
                sum -= unsafe { p.get_unchecked(*self.columns.get_unchecked(k as usize) as usize) };
            }
            *q = sum;
        }
    }

    #[inline(never)]
    fn add_ghosts(&self, ghosts: &[f64], q: &mut [f64]) {
        for (&row, &column) in self.ghost_rows.iter().zip(&self.ghost_columns) {
            // SAFETY: `partition` numbers the rows and the ghosts, and the vectors have one value for each.
            unsafe { *q.get_unchecked_mut(row as usize) -= ghosts.get_unchecked(column as usize) }
        }
    }
}

struct Neighbour {
    peer: Peer,
    /// The rows whose values it needs.
    rows: Vec<isize>,
    /// The ghosts that hold its values.
    ghosts: Range<usize>,
}

/// This rank's rows, their right-hand side, and the ranks that they couple to.
fn partition(world: &Communicator, n: usize) -> Result<(Matrix, Vec<f64>, Vec<Neighbour>)> {
    let (me, size) = (world.rank(), world.size());
    let mut edges = vec![vec![]; n];
    for i in 0..n {
        for k in 0..3 {
            let j = (i + 1 + (mix((i * 3 + k) as u64) % (1 + 4 * k as u64)) as usize) % n;
            edges[i].push(j);
            edges[j].push(i);
        }
    }
    let owner = |vertex: usize| (mix((vertex / 13) as u64 + 77) % size as u64) as usize;
    let touches = |vertex: usize, rank| edges[vertex].iter().any(|&other| owner(other) == rank);
    let mine: Vec<usize> = (0..n).filter(|&vertex| owner(vertex) == me).collect();

    // The row of each vertex of this rank, and the index of each ghost.
    let mut local = vec![0; n];
    (0..).zip(&mine).for_each(|(row, &vertex)| local[vertex] = row);
    let (mut neighbours, mut ghosts) = (vec![], 0);
    for rank in (0..size).filter(|&rank| rank != me) {
        let first = ghosts;
        for vertex in (0..n).filter(|&vertex| owner(vertex) == rank && touches(vertex, me)) {
            local[vertex] = ghosts as u32;
            ghosts += 1;
        }
        let rows = (0..).zip(&mine).filter(|&(_, &vertex)| touches(vertex, rank));
        let rows: Vec<isize> = rows.map(|(row, _)| row).collect();
        if !rows.is_empty() {
            neighbours.push(Neighbour { peer: world.peer(rank)?, rows, ghosts: first..ghosts });
        }
    }

    let mut matrix = Matrix { starts: vec![0], ..Matrix::default() };
    for (row, &vertex) in (0..).zip(&mine) {
        for &other in &edges[vertex] {
            if owner(other) == me {
                matrix.columns.push(local[other]);
            } else {
                matrix.ghost_rows.push(row);
                matrix.ghost_columns.push(local[other]);
            }
        }
        matrix.starts.push(matrix.columns.len() as u32);
        matrix.diagonal.push(edges[vertex].len() as f64 + 0.3);
    }
    Ok((matrix, mine.iter().map(|&vertex| unit(vertex as u64 + 999)).collect(), neighbours))
}

#[inline(never)]
fn local_dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).fold(0.0, |sum, (a, b)| sum + a * b)
}

async fn dot(world: &Communicator, a: &[f64], b: &[f64]) -> Result<f64> {
    let mut sum = [local_dot(a, b)];
    world.allreduce(Op::Sum, InPlace, &mut sum).await?;
    Ok(sum[0])
}

async fn case(world: &Communicator, n: usize, calls: usize, uses_plan: bool) -> Result<()> {
    let name = format!("cg/{n}{}", if uses_plan { "+plan" } else { "" });
    if !is_wanted(&name) {
        return Ok(());
    }
    let (matrix, b, neighbours) = partition(world, n)?;
    let (m, ghosts) = (b.len(), neighbours.last().map_or(0, |last| last.ghosts.end));

    let (double, mut sends, mut receives) = (Datatype::of::<f64>(), vec![], vec![]);
    for Neighbour { peer, rows, ghosts } in &neighbours {
        let first = (m + ghosts.start) as isize;
        sends.push((peer.rank(), double.indexed_block(1, rows)?));
        receives.push((peer.rank(), double.indexed_block(ghosts.len(), &[first])?));
    }
    let mut plan = world.halo_plan(sends, receives).await?;
    let mut packed: Vec<_> = neighbours.iter().map(|to| vec![0.0; to.rows.len()]).collect();
    let [mut x, mut r, mut q, mut p] = [m, m, m, m + ghosts].map(|len| vec![0.0; len]);

    time(world, &name, calls, STEPS, async || {
        x.fill(0.0);
        r.copy_from_slice(&b);
        p[..m].copy_from_slice(&b);
        let mut rr = dot(world, &r, &r).await?;
        for _ in 0..STEPS {
            if uses_plan {
                let halo = plan.start(&p)?;
                matrix.multiply_own(&p, &mut q);
                halo.finish(&mut p).await?;
            } else {
                let (own, mut rest) = p.split_at_mut(m);
                let mut requests = world.requests();
                for from in &neighbours {
                    let ghosts = rest.split_off_mut(..from.ghosts.len()).expect("its ghosts");
                    requests.recv(&from.peer, 0, ghosts);
                }
                for (to, values) in neighbours.iter().zip(&mut packed) {
                    for (value, &row) in values.iter_mut().zip(&to.rows) {
                        *value = own[row as usize];
                    }
                    requests.send(&to.peer, 0, &*values);
                }
                matrix.multiply_own(own, &mut q);
                requests.await?;
            }
            matrix.add_ghosts(&p[m..], &mut q);

            let alpha = rr / dot(world, &p[..m], &q).await?;
            x.iter_mut().zip(&p).for_each(|(x, p)| *x += alpha * p);
            r.iter_mut().zip(&q).for_each(|(r, q)| *r -= alpha * q);
            let next = dot(world, &r, &r).await?;
            let beta = next / rr;
            rr = next;
            p.iter_mut().zip(&r).for_each(|(p, r)| *p = r + beta * *p);
        }
        Ok(())
    })
    .await?;

    let checksum = dot(world, &x, &b).await?;
    if world.rank() == 0 {
        println!("checksum {name} {checksum:.6}");
    }
    Ok(())
}

fn main() -> Result<()> {
    run(async |world| {
        for (n, calls) in [(400, 60), (4000, 10), (40000, 1)] {
            for uses_plan in [false, true] {
                case(world, n, calls, uses_plan).await?;
            }
        }
        Ok(())
    })
}
