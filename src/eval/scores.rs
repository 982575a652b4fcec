//! Scores of a set and of a suite, with their means, as a table or as JSON.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::metrics::{Judgements, Metric, Metrics, Rankings};
use crate::data::Task;
use crate::text::{align, distinct, list};

/// Names an evaluation set: a task, in a language.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SetName {
    pub task: String,
    pub language: Option<String>,
}

impl SetName {
    pub fn of(task: &Task) -> Self {
        Self { task: task.name.clone(), language: task.language.clone() }
    }
}

impl fmt::Display for SetName {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match &self.language {
            Some(language) => write!(f, "{} ({language})", self.task),
            None => write!(f, "{}", self.task),
        }
    }
}

/// One retriever's results on one set.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Scores {
    pub set: SetName,
    /// Whether a document with the query's own id was left out of its ranking.
    pub exclude_self: bool,
    /// By query id, so that two retrievers can be compared query by query.
    pub per_query: BTreeMap<String, Metrics>,
}

impl Scores {
    /// Scores every judged query. One that has no ranking counts as 0, as under `trec_eval -c`.
    ///
    /// `exclude_self` first removes from each ranking the document that has the query's id.
    pub fn new(set: SetName, rankings: &mut Rankings, judgements: &Judgements, exclude_self: bool) -> Self {
        if exclude_self {
            rankings.iter_mut().for_each(|(query, hits)| hits.retain(|hit| hit.id != *query));
        }
        let per_query = judgements.iter().map(|(query, grades)| {
            let ids = rankings.get(query).into_iter().flatten().map(|hit| hit.id.as_str());
            (query.clone(), Metrics::of(ids, grades))
        });
        Self { set, exclude_self, per_query: per_query.collect() }
    }

    pub fn mean(&self) -> Metrics {
        Metrics::mean(self.per_query.values().copied()).unwrap_or(Metrics([0.0; 5]))
    }

    pub fn json(&self) -> serde_json::Value {
        let mut line = json!({"set": self.set.task, "language": self.set.language, "queries": self.per_query.len()});
        let mean = self.mean();
        for metric in Metric::ALL {
            line[metric.label().to_lowercase()] = json!(mean[metric]);
        }
        line["exclude_self"] = json!(self.exclude_self);
        line
    }
}

/// One retriever's results on a suite, or on any group of sets. Displays as a table.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SuiteScores {
    /// The suite's name, or what else to call the group.
    pub name: String,
    pub sets: Vec<Scores>,
    /// Sets of the suite that the hub lacks.
    pub missing: Vec<SetName>,
}

/// A plain mean over sets, however many queries each has.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Mean {
    pub metrics: Metrics,
    /// Some set that belongs in it is missing.
    pub partial: bool,
}

impl SuiteScores {
    pub fn new(name: &str, sets: Vec<Scores>) -> Self {
        Self { name: name.into(), sets, missing: Vec::new() }
    }

    pub fn mean(&self) -> Option<Mean> {
        self.mean_of(|_| true)
    }

    pub fn language_mean(&self, language: &str) -> Option<Mean> {
        self.mean_of(|set| set.language.as_deref() == Some(language))
    }

    /// The languages of its sets, missing or not.
    pub fn languages(&self) -> Vec<&str> {
        distinct(self.names().filter_map(|set| set.language.as_deref()))
    }

    fn names(&self) -> impl Iterator<Item = &SetName> {
        self.sets.iter().map(|scores| &scores.set).chain(&self.missing)
    }

    fn mean_of(&self, belongs: impl Fn(&SetName) -> bool) -> Option<Mean> {
        let metrics = Metrics::mean(self.sets.iter().filter(|scores| belongs(&scores.set)).map(Scores::mean))?;
        Some(Mean { metrics, partial: self.missing.iter().any(belongs) })
    }
}

