//! An experiment's file: the rows to compare, and what to score them on.

use std::collections::BTreeMap;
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

const BUILT_IN: [(&str, &str); 3] = [
    ("quickstart", include_str!("../../recipes/experiments/quickstart.toml")),
    ("paper", include_str!("../../recipes/paper.toml")),
    ("controls", include_str!("../../recipes/experiments/controls.toml")),
];
const MOST_SEEDS: usize = 100;
/// The title of the experiment's own sets, unless it gives them one.
const OWN_SETS: &str = "Own sets";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    title: Option<String>,
    #[serde(default)]
    note: String,
    #[serde(default)]
    suites: Vec<Suite>,
    data: Option<FileSets>,
    seeds: Option<Seeds>,
    compare: Option<Vec<[String; 2]>>,
    #[serde(default)]
    set: Vec<String>,
    #[serde(default)]
    languages: Vec<String>,
    row: Vec<FileRow>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "data must be a list of \"[LANG=]PATH\", or a table of such lists")]
enum FileSets {
    Plain(Vec<String>),
    Titled(BTreeMap<String, Vec<String>>),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "seeds must be a count or a list of whole numbers")]
enum Seeds {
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

    fn checked(self) -> Result<Self> {
        let cause = format!("{} seeds are asked for", self.len());
        ensure!((1..=MOST_SEEDS).contains(&self.len()), problem(cause, format!("ask for 1 to {MOST_SEEDS}")));
        let repeats = matches!(&self, Self::List(seeds) if distinct(seeds).len() < seeds.len());
        ensure!(!repeats, problem("a seed is listed twice", "list each once: it would give the same run"));
        Ok(self)
    }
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
    /// The user's own sets, under their titles.
    pub(super) data: Vec<(String, Vec<Source>)>,
    pub(super) entries: Vec<Entry>,
    seeds: Seeds,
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
    /// A built-in experiment or a file. Paths in a file are tried beside it first.
    pub fn open(name: &str) -> Result<Self> {
        let fix = format!("give a TOML file, or one of {}", list(BUILT_IN.map(|(name, _)| name)));
        let text = match BUILT_IN.iter().find(|(known, _)| *known == name) {
            Some(&(_, text)) => text.into(),
            None => {
                std::fs::read_to_string(name).map_err(|error| problem(format!("experiment {name}: {error}"), fix))?
            }
        };
        let file: File = toml::from_str(&text).map_err(|error| {
            let line = line_of(name, &text, error.span().map_or(0, |span| span.start));
            problem(format!("{line}: {}", error.message()), "correct the TOML there")
        })?;
        Self::resolve(Path::new(name), file).context(name.to_owned())
    }

    fn resolve(path: &Path, file: File) -> Result<Self> {
        let beside = |name: String, fits| crate::recipe::beside(path, &name, fits);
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
        let group = |(title, sources): (String, Vec<String>)| {
            let (cause, fix) =
                (format!("data cannot have a group called {title:?}"), "give it some sets, and no suite's name");
            ensure!(Suite::named(&title).is_none() && !sources.is_empty(), problem(cause, fix));
            Ok((title, sources.iter().map(source).collect::<Result<_>>()?))
        };
        let groups = match file.data {
            Some(FileSets::Plain(sources)) if !sources.is_empty() => [(OWN_SETS.to_owned(), sources)].into(),
            Some(FileSets::Titled(groups)) => groups,
            _ => BTreeMap::new(),
        };
        let mut experiment = Self {
            title: file.title.unwrap_or_else(|| path.file_stem().unwrap_or_default().to_string_lossy().into()),
            note: file.note,
            suites: distinct(file.suites),
            data: groups.into_iter().map(group).collect::<Result<_>>()?,
            seeds: file.seeds.unwrap_or(Seeds::Count(1)).checked()?,
            pairs: pairs(&entries, file.compare).context("compare")?,
            entries,
        };
        let has_sets = experiment.suites.len() + experiment.data.len() > 0;
        ensure!(has_sets, problem("there is nothing to score on", "set suites or data, above the first [[row]]"));
        ensure!(experiment.recipes().next().is_some(), problem("no row has a recipe", "add one, or use `eval`"));
        file.set.iter().try_for_each(|it| experiment.assign(it).with_context(|| format!("set {it}")))?;
        Ok(experiment)
    }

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

    fn recipes(&self) -> impl Iterator<Item = &Recipe> {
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

/// The named pairs of rows; without any list, each row against each one before it.
fn pairs(entries: &[Entry], names: Option<Vec<[String; 2]>>) -> Result<Vec<[usize; 2]>> {
    let Some(names) = names else { return Ok((0..entries.len()).flat_map(|a| (0..a).map(move |b| [a, b])).collect()) };
    let position = |name: &String| {
        let fix = format!("use {}", list(entries.iter().map(|entry| &entry.name)));
        let found = entries.iter().position(|entry| entry.name == *name);
        found.ok_or_else(|| problem(format!("no row is called {name:?}"), fix))
    };
    let pair = |[a, b]: &[String; 2]| {
        ensure!(a != b, problem(format!("{a} is compared with itself"), "name two rows in each pair"));
        Ok([position(a)?, position(b)?])
    };
    distinct(&names).into_iter().map(pair).collect()
}

impl Entry {
    /// Whether the row is scored on a suite's sets in this language. English ones always count.
    pub fn wants(&self, language: &Option<String>) -> bool {
        self.languages.is_empty() || language.as_ref().is_none_or(|code| code == "en" || self.languages.contains(code))
    }
}
