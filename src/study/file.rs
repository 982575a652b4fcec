//! An experiment's TOML file, read and checked.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use super::experiment::{Entry, Experiment, Seeds, Subject};
use super::folder::SCORES;
use super::report::Published;
use crate::data::Source;
use crate::error::problem;
use crate::eval::Suite;
use crate::recipe::Recipe;
use crate::recipe::file::{self, syntax_error, text_of};
use crate::text::{distinct, list};

const BUILT_IN: [(&str, &str); 3] = [
    ("quickstart", include_str!("../../recipes/experiments/quickstart.toml")),
    ("paper", include_str!("../../recipes/experiments/paper.toml")),
    ("controls", include_str!("../../recipes/experiments/controls.toml")),
];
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
#[serde(deny_unknown_fields)]
struct FileRow {
    name: String,
    recipe: Option<String>,
    model: Option<String>,
    languages: Option<Vec<String>>,
    #[serde(default)]
    paper: Published,
}

impl Experiment {
    /// A built-in experiment or a file. Paths in a file are tried beside it first.
    pub fn open(name: &str) -> Result<Self> {
        let text = text_of("experiment", name, &BUILT_IN)?;
        let file: File = toml::from_str(&text).map_err(|error| syntax_error(name, &text, &error))?;
        Self::resolve(Path::new(name), file).context(name.to_owned())
    }

    fn resolve(path: &Path, file: File) -> Result<Self> {
        let beside = |name: String, fits| file::beside(path, &name, fits);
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
