//! The check that starts an 8-bit stage: one batch's gradient against bf16's, on the user's own model and data.

use anyhow::{Result, ensure};

use super::batch::Batch;
use super::step::Trainer;
use crate::error::problem;
use crate::model::Precision;
use crate::recipe::Stage;

/// The trainer that `load` gives for `stage`, as it was loaded. Only one form of the weights is in memory at a time.
pub fn checked(
    stage: &Stage,
    load: impl Fn(&Stage) -> Result<Trainer>,
    batch: impl FnOnce() -> Result<Batch>,
) -> Result<Trainer> {
    if stage.precision == Precision::Bf16 {
        return load(stage);
    }
    let batch = batch()?;
    let (_, exact) = load(&Stage { precision: Precision::Bf16, ..stage.clone() })?.gradient(&batch)?;
    let trainer = load(stage)?;
    let cosine = cosine(&trainer.gradient(&batch)?.1.values(), &exact.values());
    let found = format!("the first batch's gradient in {} has a cosine of {cosine:.4} with bf16's", stage.precision);
    let nearer = if stage.precision == Precision::Int8 { "int8-backward, or =bf16" } else { "bf16" };
    // The advice names the stage, since an earlier one may be finished and would refuse another precision.
    let fix =
        format!("add --set {}.precision={nearer}; or, to train this way all the same, --set min_cosine=-1", stage.name);
    // A gradient that is not finite is left to step 1, which says so.
    ensure!(
        cosine.is_nan() || cosine >= stage.min_cosine,
        problem(format!("{found}, below {}", stage.min_cosine), fix)
    );
    eprintln!("{found}");
    Ok(trainer)
}

/// Two gradients that are both zero agree.
pub fn cosine(a: &[f32], b: &[f32]) -> f64 {
    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>();
    if a == b { 1.0 } else { dot(a, b) / ((dot(a, a) * dot(b, b)).sqrt() + f64::MIN_POSITIVE) }
}
