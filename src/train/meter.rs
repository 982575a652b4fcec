//! What people see of a stage: the log's lines and the progress bar.

use std::collections::BTreeMap;
use std::time::Instant;

use serde_json::{Value, json};

use super::step::Outcome;
use crate::progress::Progress;

pub struct Meter<'a> {
    stage: &'a str,
    progress: Progress,
    start: Instant,
    last_step: Instant,
    tokens: usize,
    /// A running mean over the last few steps.
    loss: Option<f64>,
}

impl<'a> Meter<'a> {
    pub fn new(stage: &'a str, done: usize, steps: usize) -> Self {
        let (mut progress, start) = (Progress::new(stage, steps as u64), Instant::now());
        progress.start_at(done as u64);
        Self { stage, progress, start, last_step: start, tokens: 0, loss: None }
    }

    /// Counts a step that has just ended, and returns its line for the log. `labels` name each query's source.
    pub fn record(&mut self, step: usize, rate: f64, tokens: usize, labels: &[&str], outcome: &Outcome) -> Value {
        let seconds = std::mem::replace(&mut self.last_step, Instant::now()).elapsed().as_secs_f64();
        let loss = mean(&outcome.losses);
        self.tokens += tokens;
        self.loss = Some(0.8 * self.loss.unwrap_or(loss) + 0.2 * loss);
        self.progress.note(&self.note().unwrap_or_default());
        self.progress.advance(1);

        let mut by_label: BTreeMap<&str, Vec<f32>> = BTreeMap::new();
        for (label, &loss) in labels.iter().zip(&outcome.losses) {
            by_label.entry(label).or_default().push(loss);
        }
        json!({
            "stage": self.stage,
            "step": step,
            "loss": loss,
            "tokens": tokens,
            "seconds": seconds,
            "lr": rate,
            "gradient_norm": outcome.gradient_norm,
            "languages": by_label.iter().map(|(label, losses)| (label, mean(losses))).collect::<BTreeMap<_, _>>(),
        })
    }

    /// Clears the bar, and sums up the steps if there were any.
    pub fn finish(self) -> Option<String> {
        Some(format!("finished in {:.1} s: {}", self.start.elapsed().as_secs_f64(), self.note()?))
    }

    fn note(&self) -> Option<String> {
        Some(format!("loss {:.3}, {:.0} tokens/s", self.loss?, self.tokens as f64 / self.start.elapsed().as_secs_f64()))
    }
}

fn mean(values: &[f32]) -> f64 {
    values.iter().map(|&value| f64::from(value)).sum::<f64>() / values.len() as f64
}
