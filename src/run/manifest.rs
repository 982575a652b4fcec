//! `run.json`: all that decides a run's weights, so that a rerun can tell whether it is the same job.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::data::{self, Loaded};
use crate::error::problem;
use crate::model::{Base, Reading, read_json};
use crate::recipe::Stage;

pub const FORMAT: u64 = 1;
const HELD_OUT: &str = "fingerprint of held-out rows";

#[derive(Clone, PartialEq, Debug, Serialize, Deserialize)]
pub struct Manifest {
    pub format: u64,
    pub recipe: String,
    pub base: Base,
    /// The fingerprint of the adapter that the model came with, which is stored as stage 0.
    pub inherited: Option<String>,
    /// The stages behind that adapter, if it came from a run.
    pub earlier: Vec<StageRecord>,
    pub reading: Reading,
    pub seed: u64,
    pub holdout: f64,
    pub stages: Vec<StageRecord>,
}

#[derive(Clone, PartialEq, Debug, Serialize, Deserialize)]
pub struct StageRecord {
    pub settings: Stage,
    /// For each source; empty until the stage's data has been read.
    pub drawn: Vec<Drawn>,
}

#[derive(Clone, PartialEq, Debug, Serialize, Deserialize)]
pub struct Drawn {
    pub label: String,
    pub rows: usize,
    pub fingerprint: String,
    /// The fingerprint of the held-out rows, if they steer the stage. Older runs have none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub held_out: Option<String>,
}

impl StageRecord {
    pub fn new(settings: &Stage, sources: &[Loaded]) -> Result<Self> {
        let drawn = |source: &Loaded| {
            let steering = source.held_out.as_ref().filter(|_| settings.is_steered());
            Ok(Drawn {
                label: source.label.clone(),
                rows: source.rows.len(),
                fingerprint: source.fingerprint.clone(),
                held_out: steering.map(|task| task.fingerprint(())).transpose()?.map(|hash| format!("{hash:016x}")),
            })
        };
        Ok(Self { settings: settings.clone(), drawn: sources.iter().map(drawn).collect::<Result<_>>()? })
    }

    pub fn steps(&self) -> usize {
        self.settings.steps_for(self.drawn.iter().map(|drawn| drawn.rows).sum())
    }
}

impl Manifest {
    pub fn read(path: &Path) -> Result<Self> {
        let (json, place) = (read_json(path)?, path.display());
        let cause = format!("{place} has format {}, and this release reads format {FORMAT}", json["format"]);
        ensure!(json["format"] == FORMAT, problem(cause, "use the release that wrote it, or a newer one"));
        Self::deserialize(json).map_err(|error| problem(format!("{place}: {error}"), "restore the file from a copy"))
    }

    /// How `other` would change the first `stages` stages, a line for each setting.
    /// Models and data are compared by their content, so they may move.
    pub fn differences(&self, other: &Self, stages: usize) -> Vec<String> {
        // Of another model, or of a recipe with fewer stages, that is all there is to say.
        if self.inherited != other.inherited {
            return vec!["--model has other adapters in it than the run began with".into()];
        } else if other.stages.len() < stages {
            return vec![format!("it has begun {stages} stages, and the recipe now has {}", other.stages.len())];
        }
        let (old, new) = (self.identity(stages), other.identity(stages));
        let keys = BTreeSet::from_iter(old.keys().chain(new.keys()));
        let show = |of: &BTreeMap<String, Value>, key| {
            of.get(key).filter(|value| !value.is_null()).map_or("unset".into(), Value::to_string)
        };
        let is_known = |key: &String| !key.ends_with(HELD_OUT) || old.contains_key(key) && new.contains_key(key);
        let changed = keys.into_iter().filter(|&key| is_known(key) && show(&old, key) != show(&new, key));
        changed.map(|key| format!("{key} was {} and is now {}", show(&old, key), show(&new, key))).collect()
    }

    /// A hash of what `differences` compares.
    pub fn fingerprint(&self) -> u64 {
        data::hash(&json!([self.inherited, self.identity(self.stages.len())]).to_string())
    }

    fn identity(&self, stages: usize) -> BTreeMap<String, Value> {
        let brief = |fingerprint: &str| fingerprint.chars().take(12).collect::<String>();
        let mut all = BTreeMap::new();
        let mut add = |prefix: &str, object: Value| {
            // The rows drawn stand for the first two, and the last only decides whether a stage starts.
            let counts = |key: &str| !["data", "samples", "min_cosine"].contains(&key);
            let entries = object.as_object().into_iter().flatten().filter(|(key, _)| counts(key));
            all.extend(entries.map(|(key, value)| (format!("{prefix}{key}"), value.clone())));
        };
        add("the model's ", json!({ "files": self.base.fingerprint.as_deref().map(brief) }));
        add("", json!({ "seed": self.seed, "holdout": self.holdout }));
        add("", json!(self.reading));
        for (stage, n) in self.stages.iter().take(stages).zip(1..) {
            let rows = stage
                .drawn
                .iter()
                .map(|drawn| format!("{} with fingerprint {}", drawn.rows, brief(&drawn.fingerprint)));
            add(&format!("stage {n}'s "), json!(stage.settings));
            add(&format!("stage {n}'s "), json!({ "rows of data": rows.collect::<Vec<_>>() }));
            if let Some(held_out) = stage.drawn.iter().map(|drawn| drawn.held_out.as_ref()).collect::<Option<Vec<_>>>()
            {
                add(&format!("stage {n}'s "), json!({ HELD_OUT: held_out }));
            }
            if stage.settings.goes_by_language() {
                let languages = Vec::from_iter(stage.drawn.iter().map(|drawn| &drawn.label));
                add(&format!("stage {n}'s "), json!({ "list of languages": languages }));
            }
        }
        all
    }
}
