//! A run folder that every rank reads, and that one writes.

use std::path::Path;

use anyhow::Result;

use super::{Run, Writer};
use crate::backend::Team;

pub struct Shared {
    pub run: Run,
    writer: Option<Writer>,
    team: Team,
}

impl Shared {
    /// Only the leading rank calls `open`.
    pub fn open(team: &Team, folder: &Path, open: impl FnOnce() -> Result<Writer>) -> Result<Self> {
        let writer = team.leads().then(open).transpose()?;
        settle(team, folder)?;
        Ok(Self { run: Run::open(folder)?, writer, team: team.clone() })
    }

    /// Only the leading rank calls `write`, and the others do not wait for it.
    pub fn write(&mut self, write: impl FnOnce(&mut Writer) -> Result<()>) -> Result<()> {
        self.writer.as_mut().map_or(Ok(()), write)
    }

    /// Returns once every rank can read all that has been written.
    pub fn settle(&self) -> Result<()> {
        settle(&self.team, &self.run.folder)
    }
}

fn settle(team: &Team, folder: &Path) -> Result<()> {
    team.meet()?;
    // NFS remembers that a file was absent until its folder is opened again.
    drop(folder.read_dir());
    Ok(())
}
