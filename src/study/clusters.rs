//! Which queries are not independent of each other, and so count as one in an interval.

use std::collections::HashMap;

use crate::data::{self, Task};
use crate::eval::{SetName, Sets};

/// For each set of each suite, the cluster of each query in the order of their ids.
pub(super) struct Clusters(pub HashMap<(String, SetName), Vec<usize>>);

impl Clusters {
    pub fn of<'a>(suites: impl Iterator<Item = &'a Sets>) -> Self {
        let of_suite = |sets: &'a Sets| {
            sets.tasks.iter().map(|task| (sets.name.clone(), SetName::of(task))).zip(clusters(&sets.tasks))
        };
        Self(suites.flat_map(of_suite).collect())
    }
}

/// Joins the questions on one passage, and a question with its translations. Those have its id, and either that id is
/// one that no unrelated set would use, or their sets have the same name or the very same ids.
fn clusters(tasks: &[Task]) -> Vec<Vec<usize>> {
    fn root(lower: &mut [usize], mut at: usize) -> usize {
        while lower[at] != at {
            (lower[at], at) = (lower[lower[at]], lower[at]);
        }
        at
    }
    let (mut lower, mut first) = (Vec::new(), HashMap::new());
    for (number, task) in tasks.iter().enumerate() {
        let all_ids = data::hash(&format!("{:?}", task.judgements.keys()));
        for (id, grades) in &task.judgements {
            // Queries with many relevant documents would chain a whole set together.
            let relevant: Vec<&String> = grades.iter().filter(|(_, grade)| **grade > 0).map(|(id, _)| id).collect();
            let passage = (relevant.len() == 1).then(|| (number as u64, relevant[0]));
            let scopes = [data::link_of_id(id), Some(data::hash(&task.name)), Some(all_ids)];
            let query = lower.len();
            lower.push(query);
            for key in scopes.into_iter().flatten().map(|scope| (scope, id)).chain(passage) {
                let (a, b) = (root(&mut lower, *first.entry(key).or_insert(query)), root(&mut lower, query));
                lower[a.max(b)] = a.min(b);
            }
        }
    }
    let mut roots = (0..lower.len()).map(|query| root(&mut lower, query));
    tasks.iter().map(|task| roots.by_ref().take(task.judgements.len()).collect()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Pairs of a query's id and its one relevant document.
    fn task(name: &str, language: &str, judged: &[(&str, &str)]) -> Task {
        let judgements = judged.iter().map(|&(query, passage)| (query.into(), [(passage.into(), 1)].into())).collect();
        Task { name: name.into(), language: Some(language.into()), queries: vec![], corpus: vec![].into(), judgements }
    }

    #[test]
    fn translations_and_questions_on_one_passage_count_once() {
        let long = "56be85543aeaaa14008c9063";
        let tasks = [
            task("NQ", "hi", &[("1", "a"), ("2", "a"), ("3", "b")]),
            task("NQ", "ta", &[("3", "a"), ("4", "b")]),
            task("parallel", "or", &[("3", "x"), ("4", "y")]),
            task("unrelated", "en", &[("1", "a"), (long, "b")]),
            task("translated", "mr", &[(long, "z")]),
        ];
        assert_eq!(clusters(&tasks), [vec![0, 0, 2], vec![2, 4], vec![2, 4], vec![7, 8], vec![8]]);
    }
}
