//! Which passages say the same thing: translations, found through their questions' ids, and near-copies.

use std::collections::HashMap;

use super::example::Example;
use super::{hash, seeded_hash};

/// An id with this many hexadecimal digits other than 0 is no row number. SQuAD's have 24 in all, a UUID has 32.
const UNIQUE_DIGITS: usize = 12;
/// Texts are compared by their runs of this many characters, which needs no spaces between words.
const RUN: usize = 5;
/// A near-copy shares this much of the shorter text's runs.
const NEAR: f64 = 0.6;

/// What a question has in common with its translations: its id, if no unrelated file would use the same.
/// A short id such as `17` or `q17` counts only together with the title.
pub(super) fn link(row: &Example) -> Option<u64> {
    let id = row.id.as_deref()?;
    link_of_id(id).or_else(|| Some(seeded_hash(hash(row.title.as_deref()?), id.as_bytes())))
}

/// The link of a question whose id is enough by itself.
pub fn link_of_id(id: &str) -> Option<u64> {
    (id.bytes().filter(|&byte| byte.is_ascii_hexdigit() && byte != b'0').count() >= UNIQUE_DIGITS).then(|| hash(id))
}

/// The passage that each question of one source is about.
#[derive(Default)]
pub(super) struct Links(HashMap<u64, Option<u64>>);

impl Links {
    /// Returns the row's link. An id that turns up with two passages is no question's id, and links nothing.
    pub fn add(&mut self, row: &Example) -> Option<u64> {
        let (link, passage) = (link(row)?, hash(row.positives.first()?));
        self.0.entry(link).or_insert(Some(passage)).take_if(|known| *known != passage);
        Some(link)
    }

    /// Pairs of a link and a passage's hash.
    pub fn iter(&self) -> impl Iterator<Item = (u64, u64)> {
        self.0.iter().filter_map(|(&link, &passage)| Some((link, passage?)))
    }
}

/// A passage's meaning is the lowest hash among it and its translations.
pub(super) struct Meanings {
    /// A union-find forest in which every passage points to a lower one.
    lower: HashMap<u64, u64>,
}

impl Meanings {
    pub fn new<'a>(sources: impl Iterator<Item = &'a Links>) -> Self {
        let (mut meanings, mut first) = (Self { lower: HashMap::new() }, HashMap::new());
        for (link, passage) in sources.flat_map(Links::iter) {
            let (a, b) = (meanings.of(*first.entry(link).or_insert(passage)), meanings.of(passage));
            if a != b {
                meanings.lower.insert(a.max(b), a.min(b));
            }
        }
        meanings
    }

    pub fn of(&self, mut passage: u64) -> u64 {
        while let Some(&lower) = self.lower.get(&passage) {
            passage = lower;
        }
        passage
    }
}

/// The distinct runs of a text's letters and digits, sorted.
pub struct Runs(Vec<u64>);

impl Runs {
    pub fn new(text: &str) -> Self {
        // Unicode's tables would cost more than all the rest, and leave out marks that Indic words are spelt with.
        let is_letter = |c: &char| !c.is_ascii() || c.is_ascii_alphanumeric();
        let letters: Vec<char> = text.chars().filter(is_letter).map(|c| c.to_ascii_lowercase()).collect();
        let pack = |run: &[char]| run.iter().fold(0, |packed: u64, &c| packed.rotate_left(12) ^ u64::from(c));
        let mut runs: Vec<u64> = letters.windows(RUN.min(letters.len()).max(1)).map(pack).collect();
        runs.sort_unstable();
        runs.dedup();
        Self(runs)
    }

    pub fn is_near(&self, other: &Self) -> bool {
        self.shares(other, NEAR)
    }

    /// Whether this `fraction` of the shorter text's runs are in both.
    pub fn shares(&self, other: &Self, fraction: f64) -> bool {
        let shared = self.0.iter().filter(|run| other.0.binary_search(run).is_ok()).count();
        shared as f64 >= fraction * self.0.len().min(other.0.len()) as f64
    }
}
