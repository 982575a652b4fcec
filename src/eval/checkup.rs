//! A check-up of training rows: how a model's tokenizer and length limit treat them, and what they repeat or leak.

use std::collections::{BTreeMap, HashSet};

use anyhow::Result;
use rayon::prelude::*;
use serde::Serialize;

use super::scores::SetName;
use super::search::BLOCK;
use super::suites::Sets;
use crate::data::{Loaded, hash, link_of_id};
use crate::model::{Role, Tokenizer};

/// Findings start at these shares of the rows, and at this many tokens for a word.
const MANY_ANSWERS_CUT: f64 = 0.1;
const MANY_PASSAGES_CUT: f64 = 0.5;
const MANY_DUPLICATES: f64 = 0.05;
const MANY_TOKENS_PER_WORD: f64 = 5.0;

/// Of one source.
#[derive(Debug, Serialize)]
pub struct Checkup {
    #[serde(skip)]
    rows: usize,
    /// Rows with the query and the positive of an earlier one.
    pub duplicates: usize,
    /// Rows that share anything with any evaluation set.
    pub overlapping: usize,
    /// For each evaluation set that it shares anything with.
    pub overlaps: Vec<Overlap>,
    #[serde(flatten)]
    pub fit: Option<Fit>,
}

/// Counts of training rows.
#[derive(Debug, Serialize)]
pub struct Overlap {
    pub set: String,
    /// With a question of the set: by its text, or by an id that no unrelated file would use.
    pub questions: usize,
    /// With a positive that answers a question of the set.
    pub passages: usize,
}

/// How the positives fit a model.
#[derive(Debug, Serialize)]
pub struct Fit {
    pub max_tokens: usize,
    /// The rows that were measured, which may be a sample.
    pub measured: usize,
    /// Over distinct passages, uncut. Words are what white space parts.
    pub tokens_per_word: f64,
    /// The share of the rows whose positive is longer than the limit.
    pub passages_cut: f64,
    /// The rows whose positive holds their answer, and the share of those in which no whole answer is left.
    pub with_answer: usize,
    pub answers_cut: Option<f64>,
}

/// Something that is likely to harm a run or flatter its scores.
pub struct Finding {
    pub topic: Topic,
    /// Of two on one topic, the larger is worse.
    pub size: f64,
    pub text: String,
}

#[derive(PartialEq)]
pub enum Topic {
    Cut,
    Words,
    Duplicates,
    /// With the set of this name.
    Overlap(String),
}

/// The evaluation sets that rows are compared with.
#[derive(Clone, Default)]
pub struct Tested {
    sets: Vec<(SetName, Hashes)>,
    /// Of all of them. Most rows share nothing, and so need not meet each of a suite's many sets.
    all: Hashes,
}

/// Of questions and their ids, and of the passages that answer them.
#[derive(Clone, Default)]
struct Hashes {
    questions: HashSet<u64>,
    passages: HashSet<u64>,
}

impl Hashes {
    /// Whether it has a row's question, by text or by link, and whether it has its positive.
    fn has(&self, &[query, link, positive]: &[u64; 3]) -> [bool; 2] {
        [self.questions.contains(&query) || self.questions.contains(&link), self.passages.contains(&positive)]
    }
}

impl Tested {
    pub fn add(&mut self, sets: &Sets) -> Result<()> {
        for task in &sets.tasks {
            let grades = task.judgements.values().flatten();
            let relevant: HashSet<&String> = grades.filter(|(_, grade)| **grade > 0).map(|(id, _)| id).collect();
            let questions = task.queries.iter().flat_map(|query| [Some(hash(&query.text)), link_of_id(&query.id)]);
            let (questions, mut passages) = (HashSet::from_iter(questions.flatten()), HashSet::new());
            task.corpus.blocks(BLOCK, |items| {
                passages.extend(items.iter().filter(|item| relevant.contains(&item.id)).map(|item| hash(&item.text)));
                Ok(())
            })?;
            self.all.questions.extend(&questions);
            self.all.passages.extend(&passages);
            self.sets.push((SetName::of(task), Hashes { questions, passages }));
        }
        Ok(())
    }

    pub fn names(&self) -> impl Iterator<Item = &SetName> {
        self.sets.iter().map(|(name, _)| name)
    }
}

