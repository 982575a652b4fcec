//! What people see of a stage: the log's lines and the progress bar.

use std::collections::BTreeMap;
use std::time::Instant;

use serde::Serialize;

use super::step::Outcome;
use super::validation::Scores;
use crate::progress::Progress;
use crate::text::one_line;

/// A step in the log. `docs/runs.md` gives each field's meaning.
#[derive(Serialize)]
pub struct Line<'a> {
    stage: &'a str,
    step: usize,
    loss: f64,
    tokens: usize,
    seconds: f64,
    lr: f64,
    gradient_norm: f32,
    languages: BTreeMap<&'a str, f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub weights: Option<BTreeMap<&'a str, f64>>,
    #[serde(skip_serializing_if = "Scores::is_empty")]
    pub validation: Scores<'a>,
}

pub struct Meter<'a> {
    stage: &'a str,
    progress: Progress,
    start: Instant,
    last_step: Instant,
    tokens: usize,
    /// A running mean over the last few steps.
    loss: Option<f64>,
    /// The latest validation, and the seconds that all have taken.
    scores: Scores<'a>,
    validating: f64,
}

impl<'a> Meter<'a> {
    pub fn new(stage: &'a str, done: usize, steps: usize) -> Self {
        let (mut progress, start) = (Progress::new(stage, steps as u64), Instant::now());
        progress.start_at(done as u64);
        Self { stage, progress, start, last_step: start, tokens: 0, loss: None, scores: Scores::new(), validating: 0.0 }
    }

    /// Counts a step that has just ended. `labels` name each query's source.
    pub fn record(&mut self, step: usize, lr: f64, tokens: usize, labels: &[&'a str], outcome: &Outcome) -> Line<'a> {
        let (seconds, loss) = (self.lap(), mean(&outcome.losses));
        self.tokens += tokens;
        self.loss = Some(0.8 * self.loss.unwrap_or(loss) + 0.2 * loss);
        self.progress.note(&self.note().unwrap_or_default());
        self.progress.advance(1);

        let mut by_label: BTreeMap<&str, Vec<f32>> = BTreeMap::new();
        for (label, &loss) in labels.iter().zip(&outcome.losses) {
            by_label.entry(label).or_default().push(loss);
        }
        Line {
            stage: self.stage,
            step,
            loss,
            tokens,
            seconds,
            lr,
            gradient_norm: outcome.gradient_norm,
            languages: by_label.into_iter().map(|(label, losses)| (label, mean(&losses))).collect(),
            weights: None,
            validation: Scores::new(),
        }
    }

    /// Counts a validation that has just ended, and passes its scores on. Its time is no step's.
    pub fn validated(&mut self, scores: Scores<'a>) -> Scores<'a> {
        self.validating += self.lap();
        self.scores.clone_from(&scores);
        scores
    }

    /// Clears the bar, and sums up the steps, if there were any, in whole lines.
    pub fn finish(self) -> String {
        let Some(note) = self.note() else { return String::new() };
        let mut summary = format!("finished in {:.1} s: {note}\n", self.start.elapsed().as_secs_f64());
        if !self.scores.is_empty() {
            summary += &format!("validation took {:.1} s of that, and ended at\n", self.validating);
        }
        for (language, score) in &self.scores {
            summary += &format!("  loss {:.3} and P@1 {:.3} for {}\n", score.loss, score.p1, one_line(language));
        }
        summary
    }

    fn lap(&mut self) -> f64 {
        std::mem::replace(&mut self.last_step, Instant::now()).elapsed().as_secs_f64()
    }

    fn note(&self) -> Option<String> {
        let losses: Vec<f32> = self.scores.values().map(|score| score.loss).collect();
        let held_out = if losses.is_empty() { String::new() } else { format!(" ({:.3} held out)", mean(&losses)) };
        let speed = self.tokens as f64 / self.start.elapsed().as_secs_f64();
        Some(format!("loss {:.3}{held_out}, {speed:.0} tokens/s", self.loss?))
    }
}

fn mean(values: &[f32]) -> f64 {
    values.iter().map(|&value| f64::from(value)).sum::<f64>() / values.len() as f64
}
