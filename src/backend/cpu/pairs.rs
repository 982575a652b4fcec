//! The product on instructions that multiply pairs of bf16 and add them to f32 sums.
//!
//! A pair is two neighbours along the depth. The right operand is read in strips of 16 columns, a vector for each
//! step of two in depth; the left one is broadcast, a pair at a time, from where it lies.
//!
//! Packing turns each 16 rows of a weight into such a strip, in place, so the forward product copies nothing. The
//! backward product sums along the other side, and pairs each block anew for the hundreds of rows that use it.
//!
//! INT8 takes the same path: four bytes move like a pair, and the sums are integers.

use std::cell::RefCell;

use bytemuck::{Pod, Zeroable};
use half::bf16;
use rayon::prelude::*;

use super::dense::{Dense, STRIP};
use super::engine::{Engine, Integers};
use super::numbers::{AHEAD, Number, converted, runs, vectorised};
use crate::backend::Matrix;

pub type Pair = [bf16; 2];

/// With four strips, 24 sums, four vectors and a broadcast fit the 32 registers, and there are 10 loads to 24 products.
const ROWS: usize = 6;
/// The depth of a block, whose right operand stays in L2 while `ROWS` rows of the left one stay in L1.
const DEPTH: usize = 768;

/// Vectors of `STRIP` lanes, each a `Pair` or the bits of a sum. Slices of any length will do: lanes past the end
/// read as zero and are not written.
pub trait Lanes: Copy + Send + Sync {
    type Vector: Copy;

    /// Runs `work`, which must be inlined, with the instructions enabled.
    fn enter(self, work: impl FnOnce());
    fn load(self, from: &[Pair]) -> Self::Vector;
    fn store(self, to: &mut [Pair], vector: Self::Vector);
    /// Lane `i` is `[first[i], second[i]]`.
    fn pair_up(self, first: &[bf16], second: &[bf16]) -> Self::Vector;
    fn splat(self, pair: Pair) -> Self::Vector;
    /// `a[0], b[0], a[1], b[1], …`
    fn zip(self, a: Self::Vector, b: Self::Vector) -> [Self::Vector; 2];
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `sums[i] + a[i][0] b[i][0] + a[i][1] b[i][1]`. On bytes there are four terms, with 128 added to each of `b`'s:
    /// the instruction takes one side unsigned.
    fn dot(self, sums: Self::Vector, a: Self::Vector, b: Self::Vector) -> Self::Vector;
}

/// One step of one strip, on a cache line of its own.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Step([Pair; STRIP]);

/// `steps[strip * stride + step]`
#[derive(Clone, Copy)]
struct Strips<'a> {
    steps: &'a [Step],
    stride: usize,
}

/// Four perfect shuffles transpose 16 vectors.
#[inline(always)]
fn transpose<'a, L: Lanes>(lanes: L, line: impl Fn(usize) -> &'a [Pair]) -> [L::Vector; STRIP] {
    let mut vectors = [lanes.splat([bf16::ZERO; 2]); STRIP];
    for (index, vector) in vectors.iter_mut().enumerate() {
        *vector = lanes.load(line(index));
    }
    for _ in 0..STRIP.ilog2() {
        let old = vectors;
        for i in 0..STRIP / 2 {
            [vectors[2 * i], vectors[2 * i + 1]] = lanes.zip(old[i], old[i + STRIP / 2]);
        }
    }
    vectors
}

/// Makes a strip of the 16 lines from `first` on, for a depth that runs along them.
#[inline(always)]
fn strip_of_lines<L: Lanes>(lanes: L, from: Dense<bf16>, first: usize, strip: &mut [Step]) {
    for (index, steps) in strip.chunks_mut(STRIP).enumerate() {
        let vectors = transpose(
            lanes,
            #[inline(always)]
            |line| from.line(first + line).as_chunks().0.get(index * STRIP..).unwrap_or_default(),
        );
        for (step, vector) in vectors.into_iter().enumerate() {
            lanes.store(steps.get_mut(step).map_or(&mut [], |step| &mut step.0), vector);
        }
    }
}

/// The reverse: fills 16 `lines`, end to end.
#[inline(always)]
fn lines_of_strip<L: Lanes>(lanes: L, strip: &[Step], lines: &mut [Pair]) {
    for (index, steps) in strip.chunks(STRIP).enumerate() {
        // A short last block repeats a step, in lanes that are not stored.
        for (line, vector) in transpose(lanes, |step| &steps[step.min(steps.len() - 1)].0).into_iter().enumerate() {
            lanes.store(&mut lines[line * strip.len() + index * STRIP..][..steps.len()], vector);
        }
    }
}

