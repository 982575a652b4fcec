//! An experiment's file: the rows to compare, and what to score them on.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use super::folder::SCORES;
use super::report::Published;
use crate::data::Source;
use crate::error::problem;
use crate::eval::{Bm25, Suite, distinct, list};
use crate::model::Pretrained;
use crate::recipe::{Recipe, line_of};
use crate::{run, train};

const PAPER: &str = include_str!("../../recipes/paper.toml");

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    title: Option<String>,
    #[serde(default)]
    note: String,
    #[serde(default)]
    suites: Vec<Suite>,
    #[serde(default)]
    data: Vec<String>,
    #[serde(default)]
    languages: Vec<String>,
    row: Vec<FileRow>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct FileRow {
    name: String,
    recipe: Option<String>,
    model: Option<String>,
    languages: Option<Vec<String>>,
    #[serde(default)]
    paper: Published,
}

pub struct Experiment {
    pub(super) title: String,
    note: String,
    pub(super) suites: Vec<Suite>,
    /// The user's own sets.
    pub(super) data: Vec<Source>,
    pub(super) entries: Vec<Entry>,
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
    /// `paper`, or a file. Paths in a file are tried beside it first.
    pub fn open(name: &str) -> Result<Self> {
        let unreadable = |error| problem(format!("experiment {name}: {error}"), "give a TOML file, or paper");
        let text = if name == "paper" { PAPER.into() } else { std::fs::read_to_string(name).map_err(unreadable)? };
        let file: File = toml::from_str(&text).map_err(|error| {
            let line = line_of(name, &text, error.span().map_or(0, |span| span.start));
            problem(format!("{line}: {}", error.message()), "correct the TOML there")
        })?;
        Self::resolve(Path::new(name), file).context(name.to_owned())
    }

    fn resolve(path: &Path, file: File) -> Result<Self> {
        let beside = |name: String, fits: fn(&Path) -> bool| match path.with_file_name(&name) {
            beside if fits(&beside) => beside.display().to_string(),
            _ => name,
        };
        let mut entries: Vec<Entry> = Vec::new();
        for FileRow { name, recipe, model, languages, paper } in file.row {
            // The name is a folder's, also where letter case makes no difference.
            let differs = |other: &str| other.to_lowercase() != name.to_lowercase();
            let is_plain = !name.is_empty() && !name.contains(|c: char| c.is_control() || "/\\.".contains(c));
            let fix = format!("give each row a name of its own, other than {SCORES}, with no dot or slash");
            let is_free = differs(SCORES) && entries.iter().all(|entry| differs(&entry.name));
            ensure!(is_plain && is_free, problem(format!("a row cannot be called {name:?}"), fix));
            let subject = match (recipe, model) {
                (Some(recipe), None) => Subject::Trained(Recipe::open(&beside(recipe, Path::is_file))?),
                (None, Some(model)) => Subject::Model(beside(model, Path::is_dir)),
                (None, None) => Subject::Base,
                _ => bail!(problem(format!("row {name} has a recipe and a model"), "name the model in the recipe")),
            };
            let languages = languages.unwrap_or_else(|| file.languages.clone());
            Suite::IndicPassages.sources(&languages).with_context(|| format!("row {name}"))?;
            entries.push(Entry { name, subject, languages, paper });
        }
        let source = |text: &String| {
            text.parse().map(|source: Source| Source { path: beside(source.path, Path::exists), ..source })
        };
        let experiment = Self {
            title: file.title.unwrap_or_else(|| path.file_stem().unwrap_or_default().to_string_lossy().into()),
            note: file.note,
            suites: distinct(file.suites),
            data: file.data.iter().map(source).collect::<Result<_>>()?,
            entries,
        };
        let has_sets = experiment.suites.len() + experiment.data.len() > 0;
        ensure!(has_sets, problem("there is nothing to score on", "set suites or data, above the first [[row]]"));
        ensure!(experiment.recipes().next().is_some(), problem("no row has a recipe", "add one, or use `eval`"));
        Ok(experiment)
    }

    fn recipes(&self) -> impl Iterator<Item = &Recipe> {
        self.entries.iter().filter_map(|entry| if let Subject::Trained(it) = &entry.subject { Some(it) } else { None })
    }

    /// Applies `KEY=VALUE` to every recipe, or `STAGE.KEY=VALUE` to those that have the stage.
    pub fn assign(&mut self, assignment: &str) -> Result<()> {
        let stage = assignment.split_once('=').and_then(|(key, _)| Some(key.trim().split_once('.')?.0));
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
        let seeds = list(distinct(self.recipes().map(|recipe| recipe.seed)));
        format!("Trained from {models}, with seed {seeds}. {}", self.note).trim_end().into()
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
