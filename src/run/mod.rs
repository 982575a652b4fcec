//! The run folder, and the models that can be made from it. `docs/runs.md` lists its files.
//!
//! Every file but the log is replaced by renaming, so a run that is killed at any moment can carry on.

mod board;
mod card;
mod checkpoint;
mod export;
mod manifest;
mod shared;
mod writer;

use std::collections::HashSet;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::error::problem;
use crate::model::tensors::{Tensor, Tensors, digest};
use crate::model::{Adapter, PEFT_PREFIX, Pretrained};
pub use checkpoint::{Checkpoint, Position, Steering};
pub use export::{Form, export};
pub use manifest::{Drawn, FORMAT, Manifest, StageRecord};
pub use shared::Shared;
pub use writer::Writer;

const MANIFEST: &str = "run.json";
const TOKENIZER: &str = "tokenizer.json";
const SCORES: &str = "scores.txt";
pub const LOG: &str = "metrics.jsonl";

pub struct Run {
    pub folder: PathBuf,
    pub manifest: Manifest,
}

/// Opens a hub name, a model folder, an adapter folder or a run folder.
pub fn open_model(name: &str, revision: Option<&str>) -> Result<Pretrained> {
    Run::find(name.as_ref())?.map_or_else(|| Pretrained::open(name, revision), |run| run.model())
}

impl Run {
    /// The run in `folder`, if it holds one.
    pub fn find(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(MANIFEST);
        path.is_file().then(|| Ok(Self { folder: folder.to_owned(), manifest: Manifest::read(&path)? })).transpose()
    }

    pub fn open(folder: &Path) -> Result<Self> {
        let cause = format!("{} is not a run: it has no {MANIFEST}", folder.display());
        Self::find(folder)?.ok_or_else(|| problem(cause, "give the folder that was --out in training"))
    }

    /// Stages count from 1 here; stage 0 is what the run inherited.
    fn stage_file(&self, number: usize, ending: &str) -> PathBuf {
        self.folder.join(format!("stage-{number}.{ending}"))
    }

    /// How many stages are finished.
    pub fn finished(&self) -> usize {
        (1..=self.manifest.stages.len()).take_while(|&number| self.stage_file(number, "safetensors").is_file()).count()
    }

    /// Whether it has finished the first `stages` stages of `manifest`, in just the same way.
    pub fn has_finished(&self, manifest: &Manifest, stages: usize) -> bool {
        self.finished() >= stages && self.manifest.differences(manifest, stages).is_empty()
    }

    /// Every stage that the model has been through, those of earlier runs first.
    pub fn history(&self) -> impl Iterator<Item = &StageRecord> {
        self.manifest.earlier.iter().chain(&self.manifest.stages[..self.finished()])
    }

    /// The base with all finished stages.
    pub fn model(&self) -> Result<Pretrained> {
        let (finished, planned, folder) = (self.finished(), self.manifest.stages.len(), self.folder.display());
        ensure!(finished > 0, problem(format!("{folder} has no finished stage"), "rerun its training command"));
        if finished < planned {
            eprintln!("warning: only {finished} of the {planned} stages in {folder} are finished, and used here");
        }
        self.model_after(finished)
    }

    /// The base with the first `stages` stages.
    pub fn model_after(&self, stages: usize) -> Result<Pretrained> {
        let Manifest { base, inherited, reading, .. } = &self.manifest;
        let mut model = Pretrained::open(&base.name, base.revision.as_deref())
            .with_context(|| format!("the base model of {}", self.folder.display()))?;
        (model.base, model.reading) = (base.clone(), reading.clone());
        model.tokenizer = Some(self.folder.join(TOKENIZER)).filter(|own| own.is_file()).unwrap_or(model.tokenizer);
        for number in usize::from(inherited.is_none())..=stages {
            let file = Tensors::open(&self.stage_file(number, "safetensors"))?;
            let Header { rank, alpha, .. } = Header::of(&file)?;
            let adapter = Adapter::read(&file, &model.config, PEFT_PREFIX, rank, alpha)?;
            model.adapter = model.adapter.join(&adapter, &model.config);
        }
        Ok(model)
    }

    /// Those of these lines that the log has whole. A job that is running, or was killed, may have left half of one.
    pub fn log_lines(&self, lines: Range<usize>) -> Result<Vec<u8>> {
        let (path, mut bytes) = (self.folder.join(LOG), Vec::new());
        let mut log = BufReader::new(File::open(&path).with_context(|| path.display().to_string())?);
        (0..lines.start).try_for_each(|_| log.skip_until(b'\n').map(drop))?;
        for _ in lines {
            if log.read_until(b'\n', &mut bytes)? == 0 {
                break;
            }
        }
        bytes.truncate(bytes.iter().rposition(|&byte| byte == b'\n').map_or(0, |end| end + 1));
        Ok(bytes)
    }

    /// `data::hash` of each query that the finished stages trained on.
    pub fn trained_queries(&self) -> Result<HashSet<u64>> {
        let mut hashes = HashSet::new();
        for path in (0..=self.finished()).map(|number| self.stage_file(number, "queries")).filter(|path| path.is_file())
        {
            let bytes = std::fs::read(&path).with_context(|| path.display().to_string())?;
            hashes.extend(bytes.as_chunks().0.iter().map(|&hash| u64::from_le_bytes(hash)));
        }
        Ok(hashes)
    }
}

/// What a run's safetensors files say about themselves, as JSON in their one metadata entry.
#[derive(serde::Serialize, serde::Deserialize)]
struct Header {
    rank: usize,
    alpha: f32,
    /// The SHA-256 of all values, in the order of their tensors' names.
    checksum: String,
    /// Checkpoints only.
    #[serde(flatten)]
    position: Option<Position>,
}

impl Header {
    const KEY: &str = "kern-train";

    fn of(file: &Tensors) -> Result<Self> {
        let header = file.metadata.get(Self::KEY).and_then(|json| serde_json::from_str::<Self>(json).ok());
        let whole = header.filter(|header| header.checksum == digest(file.by_name.values().map(Tensor::bytes)));
        let fix = "restore it from a copy, or delete it and rerun the training command";
        whole.ok_or_else(|| problem(format!("{} is damaged", file.path.display()), fix))
    }
}
