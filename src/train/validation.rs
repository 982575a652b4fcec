//! Validation while training: how often and on how much, and what its results decide.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use anyhow::{Result, ensure};

use super::count::tokens_per_row;
use super::held::{Held, Score};
use super::step::Trainer;
use crate::data::{Loaded, Task};
use crate::error::problem;
use crate::model::Tokenizer;
use crate::recipe::{Sampling, Stage};
use crate::run::Steering;

/// Left to itself, validation encodes this share of a stage's tokens. A token costs it under half of a step's.
const SHARE: f64 = 0.08;
/// It takes the most of these passages for each language that leaves it `ENOUGH` validations.
const PASSAGES: [usize; 4] = [128, 64, 32, 16];
const ENOUGH: usize = 4;
const MOST: usize = 20;
/// Each article has a passage, so this many have the two that validation needs, even if some are copies.
const FEW_ARTICLES: usize = 4;

pub type Scores<'a> = BTreeMap<&'a str, Score>;

pub struct Validation<'a> {
    stage: &'a Stage,
    /// By language. Empty if there is no validation.
    sets: BTreeMap<&'a str, Held>,
    steps: usize,
    every: usize,
}

impl<'a> Validation<'a> {
    /// For stage `number` of a run with this seed.
    pub fn new(
        stage: &'a Stage,
        sources: &'a [Loaded],
        tokenizer: &Tokenizer,
        seed: u64,
        number: usize,
    ) -> Result<Self> {
        let rows = sources.iter().map(|source| source.rows.len()).sum();
        let steps = stage.steps_for(rows);
        let mut validation = Self { stage, sets: BTreeMap::new(), steps, every: steps };
        if stage.validate_every == Some(0) || sources.iter().all(|source| source.held_out.is_none()) {
            return Ok(validation);
        }
        let tokens = tokens_per_row(tokenizer, stage, sources, seed, number)? * rows as f64 * stage.epochs_for(rows);
        let mut affordable = 0;
        for &passages in stage.validation_passages.as_ref().map_or(&PASSAGES[..], std::slice::from_ref) {
            validation.sets = draw(sources, tokenizer, passages)?;
            let cost: usize = validation.sets.values().flat_map(|set| &set.texts).map(Vec::len).sum();
            affordable = (SHARE * tokens / cost as f64) as usize;
            if affordable >= stage.validate_every.map_or(ENOUGH, |every| steps.div_ceil(every)) {
                break;
            }
        }
        let least = if stage.is_steered() { ENOUGH } else { 1 };
        if !validation.sets.is_empty() {
            validation.every = stage.validate_every.unwrap_or(steps.div_ceil(affordable.clamp(least, MOST)));
        }
        Ok(validation)
    }

    /// Refuses a stage that asks for validation, and lacks the rows or the steps for it.
    pub fn check(stage: &Stage, sources: &[Loaded], tokenizer: &Tokenizer) -> Result<()> {
        let Some(need) = stage.needs_validation() else { return Ok(()) };
        let (name, steps) = (&stage.name, stage.steps_for(sources.iter().map(|source| source.rows.len()).sum()));
        let cause = format!("stage {name} has {steps} steps and validates only after the last, too late for {need}");
        let is_in_time = !stage.is_steered() || stage.validate_every.is_none_or(|every| every < steps);
        ensure!(is_in_time, problem(cause, "lower validate_every, or leave it out"));

        let sets = draw(sources, tokenizer, stage.validation_passages.unwrap_or(PASSAGES[PASSAGES.len() - 1]))?;
        let lacking = sources.iter().map(|source| &*source.label).find(|language| !sets.contains_key(language));
        let cause = match lacking {
            Some(language) if stage.sampling == Sampling::Adaptive => format!("{language} has under 2"),
            _ if sets.is_empty() => "no language has 2".into(),
            _ => return Ok(()),
        };
        let cause = format!("stage {name} uses {need}, and {cause} held-out passages");
        Err(problem(cause, "raise --holdout, or give it more data"))
    }

    /// Whether `check` could go otherwise with another seed. That holds out as many articles, but other ones, so it
    /// leaves other numbers of held-out passages and of steps.
    pub fn check_varies(stage: &Stage, sources: &[Loaded]) -> bool {
        let is_close = stage.validate_every.is_some() || sources.iter().any(|it| it.held_articles < FEW_ARTICLES);
        stage.needs_validation().is_some() && is_close
    }

    /// The stage's steps, in runs that each end with a validation if there is any.
    pub fn spans(&self) -> impl Iterator<Item = RangeInclusive<usize>> + use<> {
        let Self { steps, every, .. } = *self;
        (0..steps).step_by(every).map(move |done| done + 1..=steps.min(done + every))
    }

    /// Each language's loss after the span at `index`, if the stage depends on it.
    pub fn losses<'s>(&self, steering: &'s Steering, index: usize) -> Option<&'s [f32]> {
        steering.losses.chunks(self.sets.len().max(1)).nth(index)
    }

    /// Scores the adapter as it is now, and notes in `steering` what the stage depends on.
    pub fn run(&self, trainer: &Trainer, steering: &mut Steering) -> Result<Scores<'a>> {
        let (rivals, mut scores) = (self.sets.values().map(Held::passages).max().unwrap_or(0), Scores::new());
        for (&language, set) in &self.sets {
            let score = set.score(&trainer.vectors(&set.texts)?, self.stage.temperature, rivals);
            let cause = format!("the validation loss of {language} is not finite");
            ensure!(score.loss.is_finite(), problem(cause, "lower --lr or raise the temperature"));
            scores.insert(language, score);
        }
        if self.stage.is_steered() {
            steering.losses.extend(scores.values().map(|score| score.loss));
        }
        if self.best(steering).is_some_and(|best| self.losses(steering, best + 1).is_none()) {
            [steering.best, ..] = trainer.state()?;
        }
        Ok(scores)
    }

    /// The step whose adapter `steering` holds, if the best is kept.
    pub fn best_step(&self, steering: &Steering) -> Option<usize> {
        Some(*self.spans().nth(self.best(steering)?)?.end())
    }

    /// The first validation with the lowest mean over the languages.
    fn best(&self, steering: &Steering) -> Option<usize> {
        let sums = (0..).map_while(|index| Some((index, self.losses(steering, index)?.iter().sum::<f32>())));
        sums.min_by(|a, b| a.1.total_cmp(&b.1)).map(|(index, _)| index).filter(|_| self.stage.keep_best)
    }
}

/// The languages that have passages to tell apart, with up to `passages` each.
fn draw<'a>(sources: &'a [Loaded], tokenizer: &Tokenizer, passages: usize) -> Result<BTreeMap<&'a str, Held>> {
    let (mut tasks, mut sets) = (BTreeMap::<&str, Vec<&Task>>::new(), BTreeMap::new());
    for (source, task) in sources.iter().filter_map(|source| Some((source, source.held_out.as_ref()?))) {
        // A file that is listed twice holds out the same questions twice.
        let known = tasks.entry(&source.label).or_default();
        if known.iter().all(|known| known.judgements != task.judgements) {
            known.push(task);
        }
    }
    for (language, tasks) in tasks {
        let set = Held::draw(tokenizer, &tasks, passages)?;
        sets.extend((set.passages() > 1).then_some((language, set)));
    }
    Ok(sets)
}
