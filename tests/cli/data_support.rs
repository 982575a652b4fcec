//! Scratch data files, and short ways to read them.

use std::fs;
use std::path::Path;

use anyhow::Result;
use kern_train::data::{self, Item, Loaded, Options, Source, Task};
use serde_json::Value;
use tempfile::TempDir;

pub const OPTIONS: Options = Options { seed: 1, negatives: 9, holdout: 0.0 };

pub struct Folder(pub TempDir);

impl Folder {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) -> Source {
        let path = self.0.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, bytes).unwrap();
        source(path)
    }

    /// Writes JSON Lines.
    pub fn rows(&self, name: &str, rows: impl IntoIterator<Item = Value>) -> Source {
        self.write(name, rows.into_iter().map(|row| format!("{row}\n")).collect::<String>())
    }

    pub fn source(&self) -> Source {
        source(self.0.path())
    }
}

pub fn source(path: impl AsRef<Path>) -> Source {
    Source { path: path.as_ref().to_str().unwrap().to_owned(), ..Source::default() }
}

pub fn fixture(name: &str) -> Source {
    source(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/data").join(name))
}

pub fn drawing(samples: usize, source: &Source) -> Source {
    Source { samples: Some(samples), ..source.clone() }
}

pub fn load_with(source: &Source, options: Options) -> Result<Loaded> {
    Ok(data::load(std::slice::from_ref(source), &options)?.remove(0))
}

pub fn load(source: &Source) -> Loaded {
    load_with(source, OPTIONS).unwrap()
}

/// Each row as `query|positive|negative|...`.
pub fn lines(loaded: &Loaded) -> Vec<String> {
    let line = |row: &data::Triplet| {
        let negatives = row.negatives.iter().map(|passage| &*passage.text);
        [&*row.query, &*row.positive.text].into_iter().chain(negatives).collect::<Vec<_>>().join("|")
    };
    loaded.rows.iter().map(line).collect()
}

pub fn corpus(task: &Task) -> Vec<Item> {
    let mut items = Vec::new();
    let read = task.corpus.blocks(1000, |block| {
        items.extend_from_slice(block);
        Ok(())
    });
    read.map(|()| items).unwrap()
}

/// Asserts an error that holds each of `parts` and a fix.
#[track_caller]
pub fn refused<T>(result: Result<T>, parts: &[&str]) {
    let message = format!("{:#}", result.err().expect("it is refused"));
    assert!(parts.iter().chain(&["\n  fix: "]).all(|part| message.contains(part)), "{parts:?} not in: {message}");
}
