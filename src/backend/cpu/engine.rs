//! What multiplies bf16 and INT8: the processor's own dot products where they are faster, and else the library.

use anyhow::Result;
use half::bf16;

use super::dense::Dense;
use super::numbers::{runs, zip};
#[cfg(target_arch = "x86_64")]
use super::{avx512::Avx512, pairs};
use crate::backend::Matrix;
use crate::error::problem;

/// So many products of bytes sum to less than 2^24, and so exactly in f32.
const EXACT_DEPTH: usize = 1024;

/// Products run on the calling thread and sum in f32. A row's result does not depend on the other rows.
pub trait Engine: Send + Sync {
    fn name(&self) -> &'static str;
    /// `out += left · right`. Unless `left` is transposed and `right` is not, the depth is even.
    fn multiply(&self, left: Dense<bf16>, right: Dense<bf16>, out: &mut [f32]);
    /// The same, for a `left` that must not be rounded to bf16.
    fn multiply_precise(&self, left: &[f32], right: Dense<bf16>, out: &mut [f32]);
    /// See `Backend::pack`.
    fn pack(&self, _weight: &mut Matrix<bf16>) {}
}

/// Sums are exact, so every one of these gives the same result.
pub trait Integers: Send + Sync {
    /// `out = left · right`. Only `right` is transposed, and the depth is a multiple of four.
    fn multiply_bytes(&self, left: Dense<i8>, right: Dense<i8>, out: &mut [i32]);
}

/// The processor's dot products of bytes, unless it has none or `setting` asks for f32.
pub fn integers(setting: &str) -> Box<dyn Integers> {
    if setting == "f32" {
        return Box::new(Library);
    }
    #[cfg(target_arch = "x86_64")]
    if let Some(lanes) = Avx512::<true>::detect() {
        return Box::new(pairs::Bytes(lanes));
    }
    Box::new(Library)
}

/// The engine on this processor's bf16 dot products, and whether it outruns the library.
pub fn native() -> Option<(Box<dyn Engine>, bool)> {
    #[cfg(target_arch = "x86_64")]
    if let Some(lanes) = Avx512::<false>::detect() {
        // Intel's cores run the instruction more slowly than their f32 products. Only AMD's have SSE4a.
        return Some((Box::new(pairs::Pairs(lanes)), is_x86_feature_detected!("sse4a")));
    }
    None
}

/// The faster engine, unless `setting`, the value of `KERN_CPU`, names one.
pub fn choose(setting: &str) -> Result<Box<dyn Engine>> {
    match (setting, native()) {
        ("", Some((engine, true))) | ("bf16", Some((engine, _))) => Ok(engine),
        ("" | "f32", _) => Ok(Box::new(Library)),
        ("bf16", None) => Err(problem("KERN_CPU is bf16, but this processor lacks AVX-512 BF16", "unset KERN_CPU")),
        _ => Err(problem(format!("KERN_CPU is {setting:?}"), "set it to bf16 or f32, or unset it")),
    }
}

pub struct Library;

impl Engine for Library {
    fn name(&self) -> &'static str {
        "f32 products"
    }

    fn multiply(&self, left: Dense<bf16>, right: Dense<bf16>, out: &mut [f32]) {
        left.multiply_widened(right, out);
    }

    fn multiply_precise(&self, left: &[f32], right: Dense<bf16>, out: &mut [f32]) {
        Dense::new(left, right.shape().0).multiply_widened(right, out);
    }
}

impl Integers for Library {
    fn multiply_bytes(&self, left: Dense<i8>, right: Dense<i8>, out: &mut [i32]) {
        let ((rows, depth), cols) = (left.shape(), right.shape().1);
        let mut part = vec![0.0; out.len()];
        out.fill(0);
        for depths in runs(depth, EXACT_DEPTH) {
            part.fill(0.0);
            left.part(0..rows, depths.clone()).multiply_widened(right.part(depths, 0..cols), &mut part);
            zip(out, &part, |sum, part| *sum += part as i32);
        }
    }
}
