//! The curriculum: each stage trains a fresh adapter on the base with all earlier stages merged in.

mod batch;
mod count;
mod findings;
mod held;
mod interrupt;
mod meter;
mod mining;
mod plan;
mod precision;
mod sampler;
mod stage;
mod start;
mod step;
pub mod trial;
mod validation;

use std::io::Write;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use crate::backend::Machine;
use crate::data::{self, Loaded};
use crate::error::problem;
use crate::eval::Sets;
use crate::model::{Config, DEFAULT_MAX_TOKENS, Encoder, Pretrained, Tokenizer};
use crate::recipe::{Recipe, Stage};
use crate::run::{self, FORMAT, Manifest, Run, Shared, StageRecord, Writer};
pub use batch::Batch;
pub use plan::Plan;
pub use precision::cosine;
pub use step::{Trainer, rate};
use validation::Validation;

/// Among so few passages, even a random ranking has the answer in its top ten.
const FEW_PASSAGES: usize = 10;

/// A recipe with everything downloaded, read and checked.
pub struct Job {
    model: Pretrained,
    parent: Option<Run>,
    tokenizer: Tokenizer,
    pub manifest: Manifest,
    /// The stages to train, as indices.
    stages: Range<usize>,
    /// The sources of each stage up to the last of those.
    data: Vec<Vec<Loaded>>,
    /// The recipe's own evaluation sets and its held-out rows.
    sets: Sets,
}

/// The recipe's model, reading texts as it will in training. Its weights are not fetched yet.
pub fn open_model(recipe: &Recipe) -> Result<Pretrained> {
    let mut model = run::open_model(&recipe.model, recipe.revision.as_deref())?;
    if model.adapter.is_empty() {
        model.reading.max_tokens = model.reading.max_tokens.min(DEFAULT_MAX_TOKENS);
    }
    if let Some(dim) = model.reading.dim.take() {
        eprintln!("warning: {} cuts its vectors to {dim} values; the run has all of them again", recipe.model);
    }
    model.reading.apply(&recipe.reading);
    Ok(model)
}

pub fn load_data(recipe: &Recipe, stage: &Stage) -> Result<Vec<Loaded>> {
    let options = data::Options { seed: recipe.seed, negatives: stage.negatives, holdout: recipe.holdout };
    let all: Vec<_> = recipe.stages.iter().flat_map(Stage::sources).collect();
    data::load_beside(&stage.sources(), &all, &options)
}

/// Refuses a stage that asks for what the model does not have.
fn check_shape(Stage { name, targets, matryoshka, .. }: &Stage, config: &Config) -> Result<()> {
    let cause = format!("stage {name} adapts nothing: this model has no gate projection");
    ensure!(targets.iter().any(|target| target.exists(config)), problem(cause, "change its targets"));
    let (widest, hidden) = (matryoshka.first().unwrap_or(&0), config.hidden);
    let cause =
        format!("stage {name} has a matryoshka width of {widest}, and the model's vectors have {hidden} values");
    ensure!(*widest < hidden, problem(cause, format!("list only widths below {hidden}, which is always trained")));
    Ok(())
}

/// Refuses a recipe if one of its `stages`, or scoring the result, cannot fit.
fn check_memory(machine: &Machine, model: &Pretrained, stages: &[Stage]) -> Result<()> {
    let (mut all, mut rank) = (Vec::new(), model.adapter.rank);
    for stage in stages {
        check_shape(stage, &model.config)?;
        all.push(Trainer::needs(model, rank, stage));
        rank += stage.rank;
    }
    let scoring = Encoder::needs(&machine.device, model, rank);
    let worst = all.into_iter().fold(scoring, |a, b| if a.fixed + a.least > b.fixed + b.least { a } else { b });
    worst.working_bytes(machine.budget()).map(drop)
}

impl Job {
    /// Prepares every stage, or only the one at index `only`. What is quick to check comes first.
    pub fn prepare(machine: &Machine, recipe: &Recipe, only: Option<usize>) -> Result<Self> {
        recipe.check()?;
        let stages = only.map_or(0..recipe.stages.len(), |index| index..index + 1);
        let mut model = open_model(recipe)?;
        let tokenizer = Tokenizer::new(&model)?;
        check_memory(machine, &model, &recipe.stages[..stages.end])?;
        let data =
            recipe.stages[..stages.end].iter().map(|stage| load_data(recipe, stage)).collect::<Result<Vec<_>>>()?;
        recipe.stages.iter().zip(&data).try_for_each(|(stage, data)| Validation::check(stage, data, &tokenizer))?;
        let mut sets = Sets::open("set", &recipe.eval)?;
        for task in data.iter().flatten().filter_map(|source| source.held_out.clone()) {
            if !sets.tasks.iter().any(|known| known.judgements == task.judgements && known.language == task.language) {
                if let few @ ..=FEW_PASSAGES = task.corpus.len() {
                    eprintln!(
                        "warning: {} is scored among very few held-out passages ({few}), so even chance does well",
                        task.name
                    );
                }
                sets.tasks.push(data::Task { name: format!("{} (held out)", task.name), ..task });
            }
        }
        model.base.fingerprint = Some(model.weights()?.fingerprint());

        let record = |(index, stage)| StageRecord::new(stage, data.get(index).map_or(&[], Vec::as_slice));
        let parent = Run::find(recipe.model.as_ref())?;
        let manifest = Manifest {
            format: FORMAT,
            recipe: recipe.name.clone(),
            base: model.base.clone(),
            inherited: model.adapter.fingerprint(),
            earlier: parent.iter().flat_map(Run::history).cloned().collect(),
            reading: model.reading.clone(),
            seed: recipe.seed,
            holdout: recipe.holdout,
            stages: recipe.stages.iter().enumerate().map(record).collect::<Result<_>>()?,
        };
        Ok(Self { parent, model, tokenizer, manifest, stages, data, sets })
    }