/// Writes a step of each strip for every two lines, for a depth that runs across them.
#[inline(always)]
fn pair_lines<L: Lanes>(lanes: L, from: Dense<bf16>, steps: &mut [Step], stride: usize) {
    for step in 0..from.lines.div_ceil(2) {
        let (first, second) = (from.line(2 * step), from.line(2 * step + 1));
        for (strip, first) in first.chunks(STRIP).enumerate() {
            let vector = lanes.pair_up(first, second.get(strip * STRIP..).unwrap_or_default());
            lanes.store(&mut steps[strip * stride + step].0, vector);
        }
    }
}

/// The strips of a `[depth, columns]` operand: where they lie if it is packed that way, and else in `room`.
fn strips<'a, L: Lanes>(lanes: L, from: Dense<'a, bf16>, room: &'a mut Vec<Step>) -> Strips<'a> {
    let packed = || Strips { steps: bytemuck::cast_slice(from.values), stride: from.stride / 2 };
    if from.packed && from.transposed {
        return packed();
    }
    let (steps, count) = (from.shape().0.div_ceil(2), from.shape().1.div_ceil(STRIP));
    // An odd stride spreads the strips over the cache's sets.
    let stride = steps | 1;
    room.resize(room.len().max(count * stride + from.length / 2), Step::zeroed());
    let (to, spare) = room.split_at_mut(count * stride);
    lanes.enter(
        #[inline(always)]
        || {
            if from.transposed {
                for (index, strip) in to.chunks_mut(stride).enumerate() {
                    from.prefetch((index + 1) * STRIP..(index + 2) * STRIP);
                    strip_of_lines(lanes, from, index * STRIP, &mut strip[..steps]);
                }
            } else if from.packed {
                let (packed, lines) = (packed(), bytemuck::cast_slice_mut(&mut spare[..from.length / 2]));
                for index in 0..from.lines / STRIP {
                    lines_of_strip(lanes, &packed.steps[index * packed.stride..][..from.length / 2], lines);
                    let lines = Dense::new(lines.as_flattened(), from.length);
                    pair_lines(lanes, lines, &mut to[index * STRIP / 2..], stride);
                }
            } else {
                pair_lines(lanes, from, to, stride);
            }
        },
    );
    Strips { steps: room, stride }
}

/// Up to `ROWS` rows of a product.
struct Band<'a> {
    /// Each row's pair for step `i` is at `i * spacing`. The last row stands in for those that are missing.
    left: [&'a [Pair]; ROWS],
    spacing: usize,
    right: Strips<'a>,
    steps: usize,
    out: &'a mut [Pair],
    cols: usize,
}

impl Band<'_> {
    /// Adds to the columns of `N` strips from `first` on, and returns `N`.
    #[inline(always)]
    fn multiply<L: Lanes, const N: usize>(&mut self, lanes: L, first: usize) -> usize {
        let (right, stride) = (&self.right.steps[first * self.right.stride..], self.right.stride);
        assert!((N - 1) * stride + self.steps <= right.len());
        assert!(self.left.iter().all(|row| (self.steps - 1) * self.spacing < row.len()));
        let zero = lanes.splat([bf16::ZERO; 2]);
        let (mut sums, mut vectors) = ([[zero; N]; ROWS], [zero; N]);
        for step in 0..self.steps {
            for (strip, vector) in vectors.iter_mut().enumerate() {
                // SAFETY: the first assertion covers the last step of the last strip.
                *vector = lanes.load(unsafe { &right.get_unchecked(strip * stride + step).0 });
            }
            for (sums, row) in sums.iter_mut().zip(self.left) {
                // SAFETY: the second one covers the last step of each row.
                let pair = lanes.splat(unsafe { *row.get_unchecked(step * self.spacing) });
                for (sum, vector) in sums.iter_mut().zip(vectors) {
                    *sum = lanes.dot(*sum, pair, vector);
                }
            }
        }
        for (row, sums) in sums.into_iter().enumerate() {
            let Some(out) = self.out.get_mut(row * self.cols + first * STRIP..(row + 1) * self.cols) else { break };
            for (strip, sum) in sums.into_iter().enumerate() {
                // All strips but the last are whole, which spares them a mask.
                let out = if strip + 1 < N { &mut out[strip * STRIP..][..STRIP] } else { &mut out[strip * STRIP..] };
                lanes.store(out, lanes.add(lanes.load(out), sum));
            }
        }
        N
    }

    fn multiply_all<L: Lanes>(&mut self, lanes: L) {
        lanes.enter(
            #[inline(always)]
            || {
                let (mut done, count) = (0, self.cols.div_ceil(STRIP));
                while done < count {
                    done += match count - done {
                        1 => self.multiply::<L, 1>(lanes, done),
                        2 | 3 => self.multiply::<L, 2>(lanes, done),
                        _ => self.multiply::<L, 4>(lanes, done),
                    };
                }
            },
        );
    }
}

