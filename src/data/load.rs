//! A stage's sources as triplets.
//!
//! A source is read several times over, so that only its sample is ever in memory: to choose the held-out rows, to
//! draw the sample, to gather what other rows say about the drawn ones, and last for the drawn rows' negatives.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use anyhow::{Result, ensure};
use rayon::prelude::*;
use sha2::{Digest, Sha256};

use super::example::{self, Example, Examples};
use super::files::{self, Purpose};
use super::holdout::Holdout;
use super::related::{Links, Meanings, Runs, link};
use super::sample::Draw;
use super::task::Questions;
use super::{Source, Tally, Task, hash, seeded_hash};
use crate::error::problem;
use crate::text::hex;

/// The search for a hard negative gives up after this many unfit paragraphs.
const SPARE_PARAGRAPHS: usize = 64;

#[derive(Clone, Debug, PartialEq)]
pub struct Passage {
    pub text: Arc<str>,
    /// Equal for copies and translations of a passage, across all sources loaded together.
    pub meaning: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Triplet {
    pub query: Arc<str>,
    pub positive: Passage,
    pub negatives: Vec<Passage>,
    /// The meanings of every known positive of this query, `positive` included, ascending. Never its negatives.
    pub answers: Arc<[u64]>,
}

impl Triplet {
    pub fn passages(&self) -> impl Iterator<Item = &Passage> {
        [&self.positive].into_iter().chain(&self.negatives)
    }
}

/// What the check-up and `mine` need to know of a row, and training does not.
#[derive(Clone, Debug)]
pub struct Detail {
    /// The bytes of the positive up to where it first holds a whole answer.
    pub answer_end: Option<usize>,
    /// Equal for a question and its translations.
    pub link: Option<u64>,
    pub id: Option<String>,
    pub title: Option<String>,
}

impl Detail {
    fn of(row: &Example) -> Self {
        Self { answer_end: row.answer_end, link: link(row), id: row.id.clone(), title: row.title.clone() }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub seed: u64,
    /// The most hard negatives that a row gets.
    pub negatives: usize,
    /// The fraction of each source's articles, or else passages, that is kept back.
    pub holdout: f64,
}

/// One source. Its rows number `usable + held + dropped.total()`.
#[derive(Clone, Debug, Default)]
pub struct Loaded {
    pub label: String,
    /// In the order of the files.
    pub rows: Vec<Triplet>,
    /// For each of `rows`.
    pub details: Vec<Detail>,
    pub held_out: Option<Task>,
    /// The SHA-256 of `rows`.
    pub fingerprint: String,
    /// The rows that `rows` were drawn from.
    pub usable: usize,
    /// The rows that make up `held_out`, and their articles, or passages where there are no titles.
    pub held: usize,
    pub held_articles: usize,
    pub dropped: Tally,
    /// Passages that were left out of the lists of drawn rows.
    pub skipped: Tally,
}

/// Reads one stage's sources together. What cannot be used is counted, and reported on stderr.
pub fn load(sources: &[Source], options: &Options) -> Result<Vec<Loaded>> {
    load_beside(sources, &[], options)
}

/// Like `load`, and also keeps out what `others`, the sources of the other stages, hold back.
pub fn load_beside(sources: &[Source], others: &[Source], options: &Options) -> Result<Vec<Loaded>> {
    let cause = format!("the holdout is {}", options.holdout);
    ensure!((0.0..1.0).contains(&options.holdout), problem(cause, "give a fraction from 0 to below 1, such as 0.1"));
    let open = |source| {
        let &Source { ref path, ref columns, samples, .. } = source;
        ensure!(samples != Some(0), problem(format!("{path}: samples is 0"), "ask for at least 1, or leave it out"));
        Examples::new(files::fetch(path, Purpose::Training)?, columns)
    };
    let mut all: Vec<&Source> = sources.iter().collect();
    for other in others.iter().filter(|_| options.holdout > 0.0) {
        if !all.iter().any(|known| (&known.path, &known.columns) == (&other.path, &other.columns)) {
            all.push(other);
        }
    }
    let examples = all.into_iter().map(open).collect::<Result<Vec<_>>>()?;
    let holdouts = each(examples.len(), |at| Holdout::choose(&examples[at], options.holdout, options.seed))?;
    let barred = Holdout::barred(&holdouts);
    let samples = each(sources.len(), |at| draw(&sources[at], &examples[at], &holdouts[at], &barred, options.seed))?;
    let contexts = each(sources.len(), |at| Context::gather(&examples[at], &samples[at].0))?;

    let meanings = Meanings::new(contexts.iter().map(|context| &context.links));
    let stage = Stage { options, answers: answers(&contexts, &meanings), meanings, barred };
    let finish = |(((rows, mut loaded), examples), context): (((Vec<Drawn>, Loaded), _), _)| {
        loaded.details.extend(rows.iter().map(|drawn| Detail::of(&drawn.row)));
        let shards: Vec<&[Drawn]> = rows.chunk_by(|a, b| a.shard == b.shard).collect();
        for (triplets, skipped) in each(shards.len(), |at| stage.triplets(shards[at], examples, context))? {
            loaded.rows.extend(triplets);
            skipped.0.iter().for_each(|case| loaded.skipped.add_many(&case.reason, case.count, &case.first));
        }
        loaded.dropped.warn("rows dropped");
        loaded.skipped.warn("passages skipped");
        Ok(Loaded { fingerprint: fingerprint(&loaded.rows), ..loaded })
    };
    samples.into_iter().zip(&examples).zip(&contexts).map(finish).collect()
}

/// Runs jobs in parallel. If several fail, the error is the first one's, whichever ends first.
fn each<T: Send>(jobs: usize, job: impl Fn(usize) -> Result<T> + Send + Sync) -> Result<Vec<T>> {
    (0..jobs).into_par_iter().map(job).collect::<Vec<_>>().into_iter().collect()
}

struct Drawn {
    shard: usize,
    index: u64,
    row: Example,
}

/// The drawn rows, and the source's account with everything but its triplets.
fn draw(
    source: &Source,
    examples: &Examples,
    holdout: &Holdout,
    barred: &HashSet<u64>,
    seed: u64,
) -> Result<(Vec<Drawn>, Loaded)> {
    let mut loaded =
        Loaded { label: source.label().to_owned(), held_articles: holdout.groups.len(), ..Loaded::default() };
    let (mut draw, mut held, mut previous) = (Draw::new(seed, source.samples), Questions::default(), Arc::default());
    examples.skim(|shard, place, mut row| {
        if let Some(flaw) = &row.flaw {
            loaded.dropped.add(flaw, place);
        } else if holdout.holds(&row) {
            loaded.held += 1;
            held.add(Example { negatives: Vec::new(), ..row });
        } else if barred.contains(&hash(&row.positives[0])) {
            loaded.dropped.add("the passage or a translation of it is held out with another row", place);
        } else {
            // The questions on one paragraph come in a run, and share one copy of it.
            if row.positives[0] != previous {
                previous = row.positives[0].clone();
            }
            row.positives = vec![previous.clone()];
            draw.offer(&row.query.clone(), Drawn { shard, index: place.index, row });
        }
    })?;
    loaded.usable = draw.offered;
    ensure!(loaded.usable + loaded.held > 0, example::none_usable(&source.path, &loaded.dropped));
    let fix = "lower --holdout; if all rows have one title, hold out by passage with --columns title=";
    ensure!(loaded.usable > 0, problem(format!("{}: the holdout leaves no rows to train on", source.path), fix));
    loaded.held_out = (loaded.held > 0).then(|| held.into_task(source));
    Ok((draw.finish(&source.path), loaded))
}

/// What all of a source's rows say about its drawn ones.
#[derive(Default)]
struct Context {
    /// The hashes of each drawn query's positives, by the query's hash.
    positives: HashMap<u64, Vec<u64>>,
    /// The distinct paragraphs of each drawn article, by title.
    articles: HashMap<String, Vec<Arc<str>>>,
    links: Links,
}

impl Context {
    fn gather(examples: &Examples, drawn: &[Drawn]) -> Result<Self> {
        let (mut context, mut passages, mut listed) = (Self::default(), HashSet::new(), HashSet::new());
        for Drawn { row, .. } in drawn {
            context.positives.insert(hash(&row.query), Vec::new());
            context.articles.extend(row.title.clone().map(|title| (title, Vec::new())));
            passages.insert(hash(&row.positives[0]));
        }
        examples.skim(|_, _, row| {
            let Some(text) = row.positives.first() else { return };
            if let Some(known) = context.positives.get_mut(&hash(&row.query)).filter(|_| row.flaw.is_none()) {
                known.extend(row.positives.iter().map(|text| hash(text)));
            }
            let passage = hash(text);
            let article = row.title.as_ref().and_then(|title| Some((hash(title), context.articles.get_mut(title)?)));
            if article.is_some() || passages.contains(&passage) {
                context.links.add(&row);
            }
            if let Some((title, paragraphs)) = article
                && listed.insert((title, passage))
            {
                paragraphs.push(text.clone());
            }
        })?;
        Ok(context)
    }
}

/// The meanings of each drawn query's positives in all sources, by the query's hash.
fn answers(contexts: &[Context], meanings: &Meanings) -> HashMap<u64, Arc<[u64]>> {
    let of = |query: u64| {
        let positives = contexts.iter().filter_map(|context| context.positives.get(&query)).flatten();
        let mut answers: Vec<u64> = positives.map(|&passage| meanings.of(passage)).collect();
        answers.sort_unstable();
        answers.dedup();
        (query, answers.into())
    };
    contexts.iter().flat_map(|context| context.positives.keys().copied()).map(of).collect()
}

/// What holds across all sources.
struct Stage<'a> {
    options: &'a Options,
    meanings: Meanings,
    answers: HashMap<u64, Arc<[u64]>>,
    barred: HashSet<u64>,
}

impl Stage<'_> {
    /// The triplets of one shard's drawn rows, and the passages skipped in them.
    fn triplets(&self, drawn: &[Drawn], examples: &Examples, context: &Context) -> Result<(Vec<Triplet>, Tally)> {
        let (mut listed, mut skipped) = (Vec::new(), Tally::default());
        if drawn.iter().any(|Drawn { row, .. }| row.lists_negatives || !row.skipped.is_empty()) {
            let indices: Vec<u64> = drawn.iter().map(|drawn| drawn.index).collect();
            examples.read(drawn[0].shard, Some(&indices), |place, row| {
                row.skipped.iter().for_each(|flaw| skipped.add(flaw, place));
                listed.push(self.negatives(&drawn[listed.len()].row, row.negatives.iter()));
            })?;
        }
        listed.resize(drawn.len(), Vec::new());
        let triplet = |(Drawn { row, .. }, listed): (&Drawn, Vec<Passage>)| Triplet {
            query: row.query.clone(),
            positive: self.passage(&row.positives[0]),
            negatives: if listed.is_empty() { self.other_paragraphs(row, context) } else { listed },
            answers: self.answers[&hash(&row.query)].clone(),
        };
        Ok((drawn.par_iter().zip(listed).map(triplet).collect(), skipped))
    }

