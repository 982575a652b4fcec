//! Retrieval tasks: queries, a corpus to search and the judgements to score by.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use anyhow::{Result, ensure};
use serde::Serialize;
use serde_json::json;

use super::example::{self, Example, Examples};
use super::files::{self, Purpose, Set};
use super::read::DataFile;
use super::sample::Draw;
use super::{Columns, Source, Tally, Triplet, beir, hash};
use crate::error::problem;

/// Every model is scored on the same draw of questions.
const QUESTION_SEED: u64 = 0;

/// Grades by query id, then by document id.
pub(super) type Judgements = BTreeMap<String, BTreeMap<String, i32>>;

#[derive(Clone, Debug, PartialEq)]
pub struct Item {
    pub id: String,
    /// Can be empty in a BEIR set.
    pub text: Arc<str>,
}

#[derive(Clone, Debug)]
pub struct Task {
    pub name: String,
    pub language: Option<String>,
    pub queries: Vec<Item>,
    pub corpus: Corpus,
    pub judgements: Judgements,
}

impl Task {
    /// A hash of `title`, and of its judgements, queries and documents.
    pub fn fingerprint(&self, title: impl Serialize) -> Result<u64> {
        let mut key = hash(&json!([title, self.judgements]).to_string());
        let mut add = |items: &[Item]| {
            items.iter().for_each(|item| key = hash(&format!("{key} {:?} {}", item.id, item.text)));
            Ok(())
        };
        add(&self.queries)?;
        self.corpus.blocks(1024, add)?;
        Ok(key)
    }
}

/// Passages with distinct ids. A `Vec<Item>` converts into one.
#[derive(Clone, Debug)]
pub struct Corpus(Store);

#[derive(Clone, Debug)]
enum Store {
    Memory(Vec<Item>),
    Files { files: Vec<DataFile>, columns: Columns, len: usize },
}

impl From<Vec<Item>> for Corpus {
    fn from(items: Vec<Item>) -> Self {
        Self(Store::Memory(items))
    }
}

impl Corpus {
    /// The rows' distinct positives and negatives.
    pub fn of_rows(rows: &[Triplet]) -> Self {
        Self::of_passages(passages_of(rows))
    }

    /// Every passage that training could read from `source`. Those of its `rows` are not held twice.
    pub fn of_source(source: &Source, rows: &[Triplet]) -> Result<Self> {
        let examples = match files::fetch(&source.path, Purpose::Training)? {
            Set::Beir { corpus: files, .. } => {
                let mut len = 0;
                beir::each_document(&files, &source.columns, |_| {
                    len += 1;
                    Ok(())
                })?;
                return Ok(Self(Store::Files { files, columns: source.columns.clone(), len }));
            }
            set => Examples::new(set, &source.columns)?,
        };
        let mut passages = passages_of(rows);
        for shard in 0..examples.shards.len() {
            examples.read(shard, None, |_, row| {
                for text in row.positives.into_iter().chain(row.negatives) {
                    passages.entry(hash(&text)).or_insert(text);
                }
            })?;
        }
        Ok(Self::of_passages(passages))
    }

    fn of_passages(by_hash: BTreeMap<u64, Arc<str>>) -> Self {
        Self(Store::Memory(by_hash.into_iter().map(|(hash, text)| Item { id: passage_id(hash), text }).collect()))
    }

