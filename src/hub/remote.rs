//! A hub repository at one commit: the cache first, then the hub.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::{Error, Result};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use ureq::http::Method;

use super::cache::{Cache, Tree, TreeEntry};
use super::client::{Client, RETRIES, Response, Transient, header, next_page, no_repository, transient};
use super::download::Download;
use super::{Entry, Kind, is_hash, is_missing, is_plain_name, missing, no_file};
use crate::error::problem;

const IN_SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');
const IN_PATH: &AsciiSet = &IN_SEGMENT.remove(b'/');
const GO_ONLINE: &str = "run once with HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE unset";

pub struct Remote {
    client: Arc<Client>,
    cache: Cache,
    kind: Kind,
    name: String,
    revision: String,
    commit: String,
    /// Whether the hub named this commit just now, so that a bare 404 is about the file and not the commit.
    confirmed: bool,
}

/// An entry of the hub's listing.
#[derive(Deserialize)]
struct Listed {
    r#type: String,
    path: String,
    #[serde(default)]
    size: u64,
    #[serde(default)]
    oid: String,
    lfs: Option<LargeFile>,
    #[serde(rename = "xetHash")]
    xet_hash: Option<String>,
}

#[derive(Deserialize)]
struct LargeFile {
    oid: String,
}

impl Remote {
    pub fn open(client: Arc<Client>, kind: Kind, name: &str, revision: &str) -> Result<Remote> {
        check_relative(revision)?;
        let cache = Cache::new(&client.settings.cache, kind, name);
        let (name, revision) = (name.to_owned(), revision.to_owned());
        let mut remote = Remote { client, cache, kind, name, commit: revision.clone(), revision, confirmed: false };
        if !is_hash(&remote.revision, 40) {
            (remote.commit, remote.confirmed) = remote.pin()?;
        }
        Ok(remote)
    }

    pub fn commit(&self) -> &str {
        &self.commit
    }

    pub fn file(&self, path: &str) -> Result<PathBuf> {
        self.fetch(path)?.ok_or_else(no_file)
    }

    pub fn is_cached(&self, path: &str) -> bool {
        self.cache.snapshot(&self.commit).join(path).is_file()
    }

    pub fn optional(&self, path: &str) -> Result<Option<PathBuf>> {
        match self.fetch(path) {
            // Other tools fill the cache without noting what a repository lacks, and their caches must work offline.
            Err(error) if self.client.settings.offline && !is_missing(&error) => {
                eprintln!("warning: {}/{path} is not cached; going on offline as if it did not exist", self.name);
                Ok(None)
            }
            result => result,
        }
    }

    pub fn list(&self) -> Result<Vec<Entry>> {
        let tree = match self.cache.tree(&self.commit) {
            Some(tree) => tree,
            // A snapshot can be partial, so its files do not stand in for the listing.
            None if self.client.settings.offline => {
                let snapshot = self.cache.snapshot(&self.commit);
                let fix = format!("{GO_ONLINE}, or give the folder {} if it has every file", snapshot.display());
                return Err(problem("offline mode is on, and its list of files is not cached", fix));
            }
            None => {
                let tree = self.tree(&self.commit, RETRIES)?;
                self.cache.save_tree(&self.commit, &tree);
                tree
            }
        };
        Ok(tree.into_iter().map(|(path, entry)| Entry { path, size: entry.size }).collect())
    }

    /// The revision's commit, and whether it comes from the hub or else the cache.
    fn pin(&self) -> Result<(String, bool)> {
        let Client { settings, down, .. } = &*self.client;
        let Some(cached) = self.cache.commit(&self.revision) else {
            if settings.offline {
                return Err(problem("no such folder, offline mode is on, and it is not cached", GO_ONLINE));
            }
            return Ok((self.latest_commit(RETRIES)?, true));
        };
        if !settings.offline && !down.load(Ordering::Relaxed) {
            match self.latest_commit(0) {
                Ok(commit) => return Ok((commit, true)),
                Err(error) => {
                    down.fetch_or(error.is::<Transient>(), Ordering::Relaxed);
                    let cause = error.to_string();
                    eprintln!("warning: {}: {}; using the cache", self.name, cause.lines().next().unwrap_or_default());
                }
            }
        }
        Ok((cached, false))
    }

