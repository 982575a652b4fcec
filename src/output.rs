//! Outputs: a file that appears whole or not at all, and a folder that one job at a time may write in.

use std::fs::{self, File, TryLockError};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use anyhow::{Context, Result, bail, ensure};
use tempfile::NamedTempFile;

use crate::error::problem;

/// How the names of unfinished files and folders start.
pub const TEMPORARY: &str = ".kern-train-draft";

/// How the names of this process's unfinished files start.
static DRAFT: LazyLock<String> = LazyLock::new(|| format!("{TEMPORARY}{:08x}", rand::random::<u32>()));

pub fn write(path: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    let mut output = Output::create(path)?;
    output.write_all(contents.as_ref())?;
    output.finish()
}

/// The endings of the files that matter in a folder of data, a model or a run.
const READ: [&str; 10] = ["json", "jsonl", "csv", "tsv", "xlsx", "parquet", "gz", "zip", "safetensors", "queries"];

/// Refuses outputs that would replace an input, a file within one, or each other.
pub fn check_apart<'a>(outputs: impl IntoIterator<Item = &'a PathBuf>, inputs: &[&Path]) -> Result<()> {
    let mut taken: Vec<PathBuf> = inputs.iter().filter_map(|input| input.canonicalize().ok()).collect();
    for output in outputs {
        let target = resolve(output)?;
        // A folder that is read may well hold earlier results too, but those have other endings.
        let is_read = target.exists() && target.extension().is_some_and(|ending| READ.iter().any(|it| ending == *it));
        let clashes = |other: &PathBuf| target == *other || is_read && target.starts_with(other);
        let cause = format!("{} is also a source or another output", output.display());
        ensure!(!taken.iter().any(clashes), problem(cause, "write to another file"));
        taken.push(target);
    }
    Ok(())
}

/// Where writing to `path` ends up. A link is followed, not replaced.
pub fn resolve(path: &Path) -> io::Result<PathBuf> {
    path.canonicalize().or_else(|_| std::path::absolute(path))
}

/// Makes `folder`, or takes up one that already holds a `kind` of job, as its `index` file shows. The folder is locked
/// while the returned file is open; that file also marks it as ours from the first moment.
pub fn claim(folder: &Path, kind: &str, index: &str) -> Result<File> {
    let lock = mark(folder, kind, index)?;
    // Some network file systems have no locks at all, which must not stop a job.
    if let Err(TryLockError::WouldBlock) = lock.try_lock() {
        let cause = format!("another job is working in {}", folder.display());
        bail!(problem(cause, "wait for it, or choose another --out"));
    }
    clear_drafts(folder)?;
    Ok(lock)
}

/// Like `claim`, but locks nothing.
pub fn mark(folder: &Path, kind: &str, index: &str) -> Result<File> {
    let (place, lock) = (folder.display(), folder.join(format!(".kern-train-{kind}.lock")));
    let unwritable = |error| problem(format!("cannot write in {place}: {error}"), "choose another --out");
    fs::create_dir_all(folder).map_err(unwritable)?;
    // In this order, since another job may mark it meanwhile.
    let is_ours = folder.read_dir()?.next().is_none() || lock.exists() || folder.join(index).exists();
    let cause = format!("{place} has files in it, and is not a {kind}");
    ensure!(is_ours, problem(cause, "give --out a new or empty folder"));
    File::create(lock).map_err(unwritable)
}

/// Removes the unfinished files that a killed job left. No other job may be writing in `folder`.
pub fn clear_drafts(folder: &Path) -> Result<()> {
    remove_files(folder, TEMPORARY)
}

/// Removes this process's unfinished files, for when it must end without dropping them.
pub fn clear_own_drafts(folder: &Path) -> Result<()> {
    remove_files(folder, &DRAFT)
}

fn remove_files(folder: &Path, prefix: &str) -> Result<()> {
    for entry in folder.read_dir()?.flatten() {
        if entry.file_name().to_string_lossy().starts_with(prefix) && entry.path().is_file() {
            fs::remove_file(entry.path()).with_context(|| entry.path().display().to_string())?;
        }
    }
    Ok(())
}

/// Written under a temporary name, which `finish` renames. Dropped before that, it leaves nothing behind.
pub struct Output {
    file: BufWriter<NamedTempFile>,
    path: PathBuf,
}

impl Output {
    /// Call it before the slow work, so that a bad path is found first.
    pub fn create(path: &Path) -> Result<Self> {
        let fix = "name a file in a folder that exists and that you can write to";
        ensure!(path.is_file() || !path.exists(), problem(format!("{} is not a plain file", path.display()), fix));
        let target = resolve(path)?;
        // Unlike `tempfile_in`, this leaves the permissions to the umask.
        let file = tempfile::Builder::new()
            .prefix(&*DRAFT)
            .make_in(target.parent().unwrap_or(&target), |name| File::create_new(name))
            .map_err(|error| problem(format!("cannot write {}: {}", path.display(), error.kind()), fix))?;
        Ok(Self { file: BufWriter::new(file), path: target })
    }

    pub fn finish(mut self) -> Result<()> {
        let place = self.path.display().to_string();
        self.flush().and_then(|()| self.file.get_ref().as_file().sync_all()).context(place.clone())?;
        self.file.into_parts().0.persist(&self.path).map_err(|failure| failure.error).context(place)?;
        // The new name is safe only once its folder is on the disk, which not every system can be asked for.
        let _ = File::open(self.path.parent().unwrap_or(&self.path)).and_then(|folder| folder.sync_all());
        Ok(())
    }
}

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let named =
            |error: io::Error| io::Error::new(error.kind(), format!("{}: {}", self.path.display(), error.kind()));
        self.file.write(bytes).map_err(named)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_old_file_stays_until_the_new_one_is_finished() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("out");
        fs::write(&path, "old").unwrap();
        for (finished, expected) in [(false, "old"), (true, "new")] {
            let mut output = Output::create(&path).unwrap();
            write!(output, "new").unwrap();
            if finished {
                output.finish().unwrap()
            } else {
                drop(output)
            }
            assert_eq!(fs::read_to_string(&path).unwrap(), expected);
            assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
        }
        assert!(Output::create(folder.path()).is_err() && Output::create(&folder.path().join("a/b")).is_err());
    }
}
