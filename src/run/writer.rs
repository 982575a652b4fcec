//! Writing to a run folder, which one job at a time may do.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use super::board::Board;
use super::{Checkpoint, Header, LOG, MANIFEST, Manifest, Position, Run, SCORES, TOKENIZER};
use crate::error::problem;
use crate::model::tensors;
use crate::model::{Adapter, Config, PEFT_PREFIX, Pretrained};
use crate::output;

pub struct Writer {
    run: Run,
    log: File,
    /// From the first stage that this job begins.
    board: Option<Board>,
    /// Held for as long as the job lives.
    _lock: File,
}

impl Writer {
    /// Starts a run in `folder`, or takes up the one that is there if no stage that it has begun would change.
    /// `parent` is the run that `model` came from, if it did.
    pub fn open(folder: &Path, mut manifest: Manifest, model: &Pretrained, parent: Option<&Run>) -> Result<Self> {
        // Somebody else's `run.json` is refused before anything is written beside it.
        Run::find(folder)?;
        let lock = output::claim(folder, "run", MANIFEST)?;
        let begun = Run::find(folder)?.map_or(Ok(0), |old| take_up(&old, &mut manifest))?;
        let path = folder.join(LOG);
        let log = File::options()
            .read(true)
            .append(true)
            .create(true)
            .open(&path)
            .with_context(|| path.display().to_string())?;
        let writer = Self { run: Run { folder: folder.to_owned(), manifest }, log, board: None, _lock: lock };
        if begun == 0 {
            writer.inherit(model, parent)?;
        }
        output::write(&folder.join(MANIFEST), format!("{:#}\n", serde_json::json!(writer.run.manifest)))?;
        Ok(writer)
    }

    /// Keeps what `model` has beyond its base, so that the run needs nothing else.
    fn inherit(&self, model: &Pretrained, parent: Option<&Run>) -> Result<()> {
        let tokenizer = self.run.folder.join(TOKENIZER);
        remove(&tokenizer)?;
        ["queries", "safetensors"].iter().try_for_each(|ending| remove(&self.run.stage_file(0, ending)))?;
        if model.tokenizer != model.repo.file(TOKENIZER)? {
            output::write(&tokenizer, fs::read(&model.tokenizer)?)?;
        }
        if model.adapter.is_empty() {
            return Ok(());
        }
        let queries = parent.map(Run::trained_queries).transpose()?.unwrap_or_default();
        self.finish_stage(0, &model.config, &model.adapter, queries.into_iter().collect())
    }

    /// The lines of the log that belong to the first `stages` stages.
    fn lines_of(&self, stages: usize) -> usize {
        self.run.manifest.stages[..stages].iter().map(|stage| stage.steps()).sum()
    }

    /// Gets ready for stage `number`, of which `done` steps are saved, by cutting the log back to there.
    pub fn begin_stage(&mut self, number: usize, done: usize) -> Result<()> {
        let kept = self.run.log_lines(0..self.lines_of(number - 1) + done)?;
        self.log.set_len(kept.len() as u64)?;
        if self.board.is_none() {
            self.board = Some(Board::start(&self.run.folder, &kept)?);
        }
        Ok(())
    }

    pub fn log(&mut self, line: &Value) -> Result<()> {
        self.append(format!("{line}\n").as_bytes())
    }

    fn append(&mut self, lines: &[u8]) -> Result<()> {
        self.log.write_all(lines).with_context(|| self.run.folder.join(LOG).display().to_string())?;
        self.board.iter_mut().try_for_each(|board| board.append(lines))
    }

    pub fn save_checkpoint(&self, config: &Config, checkpoint: &Checkpoint) -> Result<()> {
        let Checkpoint { position, state: [values, ..], .. } = checkpoint;
        self.save(self.run.checkpoint_file(), checkpoint.tensors(config), values, Some(*position))
    }

