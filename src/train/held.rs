//! What a language is validated on: a fixed draw of its held-out passages and of the questions on them.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use anyhow::Result;
use rayon::prelude::*;
use serde::Serialize;

use crate::data::{self, Task};
use crate::model::{Role, Tokenizer, Tokens};

/// Questions are short, so a passage's second and third sharpen the figures at little cost.
const QUESTIONS_PER_PASSAGE: usize = 4;

/// Means over a language's questions.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Score {
    pub loss: f32,
    #[serde(rename = "p@1")]
    pub p1: f32,
}

pub struct Held {
    /// The questions, then the passages. Passages with the same tokens are one.
    pub texts: Vec<Tokens>,
    /// For each question, the passages that answer it. The first is its target.
    answers: Vec<Vec<usize>>,
}

impl Held {
    /// Draws up to `most` passages. Translations have the same ids, so every language gets the same ones if it can.
    pub fn draw(tokenizer: &Tokenizer, tasks: &[&Task], most: usize) -> Result<Self> {
        let mut corpus = HashMap::<String, Arc<str>>::new();
        let (mut questions, mut relevant) = (Vec::new(), HashMap::<&str, BTreeSet<&String>>::new());
        for task in tasks {
            task.corpus.blocks(usize::MAX, |items| {
                corpus.extend(items.iter().map(|item| (item.id.clone(), item.text.clone())));
                Ok(())
            })?;
            for query in &task.queries {
                relevant.entry(&query.text).or_default().extend(task.judgements[&query.id].keys());
                questions.extend(task.judgements[&query.id].keys().next().map(|passage| (query, passage)));
            }
        }
        questions.sort_by_cached_key(|(query, _)| data::hash(&query.id));
        let mut asked = BTreeMap::<&String, usize>::new();
        questions.retain(|&(_, passage)| {
            let has_room = asked.len() < most || asked.contains_key(passage);
            has_room && *asked.entry(passage).and_modify(|count| *count += 1).or_insert(1) <= QUESTIONS_PER_PASSAGE
        });

        let queries: Vec<&str> = questions.iter().map(|(query, _)| &*query.text).collect();
        let encoded = tokenizer.encode_all(&Vec::from_iter(asked.keys().map(|&id| &*corpus[id])), Role::Document)?;
        let passages = Vec::from_iter(BTreeSet::from_iter(encoded.iter().cloned()));
        let index = |tokens| passages.partition_point(|other| other < tokens);
        let places: HashMap<&String, usize> = asked.into_keys().zip(encoded.iter().map(index)).collect();
        let answers = questions.iter().map(|(query, target)| {
            [target].into_iter().chain(&relevant[&*query.text]).filter_map(|id| places.get(id).copied()).collect()
        });
        Ok(Self {
            answers: answers.collect(),
            texts: [tokenizer.encode_all(&queries, Role::Query)?, passages].concat(),
        })
    }

    pub fn passages(&self) -> usize {
        self.texts.len() - self.answers.len()
    }

    /// Scores `vectors`, a unit row for each of `texts`. The loss is the training loss with every other passage as a
    /// negative. Each weighs as if there were `rivals` passages, so that a language with fewer has no easier task.
    pub fn score(&self, vectors: &[f32], temperature: f64, rivals: usize) -> Score {
        let width = vectors.len() / self.texts.len();
        let (queries, passages) = vectors.split_at(self.answers.len() * width);
        let log_weight = ((rivals - 1) as f64 / (self.passages() - 1) as f64).ln();
        let of_query = |(query, answers): (&[f32], &Vec<usize>)| {
            let logit = |passage: &[f32]| f64::from(query.iter().zip(passage).map(|(a, b)| a * b).sum::<f32>());
            let logits: Vec<f64> = passages.chunks(width).map(|passage| logit(passage) / temperature).collect();
            let wrong = || (0..logits.len()).filter(|at| !answers.contains(at)).map(|at| logits[at]);
            let (target, best_wrong) = (logits[answers[0]], wrong().fold(f64::NEG_INFINITY, f64::max));
            let top = target.max(best_wrong + log_weight);
            let sum = (target - top).exp() + wrong().map(|logit| (logit + log_weight - top).exp()).sum::<f64>();
            [top - target + sum.ln(), f64::from(answers.iter().any(|&at| logits[at] > best_wrong))]
        };
        let all: Vec<[f64; 2]> = queries.par_chunks(width).zip(&self.answers).map(of_query).collect();
        let [loss, p1] = [0, 1].map(|part| (all.iter().map(|one| one[part]).sum::<f64>() / all.len() as f64) as f32);
        Score { loss, p1 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn other_answers_are_no_negatives_and_a_small_pool_weighs_as_a_large_one() {
        let held = Held { texts: vec![Vec::new(); 5], answers: vec![vec![0], vec![2, 0]] };
        // Both questions have cosines of 1, 0.6 and 0 with the passages.
        let vectors = [1.0, 0.0, 1.0, 0.0, 1.0, 0.0, 0.6, 0.8, 0.0, 1.0];
        for (rivals, weight) in [(3, 1.0), (9, 4.0)] {
            let first = (1.0 + weight * (f32::exp(-0.8) + f32::exp(-2.0))).ln();
            let second = (1.0 + weight * f32::exp(1.2)).ln();
            let Score { loss, p1 } = held.score(&vectors, 0.5, rivals);
            assert!((loss - (first + second) / 2.0).abs() < 1e-6 && p1 == 1.0, "{loss}");
        }
        assert_eq!(Held { answers: vec![vec![0], vec![2]], ..held }.score(&vectors, 0.5, 3).p1, 0.5);
    }
}
