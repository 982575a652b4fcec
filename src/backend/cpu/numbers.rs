//! Arithmetic on rows of f32, written without branches or calls so that the compiler vectorises it.

use std::ops::Range;

use bytemuck::Pod;
use half::bf16;

use crate::backend::{Matrix, Rope};

/// What a matrix can hold that the operations compute on as f32.
pub trait Number: Pod + Send + Sync {
    fn widen(self) -> f32;
    fn round(value: f32) -> Self;
}

impl Number for f32 {
    fn widen(self) -> f32 {
        self
    }

    fn round(value: f32) -> Self {
        value
    }
}

impl Number for bf16 {
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }

    fn round(value: f32) -> Self {
        let bits = value.to_bits();
        let nearest_even = if value.is_nan() { u32::MAX } else { bits.wrapping_add(0x7fff + (bits >> 16 & 1)) };
        bf16::from_bits((nearest_even >> 16) as u16)
    }
}

/// Values move in and out by copy, so no reference into a matrix outlives a call.
/// Threads of one operation write to different places, and never to where another reads.
impl<T: Pod> Matrix<T> {
    fn place(&self, row: usize, col: usize, count: usize) -> *mut T {
        assert!(row < self.rows() && col + count <= self.cols(), "{count} at {row},{col} of {:?}", self.shape());
        (self.address(true) as *mut T).wrapping_add(row * self.cols() + col)
    }

    pub(super) fn load_with<U>(&self, row: usize, col: usize, to: &mut [U], convert: impl Fn(T) -> U) {
        // SAFETY: `place` checks the bounds; host memory is aligned and starts as zeros.
        let from = unsafe { std::slice::from_raw_parts(self.place(row, col, to.len()), to.len()) };
        to.iter_mut().zip(from).for_each(|(to, &from)| *to = convert(from));
    }

    pub(super) fn store_with<U: Copy>(&self, row: usize, col: usize, from: &[U], convert: impl Fn(U) -> T) {
        // SAFETY: as above, and this thread alone touches these values.
        let to = unsafe { std::slice::from_raw_parts_mut(self.place(row, col, from.len()), from.len()) };
        to.iter_mut().zip(from).for_each(|(to, &from)| *to = convert(from));
    }

    pub(super) fn get(&self, row: usize, col: usize) -> T {
        let mut value = [T::zeroed()];
        self.load_with(row, col, &mut value, |value| value);
        value[0]
    }
}

impl<T: Number> Matrix<T> {
    pub(super) fn load(&self, row: usize, col: usize, to: &mut [f32]) {
        self.load_with(row, col, to, T::widen);
    }

    pub(super) fn store(&self, row: usize, col: usize, from: &[f32]) {
        self.store_with(row, col, from, T::round);
    }

    /// Makes `to` a dense copy of part of the matrix.
    pub(super) fn load_block(&self, rows: Range<usize>, cols: Range<usize>, to: &mut Vec<f32>) {
        to.resize(rows.len() * cols.len(), 0.0);
        to.chunks_mut(cols.len()).zip(rows).for_each(|(to, row)| self.load(row, cols.start, to));
    }

    pub(super) fn block(&self, rows: Range<usize>, cols: Range<usize>) -> Vec<f32> {
        let mut block = Vec::new();
        self.load_block(rows, cols, &mut block);
        block
    }

    pub(super) fn row(&self, row: usize) -> Vec<f32> {
        self.block(row..row + 1, 0..self.cols())
    }
}

/// `0..count` in runs of `size`, the last one shorter.
pub fn runs(count: usize, size: usize) -> Vec<Range<usize>> {
    (0..count).step_by(size).map(|start| start..count.min(start + size)).collect()
}

/// Sets `to[i] = combine(to[i], from[i])`.
pub fn update(to: &mut [f32], from: &[f32], combine: impl Fn(f32, f32) -> f32) {
    to.iter_mut().zip(from).for_each(|(to, &from)| *to = combine(*to, from));
}

pub fn scale(values: &mut [f32], by: f32) {
    values.iter_mut().for_each(|value| *value *= by);
}

/// Sums `term(a[i], b[i])` in eight interleaved parts, which fit a vector register.
fn sum_pairs(a: &[f32], b: &[f32], term: impl Fn(f32, f32) -> f32) -> f32 {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<8>(), b.as_chunks::<8>());
    let mut parts = [0.0; 8];
    for (a, b) in a.iter().zip(b) {
        parts = std::array::from_fn(|i| parts[i] + term(a[i], b[i]));
    }
    parts.into_iter().chain(a_rest.iter().zip(b_rest).map(|(&a, &b)| term(a, b))).sum()
}

pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    sum_pairs(a, b, |a, b| a * b)
}

pub fn sum(values: &[f32]) -> f32 {
    sum_pairs(values, values, |value, _| value)
}

