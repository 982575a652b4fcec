//! Several processes in one study's folder. They agree through file locks alone, which a killed process gives up.
//!
//! The first to arrive checks the folder and posts its settings, and those that join it must have the same. So while
//! any of them is present, each can trust the results that the others post.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::folder::{Folder, read};
use crate::error::problem;
use crate::output;

pub(super) struct Crew {
    board: PathBuf,
    /// Shared by every process that is present.
    _presence: File,
}

/// Holds a lock until it is dropped.
pub(super) struct Turn {
    _lock: File,
}

impl Turn {
    /// Nothing, if it is taken. A file system that has no locks must not stop a lone job, so there it is always free.
    fn take(path: &Path) -> Result<Option<Self>> {
        let file = open(path)?;
        Ok((!matches!(file.try_lock(), Err(TryLockError::WouldBlock))).then_some(Self { _lock: file }))
    }

    fn wait(path: &Path) -> Result<Self> {
        let file = open(path)?;
        let _ = file.lock();
        Ok(Self { _lock: file })
    }
}

/// NFS wants a file open for reading to share its lock, and for writing to have it alone.
fn open(path: &Path) -> Result<File> {
    File::options().read(true).append(true).create(true).open(path).with_context(|| path.display().to_string())
}

impl Crew {
    /// `settings` is a hash of all that decides the results. `check` runs if no other process is present.
    pub fn join(folder: &Folder, settings: u64, check: impl FnOnce() -> Result<()>) -> Result<Self> {
        let (board, place) = (folder.path.join(".kern-train-jobs"), folder.path.display());
        fs::create_dir_all(&board).with_context(|| board.display().to_string())?;
        let _desk = Turn::wait(&board.join(".desk"))?;
        let (presence, posted) = (board.join(".presence"), board.join(".settings"));
        if Turn::take(&presence)?.is_some() {
            output::clear_drafts(&folder.path)?;
            for path in board.read_dir()?.flatten().map(|entry| entry.path()) {
                if path.extension().is_some_and(|ending| ending == "json") {
                    fs::remove_file(&path).with_context(|| path.display().to_string())?;
                }
            }
            check()?;
            output::write(&posted, settings.to_string())?;
        }
        let cause = format!("another job is working in {place}, with other settings or data");
        let fix = "give every job the same experiment and flags; or wait for it, or choose another --out";
        ensure!(read::<u64>(&posted)? == settings, problem(cause, fix));
        let presence = open(&presence)?;
        if let Err(error) = presence.lock_shared() {
            eprintln!("warning: {place} has no file locks ({error}), so only one job at a time may work in it");
        }
        Ok(Self { board, _presence: presence })
    }

    /// The sole right to write the report.
    pub fn desk(&self) -> Result<Turn> {
        Turn::wait(&self.board.join(".desk"))
    }

    /// The sole right to work on `name`. If another process has it: nothing, unless we `wait` for that one.
    pub fn turn(&self, name: &str, wait: bool) -> Result<Option<Turn>> {
        let path = self.board.join(format!("{name}.lock"));
        match Turn::take(&path)? {
            None if wait => {
                eprintln!("waiting for the job that has {name}, to take over if it stops");
                Turn::wait(&path).map(Some)
            }
            turn => Ok(turn),
        }
    }

    fn result_path(&self, name: &str) -> PathBuf {
        self.board.join(format!("{name}.json"))
    }

    pub fn is_done(&self, name: &str) -> bool {
        self.result_path(name).exists()
    }

    pub fn post(&self, name: &str, result: &impl Serialize) -> Result<()> {
        output::write(&self.result_path(name), serde_json::to_vec(result)?)
    }

    pub fn result<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        self.is_done(name).then(|| read(&self.result_path(name))).transpose()
    }
}