impl fmt::Display for SuiteScores {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (tasks, languages) = (distinct(self.names().map(|set| set.task.as_str())), self.languages());
        let language_header = if languages.is_empty() { "" } else { "language" };
        let header = [self.name.as_str(), language_header, "queries"].into_iter().chain(Metric::ALL.map(Metric::label));
        let mut rows: Vec<Vec<String>> = vec![header.map(String::from).collect()];
        let mut add = |task: String, language: &str, queries: String, metrics: Metrics| {
            let values = metrics.0.map(|value| format!("{value:.4}"));
            rows.push([task, language.into(), queries].into_iter().chain(values).collect());
        };
        for scores in &self.sets {
            let task = format!("{}{}", scores.set.task, if scores.exclude_self { " (self excluded)" } else { "" });
            add(task, scores.set.language.as_deref().unwrap_or(""), scores.per_query.len().to_string(), scores.mean());
        }

        // A mean gets a row when it covers several sets; one by task or language, when that is not all of them.
        let total = self.names().count();
        let mut add_mean = |task: Option<&str>, language: Option<&str>| {
            let belongs = |set: &SetName| {
                task.is_none_or(|task| set.task == task) && (language.is_none() || set.language.as_deref() == language)
            };
            let count = self.names().filter(|set| belongs(set)).count();
            let shown = count > 1 && (count < total || task.or(language).is_none());
            if let Some(mean) = self.mean_of(belongs).filter(|_| shown) {
                let label = task.map_or("mean".into(), |task| format!("mean of {task}"));
                let partial = if mean.partial { " (partial)" } else { "" };
                add(label + partial, language.unwrap_or(""), String::new(), mean.metrics);
            }
        };
        tasks.iter().for_each(|task| add_mean(Some(task), None));
        languages.iter().for_each(|language| add_mean(None, Some(language)));
        add_mean(None, None);

        f.write_str(&align(&rows, 2..rows[0].len()))?;
        if !self.missing.is_empty() {
            writeln!(f, "not on the hub: {}", list(&self.missing))?;
        }
        Ok(())
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;

    pub fn name(task: &str, language: &str) -> SetName {
        SetName { task: task.into(), language: Some(language.into()) }
    }

    /// A set on which every metric of each query has that query's value.
    pub fn scores(task: &str, language: &str, values: &[f64]) -> Scores {
        let per_query = values.iter().enumerate().map(|(n, &value)| (n.to_string(), Metrics([value; 5])));
        Scores { set: name(task, language), exclude_self: false, per_query: per_query.collect() }
    }

    #[test]
    fn means_are_plain_over_sets_and_partial_only_where_a_set_is_missing() {
        let sets = vec![scores("A", "hi", &[1.0, 1.0, 1.0]), scores("B", "hi", &[0.0]), scores("A", "ta", &[0.2])];
        let suite = SuiteScores { name: "suite".into(), sets, missing: vec![name("B", "ta")] };
        let expected = "\
suite                language  queries  nDCG@10     P@1   hit@5  MRR@10  recall@100
A                    hi              3   1.0000  1.0000  1.0000  1.0000      1.0000
B                    hi              1   0.0000  0.0000  0.0000  0.0000      0.0000
A                    ta              1   0.2000  0.2000  0.2000  0.2000      0.2000
mean of A                                0.6000  0.6000  0.6000  0.6000      0.6000
mean of B (partial)                      0.0000  0.0000  0.0000  0.0000      0.0000
mean                 hi                  0.5000  0.5000  0.5000  0.5000      0.5000
mean (partial)       ta                  0.2000  0.2000  0.2000  0.2000      0.2000
mean (partial)                           0.4000  0.4000  0.4000  0.4000      0.4000
not on the hub: B (ta)
";
        assert_eq!(suite.to_string(), expected);
    }

    #[test]
    fn one_set_has_no_mean_row() {
        assert_eq!(SuiteScores::new("set", vec![scores("A", "hi", &[1.0])]).to_string().lines().count(), 2);
    }
}
