//! Studies of several recipes: running them, and their table, figure and page.

mod chart;
mod conduct;
mod curves;
mod experiment;
mod figure;
mod folder;
mod page;
mod report;
mod runs;

pub use experiment::Experiment;
pub use report::Report;
