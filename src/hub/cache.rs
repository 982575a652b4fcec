//! One repository's folder in the cache, laid out as `huggingface_hub` does:
//!
//! ```text
//! refs/REVISION            the commit that a branch or tag last had
//! blobs/ETAG               a file's bytes
//! snapshots/COMMIT/PATH    a relative link to its blob
//! .no_exist/COMMIT/PATH    an empty file, for a path that the commit lacks
//! trees/COMMIT.json        the commit's listing
//! ```

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{Kind, is_hash};
use crate::error::problem;

pub struct Cache {
    folder: PathBuf,
    locks: PathBuf,
}

/// A commit's files, by path.
pub type Tree = BTreeMap<String, TreeEntry>;

/// Only the size is used here. Python reads the rest.
#[derive(Serialize, Deserialize)]
pub struct TreeEntry {
    pub size: u64,
    pub blob_id: String,
    pub lfs_sha256: Option<String>,
    pub lfs_size: Option<u64>,
    pub xet_hash: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct TreeFile<T> {
    format_version: u32,
    files: T,
}

// The methods that return nothing save notes which only spare later requests. They ignore failure, so that a
// read-only cache still serves what it holds.
impl Cache {
    pub fn new(root: &Path, kind: Kind, name: &str) -> Cache {
        let folder = format!("{}--{}", kind.plural(), name.replace('/', "--"));
        Cache { folder: root.join(&folder), locks: root.join(".locks").join(folder) }
    }

    pub fn commit(&self, revision: &str) -> Option<String> {
        let commit = fs::read_to_string(self.folder.join("refs").join(revision)).ok()?;
        is_hash(commit.trim(), 40).then(|| commit.trim().to_owned())
    }

    pub fn save_commit(&self, revision: &str, commit: &str) {
        if revision != commit && self.commit(revision).as_deref() != Some(commit) {
            write(&self.folder.join("refs").join(revision), commit.as_bytes()).ok();
        }
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    pub fn is_absent(&self, commit: &str, path: &str) -> bool {
        self.folder.join(".no_exist").join(commit).join(path).is_file()
            || self.tree(commit).is_some_and(|tree| !tree.contains_key(path))
    }

    pub fn save_absence(&self, commit: &str, path: &str) {
        write(&self.folder.join(".no_exist").join(commit).join(path), b"").ok();
    }

    pub fn tree(&self, commit: &str) -> Option<Tree> {
        let file: TreeFile<Tree> = serde_json::from_slice(&fs::read(self.tree_path(commit)).ok()?).ok()?;
        (file.format_version == 1).then_some(file.files)
    }

    pub fn save_tree(&self, commit: &str, files: &Tree) {
        let json = serde_json::to_vec(&TreeFile { format_version: 1, files }).expect("a tree is plain data");
        // Python takes a repository without `snapshots` for a corrupt one.
        fs::create_dir_all(self.folder.join("snapshots")).and_then(|()| write(&self.tree_path(commit), &json)).ok();
    }

    fn tree_path(&self, commit: &str) -> PathBuf {
        self.folder.join("trees").join(format!("{commit}.json"))
    }

    /// Puts `path` into the snapshot. `fetch` writes the blob, unless the cache has it already.
    pub fn add(&self, commit: &str, path: &str, etag: &str, fetch: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        let (blob, link) = (self.folder.join("blobs").join(etag), self.snapshot(commit).join(path));
        let _lock = self.lock(etag, path).map_err(unwritable(&self.locks))?;
        if link.is_file() {
            return Ok(());
        }
        if !blob.is_file() {
            make_parent(&blob).map_err(unwritable(&blob))?;
            fetch(&blob)?;
        }
        make_parent(&link).map_err(unwritable(&link))?;
        // A link may be left whose blob was deleted.
        fs::remove_file(&link).ok();
        let target = format!("{}blobs/{etag}", "../".repeat(path.split('/').count() + 1));
        // Mounted cloud drives have no links. There, as in Python, the snapshot holds the file itself.
        symlink(target, &link).or_else(|_| fs::rename(&blob, &link)).map_err(unwritable(&link))
    }

    /// Keeps other processes, Python's too, from downloading the same blob, until the result is dropped.
    fn lock(&self, etag: &str, path: &str) -> io::Result<File> {
        fs::create_dir_all(&self.locks)?;
        let file = File::create(self.locks.join(format!("{etag}.lock")))?;
        // Some network file systems have no locks. The download's own checks still hold there.
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            eprintln!("waiting for another process to download {path}");
            file.lock()?;
        }
        Ok(file)
    }
}

pub fn unwritable(path: &Path) -> impl Fn(io::Error) -> anyhow::Error {
    move |error| {
        let fix = "make room there, or set HF_HUB_CACHE to a folder that you can write to";
        problem(format!("cannot write {}: {error}", path.display()), fix)
    }
}

fn make_parent(path: &Path) -> io::Result<&Path> {
    let parent = path.parent().expect("the path is inside the cache");
    fs::create_dir_all(parent).map(|()| parent)
}

fn write(path: &Path, bytes: &[u8]) -> io::Result<()> {
    // The umask decides who may read it, as for any other file of a shared cache.
    let mut file =
        tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(make_parent(path)?)?;
    file.write_all(bytes)?;
    file.persist(path)?;
    Ok(())
}
