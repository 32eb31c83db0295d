//! One rank's block of a grid. Axes are numbered z, y, x, so the last varies fastest.

use std::array::from_fn;
use std::ops::{Index, IndexMut};

use telpher::Grid;

/// A point of the whole grid.
pub type Point = [usize; 3];

/// A 27-point stencil: its weights for the centre, the 6 faces, the 12 edges and the 8 corners.
pub type Weights = [f64; 4];

/// The points from `start` up to `end`, of a grid with `n` along each axis.
#[derive(Clone, Copy)]
pub struct Block {
    pub n: usize,
    start: Point,
    end: Point,
}

impl Block {
    /// Whether there are enough points for every rank to have some.
    pub fn fits(n: usize, ranks: &Grid<3>) -> bool {
        ranks.shape().iter().all(|&parts| parts <= n)
    }

    /// This rank's block. Its block of the grid of `n / 2` is this block, [`coarsened`](Self::coarsened).
    pub fn new(n: usize, ranks: &Grid<3>) -> Self {
        let (position, parts) = (ranks.position(), ranks.shape());
        let edge = |next| from_fn(|axis| (position[axis] + next) * n / parts[axis]);
        Self { n, start: edge(0), end: edge(1) }
    }

    /// The points of the next coarser grid that lie on points of this block. There may be none.
    pub fn coarsened(self) -> Self {
        Self { n: self.n / 2, start: self.start.map(|i| i / 2), end: self.end.map(|i| i / 2) }
    }

    pub fn shape(self) -> [usize; 3] {
        from_fn(|axis| self.end[axis] - self.start[axis])
    }

    /// The first point of each row.
    pub fn rows(self) -> impl Iterator<Item = Point> {
        let Self { start, end, .. } = self;
        (start[0]..end[0]).flat_map(move |z| (start[1]..end[1]).map(move |y| [z, y, start[2]]))
    }

    pub fn points(self) -> impl Iterator<Item = Point> {
        self.rows().flat_map(move |[z, y, first]| (first..self.end[2]).map(move |x| [z, y, x]))
    }

    /// Where a point is among the cells of a [`Field`].
    fn offset(self, point: Point) -> usize {
        let shape = self.shape();
        let step =
            |offset, axis: usize| offset * (shape[axis] + 2) + point[axis] + 1 - self.start[axis];
        (0..3).fold(0, step)
    }
}

/// A value for each point of a block, inside one layer of ghost cells.
pub struct Field {
    pub block: Block,
    pub cells: Vec<f64>,
}

impl Field {
    pub fn zeros(block: Block) -> Self {
        Self { block, cells: vec![0.0; block.shape().iter().map(|len| len + 2).product()] }
    }

    pub fn clear(&mut self) {
        self.cells.fill(0.0);
    }

    /// Adds a stencil of `from`, whose ghost cells must be up to date.
    pub fn add_stencil(&mut self, [centre, face, edge, corner]: Weights, from: &Self) {
        let [_, rows, len] = self.block.shape().map(|len| len + 2);
        let (dy, dz) = (len, rows * len);
        let (mut beside, mut diagonal) = (vec![0.0; len], vec![0.0; len]);

        for first in self.block.rows() {
            let at = self.block.offset(first) - 1;
            // The eight rows around this one are summed once, for three points each.
            sum_rows(&mut beside, &from.cells, [at - dy, at + dy, at - dz, at + dz]);
            let diagonals = [at - dz - dy, at - dz + dy, at + dz - dy, at + dz + dy];
            sum_rows(&mut diagonal, &from.cells, diagonals);

            let (own, sums) = (&from.cells[at..][..len], &mut self.cells[at..][..len]);
            for x in 1..len - 1 {
                sums[x] += centre * own[x]
                    + face * (own[x - 1] + own[x + 1] + beside[x])
                    + edge * (beside[x - 1] + beside[x + 1] + diagonal[x])
                    + corner * (diagonal[x - 1] + diagonal[x + 1]);
            }
        }
    }
}

fn sum_rows(sums: &mut [f64], cells: &[f64], starts: [usize; 4]) {
    let [a, b, c, d] = starts.map(|start| &cells[start..][..sums.len()]);
    for (x, sum) in sums.iter_mut().enumerate() {
        *sum = a[x] + b[x] + c[x] + d[x];
    }
}

impl Index<Point> for Field {
    type Output = f64;

    fn index(&self, point: Point) -> &f64 {
        &self.cells[self.block.offset(point)]
    }
}

impl IndexMut<Point> for Field {
    fn index_mut(&mut self, point: Point) -> &mut f64 {
        &mut self.cells[self.block.offset(point)]
    }
}