/// `e^x` to within two units in the last place; zero below -87, and finite above 88.
pub fn exp(x: f32) -> f32 {
    // Adding this rounds to an integer, and leaves that integer in the low bits.
    const ROUNDER: f32 = (3 << 22) as f32;
    const LN_2: [f32; 2] = [0.693_359_4, -2.121_944_4e-4];
    let bounded = x.clamp(-87.0, 88.0);
    let shifted = bounded * std::f32::consts::LOG2_E + ROUNDER;
    let rest = bounded - (shifted - ROUNDER) * LN_2[0] - (shifted - ROUNDER) * LN_2[1];
    let series = [720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0].iter().fold(1.0 / 5040.0, |sum, n| sum * rest + 1.0 / n);
    let power = f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
    if x < -87.0 { 0.0 } else { series * power }
}

pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

pub fn normal_density(x: f32) -> f32 {
    0.398_942_3 * exp(-0.5 * x * x)
}

/// Abramowitz and Stegun's formula 26.2.17, whose error is below 1e-7.
pub fn normal_cdf(x: f32) -> f32 {
    let t = 1.0 / (1.0 + 0.231_641_9 * x.abs());
    let terms = [1.330_274_5, -1.821_255_9, 1.781_477_9, -0.356_563_78, 0.319_381_53];
    let tail = normal_density(x) * terms.iter().fold(0.0, |sum, term| (sum + term) * t);
    if x < 0.0 { tail } else { 1.0 - tail }
}

/// Replaces logits by their softmax, and returns the log of its denominator.
pub fn softmax(logits: &mut [f32]) -> f32 {
    let peak = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    logits.iter_mut().for_each(|logit| *logit = exp(*logit - peak));
    let total = sum(logits);
    scale(logits, total.recip());
    peak + total.ln()
}

/// Turns the values of token `row` from column `col` on; `sign` is 1 forward and -1 backward.
pub fn rotate(values: &mut [f32], rope: &Rope, row: usize, col: usize, sign: f32) {
    let angles = rope.table.row(rope.positions.get(row, 0) as usize);
    let turning = rope.columns.saturating_sub(col).min(values.len());
    let angles = angles.as_chunks::<2>().0.iter().cycle().skip(col % angles.len() / 2);
    for ([x, y], [cos, sin]) in values[..turning].as_chunks_mut::<2>().0.iter_mut().zip(angles) {
        (*x, *y) = (*x * cos - *y * sign * sin, *y * cos + *x * sign * sin);
    }
}

/// Dense f32 values seen as a matrix, or as its transpose.
#[derive(Clone, Copy)]
pub struct Dense<'a> {
    values: &'a [f32],
    shape: [usize; 2],
    strides: [isize; 2],
}

impl<'a> Dense<'a> {
    pub fn new(values: &'a [f32], cols: usize) -> Self {
        Self { values, shape: [values.len() / cols, cols], strides: [cols as isize, 1] }
    }

    pub fn transposed(mut self) -> Self {
        self.shape.reverse();
        self.strides.reverse();
        self
    }

    /// `out += self · right`, on this thread.
    pub fn multiply_into(self, right: Dense, out: &mut [f32]) {
        let ([rows, depth], cols) = (self.shape, right.shape[1]);
        assert_eq!((right.shape[0], out.len()), (depth, rows * cols));
        let (a, b, c) = (self.values.as_ptr(), right.values.as_ptr(), out.as_mut_ptr());
        let ([a_down, a_across], [b_down, b_across]) = (self.strides, right.strides);
        // SAFETY: the shapes and strides stay within the three slices.
        #[rustfmt::skip]
        unsafe {
            gemm::gemm(
                rows, cols, depth, c, 1, cols as isize, true, a, a_across, a_down, b, b_across, b_down,
                1.0, 1.0, false, false, false, gemm::Parallelism::None,
            )
        };
    }

    pub fn multiply(self, right: Dense) -> Vec<f32> {
        let mut out = vec![0.0; self.shape[0] * right.shape[1]];
        self.multiply_into(right, &mut out);
        out
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_matches_the_standard_library() {
        for x in (-8600..8700).map(|n| n as f32 / 100.0) {
            assert!((f64::from(exp(x)) / f64::from(x).exp() - 1.0).abs() < 2.4e-7, "{x}");
        }
        assert!(exp(f32::NEG_INFINITY) == 0.0 && exp(f32::NAN).is_nan());
    }

    #[test]
    fn normal_cdf_matches_tables() {
        for (x, expected) in [(-3.0, 0.001_349_898), (-1.0, 0.158_655_25), (0.0, 0.5), (0.5, 0.691_462_46)] {
            assert!((normal_cdf(x) - expected).abs() < 3e-7, "{x}");
        }
    }

    #[test]
    fn rounding_matches_the_half_crate() {
        for value in (0..=u32::MAX).step_by(0x4000).map(f32::from_bits) {
            let (ours, theirs) = (bf16::round(value), bf16::from_f32(value));
            assert!(ours.to_bits() == theirs.to_bits() || ours.is_nan() && theirs.is_nan(), "{value}");
        }
    }
}
