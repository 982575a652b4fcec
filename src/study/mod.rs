//! Studies of several recipes: their table, figure and page.

mod chart;
mod curves;
mod figure;
mod page;
mod report;

pub use curves::{Curve, StageCurves, Step};
pub use report::{Published, Report, Row};
