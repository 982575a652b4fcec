//! Running an experiment, alone or beside other processes.

use std::path::Path;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::clusters::Clusters;
use super::crew::Crew;
use super::experiment::{Experiment, Subject, Trial};
use super::folder::{Folder, model_key, set_key};
use super::report::{Report, Row};
use crate::backend::Machine;
use crate::data;
use crate::eval::{self, Bm25, Retriever, Sets, Suite, SuiteScores, Tested, Topic};
use crate::model::{Encoder, Pretrained};
use crate::run::Run;
use crate::text::{distinct, list};
use crate::train::Job;

/// An experiment with everything downloaded and checked.
struct Study<'a> {
    experiment: &'a Experiment,
    machine: &'a Machine,
    folder: Folder,
    trials: Vec<Trial<'a>>,
    /// Each row's model before any training; `None` for BM25.
    models: Vec<Option<Pretrained>>,
    /// Sets, and each one's key in the saved scores.
    groups: Vec<(Sets, Vec<u64>)>,
    /// Sentences on what the check-up found the rows to share with the sets.
    leaks: Vec<String>,
}

/// What a trial gives.
#[derive(Serialize, Deserialize)]
struct Outcome {
    row: Row,
    /// Sentences on the sets whose questions it trained on.
    overlaps: Vec<String>,
}

impl Experiment {
    /// Trains and scores what `out` still lacks, and what no other process is at. The report there is brought up to
    /// date after each trial. Returns when the whole study is done, by whichever process.
    pub fn run(&self, machine: &Machine, out: &Path) -> Result<Report> {
        let (study, mut jobs) = Study::prepare(self, machine, out)?;
        let crew = Crew::join(&study.folder, study.settings(&jobs)?, || study.claim_runs(&jobs))?;
        let clusters = Clusters::of(study.groups.iter().map(|(sets, _)| sets));
        for wait in [false, true] {
            for (at, trial) in study.trials.iter().enumerate() {
                let job = jobs.get_mut(at).and_then(Option::take);
                let turn = if crew.is_done(&trial.name) { None } else { crew.turn(&trial.name, wait)? };
                if turn.is_some() && !crew.is_done(&trial.name) {
                    eprintln!("row {} of {}, {}", trial.row + 1, self.entries.len(), trial.name);
                    let outcome = study.finish(trial, job).with_context(|| trial.place())?;
                    crew.post(&trial.name, &outcome)?;
                    study.report(&crew, &clusters)?;
                }
            }
        }
        // The process that posted the last result may not have lived to write the report.
        study.report(&crew, &clusters)
    }
}

impl<'a> Study<'a> {
    /// Also returns each recipe's job for the first seed, which holds its rows so that RLHN is not read twice for it.
    /// Later seeds draw their rows when their turn comes, so they add no memory.
    fn prepare(experiment: &'a Experiment, machine: &'a Machine, out: &Path) -> Result<(Self, Vec<Option<Job>>)> {
        let (trials, folder) = (experiment.trials(), Folder::open(out)?);
        let own =
            experiment.data.iter().map(|(name, sources)| Sets::open(name, sources)).collect::<Result<Vec<_>>>()?;
        let prepare = |trial: &Trial| {
            let job = trial.recipe.as_ref().map(|recipe| Job::prepare(machine, recipe, None)).transpose()?;
            let model = experiment.model(&trial.entry.subject)?;
            // Loading it is the one check of every tensor, the tokenizer and the memory.
            model.iter().filter(|_| job.is_none()).try_for_each(|model| Encoder::load(machine, model).map(drop))?;
            anyhow::Ok((job, model))
        };
        let prepared = trials[..experiment.entries.len()].iter().map(|trial| {
            eprintln!("preparing {}", trial.name);
            prepare(trial).with_context(|| trial.place())
        });
        let (jobs, models): (Vec<Option<Job>>, _) = prepared.collect::<Result<_>>()?;

        eprintln!("preparing the evaluation sets");
        let suites = experiment.suites.iter().map(|suite| suite.open(&experiment.languages()));
        let keyed = |sets: Result<Sets>| {
            let sets = sets?;
            let keys = sets.tasks.iter().map(set_key).collect::<Result<_>>()?;
            Ok((sets, keys))
        };
        let groups: Vec<(Sets, _)> = suites.chain(own.into_iter().map(Ok)).map(keyed).collect::<Result<_>>()?;
        let mut tested = Tested::default();
        groups.iter().try_for_each(|(sets, _)| tested.add(sets))?;
        let leaks = check_up(&trials, &jobs, &tested)?;
        Ok((Self { experiment, machine, folder, trials, models, groups, leaks }, jobs))
    }

