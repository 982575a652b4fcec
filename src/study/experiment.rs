//! An experiment: the rows to compare, their seeds, and what to score them on.

use anyhow::{Result, bail, ensure};
use serde::Deserialize;

use super::report::Published;
use crate::data::Source;
use crate::error::problem;
use crate::eval::{Bm25, Suite};
use crate::model::Pretrained;
use crate::recipe::Recipe;
use crate::text::{distinct, list};
use crate::{run, train};

const MOST_SEEDS: usize = 100;

#[derive(Deserialize)]
#[serde(untagged, expecting = "seeds must be a count or a list of whole numbers")]
pub(super) enum Seeds {
    /// Each recipe's own seed and those after it.
    Count(usize),
    List(Vec<u64>),
}

impl Seeds {
    fn len(&self) -> usize {
        match self {
            Self::Count(count) => *count,
            Self::List(seeds) => seeds.len(),
        }
    }

    pub fn checked(self) -> Result<Self> {
        let cause = format!("{} seeds are asked for", self.len());
        ensure!((1..=MOST_SEEDS).contains(&self.len()), problem(cause, format!("ask for 1 to {MOST_SEEDS}")));
        let repeats = matches!(&self, Self::List(seeds) if distinct(seeds).len() < seeds.len());
        ensure!(!repeats, problem("a seed is listed twice", "list each once: it would give the same run"));
        Ok(self)
    }
}

pub struct Experiment {
    pub(super) title: String,
    pub(super) note: String,
    pub(super) suites: Vec<Suite>,
    /// The user's own sets, under their titles.
    pub(super) data: Vec<(String, Vec<Source>)>,
    pub(super) entries: Vec<Entry>,
    pub(super) seeds: Seeds,
    /// The positions of the rows to compare.
    pub(super) pairs: Vec<[usize; 2]>,
}

/// A model to score: a row's, or for a row that is trained, one seed's.
pub(super) struct Trial<'a> {
    /// Of its run's folder: the row's name, followed by the seed for any but the first.
    pub name: String,
    pub row: usize,
    pub entry: &'a Entry,
    pub recipe: Option<Recipe>,
}

impl Trial<'_> {
    /// For errors.
    pub fn place(&self) -> String {
        format!("row {}", self.name)
    }
}

/// What makes a row of the table.
pub(super) struct Entry {
    pub name: String,
    pub subject: Subject,
    /// Of the Indic suites. Empty for all.
    pub languages: Vec<String>,
    pub paper: Published,
}

pub(super) enum Subject {
    Trained(Recipe),
    /// What the first recipe starts from, reading texts as it does.
    Base,
    /// Scored as it is, with its own prompts and length limit.
    Model(String),
}

impl Experiment {
    pub fn set_seeds(&mut self, count: usize) -> Result<()> {
        self.seeds = Seeds::Count(count).checked()?;
        Ok(())
    }

    /// Every row, then the trained ones again for each further seed.
    pub(super) fn trials(&self) -> Vec<Trial<'_>> {
        let trial = |turn: usize, row: usize| {
            let entry = &self.entries[row];
            let Subject::Trained(recipe) = &entry.subject else {
                return (turn == 0).then(|| Trial { name: entry.name.clone(), row, entry, recipe: None });
            };
            let seed = if let Seeds::List(seeds) = &self.seeds { seeds[turn] } else { recipe.seed + turn as u64 };
            let name = if turn == 0 { entry.name.clone() } else { format!("{}.seed-{seed}", entry.name) };
            Some(Trial { name, row, entry, recipe: Some(Recipe { seed, ..recipe.clone() }) })
        };
        (0..self.seeds.len()).flat_map(|turn| (0..self.entries.len()).filter_map(move |row| trial(turn, row))).collect()
    }

    pub(super) fn recipes(&self) -> impl Iterator<Item = &Recipe> {
        self.entries.iter().filter_map(|entry| if let Subject::Trained(it) = &entry.subject { Some(it) } else { None })
    }

    /// Applies `KEY=VALUE` to every recipe, or `STAGE.KEY=VALUE` to those that have the stage.
    /// A seed replaces a list of them with as many, counting up from it.
    pub fn assign(&mut self, assignment: &str) -> Result<()> {
        let key = assignment.split_once('=').map_or("", |(key, _)| key.trim());
        if key == "seed" {
            self.seeds = Seeds::Count(self.seeds.len());
        }
        let stage = key.split_once('.').map(|(stage, _)| stage);
        let applies = |recipe: &Recipe| stage.is_none_or(|stage| recipe.stage(stage).is_ok());
        if let Some(stage) = stage.filter(|_| !self.recipes().any(applies)) {
            let names = distinct(self.recipes().flat_map(|recipe| &recipe.stages).map(|stage| &stage.name));
            bail!(problem(format!("no recipe has a stage {stage:?}"), format!("use {}", list(names))));
        }
        self.entries.iter_mut().try_for_each(|entry| match &mut entry.subject {
            Subject::Trained(recipe) if applies(recipe) => recipe.assign(assignment),
            _ => Ok(()),
        })
    }

    pub fn set_reference(&mut self, model: &str) -> Result<()> {
        let entry = self.entries.iter_mut().find(|entry| entry.name == "reference");
        let entry = entry.ok_or_else(|| problem("--reference: no row is called reference", "add one to the file"))?;
        entry.subject = Subject::Model(model.into());
        Ok(())
    }

    /// A row's model before any training; `None` for BM25.
    pub(super) fn model(&self, subject: &Subject) -> Result<Option<Pretrained>> {
        let open = |recipe: &Recipe| recipe.check().and_then(|()| train::open_model(recipe));
        match subject {
            Subject::Trained(recipe) => open(recipe).map(Some),
            Subject::Base => self.recipes().next().map(open).transpose(),
            Subject::Model(name) => (name != Bm25::NAME).then(|| run::open_model(name, None)).transpose(),
        }
    }

    pub(super) fn description(&self) -> String {
        let models = list(distinct(self.recipes().map(|recipe| &recipe.model)));
        let seeds = distinct(self.trials().into_iter().filter_map(|trial| Some(trial.recipe?.seed)));
        let plural = if seeds.len() > 1 { "s" } else { "" };
        format!("Trained from {models}, with seed{plural} {}. {}", list(seeds), self.note).trim_end().into()
    }

    /// The languages that some row is scored in. Empty for all.
    pub(super) fn languages(&self) -> Vec<String> {
        let lists = self.entries.iter().map(|entry| entry.languages.clone());
        if lists.clone().any(|list| list.is_empty()) { Vec::new() } else { lists.flatten().collect() }
    }
}

impl Entry {
    /// Whether the row is scored on a suite's sets in this language. English ones always count.
    pub fn wants(&self, language: &Option<String>) -> bool {
        self.languages.is_empty() || language.as_ref().is_none_or(|code| code == "en" || self.languages.contains(code))
    }
}
