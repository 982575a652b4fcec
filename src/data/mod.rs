//! Files in; triplets, retrieval tasks and texts out.
//!
//! `files` finds a source's files and `read` streams their records, with `columns` saying which column is what.
//! `example` and `beir` give the records a meaning, and `load`, `task` and `texts` build on those.

mod beir;
mod columns;
mod example;
mod files;
mod holdout;
mod indic;
mod load;
pub mod npy;
mod read;
mod related;
mod sample;
mod tally;
mod task;
mod texts;

use std::str::FromStr;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::error::problem;
pub use beir::judgements;
pub use columns::Columns;
pub use files::{Purpose, download_size};
pub use indic::{INDIC_SQUAD, LANGUAGES};
pub use load::{Detail, Loaded, Options, Passage, Triplet, load, load_beside};
pub use read::{has_known_format, lines};
pub use related::{Runs, link_of_id};
use tally::Tally;
pub use task::{Corpus, Item, Task, task};
pub use texts::{passages, texts};

/// Where rows come from, as written in a recipe.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Source {
    /// A file, a folder, a hub data set with an optional path inside it, or `builtin:NAME`.
    pub path: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub language: Option<String>,
    /// How many rows to draw; all of them if absent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub samples: Option<usize>,
    #[serde(default, skip_serializing_if = "Columns::is_empty")]
    pub columns: Columns,
}

impl Source {
    /// The last part of the path, without its extensions.
    pub fn name(&self) -> &str {
        let last = self.path.trim_end_matches(['/', '\\']).rsplit(['/', '\\', ':']).next().unwrap_or_default();
        read::split_name(last).0
    }

    /// The language, else the name.
    pub fn label(&self) -> &str {
        self.language.as_deref().unwrap_or(self.name())
    }
}

impl FromStr for Source {
    type Err = anyhow::Error;

    /// Parses `[LANG=]PATH`. A path that itself looks like that is written with a leading `./`.
    fn from_str(text: &str) -> Result<Self> {
        let is_label = |label: &str| !label.is_empty() && !label.contains(['/', '\\', '.', ':']);
        let (language, path) = match text.split_once('=') {
            Some((language, path)) if is_label(language) => (Some(language.to_owned()), path),
            _ => (None, text),
        };
        ensure!(!path.is_empty(), problem("the path is empty", "write PATH or LANG=PATH, as in hi=train.csv"));
        Ok(Self { path: path.to_owned(), language, ..Self::default() })
    }
}

/// A text's identity, the same on every machine and in every release.
pub fn hash(text: &str) -> u64 {
    seeded_hash(0, text.as_bytes())
}

/// The identity of a list of texts.
pub fn hash_all(texts: &[&str]) -> u64 {
    texts.iter().fold(0, |earlier, text| seeded_hash(earlier, text.as_bytes()))
}

fn seeded_hash(seed: u64, bytes: &[u8]) -> u64 {
    twox_hash::XxHash64::oneshot(seed, bytes)
}
