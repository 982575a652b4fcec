//! Evaluation: exact search, trec_eval's metrics, and the suites.

mod metrics;
mod scores;
mod suites;
pub mod table;
pub mod trec;

pub use metrics::{DEPTH, Grades, Hit, Judgements, Metric, Metrics, Rankings};
#[cfg(test)]
pub(crate) use scores::tests as testing;
pub use scores::{Mean, Scores, SetName, SuiteScores, distinct, list};
pub use suites::{LANGUAGES, Language, Suite};