    /// Asks for a file, not the API, whose rate limit is far lower and which does not report gating.
    fn latest_commit(&self, retries: u32) -> Result<String> {
        let ask = |path: &str| -> Result<Option<String>> {
            let response = self.head(&self.file_url(&self.revision, path), retries)?;
            Ok(header(&response, "x-repo-commit").filter(|commit| is_hash(commit, 40)).map(str::to_owned))
        };
        // The hub names the commit even if the file is absent. Mirrors need one that exists.
        if let Some(commit) = ask(if self.kind == Kind::Model { "config.json" } else { "README.md" })? {
            return Ok(commit);
        }
        let tree = self.tree(&self.revision, retries)?;
        ask(tree.keys().next().ok_or_else(no_repository)?)?.ok_or_else(|| not_a_hub("commit"))
    }

    /// `None` if the commit lacks `path`.
    fn fetch(&self, path: &str) -> Result<Option<PathBuf>> {
        check_relative(path)?;
        let file = self.cache.snapshot(&self.commit).join(path);
        if !file.is_file() {
            if self.cache.is_absent(&self.commit, path) {
                return Ok(None);
            }
            if self.client.settings.offline {
                return Err(problem("offline mode is on, and it is not cached", GO_ONLINE));
            }
            let url = self.file_url(&self.commit, path);
            let response = self.head(&url, RETRIES)?;
            if response.status() == 404 {
                if self.confirmed || header(&response, "x-error-code") == Some("EntryNotFound") {
                    self.cache.save_absence(&self.commit, path);
                }
                return Ok(None);
            }
            let either = |linked, plain| header(&response, linked).or(header(&response, plain));
            let etag = either("x-linked-etag", "etag").map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
            let etag = etag.filter(|etag| is_plain_name(etag)).ok_or_else(|| not_a_hub("etag"))?;
            let size = either("x-linked-size", "content-length").and_then(|size| size.parse().ok());
            let size = size.ok_or_else(|| not_a_hub("size"))?;
            let download = Download { client: &self.client, url: &url, label: path, size, etag };
            self.cache.add(&self.commit, path, etag, |blob| download.save(blob))?;
        }
        // Only now, so that a mere look at a newer commit leaves the older one usable offline.
        self.cache.save_commit(&self.revision, &self.commit);
        Ok(Some(file))
    }

    fn tree(&self, revision: &str, retries: u32) -> Result<Tree> {
        let Remote { client, kind, name, .. } = self;
        let (endpoint, revision) = (&client.settings.endpoint, utf8_percent_encode(revision, IN_SEGMENT));
        let mut next = Some(format!("{endpoint}/api/{}/{name}/tree/{revision}?recursive=true", kind.plural()));
        let (mut tree, mut seen) = (Tree::new(), HashSet::new());
        while let Some(url) = next {
            let page;
            (page, next) = client.retry(retries, || {
                let mut response = client.send(&Method::GET, &url, 0)?;
                if response.status() == 404 {
                    return Err(no_repository());
                }
                let page = response.body_mut().read_to_vec();
                Ok((
                    page.map_err(|error| transient(format!("the listing broke off: {error}")))?,
                    next_page(&response, &url)?,
                ))
            })?;
            let page = serde_json::from_slice::<Vec<Listed>>(&page).ok().filter(|_| seen.insert(url));
            for file in page.ok_or_else(|| not_a_hub("listing"))?.into_iter().filter(|entry| entry.r#type == "file") {
                let Listed { path, size, oid: blob_id, lfs, xet_hash, .. } = file;
                let (lfs_sha256, lfs_size) = lfs.map(|lfs| (lfs.oid, size)).unzip();
                tree.insert(path, TreeEntry { size, blob_id, lfs_sha256, lfs_size, xet_hash });
            }
        }
        Ok(tree)
    }

    fn head(&self, url: &str, retries: u32) -> Result<Response> {
        self.client.retry(retries, || self.client.send(&Method::HEAD, url, 0))
    }

    fn file_url(&self, revision: &str, path: &str) -> String {
        let prefix = if self.kind == Kind::Dataset { "datasets/" } else { "" };
        let (revision, path) = (utf8_percent_encode(revision, IN_SEGMENT), utf8_percent_encode(path, IN_PATH));
        format!("{}/{prefix}{}/resolve/{revision}/{path}", self.client.settings.endpoint, self.name)
    }
}

/// Paths come from listings and from models' own files, and must not lead out of the cache.
fn check_relative(path: &str) -> Result<()> {
    if path.split('/').any(|part| matches!(part, "" | "." | "..")) {
        return Err(missing(format!("{path:?} is not a name inside a repository"), "remove any `..` or stray `/`"));
    }
    Ok(())
}

fn not_a_hub(what: &str) -> Error {
    problem(format!("the server's answer has no valid {what}"), "check HF_ENDPOINT, and any proxy or sign-in page")
}
