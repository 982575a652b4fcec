//! Which of a query's best passages count as hard negatives. `eval` does the mining.

use std::fmt;
use std::str::FromStr;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use toml::Value;

use super::stage::checked;
use crate::error::problem;

const DEEPEST: usize = 10_000;

/// A stage's `mine` key.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Mine {
    pub ranks: Ranks,
    pub margin: Option<f64>,
}

impl Mine {
    pub(super) fn parse(value: &Value) -> Result<Option<Self>> {
        let wanted = "true, false, or a table such as { ranks = \"5-100\", margin = 0.05 }";
        value.as_bool().map_or_else(|| checked(value, |_| value.is_table(), wanted), |on| Ok(on.then(Self::default)))
    }
}

/// Places in a query's ranking, from 1 and with both ends included. Written `FIRST-LAST`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Ranks {
    pub first: usize,
    pub last: usize,
}

impl Default for Ranks {
    fn default() -> Self {
        Self { first: 1, last: 50 }
    }
}

impl FromStr for Ranks {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let ends = text.split_once('-').and_then(|(first, last)| first.parse().ok().zip(last.parse().ok()));
        let ends = ends.filter(|&(first, last)| 1 <= first && first <= last && last <= DEEPEST);
        let fix = format!("write FIRST-LAST, from 1 to {DEEPEST}, as in 10-50");
        ends.map(|(first, last)| Self { first, last })
            .ok_or_else(|| problem(format!("{text} is no range of ranks"), fix))
    }
}

impl TryFrom<String> for Ranks {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<Ranks> for String {
    fn from(ranks: Ranks) -> Self {
        ranks.to_string()
    }
}

impl fmt::Display for Ranks {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}-{}", self.first, self.last)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Mining {
    /// The most that a row gets.
    pub negatives: usize,
    pub ranks: Ranks,
    /// A negative scores below the row's positive by more than this fraction of the positive's score.
    pub margin: Option<f64>,
}

impl Mining {
    pub fn check(&self) -> Result<()> {
        let Self { negatives, ranks, margin } = *self;
        ensure!(negatives > 0, problem("no negatives are asked for", "ask for at least 1"));
        let cause = format!("ranks {ranks} cannot hold {negatives} negatives");
        ensure!(ranks.first.saturating_add(negatives) <= ranks.last + 1, problem(cause, "widen the ranks"));
        let margin = margin.unwrap_or(0.0);
        let fix = "give a fraction from 0 to below 1, such as 0.05";
        ensure!((0.0..1.0).contains(&margin), problem(format!("the margin is {margin}"), fix));
        Ok(())
    }
}
