//! A study's folder: a run for each recipe and seed, the saved scores, and the report.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use serde_json::json;

use super::report::Report;
use crate::data::{self, Task};
use crate::error::problem;
use crate::eval::{Bm25, Scores, SetName};
use crate::model::{Pretrained, read_json};
use crate::output;

pub(super) const SCORES: &str = "scores";
pub(super) const RESULTS: &str = "study.json";

pub(super) struct Folder {
    pub path: PathBuf,
}

impl Folder {
    pub fn open(path: &Path) -> Result<Self> {
        // Somebody else's file of that name is refused before anything is written beside it.
        let results = path.join(RESULTS);
        results.exists().then(|| read::<Report>(&results)).transpose()?;
        output::mark(path, "study", RESULTS)?;
        fs::create_dir_all(path.join(SCORES)).with_context(|| path.display().to_string())?;
        Ok(Self { path: path.to_owned() })
    }

    /// The scores that are saved under these keys, which `score` makes if there are none.
    pub fn scores(&self, model: u64, set: u64, score: impl FnOnce() -> Result<Scores>) -> Result<Scores> {
        let path = self.path.join(SCORES).join(format!("{model:016x}-{set:016x}.json"));
        if !path.exists() {
            output::write(&path, serde_json::to_vec(&score()?)?)?;
        }
        // Fresh scores are read back too, so that a rerun has the very same numbers.
        read(&path)
    }

    pub fn save(&self, report: &Report) -> Result<()> {
        output::write(&self.path.join(RESULTS), serde_json::to_vec(report)?)?;
        output::write(&self.path.join("report.html"), report.html())?;
        output::write(&self.path.join("figure-1.svg"), report.svg())
    }
}

pub(super) fn read<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let fix = "delete the file, and rerun the experiment";
    serde_json::from_value(read_json(path)?).map_err(|error| problem(format!("{}: {error}", path.display()), fix))
}

/// A hash of all that decides a model's vectors, and of this release. `None` stands for BM25.
pub(super) fn model_key(model: Option<&Pretrained>) -> Result<u64> {
    let identity = model.map_or(Ok(json!(Bm25::NAME)), Pretrained::identity)?;
    Ok(data::hash(&json!([env!("CARGO_PKG_VERSION"), identity]).to_string()))
}

/// A hash of a set's name, judgements, queries and documents.
pub(super) fn set_key(task: &Task) -> Result<u64> {
    task.fingerprint(SetName::of(task))
}