    /// A hash of all that decides the results.
    fn settings(&self, jobs: &[Option<Job>]) -> Result<u64> {
        let seed = |trial: &Trial| trial.recipe.as_ref().map(|recipe| recipe.seed);
        let trials: Value = self.trials.iter().map(|it| json!([it.name, seed(it), it.entry.languages])).collect();
        let models = self.models.iter().map(|model| model_key(model.as_ref())).collect::<Result<Vec<_>>>()?;
        let runs: Vec<_> = jobs.iter().flatten().map(|job| &job.manifest).collect();
        let sets: Vec<_> = self.groups.iter().map(|(sets, keys)| (&sets.name, keys)).collect();
        Ok(data::hash(&json!([trials, models, runs, sets]).to_string()))
    }

    /// Refuses any trial whose folder holds something else, or whose seed leaves it nothing to validate on.
    /// Leaves each run with its present settings.
    fn claim_runs(&self, jobs: &[Option<Job>]) -> Result<()> {
        self.trials.iter().enumerate().try_for_each(|(at, trial)| {
            let path = self.folder.path.join(&trial.name);
            let claimed = match (jobs.get(at), &trial.recipe) {
                (Some(Some(job)), _) => job.claim(&path).map(drop),
                (_, Some(recipe)) if path.exists() => {
                    Job::prepare(self.machine, recipe, None).and_then(|job| job.claim(&path)).map(drop)
                }
                (_, Some(recipe)) if jobs[trial.row].as_ref().is_some_and(Job::may_refuse_another_seed) => {
                    Job::prepare(self.machine, recipe, None).map(drop)
                }
                _ => Ok(()),
            };
            claimed.with_context(|| trial.place())
        })
    }

    fn run_of(&self, trial: &Trial) -> Result<Option<Run>> {
        if trial.recipe.is_some() { Run::find(&self.folder.path.join(&trial.name)) } else { Ok(None) }
    }

    fn finish(&self, trial: &Trial, job: Option<Job>) -> Result<Outcome> {
        let (row, model, run) = if let Some(recipe) = &trial.recipe {
            let run = match self.run_of(trial)? {
                // A finished job would only score the recipe's own sets again.
                Some(run) if run.finished() == run.manifest.stages.len() => run,
                _ => {
                    let job = job.map_or_else(|| Job::prepare(self.machine, recipe, None), Ok)?;
                    let others = self.trials.iter().filter_map(|other| self.run_of(other).transpose());
                    let (others, path) = (others.collect::<Result<Vec<_>>>()?, self.folder.path.join(&trial.name));
                    job.run(self.machine, &path, &others, &mut std::io::stderr())?
                }
            };
            (Row::of_run(&run)?, Some(run.model()?), Some(run))
        } else {
            let name = if let Subject::Model(name) = &trial.entry.subject { Some(name.as_str()) } else { None };
            let run = name.map_or(Ok(None), |name| Run::find(name.as_ref()))?;
            (Row { stages: name.unwrap_or("untrained").into(), ..Row::default() }, self.models[trial.row].clone(), run)
        };
        let overlaps = run.iter().flat_map(|run| self.groups.iter().map(|(sets, _)| sets.overlaps(run)));
        let overlaps = overlaps.collect::<Result<Vec<_>>>()?.concat();
        let overlaps = overlaps.iter().map(|overlap| format!(" In row {}, {overlap}.", trial.entry.name)).collect();
        let suites = self.score(trial, model.as_ref())?;
        Ok(Outcome { row: Row { name: trial.name.clone(), suites, paper: trial.entry.paper, ..row }, overlaps })
    }