    pub fn len(&self) -> usize {
        match &self.0 {
            Store::Memory(items) => items.len(),
            Store::Files { len, .. } => *len,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Calls `each` with up to `size` passages at a time, in order. Of a corpus on disk, only those are in memory.
    pub fn blocks(&self, size: usize, mut each: impl FnMut(&[Item]) -> Result<()>) -> Result<()> {
        let (files, columns) = match &self.0 {
            Store::Memory(items) => return items.chunks(size).try_for_each(each),
            Store::Files { files, columns, .. } => (files, columns),
        };
        let mut block = Vec::new();
        beir::each_document(files, columns, |item| {
            block.push(item);
            if block.len() == size { each(&std::mem::take(&mut block)) } else { Ok(()) }
        })?;
        if block.is_empty() { Ok(()) } else { each(&block) }
    }
}

fn passage_id(hash: u64) -> String {
    format!("p{hash:016x}")
}

fn passages_of(rows: &[Triplet]) -> BTreeMap<u64, Arc<str>> {
    rows.iter().flat_map(Triplet::passages).map(|passage| (hash(&passage.text), passage.text.clone())).collect()
}

/// Reads a BEIR set, or a question-answer or triplet file as retrieval over its own distinct passages.
///
/// `samples` draws that many queries and keeps the whole corpus. What cannot be used is reported on stderr.
pub fn task(source: &Source) -> Result<Task> {
    ensure!(source.samples != Some(0), problem("samples is 0", "ask for at least 1, or leave it out"));
    let mut task = match files::fetch(&source.path, Purpose::Scoring)? {
        Set::Beir { corpus, queries, judgements } => beir_task(source, corpus, &queries, &judgements)?,
        rows => passage_task(source, &Examples::new(rows, &source.columns)?)?,
    };
    let mut draw = Draw::new(QUESTION_SEED, source.samples);
    task.queries.drain(..).for_each(|query| draw.offer("", query));
    task.queries = draw.finish(&source.path);
    let drawn: HashSet<&String> = task.queries.iter().map(|query| &query.id).collect();
    task.judgements.retain(|id, _| drawn.contains(id));
    Ok(task)
}

/// Reads the corpus through once, so that a bad line is found before any text is encoded.
fn beir_task(source: &Source, files: Vec<DataFile>, queries: &[DataFile], judgements: &[DataFile]) -> Result<Task> {
    let (queries, judgements) = beir::judged(queries, judgements)?;
    let mut missing: HashSet<&str> = judgements.values().flat_map(BTreeMap::keys).map(String::as_str).collect();
    let (judged, mut len) = (missing.len(), 0);
    beir::each_document(&files, &source.columns, |item| {
        missing.remove(item.id.as_str());
        len += 1;
        Ok(())
    })?;
    if let Some(first) = missing.iter().min() {
        let cause =
            format!("{}: it lacks {} of {judged} judged documents, such as {first:?}", files[0].name, missing.len());
        ensure!(missing.len() < judged, problem(cause, "use the same ids in the corpus and the judgements"));
        eprintln!("warning: {cause}; they count as not found");
    }
    let corpus = Corpus(Store::Files { files, columns: source.columns.clone(), len });
    Ok(Task { name: source.name().to_owned(), language: source.language.clone(), queries, corpus, judgements })
}

fn passage_task(source: &Source, examples: &Examples) -> Result<Task> {
    let (mut questions, mut dropped, mut skipped) = (Questions::default(), Tally::default(), Tally::default());
    for shard in 0..examples.shards.len() {
        examples.read(shard, None, |place, row| {
            match &row.flaw {
                Some(flaw) => dropped.add(flaw, place),
                None => row.skipped.iter().for_each(|flaw| skipped.add(flaw, place)),
            }
            questions.add(row);
        })?;
    }
    ensure!(!questions.rows.is_empty(), example::none_usable(&source.path, &dropped));
    dropped.warn("rows dropped");
    skipped.warn("passages skipped");
    Ok(questions.into_task(source))
}

/// Turns rows into a task. Ids come from the texts or the file, never from the order of rows.
#[derive(Default)]
pub(super) struct Questions {
    /// Each query's own id if it has one, its text and the hashes of its positives.
    rows: Vec<(Option<String>, Arc<str>, Vec<u64>)>,
    passages: BTreeMap<u64, Arc<str>>,
}

impl Questions {
    /// A flawed row still adds its passages to the corpus.
    pub fn add(&mut self, row: Example) {
        self.passages.extend(row.positives.iter().chain(&row.negatives).map(|text| (hash(text), text.clone())));
        if row.flaw.is_none() {
            self.rows.push((row.id, row.query, row.positives.iter().map(|text| hash(text)).collect()));
        }
    }

    pub fn into_task(self, source: &Source) -> Task {
        // A file's own id serves if it names just one question and can stand in a TREC run.
        let mut owners: HashMap<&str, Option<&str>> = HashMap::new();
        for (id, query, _) in &self.rows {
            if let Some(id) = id.as_deref().filter(|id| !id.contains(char::is_whitespace)) {
                owners.entry(id).or_insert(Some(query)).take_if(|owner| *owner != &**query);
            }
        }
        let (mut queries, mut judgements) = (BTreeMap::new(), Judgements::new());
        for (id, query, positives) in &self.rows {
            let own = id.clone().filter(|id| owners.get(id.as_str()).is_some_and(Option::is_some));
            let id = own.unwrap_or_else(|| format!("q{:016x}", hash(query)));
            judgements.entry(id.clone()).or_default().extend(positives.iter().map(|&hash| (passage_id(hash), 1)));
            queries.insert(id, query.clone());
        }
        let queries = queries.into_iter().map(|(id, text)| Item { id, text }).collect();
        let (name, language) = (source.name().to_owned(), source.language.clone());
        Task { name, language, queries, corpus: Corpus::of_passages(self.passages), judgements }
    }
}
