//! Running an experiment, or showing what running it would take.

use std::path::Path;

use anyhow::{Context, Result};

use super::experiment::{Entry, Experiment, Subject};
use super::folder::{Folder, model_key, set_key};
use super::report::{Report, Row};
use crate::backend::Machine;
use crate::eval::{self, Bm25, Retriever, Sets, Suite, SuiteScores, list};
use crate::hub;
use crate::model::{Encoder, Pretrained};
use crate::run::Run;
use crate::train::{Job, Plan};

/// The title of the experiment's own sets.
const OWN_SETS: &str = "Own sets";

/// A row with everything downloaded and checked.
enum Ready {
    Job(Box<Job>),
    /// `None` for BM25.
    Model(Option<Box<Pretrained>>),
}

/// Sets, and each one's key in the saved scores.
type Keyed = (Sets, Vec<u64>);

impl Experiment {
    /// Trains and scores what `out` still lacks. The report there is brought up to date after each row.
    pub fn run(&self, machine: &Machine, out: &Path) -> Result<Report> {
        let folder = Folder::claim(out)?;
        let own = (!self.data.is_empty()).then(|| Sets::open(OWN_SETS, &self.data)).transpose()?;
        let (mut ready, mut runs) = (Vec::new(), Vec::new());
        for entry in &self.entries {
            eprintln!("preparing {}", entry.name);
            ready
                .push(self.prepare(machine, entry, &folder, &mut runs).with_context(|| format!("row {}", entry.name))?);
        }
        eprintln!("preparing the evaluation sets");
        let suites = self.suites.iter().map(|suite| suite.open(&self.languages()));
        let keyed = |sets: Result<Sets>| {
            let sets = sets?;
            let keys = sets.tasks.iter().map(set_key).collect::<Result<_>>()?;
            Ok((sets, keys))
        };
        let groups: Vec<Keyed> = suites.chain(own.map(Ok)).map(keyed).collect::<Result<_>>()?;

        let mut report = Report { title: self.title.clone(), description: self.description(), rows: Vec::new() };
        for (entry, ready) in self.entries.iter().zip(ready) {
            eprintln!("row {} of {}, {}", report.rows.len() + 1, self.entries.len(), entry.name);
            let row = entry.finish(machine, ready, &folder, &runs, &groups);
            report.rows.push(row.with_context(|| format!("row {}", entry.name))?);
            let run = match &entry.subject {
                Subject::Trained(_) => Run::find(&folder.path.join(&entry.name))?,
                Subject::Model(name) => Run::find(name.as_ref())?,
                Subject::Base => None,
            };
            for (sets, _) in &groups {
                for overlap in run.as_ref().map(|run| sets.overlaps(run)).transpose()?.unwrap_or_default() {
                    report.description += &format!(" In row {}, {overlap}.", entry.name);
                }
            }
            folder.save(&report)?;
        }
        Ok(report)
    }

    /// A job holds its rows from here until it is trained, so that RLHN is not read twice for it.
    fn prepare(&self, machine: &Machine, entry: &Entry, folder: &Folder, runs: &mut Vec<Run>) -> Result<Ready> {
        if let Subject::Trained(recipe) = &entry.subject {
            let job = Job::prepare(machine, recipe, None)?;
            runs.push(job.claim(&folder.path.join(&entry.name))?);
            return Ok(Ready::Job(job.into()));
        }
        let model = self.model(&entry.subject)?;
        // Loading it is the one check of every tensor, the tokenizer and the memory.
        model.iter().try_for_each(|model| Encoder::load(machine, model).map(drop))?;
        Ok(Ready::Model(model.map(Box::new)))
    }

    /// The whole experiment, whatever part of it is done already.
    pub fn plan(&self) -> Result<Plan> {
        let (mut plan, mut sets) = (Plan::default(), Vec::new());
        for source in &self.data {
            sets.push((None, plan.set(&source.path, source, None)?));
        }
        for entry in &self.entries {
            if let Subject::Trained(recipe) = &entry.subject {
                plan.train(&entry.name, recipe, None).with_context(|| format!("row {}", entry.name))?;
            }
        }
        for &suite in &self.suites {
            // As published: the rows of a test file, each a question and a paragraph; NanoBEIR's largest task.
            let most_texts = if suite == Suite::IndicPassages { 2 * 11_803 } else { 6_045 + 50 };
            let mut missing = Vec::new();
            for (name, source) in suite.sources(&self.languages())? {
                match plan.set(suite.title(), &source, Some(most_texts)) {
                    Err(error) if hub::is_missing(&error) => missing.push(name),
                    texts => sets.push((name.language, texts?)),
                }
            }
            if !missing.is_empty() {
                plan.notes.push(format!("The hub lacks these sets of {}: {}.", suite.title(), list(missing)));
            }
        }
        for entry in &self.entries {
            let model = self.model(&entry.subject).with_context(|| format!("row {}", entry.name))?;
            let Some(model) = model else { continue };
            let stages = if let Subject::Trained(recipe) = &entry.subject { &recipe.stages[..] } else { &[] };
            let rank = model.adapter.rank + stages.iter().map(|stage| stage.rank).sum::<usize>();
            let wanted = sets.iter().filter(|(language, _)| entry.wants(language)).map(|(_, texts)| texts);
            plan.score(&entry.name, &model, rank, &wanted.collect::<Vec<_>>())?;
        }
        Ok(plan)
    }
}

impl Entry {
    fn finish(&self, machine: &Machine, ready: Ready, folder: &Folder, runs: &[Run], groups: &[Keyed]) -> Result<Row> {
        let (row, model) = match ready {
            Ready::Job(job) => {
                let run = Run::open(&folder.path.join(&self.name))?;
                // A finished job would only score the recipe's own sets again.
                if run.finished() < run.manifest.stages.len() {
                    job.run(machine, &run.folder, runs, &mut std::io::stderr())?;
                }
                (Row::of_run(&run)?, Some(run.model()?))
            }
            Ready::Model(model) => {
                let stages = if let Subject::Model(name) = &self.subject { name } else { "untrained" };
                (Row { stages: stages.into(), ..Row::default() }, model.map(|model| *model))
            }
        };
        let suites = self.score(machine, model.as_ref(), folder, groups)?;
        Ok(Row { name: self.name.clone(), suites, paper: self.paper, ..row })
    }

    fn score(
        &self,
        machine: &Machine,
        model: Option<&Pretrained>,
        folder: &Folder,
        groups: &[Keyed],
    ) -> Result<Vec<SuiteScores>> {
        // The model is loaded only if some set has no saved scores.
        let (key, mut encoder, mut suites) = (model_key(model)?, None, Vec::new());
        for (Sets { name, tasks, missing }, keys) in groups {
            let wants = |language: &Option<String>| name == OWN_SETS || self.wants(language);
            let mut suite = SuiteScores::new(name, Vec::new());
            suite.missing.extend(missing.iter().filter(|set| wants(&set.language)).cloned());
            for (task, &set) in tasks.iter().zip(keys).filter(|(task, _)| wants(&task.language)) {
                suite.sets.push(folder.scores(key, set, || {
                    if encoder.is_none() {
                        encoder = model.map(|model| Encoder::load(machine, model)).transpose()?;
                    }
                    eval::score(encoder.as_mut().map_or(&mut Bm25, |encoder| encoder as &mut dyn Retriever), task)
                })?);
            }
            suites.push(suite);
        }
        Ok(suites)
    }
}