/// `out += left · right` for one block of depth.
fn multiply_block<L: Lanes>(lanes: L, left: Dense<bf16>, right: Strips, room: &mut Vec<Step>, out: &mut [Pair]) {
    let (rows, depth) = left.shape();
    let paired = left.transposed.then(|| strips(lanes, left.transposed(), room));
    let pairs_of = |row: usize| match paired {
        Some(Strips { steps, stride }) => &bytemuck::cast_slice(&steps[row / STRIP * stride..])[row % STRIP..],
        None => left.line(row).as_chunks().0,
    };
    let (spacing, cols) = (if left.transposed { STRIP } else { 1 }, out.len() / rows);
    // Once a row is under way, the processor fetches the rest by itself.
    let starts = (!left.transposed).then(|| left.part(0..rows, 0..depth.min(128)));
    for (index, out) in out.chunks_mut(ROWS * cols).enumerate() {
        starts.inspect(|starts| starts.prefetch((index + 1) * ROWS..(index + 2) * ROWS));
        let left = std::array::from_fn(|row| pairs_of((index * ROWS + row).min(rows - 1)));
        Band { left, spacing, right, steps: depth.div_ceil(2), out, cols }.multiply_all(lanes);
    }
}

fn multiply<L: Lanes>(lanes: L, left: Dense<bf16>, right: Dense<bf16>, out: &mut [Pair]) {
    thread_local!(static ROOM: RefCell<[Vec<Step>; 2]> = RefCell::default());
    let ((rows, depth), cols) = (left.shape(), right.shape().1);
    assert_eq!((right.shape().0, out.len()), (depth, rows * cols));
    assert!(!left.packed && (depth % 2 == 0 || left.transposed && !right.transposed));
    ROOM.with_borrow_mut(|[left_room, right_room]| {
        for depths in runs(depth, DEPTH) {
            let right = strips(lanes, right.part(depths.clone(), 0..cols), right_room);
            multiply_block(lanes, left.part(0..rows, depths), right, left_room, out);
        }
    });
}

/// Lanes that multiply bytes.
pub struct Bytes<L>(pub L);

impl<L: Lanes> Integers for Bytes<L> {
    fn multiply_bytes(&self, left: Dense<i8>, right: Dense<i8>, out: &mut [i32]) {
        assert!(!left.transposed && right.transposed);
        // Each sum starts from minus what `dot`'s 128 adds to it. It may wrap on the way, and still ends right.
        for (row, out) in out.chunks_mut(right.lines).enumerate() {
            left.prefetch(row + AHEAD..row + AHEAD + 1);
            out.fill(vectorised(|| left.line(row).iter().map(|&x| i32::from(x)).sum::<i32>()).wrapping_mul(-128));
        }
        let [left, right] = [left, right].map(|Dense { values, lines, length, stride, transposed, packed }| {
            let values = bytemuck::cast_slice(values);
            Dense { values, lines, length: length / 2, stride: stride / 2, transposed, packed }
        });
        multiply(self.0, left, right, bytemuck::cast_slice_mut(out));
    }
}

/// Lanes that multiply bf16.
pub struct Pairs<L>(pub L);

impl<L: Lanes> Engine for Pairs<L> {
    fn name(&self) -> &'static str {
        "bf16 products"
    }

    fn multiply(&self, left: Dense<bf16>, right: Dense<bf16>, out: &mut [f32]) {
        multiply(self.0, left, right, bytemuck::cast_slice_mut(out));
    }

    /// A value's rounding and the rounding of what that leaves hold 16 bits of it.
    fn multiply_precise(&self, left: &[f32], right: Dense<bf16>, out: &mut [f32]) {
        for part in [converted(left, bf16::round), converted(left, |x| bf16::round(x - bf16::round(x).widen()))] {
            self.multiply(Dense::new(&part, right.shape().0), right, out);
        }
    }

    /// A weight that is not whole strips stays as it is, and is paired block by block like an adapter.
    fn pack(&self, weight: &mut Matrix<bf16>) {
        let (lanes, (rows, cols)) = (self.0, weight.shape());
        if rows % STRIP != 0 {
            return;
        }
        (0..rows / STRIP).into_par_iter().for_each_init(Vec::new, |room, index| {
            let lines = weight.slice(index * STRIP..(index + 1) * STRIP).reshape(0, 1, STRIP * cols);
            let strip = strips(lanes, Dense::new(lines.view().values, cols).transposed(), room).steps;
            let strip: Vec<bf16> = bytemuck::cast_slice(&strip[..cols / 2]).to_vec();
            lines.store_with(0, 0, &strip, |value| value);
        });
        weight.packed = true;
    }
}
