//! Evaluation: exact search, trec_eval's metrics, the suites, mining, and the check-up of training rows.

mod bm25;
mod checkup;
mod dense;
mod metrics;
mod mine;
mod scores;
mod search;
mod suites;
pub mod trec;

pub use bm25::Bm25;
pub use checkup::{Checkup, Finding, Fit, Tested, Topic};
pub use dense::Stored;
pub use metrics::{Hit, Metric, Metrics, Rankings};
#[cfg(test)]
pub(crate) use scores::tests as testing;
pub use scores::{Mean, Scores, SetName, SuiteScores};
pub use search::{Retriever, rank_and_score, score};
pub use suites::{Sets, Suite};