    fn score(&self, trial: &Trial, model: Option<&Pretrained>) -> Result<Vec<SuiteScores>> {
        // The model is loaded only if some set has no saved scores.
        let (key, mut encoder, mut suites) = (model_key(model)?, None, Vec::new());
        for (Sets { name, tasks, missing }, keys) in &self.groups {
            let wants = |language: &Option<String>| Suite::named(name).is_none() || trial.entry.wants(language);
            let mut suite = SuiteScores::new(name, Vec::new());
            suite.missing.extend(missing.iter().filter(|set| wants(&set.language)).cloned());
            for (task, &set) in tasks.iter().zip(keys).filter(|(task, _)| wants(&task.language)) {
                suite.sets.push(self.folder.scores(key, set, || {
                    if encoder.is_none() {
                        encoder = model.map(|model| Encoder::load(self.machine, model)).transpose()?;
                    }
                    eval::score(encoder.as_mut().map_or(&mut Bm25, |encoder| encoder as &mut dyn Retriever), task)
                })?);
            }
            suites.push(suite);
        }
        Ok(suites)
    }

    /// Writes the report on all that is posted. Rows are compared only once every trial is.
    fn report(&self, crew: &Crew, clusters: &Clusters) -> Result<Report> {
        let _desk = crew.desk()?;
        let (mut rows, mut notes, mut missing) = (vec![None::<Row>; self.models.len()], self.leaks.clone(), 0);
        for trial in &self.trials {
            let Some(Outcome { row, overlaps }) = crew.result(&trial.name)? else {
                missing += 1;
                continue;
            };
            notes.extend(overlaps);
            match &mut rows[trial.row] {
                Some(first) => first.more_seeds.push(row),
                none => *none = Some(row),
            }
        }
        notes.extend(
            (missing > 0)
                .then(|| format!(" Unfinished: {missing} of {} models are still to be scored.", self.trials.len())),
        );
        let description = self.experiment.description() + &distinct(notes.iter().map(String::as_str)).concat();
        let (title, rows) = (self.experiment.title.clone(), rows.into_iter().flatten().collect());
        let mut report = Report { title, description, rows, comparisons: Vec::new() };
        report.analyse(clusters, if missing == 0 { &self.experiment.pairs } else { &[] });
        self.folder.save(&report)?;
        Ok(report)
    }
}

/// Warns of each finding once, with the rows that have it. Returns a sentence for the report on each row that trains on
/// anything of the `tested` sets.
fn check_up(trials: &[Trial], jobs: &[Option<Job>], tested: &Tested) -> Result<Vec<String>> {
    let (mut found, mut leaks) = (Vec::new(), Vec::new());
    for (name, job) in trials.iter().zip(jobs).filter_map(|(trial, job)| Some((&trial.name, job.as_ref()?))) {
        let findings = job.findings(tested.clone())?;
        let is_shared = |set: &String| findings.iter().any(|it| it.topic == Topic::Overlap(set.clone()));
        let sets = list(tested.names().map(ToString::to_string).filter(is_shared));
        let shared = "questions, translated questions or passages";
        leaks.extend(
            (!sets.is_empty()).then(|| format!(" Row {name} trains on {shared} of {sets}, which may flatter it.")),
        );
        found.extend(findings.into_iter().map(|finding| (finding.text, name)));
    }
    for text in distinct(found.iter().map(|(text, _)| text)) {
        let rows = Vec::from_iter(found.iter().filter(|(other, _)| other == text).map(|(_, row)| row));
        eprintln!("warning: {} {}: {text}", if rows.len() > 1 { "rows" } else { "row" }, list(&rows));
    }
    Ok(leaks)
}
