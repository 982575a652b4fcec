//! Studies of several recipes: running them, their statistics, and their table, figure and page.

mod chart;
mod clusters;
mod compare;
mod conduct;
mod crew;
mod curves;
mod experiment;
mod figure;
mod file;
mod folder;
mod page;
mod plan;
mod report;
mod runs;
mod statistics;

pub use experiment::Experiment;
pub use report::Report;
