//! An output file that appears whole or not at all.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tempfile::NamedTempFile;

use crate::error::problem;

/// How the names of unfinished files and folders start.
pub const TEMPORARY: &str = ".kern-train-draft";

pub fn write(path: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    let mut output = Output::create(path)?;
    output.write_all(contents.as_ref())?;
    output.finish()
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
        // A link is followed, not replaced.
        let target = path.canonicalize().or_else(|_| std::path::absolute(path))?;
        // Unlike `tempfile_in`, this leaves the permissions to the umask.
        let file = tempfile::Builder::new()
            .prefix(TEMPORARY)
            .make_in(target.parent().unwrap_or(&target), |name| File::create_new(name))
            .map_err(|error| problem(format!("cannot write {}: {}", path.display(), error.kind()), fix))?;
        Ok(Self { file: BufWriter::new(file), path: target })
    }

    pub fn finish(mut self) -> Result<()> {
        let place = self.path.display().to_string();
        self.flush().and_then(|()| self.file.get_ref().as_file().sync_all()).context(place.clone())?;
        self.file.into_parts().0.persist(&self.path).context(place)?;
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
    use std::fs;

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