    /// The adapter is written last of the stage's files, since it is what marks the stage as finished.
    pub fn finish_stage(&self, number: usize, config: &Config, adapter: &Adapter, mut queries: Vec<u64>) -> Result<()> {
        queries.sort_unstable();
        queries.dedup();
        output::write(
            &self.run.stage_file(number, "queries"),
            queries.into_iter().flat_map(u64::to_le_bytes).collect::<Vec<_>>(),
        )?;
        remove(&self.run.folder.join(SCORES))?;
        self.save(self.run.stage_file(number, "safetensors"), adapter.tensors(config, PEFT_PREFIX), adapter, None)?;
        remove(&self.run.checkpoint_file())
    }

    /// The log reaches the disk first, so that it never lacks a step that the file holds.
    fn save<'a>(
        &self,
        path: PathBuf,
        all: impl Iterator<Item = tensors::Named<'a>>,
        of: &Adapter,
        position: Option<Position>,
    ) -> Result<()> {
        self.log.sync_all()?;
        let mut all: Vec<_> = all.collect();
        all.sort_by(|a, b| a.0.cmp(&b.0));
        let checksum = tensors::digest(all.iter().map(|(_, _, values)| bytemuck::cast_slice(values)));
        let header = Header { rank: of.rank, alpha: of.alpha, checksum, position };
        tensors::save(&path, all.into_iter(), (Header::KEY, serde_json::to_string(&header)?))
    }

    /// Copies stage `number` from `other`, which has finished the very same stages up to it.
    pub fn adopt(&mut self, number: usize, other: &Run) -> Result<()> {
        [self.run.checkpoint_file(), self.run.folder.join(SCORES)].iter().try_for_each(|stale| remove(stale))?;
        self.begin_stage(number, 0)?;
        self.append(&other.log_lines(self.lines_of(number - 1)..self.lines_of(number))?)?;
        self.log.sync_all()?;
        for ending in ["queries", "safetensors"] {
            output::write(&self.run.stage_file(number, ending), fs::read(other.stage_file(number, ending))?)?;
        }
        Ok(())
    }

    /// Keeps a table of the finished stages' scores, for the model card.
    pub fn save_scores(&self, table: &str) -> Result<()> {
        output::write(&self.run.folder.join(SCORES), table)
    }
}

/// Checks that `new` changes none of the stages that `old` has begun, and returns their number.
fn take_up(old: &Run, new: &mut Manifest) -> Result<usize> {
    let (folder, finished) = (&old.folder, old.finished());
    let (checkpoint, saved) = (old.checkpoint_file(), old.position()?.map_or(0, |position| position.stage));
    let later = (finished + 2..=old.manifest.stages.len()).map(|number| old.stage_file(number, "safetensors"));
    if let Some(later) = later.chain((saved > finished + 1).then(|| checkpoint.clone())).find(|path| path.exists()) {
        let missing = old.stage_file(finished + 1, "safetensors");
        let cause = format!("{} is missing, and {} was trained on it", missing.display(), later.display());
        bail!(problem(cause, "restore the first from a copy, or delete the second too and rerun"));
    }
    // A job that was killed just as it finished a stage leaves that stage's checkpoint behind.
    if saved <= finished {
        remove(&checkpoint)?;
    }

    // Stages after the one asked for have not been read this time.
    for (new, old) in new.stages.iter_mut().zip(&old.manifest.stages).filter(|(new, _)| new.drawn.is_empty()) {
        new.drawn.clone_from(&old.drawn);
    }
    let begun = finished.max(saved);
    let differences = old.manifest.differences(new, begun).join("\n  ");
    let cause = format!("{} holds a run with other settings or data:\n  {differences}", folder.display());
    let moved = old.manifest.base.revision.as_ref().filter(|&known| new.base.revision.as_ref() != Some(known));
    let pin = moved.map_or(String::new(), |known| format!(" (with --set revision={known})"));
    let fix = format!(
        "rerun it as it was{pin}, or choose another --out; to train it further, give it as --model with a new --out"
    );
    ensure!(begun == 0 || differences.is_empty(), problem(cause, fix));
    Ok(begun)
}

fn remove(path: &Path) -> Result<()> {
    if path.exists() { fs::remove_file(path).with_context(|| path.display().to_string()) } else { Ok(()) }
}
