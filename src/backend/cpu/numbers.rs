//! Arithmetic on rows of f32, written without branches or calls so that the compiler vectorises it.
//!
//! Each loop is compiled for several instruction sets. None reorders operations, and each fuses just the
//! `mul_add`s, so all give the same bits.

use std::ops::Range;

use bytemuck::Pod;
use half::bf16;

use super::dense::Dense;
use crate::backend::{Matrix, Rope};

/// Sums and maxima are taken in this many interleaved parts, which fill the widest vector register.
pub const LANES: usize = 16;

/// A loop over rows prefetches the one this far ahead.
pub const AHEAD: usize = 4;

/// Asks for part of a row to be cached: a tile's rows are too short and far apart for the processor to foresee them.
#[inline(always)]
pub fn prefetch<T>(values: *const [T]) {
    for _line in (0..values.len() * size_of::<T>()).step_by(64).map(|at| values.cast::<i8>().wrapping_add(at)) {
        // SAFETY: a prefetch reads nothing, and every x86-64 processor has it.
        #[cfg(target_arch = "x86_64")]
        unsafe {
            std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_line)
        };
    }
}

/// Runs `work` on the processor's widest vectors. That reaches only what is inlined into it.
#[inline(always)]
pub fn vectorised<R>(work: impl FnOnce() -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    {
        #[target_feature(enable = "avx512bw,avx512vl")]
        fn avx512<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        #[target_feature(enable = "avx2,fma")]
        fn avx2<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: each runs only where its instructions are found.
        if is_x86_feature_detected!("avx512bw") && is_x86_feature_detected!("avx512vl") {
            return unsafe { avx512(work) };
        } else if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
            return unsafe { avx2(work) };
        }
    }
    work()
}

/// What a matrix can hold that the operations compute on as f32.
pub trait Number: Pod + Send + Sync {
    fn widen(self) -> f32;
    fn round(value: f32) -> Self;
}

impl Number for f32 {
    #[inline(always)]
    fn widen(self) -> f32 {
        self
    }

    #[inline(always)]
    fn round(value: f32) -> Self {
        value
    }
}

impl Number for bf16 {
    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }

    #[inline(always)]
    fn round(value: f32) -> Self {
        let bits = value.to_bits();
        // A constant for NaN would lead the compiler to mask the loads around this, which is slow.
        let nearest_even = if value.is_nan() { bits | 1 << 22 } else { bits.wrapping_add(0x7fff + (bits >> 16 & 1)) };
        bf16::from_bits((nearest_even >> 16) as u16)
    }
}

/// Threads of one operation write to different places, and never to where another reads.
impl<T: Pod> Matrix<T> {
    fn place(&self, row: usize, col: usize, count: usize) -> *mut T {
        assert!(row < self.rows() && col + count <= self.cols(), "{count} at {row},{col} of {:?}", self.shape());
        assert!(!self.packed, "only products read a packed weight");
        (self.address(true) as *mut T).wrapping_add(row * self.cols() + col)
    }

    /// The whole of a matrix that the operation does not write.
    pub(super) fn view(&self) -> Dense<'_, T> {
        // SAFETY: a matrix lies within its memory, which is aligned and starts as zeros.
        let values = unsafe { std::slice::from_raw_parts(self.address(true) as *const T, self.count()) };
        let (lines, length) = self.shape();
        Dense { values, lines, length, stride: length, transposed: false, packed: self.packed }
    }

    pub(super) fn load_with<U>(&self, row: usize, col: usize, to: &mut [U], with: impl Fn(T) -> U) {
        // SAFETY: as above, and `place` checks the bounds.
        convert(to, unsafe { std::slice::from_raw_parts(self.place(row, col, to.len()), to.len()) }, with);
    }

    pub(super) fn store_with<U: Copy>(&self, row: usize, col: usize, from: &[U], with: impl Fn(U) -> T) {
        // SAFETY: as above, and this thread alone touches these values.
        convert(unsafe { std::slice::from_raw_parts_mut(self.place(row, col, from.len()), from.len()) }, from, with);
    }

    /// Does nothing past the last row.
    pub(super) fn prefetch(&self, row: usize, cols: Range<usize>) {
        if row < self.rows() {
            prefetch(std::ptr::slice_from_raw_parts(self.place(row, cols.start, cols.len()), cols.len()));
        }
    }

    pub(super) fn get(&self, row: usize, col: usize) -> T {
        // SAFETY: as above.
        unsafe { *self.place(row, col, 1) }
    }
}

