//! From a source's path to its files: one file, the shards of one split, or the three parts of a BEIR set.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use super::Source;
use super::read::{DataFile, Format, Origin, split_name};
use crate::error::problem;
use crate::hub::{self, Entry, Kind, Repo};

const BUILTIN: [(&str, &str); 4] = [
    ("builtin:quickstart-en", include_str!("../../recipes/quickstart/en.json")),
    ("builtin:quickstart-hi", include_str!("../../recipes/quickstart/hi.json")),
    ("builtin:quickstart-en-test", include_str!("../../recipes/quickstart/en-test.json")),
    ("builtin:quickstart-hi-test", include_str!("../../recipes/quickstart/hi-test.json")),
];

/// The hub keeps a Parquet copy of every data set on this branch.
const PARQUET_COPY: &str = "refs/convert/parquet";

/// Decides which split of a data set is read.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Training,
    Scoring,
}

pub(super) enum Set<F> {
    Rows(Vec<F>),
    Beir { corpus: Vec<F>, queries: Vec<F>, judgements: Vec<F> },
}

impl<F> Set<F> {
    fn try_map<G>(self, mut convert: impl FnMut(F) -> Result<G>) -> Result<Set<G>> {
        let mut all = |files: Vec<F>| files.into_iter().map(&mut convert).collect::<Result<_>>();
        Ok(match self {
            Self::Rows(files) => Set::Rows(all(files)?),
            Self::Beir { corpus, queries, judgements } => {
                Set::Beir { corpus: all(corpus)?, queries: all(queries)?, judgements: all(judgements)? }
            }
        })
    }
}

enum Located {
    File(DataFile),
    /// The chosen entries of a folder or hub repository, and its name.
    Inside(Box<Repo>, String, Set<Entry>),
}

/// The files of a source, downloaded if need be.
pub(super) fn fetch(path: &str, purpose: Purpose) -> Result<Set<DataFile>> {
    match locate(path, purpose)? {
        Located::File(file) => Ok(Set::Rows(vec![file])),
        Located::Inside(repo, name, set) => set.try_map(|entry| {
            Ok(DataFile { name: format!("{name}/{}", entry.path), origin: Origin::Disk(repo.file(&entry.path)?) })
        }),
    }
}

/// The bytes of a source that are still to be downloaded; 0 for local files. Downloads nothing.
pub fn download_size(source: &Source, purpose: Purpose) -> Result<u64> {
    let Located::Inside(repo, _, set) = locate(&source.path, purpose)? else { return Ok(0) };
    let entries = match set {
        Set::Rows(files) => files,
        Set::Beir { corpus, queries, judgements } => [corpus, queries, judgements].concat(),
    };
    repo.download_size(&entries.into_iter().map(|entry| entry.path).collect::<Vec<_>>())
}

fn locate(path: &str, purpose: Purpose) -> Result<Located> {
    if path.starts_with("builtin:") {
        let Some(&(name, json)) = BUILTIN.iter().find(|(name, _)| *name == path) else {
            let names = BUILTIN.map(|(name, _)| name).join(", ");
            bail!(problem(format!("there is no data set {path}"), format!("use one of {names}")));
        };
        return Ok(Located::File(DataFile { name: name.to_owned(), origin: Origin::Builtin(json) }));
    }
    let local = Path::new(path);
    // `SET/qrels/dev.tsv` stands for that split of the BEIR set.
    let qrels = local.parent().filter(|folder| folder.ends_with("qrels") && local.is_file());
    let (name, inside) = match qrels.and_then(Path::parent).and_then(Path::to_str) {
        Some("") => (".", path),
        Some(set) => (set, path[set.len()..].trim_start_matches('/')),
        None if local.is_dir() => (path.trim_end_matches('/'), ""),
        None if local.exists() => {
            return Ok(Located::File(DataFile { name: path.to_owned(), origin: Origin::Disk(local.to_owned()) }));
        }
        None => split_hub_name(path)?,
    };
    let repo = Repo::open(Kind::Dataset, name, None)?;
    let files = data_files(&repo)?;
    let chosen = choose(&files, inside, purpose);
    if chosen.is_err() && inside.is_empty() && repo.commit().is_some() {
        match Repo::open(Kind::Dataset, name, Some(PARQUET_COPY)) {
            Ok(copy) => match choose(&data_files(&copy)?, "", purpose) {
                // Where the files were ambiguous, the copy may have joined them, so it must be more than rows.
                Ok(set) if files.is_empty() || matches!(set, Set::Beir { .. }) => {
                    return Ok(Located::Inside(copy.into(), name.to_owned(), set));
                }
                _ => {}
            },
            Err(error) if !hub::is_missing(&error) => return Err(error),
            Err(_) => {}
        }
    }
    Ok(Located::Inside(repo.into(), name.to_owned(), chosen.context(path.to_owned())?))
}

