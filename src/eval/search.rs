//! Exact search over a streamed corpus: every query meets every document, and only its best hits are kept.

use std::collections::BinaryHeap;

use anyhow::{Result, ensure};

use super::metrics::{DEPTH, Hit, Rankings};
use super::scores::{Scores, SetName};
use crate::data::{Corpus, Task};
use crate::error::problem;

/// Documents that are read and scored at a time.
pub(super) const BLOCK: usize = 4096;

pub trait Retriever {
    /// The best `depth` hits of each query, best first. `label` names the work in the progress bar.
    fn search(&mut self, queries: &[&str], corpus: &Corpus, depth: usize, label: &str) -> Result<Vec<Vec<Hit>>>;
}

/// Scores a retriever on a task. `SuiteScores::new(title, scores)` displays several such scores as a table.
pub fn score(retriever: &mut dyn Retriever, task: &Task) -> Result<Scores> {
    Ok(rank_and_score(retriever, task, false)?.1)
}

/// With `exclude_self`, no query retrieves the document that has its own id.
pub fn rank_and_score(retriever: &mut dyn Retriever, task: &Task, exclude_self: bool) -> Result<(Rankings, Scores)> {
    let set = SetName::of(task);
    let queries: Vec<&str> = task.queries.iter().map(|query| &*query.text).collect();
    let hits = retriever.search(&queries, &task.corpus, DEPTH + usize::from(exclude_self), &set.to_string())?;
    let mut rankings: Rankings = task.queries.iter().map(|query| query.id.clone()).zip(hits).collect();
    let scores = Scores::new(set, &mut rankings, &task.judgements, exclude_self);
    Ok((rankings, scores))
}

/// One query's best hits so far. They do not depend on the order in which documents are offered.
#[derive(Clone)]
pub(super) struct Best {
    depth: usize,
    /// The worst hit is on top.
    hits: BinaryHeap<Hit>,
}

impl Best {
    pub fn new(depth: usize) -> Self {
        Self { depth, hits: BinaryHeap::new() }
    }

    pub fn offer(&mut self, id: &str, score: f32) -> Result<()> {
        let fix = "the model's weights or the stored vectors are damaged: download, train or encode them again";
        ensure!(score.is_finite(), problem(format!("the score of document {id:?} is {score}"), fix));
        let hit = || Hit { id: id.to_owned(), score };
        if self.hits.len() < self.depth {
            self.hits.push(hit());
        } else if let Some(mut worst) = self.hits.peek_mut()
            && score >= worst.score
            && hit() < *worst
        {
            *worst = hit();
        }
        Ok(())
    }

    pub fn finish(self) -> Vec<Hit> {
        self.hits.into_sorted_vec()
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;
    use rand_chacha::ChaCha8Rng;

    use super::*;

    #[test]
    fn p25_the_order_of_the_corpus_never_decides_a_tie() {
        let mut rng = ChaCha8Rng::seed_from_u64(0);
        for _ in 0..100 {
            let (count, depth) = (rng.random_range(0..60), rng.random_range(1..20));
            let mut all: Vec<(i8, String)> = (0..count).map(|n| (rng.random_range(-2..3), n.to_string())).collect();
            all.shuffle(&mut rng);
            let mut best = Best::new(depth);
            all.iter().for_each(|(score, id)| best.offer(id, f32::from(*score)).unwrap());
            all.sort();
            let expected = all.into_iter().rev().take(depth).map(|(score, id)| Hit { id, score: score.into() });
            assert_eq!(best.finish(), expected.collect::<Vec<_>>());
        }
    }

    #[test]
    fn p17_a_score_that_is_not_finite_reaches_no_ranking() {
        let mut best = Best::new(1);
        best.offer("good", 0.5).unwrap();
        for score in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
            assert!(best.offer("bad", score).unwrap_err().to_string().contains("\"bad\""));
        }
        assert_eq!(best.finish(), [Hit { id: "good".into(), score: 0.5 }]);
    }
}
