//! Ranking metrics for one query, as trec_eval computes them.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::ops::Index;

use serde::{Deserialize, Serialize};

/// The deepest rank that any metric reads.
pub const DEPTH: usize = 100;

/// Grades by document id. A grade of 1 or more is relevant.
pub type Grades = BTreeMap<String, i32>;

/// Grades by query id.
pub type Judgements = BTreeMap<String, Grades>;

/// Hits by query id, best first.
pub type Rankings = BTreeMap<String, Vec<Hit>>;

/// A retrieved document. The score is never NaN.
#[derive(Clone, Debug, PartialEq)]
pub struct Hit {
    pub id: String,
    pub score: f32,
}

impl Eq for Hit {}

/// Best first, in trec_eval's order: by falling score (0 and -0 are equal), then by falling id, bytewise.
impl Ord for Hit {
    fn cmp(&self, other: &Self) -> Ordering {
        other.score.partial_cmp(&self.score).unwrap_or(Ordering::Equal).then_with(|| other.id.cmp(&self.id))
    }
}

impl PartialOrd for Hit {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Metric {
    #[serde(rename = "ndcg@10")]
    Ndcg10,
    #[serde(rename = "p@1")]
    P1,
    #[serde(rename = "hit@5")]
    Hit5,
    #[serde(rename = "mrr@10")]
    Mrr10,
    #[serde(rename = "recall@100")]
    Recall100,
}

impl Metric {
    pub const ALL: [Self; 5] = [Self::Ndcg10, Self::P1, Self::Hit5, Self::Mrr10, Self::Recall100];

    /// The name in tables. In lower case, it is the key in JSON.
    pub fn label(self) -> &'static str {
        ["nDCG@10", "P@1", "hit@5", "MRR@10", "recall@100"][self as usize]
    }
}

/// A fraction for each of `Metric::ALL`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Metrics(pub [f64; 5]);

impl Index<Metric> for Metrics {
    type Output = f64;

    fn index(&self, metric: Metric) -> &f64 {
        &self.0[metric as usize]
    }
}

impl Metrics {
    /// Scores document ids, best first. The gain is the grade itself, and a negative grade counts as 0.
    /// The ideal ranking and recall count every judged document, also those that the corpus lacks.
    pub fn of<'a>(ranking: impl Iterator<Item = &'a str>, grades: &Grades) -> Self {
        let gains: Vec<i32> = ranking.take(DEPTH).map(|id| grades.get(id).map_or(0, |&grade| grade.max(0))).collect();
        let Some(first) = gains.iter().position(|&gain| gain > 0) else { return Self([0.0; 5]) };
        let mut ideal: Vec<i32> = grades.values().copied().filter(|&grade| grade > 0).collect();
        ideal.sort_unstable_by(|a, b| b.cmp(a));
        let within = |ranks: usize| f64::from(first < ranks);
        Self(Metric::ALL.map(|metric| match metric {
            Metric::Ndcg10 => discounted_gain(&gains) / discounted_gain(&ideal),
            Metric::P1 => within(1),
            Metric::Hit5 => within(5),
            Metric::Mrr10 => within(10) / (first + 1) as f64,
            Metric::Recall100 => gains.iter().filter(|&&gain| gain > 0).count() as f64 / ideal.len() as f64,
        }))
    }

    /// The plain mean, or `None` of nothing.
    pub fn mean(all: impl IntoIterator<Item = Self>) -> Option<Self> {
        let all: Vec<Self> = all.into_iter().collect();
        let mean = |metric| all.iter().map(|one| one[metric]).sum::<f64>() / all.len() as f64;
        (!all.is_empty()).then(|| Self(Metric::ALL.map(mean)))
    }
}

fn discounted_gain(gains: &[i32]) -> f64 {
    gains.iter().zip(1..=10).map(|(&gain, rank)| f64::from(gain) / f64::from(rank + 1).log2()).sum()
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;
    use rand_chacha::ChaCha8Rng;

    use super::*;

    #[test]
    fn labels_in_lower_case_are_the_json_keys() {
        for metric in Metric::ALL {
            assert_eq!(serde_json::to_value(metric).unwrap(), metric.label().to_lowercase());
        }
    }

    #[test]
    fn moving_a_better_document_up_lowers_no_metric_and_the_ideal_order_scores_one() {
        let mut rng = ChaCha8Rng::seed_from_u64(0);
        for _ in 0..200 {
            let mut ids: Vec<String> = (0..rng.random_range(2..150)).map(|n| n.to_string()).collect();
            let mut grades: Grades = ids.iter().take(20).map(|id| (id.clone(), rng.random_range(-1..4))).collect();
            grades.insert("0".into(), 1);
            let gain = |id: &String| grades.get(id).map_or(0, |&grade| grade.max(0));
            let score = |ids: &[String]| Metrics::of(ids.iter().map(String::as_str), &grades);

            ids.shuffle(&mut rng);
            let before = score(&ids);
            let lower = rng.random_range(1..ids.len());
            let upper = rng.random_range(0..lower);
            if gain(&ids[lower]) > gain(&ids[upper]) {
                ids.swap(lower, upper);
            }
            let after = score(&ids);
            assert!(Metric::ALL.iter().all(|&m| 0.0 <= before[m] && before[m] <= after[m] && after[m] <= 1.0));

            ids.sort_by_key(|id| -gain(id));
            assert_eq!(score(&ids), Metrics([1.0; 5]));
        }
    }
}
