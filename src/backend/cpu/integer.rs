//! INT8: the kernels' arithmetic, so that its effect on a model can be checked anywhere.

use half::bf16;

use super::dense::Dense;
use super::engine::Integers;
use super::numbers::{Number, vectorised, zip};
use crate::backend::{Matrix, Quantised, ROTATED_RUN};

impl Number for i8 {
    #[inline(always)]
    fn widen(self) -> f32 {
        self.into()
    }

    /// For values within ±127. Adding 1.5 · 2^23 leaves the nearest integer in the low bits; a cast is not vectorised.
    #[inline(always)]
    fn round(value: f32) -> Self {
        (value + (3 << 22) as f32).to_bits() as i8
    }
}

/// Each round takes sums and differences over the lowest two bits of a value's place, and moves those bits to the top.
#[inline(always)]
fn hadamard(run: &mut [f32; ROTATED_RUN]) {
    for _ in 0..ROTATED_RUN.ilog(4) {
        let before = *run;
        for (i, [a, b, c, d]) in before.as_chunks().0.iter().enumerate() {
            let [a, b, c, d] = [a + b, a - b, c + d, c - d];
            [run[i], run[i + 16], run[i + 32], run[i + 48]] = [a + c, b + d, a - c, b - d];
        }
    }
}

pub fn quantise_row(to: &Quantised, x: &Matrix<bf16>, row: usize) {
    let mut values = x.row(row);
    values.resize(to.values.cols(), 0.0);
    let peak = vectorised(
        #[inline(always)]
        || {
            for run in values.as_chunks_mut().0 {
                // Without the box the compiler vectorises across runs, with gathers, which is several times slower.
                hadamard(std::hint::black_box(run));
            }
            // As bits, NaN is above everything.
            f32::from_bits(values.iter().map(|value| value.abs().to_bits()).fold(0, u32::max))
        },
    );
    let factor = 127.0 / peak.max(1e-30);
    to.values.store_with(row, 0, &values, move |value| i8::round(value * factor));
    to.scales.store(row, 0, &[peak / (8.0 * 127.0)]);
}

/// `out = x · w`, scaled by rows and by columns.
pub fn multiply(integers: &dyn Integers, x: Dense<i8>, w: Dense<i8>, scales: [&[f32]; 2], out: &mut [f32]) {
    let [of_rows, of_cols] = scales;
    integers.multiply_bytes(x, w, bytemuck::cast_slice_mut(out));
    for (out, &of_row) in out.chunks_mut(of_cols.len()).zip(of_rows) {
        zip(out, of_cols, move |out, of_col| *out = out.to_bits().cast_signed() as f32 * of_row * of_col);
    }
}
