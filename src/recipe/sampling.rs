//! How a stage shares its batches among its languages.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use toml::Value;

use super::stage::checked;

#[derive(Clone, PartialEq, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Sampling {
    /// An epoch uses each row once.
    #[default]
    Proportional,
    /// In proportion to the latest validation loss, and before the first to the rows.
    Adaptive,
    /// In proportion to `rows^(1 / temperature)`.
    Temperature(f64),
    /// By language.
    Weights(BTreeMap<String, f64>),
}

impl Sampling {
    pub(super) fn parse(value: &Value) -> Result<Self> {
        let is_valid = |sampling: &Self| match sampling {
            Self::Proportional | Self::Adaptive => true,
            Self::Temperature(temperature) => (0.1..=1e6).contains(temperature),
            Self::Weights(weights) => weights.values().all(|weight| (1e-12..=1e12).contains(weight)),
        };
        let wanted = "\"proportional\", \"adaptive\", { temperature = 2 } from 0.1 to 1e6, \
                      or { weights = { en = 1, hi = 3 } } with each above 0";
        checked(value, is_valid, wanted)
    }

    /// Each language's share of the rows drawn. `rows` are their rows, and `losses` their latest validation losses,
    /// in the same order. Under adaptive sampling, `floor` of the whole is shared equally.
    pub fn shares(&self, rows: &BTreeMap<&str, usize>, losses: Option<&[f32]>, floor: f64) -> Vec<f64> {
        let counts = rows.values().map(|&count| count as f64);
        let (weights, floor): (Vec<f64>, _) = match (self, losses) {
            // Losses that are all zero are equal.
            (Self::Adaptive, Some(losses)) => (losses.iter().map(|&loss| f64::from(loss).max(1e-9)).collect(), floor),
            (Self::Adaptive, None) => (counts.collect(), floor),
            (Self::Proportional, _) => (counts.collect(), 0.0),
            (Self::Temperature(temperature), _) => (counts.map(|count| count.powf(temperature.recip())).collect(), 0.0),
            (Self::Weights(weights), _) => (rows.keys().map(|&language| weights[language]).collect(), 0.0),
        };
        let total: f64 = weights.iter().sum();
        weights.iter().map(|weight| floor / rows.len() as f64 + (1.0 - floor) * weight / total).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_follow_the_rows_the_weights_or_the_losses_above_a_floor() {
        let rows = BTreeMap::from([("en", 900), ("hi", 100)]);
        for (sampling, losses, english) in [
            ("'proportional'", None, 0.9),
            ("{ temperature = 2 }", None, 0.75),
            ("{ weights = { hi = 4, en = 1, ta = 9 } }", Some([3.0, 1.0]), 0.2),
            ("'adaptive'", None, 0.82),
            ("'adaptive'", Some([1.0, 3.0]), 0.3),
            ("'adaptive'", Some([0.0, 3.0]), 0.1),
            ("'adaptive'", Some([0.0, 0.0]), 0.5),
        ] {
            let losses = losses.as_ref().map(|losses: &[f32; 2]| &losses[..]);
            let shares = Sampling::parse(&sampling.parse().unwrap()).unwrap().shares(&rows, losses, 0.2);
            assert!((shares[0] - english).abs() + (shares[1] + english - 1.0).abs() < 1e-8, "{sampling}: {shares:?}");
        }
    }
}
