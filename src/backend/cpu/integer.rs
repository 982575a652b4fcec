//! INT8: the kernels' arithmetic, so that its effect on a model can be checked anywhere. It is no faster here.

use half::bf16;

use super::dense::Dense;
use super::numbers::{Number, runs, vectorised};
use crate::backend::{Matrix, Quantised, ROTATED_RUN};

/// So many products of bytes sum to less than 2^24, and so exactly in f32.
const EXACT_DEPTH: usize = 1024;

impl Number for i8 {
    #[inline(always)]
    fn widen(self) -> f32 {
        self.into()
    }

    #[inline(always)]
    fn round(value: f32) -> Self {
        value.round_ties_even() as i8
    }
}

pub fn quantise_row(to: &Quantised, x: &Matrix<bf16>, row: usize) {
    let mut values = x.row(row);
    values.resize(to.values.cols(), 0.0);
    let peak = vectorised(
        #[inline(always)]
        || {
            for run in values.as_chunks_mut::<ROTATED_RUN>().0 {
                // Six rounds of sums and differences, each of which moves one bit of a value's place to the top.
                for _ in 0..ROTATED_RUN.ilog2() {
                    let (before, (sums, differences)) = (*run, run.split_at_mut(ROTATED_RUN / 2));
                    for ((sum, difference), [a, b]) in sums.iter_mut().zip(differences).zip(before.as_chunks().0) {
                        (*sum, *difference) = (a + b, a - b);
                    }
                }
            }
            // As bits, NaN is above everything.
            f32::from_bits(values.iter().map(|value| value.abs().to_bits()).fold(0, u32::max))
        },
    );
    let factor = 127.0 / peak.max(1e-30);
    to.values.store_with(row, 0, &values, |value| i8::round(value * factor));
    to.scales.store(row, 0, &[peak / (8.0 * 127.0)]);
}

/// `out = x · w`, scaled by rows and by columns.
pub fn multiply(x: Dense<i8>, w: Dense<i8>, [of_rows, of_cols]: [&[f32]; 2], out: &mut [f32]) {
    let ((rows, depth), cols, mut sums) = (x.shape(), w.shape().1, vec![0; out.len()]);
    for depths in runs(depth, EXACT_DEPTH) {
        out.fill(0.0);
        x.part(0..rows, depths.clone()).multiply_widened(w.part(depths, 0..cols), out);
        sums.iter_mut().zip(&*out).for_each(|(sum, &part)| *sum += part as i32);
    }
    for ((out, sums), of_row) in out.chunks_mut(cols).zip(sums.chunks(cols)).zip(of_rows) {
        out.iter_mut().zip(sums).zip(of_cols).for_each(|((out, &sum), of_col)| *out = sum as f32 * of_row * of_col);
    }
}
