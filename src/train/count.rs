//! Counts of work that is still to do, some of which are known only roughly.

use std::fmt;
use std::iter::Sum;
use std::ops::Add;

use anyhow::Result;
use indicatif::HumanCount;

use super::batch::Batch;
use super::sampler::Sampler;
use crate::data::{Loaded, Task};
use crate::model::{Role, Tokenizer};
use crate::recipe::Stage;

/// The queries, and the documents, of a set that are tokenized.
const SAMPLE: usize = 64;
/// A stage's tokens are estimated from its first batches, up to about this many rows.
const ROWS: usize = 1024;

/// For stage `number` of a run with this seed.
pub fn tokens_per_row(
    tokenizer: &Tokenizer,
    stage: &Stage,
    sources: &[Loaded],
    seed: u64,
    number: usize,
) -> Result<f64> {
    let steps = stage.steps_for(sources.iter().map(|source| source.rows.len()).sum());
    let (mut sampler, mut rows, mut tokens) = (Sampler::new(stage, sources, seed, number), 0, 0);
    for batch in (0..steps.min(ROWS.div_ceil(stage.batch))).map(|_| sampler.draw()) {
        (rows, tokens) = (rows + batch.len(), tokens + Batch::drawn(tokenizer, sources, &batch)?.tokens());
    }
    Ok(tokens as f64 / rows as f64)
}

/// From best to worst.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Known {
    #[default]
    Exactly,
    About,
    AtMost,
    Not,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Count(pub usize, pub Known);

impl Count {
    pub const UNKNOWN: Self = Self(0, Known::Not);

    pub fn at_most(limit: Option<usize>) -> Self {
        limit.map_or(Self::UNKNOWN, |limit| Self(limit, Known::AtMost))
    }
}

impl Add for Count {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0), self.1.max(other.1))
    }
}

impl Sum for Count {
    fn sum<I: Iterator<Item = Self>>(counts: I) -> Self {
        counts.fold(Self::default(), Add::add)
    }
}

impl fmt::Display for Count {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let number = HumanCount(self.0 as u64);
        match self.1 {
            Known::Exactly => write!(f, "{number}"),
            Known::About => write!(f, "~{number}"),
            Known::AtMost => write!(f, "≤{number}"),
            Known::Not => write!(f, "?"),
        }
    }
}

/// What a dry run keeps of an evaluation set.
#[derive(PartialEq)]
pub enum Texts {
    /// For queries and for documents: how many there are, and an evenly spread sample.
    Read([(usize, Vec<String>); 2]),
    /// The most texts that it has, if that is known.
    Unread(Option<usize>),
}

impl Texts {
    pub fn of(task: &Task) -> Result<Self> {
        let stride = |count: usize| count.div_ceil(SAMPLE).max(1);
        let queries = task.queries.iter().step_by(stride(task.queries.len())).map(|query| query.text.to_string());
        let mut documents = Vec::new();
        task.corpus.blocks(stride(task.corpus.len()), |block| {
            documents.push(block[0].text.to_string());
            Ok(())
        })?;
        Ok(Self::Read([(task.queries.len(), queries.collect()), (task.corpus.len(), documents)]))
    }

    pub fn tokens(&self, tokenizer: &Tokenizer, max_tokens: usize) -> Result<Count> {
        let estimate = |((count, sample), role): (&(usize, Vec<String>), Role)| {
            let tokens = tokenizer.encode_all(&sample.iter().map(String::as_str).collect::<Vec<_>>(), role)?;
            Ok(Count(tokens.concat().len() * count / sample.len().max(1), Known::About))
        };
        match self {
            Self::Read(parts) => parts.iter().zip([Role::Query, Role::Document]).map(estimate).sum(),
            Self::Unread(most) => Ok(Count::at_most(most.map(|texts| texts * max_tokens))),
        }
    }
}