impl<T: Number> Matrix<T> {
    pub(super) fn load(&self, row: usize, col: usize, to: &mut [f32]) {
        self.load_with(row, col, to, T::widen);
    }

    pub(super) fn store(&self, row: usize, col: usize, from: &[f32]) {
        self.store_with(row, col, from, T::round);
    }

    /// A dense copy of part of the matrix.
    pub(super) fn block(&self, rows: Range<usize>, cols: Range<usize>) -> Vec<f32> {
        let mut block = vec![0.0; rows.len() * cols.len()];
        block.chunks_mut(cols.len()).zip(rows).for_each(|(to, row)| self.load(row, cols.start, to));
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

/// Calls `visit` on the values of `to` and `from` side by side, as far as both go.
pub fn zip<T, U: Copy>(to: &mut [T], from: &[U], visit: impl Fn(&mut T, U)) {
    vectorised(
        #[inline(always)]
        move || {
            for (to, &from) in to.iter_mut().zip(from) {
                visit(to, from);
            }
        },
    );
}

pub fn convert<T, U: Copy>(to: &mut [T], from: &[U], with: impl Fn(U) -> T) {
    zip(to, from, move |to, from| *to = with(from));
}

pub fn converted<T: Pod>(from: &[f32], with: impl Fn(f32) -> T) -> Vec<T> {
    let mut to = bytemuck::zeroed_vec(from.len());
    convert(&mut to, from, with);
    to
}

/// Sets `to[i] = combine(to[i], from[i])`.
pub fn update<T: Number>(to: &mut [f32], from: &[T], combine: impl Fn(f32, f32) -> f32) {
    zip(to, from, move |to, from| *to = combine(*to, from.widen()));
}

pub fn map(values: &mut [f32], with: impl Fn(f32) -> f32) {
    zip(values, &vec![(); values.len()], move |value, ()| *value = with(*value));
}

pub fn scale(values: &mut [f32], by: f32) {
    map(values, move |value| value * by);
}

/// Joins `start` and every `term(a[i], b[i])`.
fn reduce<T: Number>(
    [a, b]: [&[T]; 2],
    start: f32,
    term: impl Fn(f32, f32) -> f32,
    join: impl Fn(f32, f32) -> f32,
) -> f32 {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    let mut parts = vectorised(
        #[inline(always)]
        || {
            let mut parts = [start; LANES];
            for (a, b) in a.iter().zip(b) {
                for i in 0..LANES {
                    parts[i] = join(parts[i], term(a[i].widen(), b[i].widen()));
                }
            }
            parts
        },
    );
    for half in [LANES / 2, LANES / 4] {
        (0..half).for_each(|i| parts[i] = join(parts[i], parts[i + half]));
    }
    let rest = a_rest.iter().zip(b_rest).map(|(a, b)| term(a.widen(), b.widen()));
    parts[..LANES / 4].iter().copied().chain(rest).fold(start, &join)
}

pub fn dot<T: Number>(a: &[T], b: &[T]) -> f32 {
    reduce([a, b], 0.0, |a, b| a * b, |a, b| a + b)
}

pub fn sum(values: &[f32]) -> f32 {
    reduce([values; 2], 0.0, |value, _| value, |a, b| a + b)
}

/// The polynomial with these coefficients, lowest first, two at a time: that halves the chain of operations that wait
/// for each other.
#[inline(always)]
fn quintic(x: f32, c: [f32; 6]) -> f32 {
    let square = x * x;
    square.mul_add(square.mul_add(x.mul_add(c[5], c[4]), x.mul_add(c[3], c[2])), x.mul_add(c[1], c[0]))
}

/// `e^x` to within three units in the last place from -87 on; zero below -88, and finite above 88.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    // Adding this rounds to an integer, and leaves in the low bits the exponent field of two to its power.
    const ROUNDER: f32 = ((3 << 22) + 127) as f32;
    const LN_2: [f32; 2] = [0.693_359_4, -2.121_944_4e-4];
    // A minimax fit, within half of ln 2 from zero.
    const SERIES: [f32; 6] = [1.0, 0.999_999_7, 0.499_991_48, 0.166_676_37, 0.041_898_116, 0.008_290_291];
    let bounded = x.clamp(-88.0, 88.0);
    let shifted = bounded.mul_add(std::f32::consts::LOG2_E, ROUNDER);
    let whole = shifted - ROUNDER;
    let rest = whole.mul_add(-LN_2[1], whole.mul_add(-LN_2[0], bounded));
    quintic(rest, SERIES) * f32::from_bits(shifted.to_bits() << 23)
}

#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

#[inline(always)]
pub fn normal_density(x: f32) -> f32 {
    0.398_942_3 * exp(-0.5 * x * x)
}

/// Abramowitz and Stegun's formula 26.2.19, whose error is below 1.5e-7: the tail is `(1 + small)^-16 / 2`.
#[inline(always)]
pub fn normal_cdf(x: f32) -> f32 {
    const TERMS: [f32; 6] = [0.049_867_347, 0.021_141_006, 0.003_277_626_3, 3.800_36e-5, 4.889_06e-5, 5.383e-6];
    // The first squarings leave the 1 out, since those after them would multiply its rounding.
    let squared = |small: f32| small.mul_add(small, small + small);
    let power = 1.0 + squared(squared(squared(x.abs() * quintic(x.abs(), TERMS))));
    let tail = 0.5 / (power * power);
    if x < 0.0 { tail } else { 1.0 - tail }
}

/// Returns the factor that it took.
pub fn to_unit_length(vector: &mut [f32]) -> f32 {
    let factor = dot(vector, vector).sqrt().max(1e-12).recip();
    scale(vector, factor);
    factor
}

/// The softmax of `logits · by`, but for its division: leaves the numerators, and returns the factor that completes
/// them and the log of the true denominator.
pub fn exponentiate(logits: &mut [f32], by: f32) -> (f32, f32) {
    let peak = reduce([&*logits; 2], f32::NEG_INFINITY, |logit, _| logit, |a, b| if a > b { a } else { b });
    map(logits, move |logit| exp((logit - peak) * by));
    let total = sum(logits);
    (total.recip(), peak * by + total.ln())
}

/// Replaces logits by their softmax, and returns the log of its denominator.
pub fn softmax(logits: &mut [f32]) -> f32 {
    let (factor, log_sum) = exponentiate(logits, 1.0);
    scale(logits, factor);
    log_sum
}

/// Turns the values of token `row` from column `col` on; `sign` is 1 forward and -1 backward.
pub fn rotate(values: &mut [f32], rope: &Rope, row: usize, col: usize, sign: f32) {
    let angles = rope.table.view().line(rope.positions.get(row, 0) as usize).as_chunks::<2>().0;
    let turning = rope.columns.saturating_sub(col).min(values.len());
    let (mut pairs, mut first) = (values[..turning].as_chunks_mut::<2>().0, col / 2 % angles.len());
    while !pairs.is_empty() {
        let (head, rest) = pairs.split_at_mut(pairs.len().min(angles.len() - first));
        zip(head, &angles[first..], move |[x, y], [cos, sin]| {
            (*x, *y) = (*x * cos - *y * sign * sin, *y * cos + *x * sign * sin);
        });
        (pairs, first) = (rest, 0);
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
    fn the_largest_of_huge_logits_has_a_numerator_of_one() {
        for peak in (0..100).map(|n| 3e10 + n as f32 * 3e8) {
            let mut logits = [peak, 0.0];
            assert_eq!((exponentiate(&mut logits, 0.088_388_35).0, logits), (1.0, [1.0, 0.0]));
        }
    }

    #[test]
    fn normal_cdf_matches_statrs() {
        for x in (-900..900).map(|n| n as f32 / 100.0).chain([f32::MIN, f32::MAX]) {
            let expected = statrs::function::erf::erfc(-f64::from(x) / 2f64.sqrt()) / 2.0;
            assert!((f64::from(normal_cdf(x)) - expected).abs() < 3e-7, "{x}");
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