/// Splits `OWNER/NAME/INSIDE`. A path that was plainly meant to be local is reported, not looked up on the hub.
fn split_hub_name(path: &str) -> Result<(&str, &str)> {
    let parts: Vec<&str> = path.splitn(3, '/').collect();
    let is_name = |part: &str| part.starts_with(|c: char| c.is_ascii_alphanumeric()) && split_name(part).1.is_none();
    match parts[..] {
        [owner, name, ..] if is_name(owner) && is_name(name) && !Path::new(owner).is_dir() => {
            Ok((&path[..owner.len() + 1 + name.len()], parts.get(2).map_or("", |inside| inside.trim_end_matches('/'))))
        }
        _ => bail!(problem(
            format!("{path}: no such file or folder"),
            "check the path; a hub data set is written OWNER/NAME or OWNER/NAME/FILE",
        )),
    }
}

/// In the order of their shard numbers, padded or not.
fn data_files(repo: &Repo) -> Result<Vec<Entry>> {
    let is_data = |path: &str| {
        let (stem, format, _) = split_name(path.rsplit('/').next().unwrap_or(path));
        // `~$` marks the lock file of a workbook that is open in Excel.
        format.is_some()
            && !stem.starts_with("~$")
            && !["dataset_info", "dataset_infos", "dataset_dict", "state"].contains(&stem)
    };
    let mut files: Vec<Entry> = repo.list()?.into_iter().filter(|entry| is_data(&entry.path)).collect();
    files.sort_by(|a, b| (a.path.len(), &a.path).cmp(&(b.path.len(), &b.path)));
    Ok(files)
}

fn choose(all: &[Entry], inside: &str, purpose: Purpose) -> Result<Set<Entry>> {
    let under = |entry: &&Entry| Path::new(&entry.path).starts_with(inside);
    let files: Vec<Entry> = all.iter().filter(under).cloned().collect();
    let fix = "check the path; data files end in .jsonl, .json, .csv, .tsv, .xlsx or .parquet, maybe with .gz or .zip";
    ensure!(!files.is_empty(), hub::missing("there is no data file there", fix));

    let parts = if inside.starts_with("qrels/") { all } else { &files };
    let (corpus, queries) = (having(parts, &["corpus"]), having(parts, &["queries"]));
    let rest: Vec<Entry> = files.iter().filter(|file| !has_word(file, &["corpus", "queries"])).cloned().collect();
    let mut judgements = having(&rest, &["qrels"]);
    if judgements.is_empty() && (corpus.is_empty() || queries.is_empty()) {
        return Ok(Set::Rows(one_split(files, purpose)?));
    }
    if judgements.is_empty() {
        judgements = rest;
    }
    // Many sets hold their judgements twice, the second time as JSON Lines.
    let is_tsv = |file: &Entry| split_name(&file.path).1 == Some(Format::Tsv);
    if judgements.iter().any(is_tsv) {
        judgements.retain(is_tsv);
    }
    let pick = |files: Vec<Entry>, part: &str| {
        let fix = "a BEIR set has corpus.jsonl, queries.jsonl and qrels/SPLIT.tsv";
        ensure!(!files.is_empty(), problem(format!("the set has no {part} file"), fix));
        one_split(files, purpose)
    };
    Ok(Set::Beir {
        corpus: pick(corpus, "corpus")?,
        queries: pick(queries, "queries")?,
        judgements: pick(judgements, "qrels")?,
    })
}

fn has_word(file: &Entry, words: &[&str]) -> bool {
    file.path.to_lowercase().split(|c: char| !c.is_alphabetic()).any(|word| words.contains(&word))
}

fn having(files: &[Entry], words: &[&str]) -> Vec<Entry> {
    files.iter().filter(|file| has_word(file, words)).cloned().collect()
}

/// The files of the split that suits `purpose`, or all if none does. They must be shards of one table.
fn one_split(files: Vec<Entry>, purpose: Purpose) -> Result<Vec<Entry>> {
    const TRAIN: &[&str] = &["train", "training"];
    const TEST: &[&str] = &["test"];
    const VALIDATION: &[&str] = &["validation", "val", "valid", "dev"];
    let wanted: &[&[&str]] = if purpose == Purpose::Training { &[TRAIN] } else { &[TEST, VALIDATION] };
    let files = wanted.iter().map(|words| having(&files, words)).find(|split| !split.is_empty()).unwrap_or(files);

    let table = |file: &Entry| {
        let (stem, format, _) = split_name(&file.path);
        let numbered = stem.rsplit_once("-of-").map_or(stem, |(numbered, _)| numbered);
        (numbered.trim_end_matches(|c: char| c.is_ascii_digit()).to_owned(), format)
    };
    if let Some(other) = files.iter().find(|file| table(file) != table(&files[0])) {
        let cause = format!("it holds more than one set of rows, such as {} and {}", files[0].path, other.path);
        bail!(problem(cause, "add the file or folder that you mean to the path"));
    }
    if purpose == Purpose::Training && !has_word(&files[0], TRAIN) && has_word(&files[0], &[TEST, VALIDATION].concat())
    {
        eprintln!("warning: there is no train split, so training reads {}", files[0].path);
    }
    Ok(files)
}