    /// Hard negatives from the row's own article, starting at a seeded paragraph.
    fn other_paragraphs(&self, row: &Example, context: &Context) -> Vec<Passage> {
        let article = row.title.as_ref().and_then(|title| context.articles.get(title));
        let Some(paragraphs) = article.filter(|paragraphs| paragraphs.len() > 1) else { return Vec::new() };
        let start = (seeded_hash(self.options.seed, row.query.as_bytes()) % paragraphs.len() as u64) as usize;
        let tried = paragraphs[start..].iter().chain(&paragraphs[..start]);
        let tried = tried.take(self.options.negatives.saturating_add(SPARE_PARAGRAPHS));
        let positive = Runs::new(&row.positives[0]);
        self.negatives(row, tried.filter(|text| !positive.is_near(&Runs::new(text))))
    }

    /// The first candidates that do not answer the query, are not held out and do not repeat each other.
    fn negatives<'t>(&self, row: &Example, candidates: impl Iterator<Item = &'t Arc<str>>) -> Vec<Passage> {
        let (answers, mut seen) = (&self.answers[&hash(&row.query)], HashSet::new());
        let free = candidates.filter(|text| !self.barred.contains(&hash(text))).map(|text| self.passage(text));
        let fit =
            free.filter(|passage| answers.binary_search(&passage.meaning).is_err() && seen.insert(passage.meaning));
        fit.take(self.options.negatives).collect()
    }

    fn passage(&self, text: &Arc<str>) -> Passage {
        Passage { text: text.clone(), meaning: self.meanings.of(hash(text)) }
    }
}

fn fingerprint(rows: &[Triplet]) -> String {
    let mut digest = Sha256::new();
    for row in rows {
        let counts = [hash(&row.query), row.negatives.len() as u64, row.answers.len() as u64];
        let numbers =
            counts.into_iter().chain(row.passages().flat_map(|passage| [hash(&passage.text), passage.meaning]));
        numbers.chain(row.answers.iter().copied()).for_each(|number| digest.update(number.to_le_bytes()));
    }
    hex(&digest.finalize())
}
