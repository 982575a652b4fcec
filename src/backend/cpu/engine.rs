//! What multiplies bf16 matrices: the processor's own dot products where it has them, and else the library.

use half::bf16;

use super::dense::Dense;
use crate::backend::Matrix;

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

pub fn fastest() -> Box<dyn Engine> {
    #[cfg(target_arch = "x86_64")]
    if let Some(lanes) = super::avx512::Avx512::detect() {
        return Box::new(lanes);
    }
    Box::new(Library)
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
