//! Counts of what could not be used, by reason, so that nothing is lost in silence.

use std::fmt::{self, Display};

use serde::Serialize;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Count {
    pub reason: String,
    pub count: usize,
    /// The file and line of the first case.
    pub first: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Tally(pub Vec<Count>);

impl Tally {
    pub fn total(&self) -> usize {
        self.0.iter().map(|count| count.count).sum()
    }

    pub(super) fn add(&mut self, reason: &str, place: impl Display) {
        self.add_many(reason, 1, place);
    }

    pub(super) fn add_many(&mut self, reason: &str, count: usize, place: impl Display) {
        match self.0.iter_mut().find(|known| known.reason == reason) {
            Some(known) => known.count += count,
            None => self.0.push(Count { reason: reason.to_owned(), count, first: place.to_string() }),
        }
    }

    /// Prints a line per reason on stderr. `outcome` says what became of the cases, as in "rows dropped".
    pub(super) fn warn(&self, outcome: &str) {
        for Count { reason, count, first } in &self.0 {
            eprintln!("warning: {first}: {reason} ({outcome}: {count})");
        }
    }
}

/// A line per reason, each after a line break.
impl Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.iter().try_for_each(|Count { reason, count, first }| write!(f, "\n  {first}: {reason} (rows: {count})"))
    }
}