impl Checkup {
    /// `measure` is a tokenizer, and the most distinct passages to give it. All else is counted on every row.
    pub fn of(source: &Loaded, tested: &Tested, measure: Option<(&Tokenizer, usize)>) -> Result<Self> {
        let hashes: Vec<[u64; 2]> =
            source.rows.par_iter().map(|row| [hash(&row.query), hash(&row.positive.text)]).collect();
        let rows = hashes.iter().zip(&source.details);
        let rows = rows.map(|(&[query, positive], row)| [query, row.link.unwrap_or(query), positive]);
        let shared = Vec::from_iter(rows.filter(|row| tested.all.has(row).contains(&true)));
        let overlaps = tested.sets.iter().map(|(name, set)| {
            let [questions, passages] = [0, 1].map(|part| shared.iter().filter(|row| set.has(row)[part]).count());
            Overlap { set: name.to_string(), questions, passages }
        });
        Ok(Self {
            rows: hashes.len(),
            duplicates: hashes.len() - hashes.iter().collect::<HashSet<_>>().len(),
            overlapping: shared.len(),
            overlaps: overlaps.filter(|overlap| overlap.questions + overlap.passages > 0).collect(),
            fit: measure.map(|(tokenizer, most)| Fit::of(source, &hashes, tokenizer, most)).transpose()?,
        })
    }

    pub fn findings(&self) -> Vec<Finding> {
        let (mut findings, rows) = (self.fit.as_ref().map_or(Vec::new(), |fit| fit.findings(self.rows)), self.rows);
        let share = |count: usize| count as f64 / rows as f64;
        if share(self.duplicates) >= MANY_DUPLICATES {
            let text = format!("{} of the {rows} rows repeat an earlier one", self.duplicates);
            findings.push(Finding { topic: Topic::Duplicates, size: share(self.duplicates), text });
        }
        findings.extend(self.overlaps.iter().map(|Overlap { set, questions, passages }| Finding {
            topic: Topic::Overlap(set.clone()),
            size: (questions + passages) as f64,
            text: format!(
                "of the {rows} rows, {questions} share their question with {set}, and {passages} their passage"
            ),
        }));
        findings
    }
}

impl Fit {
    fn findings(&self, rows: usize) -> Vec<Finding> {
        let Self { max_tokens, measured, tokens_per_word, passages_cut, with_answer, answers_cut } = *self;
        let sample = if measured < rows { format!(", judging by {measured} rows") } else { String::new() };
        let cut = |what: &str, size: f64, which: &str| {
            let share = format!("{:.0}% of the rows{which}{sample}", 100.0 * size);
            let text = format!("the limit of {max_tokens} tokens {what} in {share}; see --max-tokens");
            Finding { topic: Topic::Cut, size, text }
        };
        let mut findings = Vec::new();
        if let Some(share) = answers_cut.filter(|&share| share >= MANY_ANSWERS_CUT) {
            findings.push(cut(
                "cuts off the answer",
                share,
                if with_answer < measured { " that hold one" } else { "" },
            ));
        }
        // A few rows with answers do not speak for the rest.
        if 2 * with_answer < measured && passages_cut >= MANY_PASSAGES_CUT {
            findings.push(cut("cuts the passage", passages_cut, ""));
        }
        if tokens_per_word >= MANY_TOKENS_PER_WORD {
            let text = format!("a word takes {tokens_per_word:.1} tokens{sample}");
            findings.push(Finding { topic: Topic::Words, size: tokens_per_word, text });
        }
        findings
    }

    /// Measures the passages with the lowest hashes, which are a uniform sample, and all their rows.
    fn of(source: &Loaded, hashes: &[[u64; 2]], tokenizer: &Tokenizer, most: usize) -> Result<Self> {
        let mut rows_of = BTreeMap::<u64, Vec<usize>>::new();
        for (row, &[_, positive]) in hashes.iter().enumerate() {
            rows_of.entry(positive).or_default().push(row);
            if rows_of.len() > most {
                rows_of.pop_last();
            }
        }
        let measure = |(_, rows): (_, Vec<usize>)| {
            let text = &source.rows[rows[0]].positive.text;
            Ok((tokenizer.extent(text, Role::Document)?, text.split_whitespace().count(), rows))
        };
        let [mut tokens, mut words, mut measured, mut cut, mut with_answer, mut answers_cut] = [0; 6];
        for (extent, length, rows) in rows_of.into_par_iter().map(measure).collect::<Result<Vec<_>>>()? {
            (tokens, words, measured) = (tokens + extent.tokens, words + length, measured + rows.len());
            cut += extent.cut_at.map_or(0, |_| rows.len());
            for end in rows.iter().filter_map(|&row| source.details[row].answer_end) {
                with_answer += 1;
                answers_cut += usize::from(extent.cut_at.is_some_and(|at| at < end));
            }
        }
        let ratio = |part: usize, whole: usize| part as f64 / whole as f64;
        Ok(Self {
            max_tokens: tokenizer.max_tokens(),
            measured,
            tokens_per_word: ratio(tokens, words),
            passages_cut: ratio(cut, measured),
            with_answer,
            answers_cut: (with_answer > 0).then(|| ratio(answers_cut, with_answer)),
        })
    }
}
