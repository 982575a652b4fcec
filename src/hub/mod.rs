//! A name in, local files out: a folder, or a Hugging Face repository pinned to one commit.
//!
//! The cache and its variables are `huggingface_hub`'s, so Python and this program share their downloads.

mod cache;
mod client;
mod download;
mod remote;
mod settings;

use std::fmt::{self, Display};
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

use anyhow::{Context, Result};
use walkdir::WalkDir;

use crate::error::problem;
pub use client::Client;
use remote::Remote;
pub use settings::Settings;

/// The client that the environment describes.
pub static CLIENT: LazyLock<Arc<Client>> =
    LazyLock::new(|| Arc::new(Client::new(Settings::from_variables(|name| std::env::var(name).ok()))));

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Model,
    Dataset,
}

impl Kind {
    /// As in URLs and cache folders.
    fn plural(self) -> &'static str {
        match self {
            Kind::Model => "models",
            Kind::Dataset => "datasets",
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    /// From the repository's root, with `/` between folders.
    pub path: String,
    pub size: u64,
}

pub struct Repo {
    name: String,
    /// `None` when `name` is a folder.
    remote: Option<Remote>,
}

impl Repo {
    /// Opens the folder `name` if there is one, or else that hub repository at `revision` (by default `main`).
    pub fn open(kind: Kind, name: &str, revision: Option<&str>) -> Result<Repo> {
        Self::open_with(&CLIENT, kind, name, revision)
    }

    /// As [`Repo::open`], with settings that do not come from the environment.
    pub fn open_with(client: &Arc<Client>, kind: Kind, name: &str, revision: Option<&str>) -> Result<Repo> {
        let remote = if Path::new(name).is_dir() {
            None
        } else if Path::new(name).exists() {
            return Err(problem(format!("{name} is a file, not a folder"), "give the folder that holds it"));
        } else if is_hub_name(name) {
            Some(Remote::open(client.clone(), kind, name, revision.unwrap_or("main")).context(name.to_owned())?)
        } else {
            return Err(problem(format!("{name}: no such folder"), "check the path, or give a hub name as OWNER/NAME"));
        };
        Ok(Repo { name: name.to_owned(), remote })
    }

    /// The local path of a file, which is downloaded first if need be.
    pub fn file(&self, path: &str) -> Result<PathBuf> {
        if let Some(remote) = &self.remote {
            return remote.file(path).with_context(|| format!("{}/{path}", self.name));
        }
        let file = Path::new(&self.name).join(path);
        if !file.try_exists().with_context(|| file.display().to_string())? {
            let cause = format!("{}: no such file", file.display());
            return Err(missing(cause, "check that this is the right folder, and that it was copied whole"));
        }
        Ok(file)
    }

    /// As [`Repo::file`], for a file that the repository need not have.
    pub fn optional(&self, path: &str) -> Result<Option<PathBuf>> {
        match &self.remote {
            Some(remote) => remote.optional(path).with_context(|| format!("{}/{path}", self.name)),
            None => self.file(path).map(Some).or_else(|error| if is_missing(&error) { Ok(None) } else { Err(error) }),
        }
    }

    /// Every file, sorted by path, without downloading any. Hidden files and folders are left out.
    pub fn list(&self) -> Result<Vec<Entry>> {
        let entries = self.remote.as_ref().map_or_else(|| list_folder(Path::new(&self.name)), Remote::list);
        let mut entries = entries.with_context(|| self.name.clone())?;
        entries.retain(|entry| !entry.path.split('/').any(|part| part.starts_with('.')));
        entries.sort_by(|a, b| a.path.cmp(&b.path));
        Ok(entries)
    }

    /// The bytes of those of `paths` that are still to be downloaded.
    pub fn download_size(&self, paths: &[String]) -> Result<u64> {
        let Some(remote) = &self.remote else { return Ok(0) };
        let mut absent = paths.iter().filter(|path| !remote.is_cached(path)).peekable();
        let entries = if absent.peek().is_some() { self.list()? } else { Vec::new() };
        let size = |path: &String| {
            let entry = entries.binary_search_by(|entry| entry.path.cmp(path)).map(|at| entries[at].size);
            entry.map_err(|_| no_file().context(format!("{}/{path}", self.name)))
        };
        absent.map(size).sum()
    }

    /// The commit that every file comes from; `None` for a folder.
    pub fn commit(&self) -> Option<&str> {
        self.remote.as_ref().map(Remote::commit)
    }
}

/// Whether the repository, revision or file does not exist, as opposed to being out of reach.
pub fn is_missing(error: &anyhow::Error) -> bool {
    error.is::<Missing>()
}

#[derive(Debug)]
struct Missing(anyhow::Error);

impl Display for Missing {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

pub(crate) fn missing(cause: impl Display, fix: impl Display) -> anyhow::Error {
    anyhow::Error::msg(Missing(problem(cause, fix)))
}

fn no_file() -> anyhow::Error {
    missing("the hub has no such file", "check the repository's name and files")
}

/// `NAME` or `OWNER/NAME`, in the characters that the hub allows.
fn is_hub_name(name: &str) -> bool {
    name.split('/').count() <= 2 && name.split('/').all(is_plain_name)
}

/// Whether `text` can stand as it is in a URL and as one file name.
fn is_plain_name(text: &str) -> bool {
    !text.is_empty() && !text.starts_with('.') && text.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_.".contains(&b))
}

fn is_hash(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|b| matches!(b, b'0'..=b'9' | b'a'..=b'f'))
}

fn list_folder(root: &Path) -> Result<Vec<Entry>> {
    // Links are followed because a snapshot in the cache is made of them. `.git` can be vast, so it is not entered.
    let walk = WalkDir::new(root).min_depth(1).follow_links(true).into_iter();
    let mut entries = Vec::new();
    for entry in walk.filter_entry(|entry| !entry.file_name().as_encoded_bytes().starts_with(b".")) {
        let entry = entry?;
        if entry.file_type().is_file() {
            let path = entry.path().strip_prefix(root)?.to_string_lossy().into_owned();
            entries.push(Entry { path, size: entry.metadata()?.len() });
        }
    }
    Ok(entries)
}