    /// Whether `prepare` could fail for the same recipe with another seed.
    pub fn may_refuse_another_seed(&self) -> bool {
        self.manifest.stages.iter().zip(&self.data).any(|(stage, data)| Validation::check_varies(&stage.settings, data))
    }

    /// Starts the run in `out` or takes it up, without training. A folder with other settings is refused.
    pub fn claim(&self, out: &Path) -> Result<Writer> {
        let (start, finished) = (self.stages.start, Run::find(out)?.map_or(0, |run| run.finished()));
        if finished < start {
            let ([wanted, needed], out) =
                ([start, finished].map(|at| &self.manifest.stages[at].settings.name), out.display());
            let cause = format!("stage {wanted} builds on stage {needed}, which is not finished in {out}");
            bail!(problem(cause, format!("run --stage {needed} first with the same --out, or leave --stage out")));
        }
        Writer::open(out, self.manifest.clone(), &self.model, self.parent.as_ref())
    }

    /// Trains what `out` still lacks, and writes any scores before and after to `results`.
    /// A stage that one of `others` has finished in just the same way is copied from there.
    pub fn run(&self, machine: &Machine, out: &Path, others: &[Run], results: &mut dyn Write) -> Result<Run> {
        let (team, Range { start, end }) = (&machine.team, self.stages.clone());
        let job = (self.manifest.fingerprint(), start, end, self.sets.tasks.len());
        team.agree("their recipe, model or data", || Ok(data::hash(&format!("{job:?}"))))?;
        let mut folder = Shared::open(team, out, || self.claim(out))?;
        let names: Vec<&str> = self.manifest.stages.iter().map(|stage| stage.settings.name.as_str()).collect();
        let title =
            |stages: usize| if stages == 0 { "before training".into() } else { format!("after {}", names[stages - 1]) };
        if let Some(table) = self.score(machine, &folder.run, start, title(start))? {
            writeln!(results, "{table}")?;
        }
        (start + 1..=end).try_for_each(|number| self.complete_stage(machine, &mut folder, number, others))?;
        if let Some(mut table) = self.score(machine, &folder.run, end, title(end))? {
            table.extend(self.sets.overlaps(&folder.run)?.iter().map(|overlap| format!("note: {overlap}\n")));
            if self.manifest.stages[..end].iter().any(|stage| stage.settings.is_steered()) {
                table += "note: some held-out rows steered the training, so their scores are not a clean test\n";
            }
            write!(results, "{table}")?;
            if end == folder.run.finished() {
                folder.write(|writer| writer.save_scores(&table))?;
            }
        }
        Ok(folder.run)
    }

    fn complete_stage(&self, machine: &Machine, folder: &mut Shared, number: usize, others: &[Run]) -> Result<()> {
        let (record, sources) = (&self.manifest.stages[number - 1], &self.data[number - 1]);
        let place = format!("stage {number} of {}, {}", self.manifest.stages.len(), record.settings.name);
        if number <= folder.run.finished() {
            eprintln!("{place}: already finished");
            return Ok(());
        }
        if let Some(other) = others.iter().find(|other| other.has_finished(&self.manifest, number)) {
            eprintln!("{place}: the same as in {}, and copied from there", other.folder.display());
            return folder.write(|writer| writer.adopt(number, other)).and_then(|()| folder.settle());
        }
        let rows: Vec<_> = record.drawn.iter().map(|drawn| format!("{} {}", drawn.rows, drawn.label)).collect();
        eprintln!("{place}: {} steps on {} rows", record.steps(), rows.join(" + "));
        let has_negatives = sources.iter().flat_map(|source| &source.rows).any(|row| !row.negatives.is_empty());
        if record.settings.batch == 1 && !has_negatives && record.settings.mine.is_none() {
            eprintln!("warning: with a batch of 1 and no hard negatives, this stage has nothing to learn from");
        }
        stage::train(machine, folder, number, &self.tokenizer, sources)
    }

    /// The table of scores for the run's first `stages` stages, if there is anything to score on.
    fn score(&self, machine: &Machine, run: &Run, stages: usize, title: String) -> Result<Option<String>> {
        if self.sets.tasks.is_empty() {
            return Ok(None);
        }
        let mut encoder = Encoder::load(machine, &run.model_after(stages)?)?;
        let mut scores = self.sets.score(&mut encoder).with_context(|| format!("scoring {title}"))?;
        scores.name = title;
        Ok(Some(scores.to_string()))
    }
}
