//! What a study's scores show: an interval for each mean, and a paired test for each comparison of two rows.

use serde::{Deserialize, Serialize};

use super::clusters::Clusters;
use super::report::{Column, Report, Row};
use super::statistics::{ALPHA, Estimate, Sample, Test, holm};
use crate::eval::{Metric, Scores, SetName};

/// Of a row's mean over a suite, or over one of its languages.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Interval {
    pub suite: String,
    pub metric: Metric,
    pub language: Option<String>,
    #[serde(flatten)]
    pub estimate: Estimate,
}

/// The first row minus the second, on the sets of a suite that both were scored on.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Comparison {
    pub rows: [String; 2],
    pub suite: String,
    pub metric: Metric,
    /// One of the rows lacks some of the other's sets.
    pub narrowed: bool,
    #[serde(flatten)]
    pub difference: Estimate,
    /// The overall p, adjusted for all of the study's comparisons.
    pub adjusted_p: Option<f64>,
}

impl Row {
    fn sets(&self, suite: &str) -> &[Scores] {
        self.suite(suite).map_or(&[], |suite| &suite.sets)
    }

    /// `[seeds][queries]`, if it was scored on the set.
    fn values(&self, Column { suite, metric }: Column, set: &SetName) -> Option<Vec<Vec<f64>>> {
        let of_run = |run: &Row| {
            let scores = run.sets(suite).iter().find(|scores| scores.set == *set)?;
            Some(scores.per_query.values().map(|metrics| metrics[metric]).collect())
        };
        self.runs().map(of_run).collect()
    }

    /// Over those of its sets for which `values` has any, and how many they are.
    fn estimate(
        &self,
        suite: &str,
        clusters: &Clusters,
        values: impl Fn(&SetName) -> Option<Vec<Vec<f64>>>,
    ) -> Option<(Estimate, usize)> {
        let sample = |Scores { set, .. }: &Scores| {
            Some(Sample { values: values(set)?, clusters: &clusters.0[&(suite.to_owned(), set.clone())] })
        };
        let samples: Vec<Sample> = self.sets(suite).iter().filter_map(sample).collect();
        (!samples.is_empty()).then(|| (Estimate::of(&samples), samples.len()))
    }

    /// Runs are paired by seed. An untrained model has one, which stands against each of the other row's.
    fn compare(&self, other: &Self, column: Column, clusters: &Clusters) -> Option<Comparison> {
        let Column { suite, metric } = column;
        let differences = |set: &SetName| {
            let (ours, theirs) = (self.values(column, set)?, other.values(column, set)?);
            let pairs = ours.iter().cycle().zip(theirs.iter().cycle()).take(ours.len().max(theirs.len()));
            Some(pairs.map(|(a, b)| a.iter().zip(b).map(|(a, b)| a - b).collect()).collect())
        };
        let (difference, sets) = self.estimate(suite, clusters, differences)?;
        let (rows, narrowed) =
            ([self, other].map(|row| row.name.clone()), sets < self.sets(suite).len().max(other.sets(suite).len()));
        Some(Comparison { rows, suite: suite.into(), metric, narrowed, difference, adjusted_p: None })
    }
}

impl Report {
    /// Works out every row's intervals, and compares the rows at each pair of positions in every column.
    pub(super) fn analyse(&mut self, clusters: &Clusters, pairs: &[[usize; 2]]) {
        let columns = self.columns();
        let of_row = |row: &Row| {
            let mut intervals = Vec::new();
            for &column @ Column { suite, metric } in &columns {
                for language in [None].into_iter().chain(self.languages(suite).into_iter().map(Some)) {
                    let belongs = |set: &SetName| language.is_none() || set.language.as_deref() == language;
                    let values = |set: &SetName| belongs(set).then(|| row.values(column, set))?;
                    let Some((estimate, _)) = row.estimate(suite, clusters, values) else { continue };
                    intervals.push(Interval {
                        suite: suite.into(),
                        metric,
                        language: language.map(Into::into),
                        estimate,
                    });
                }
            }
            intervals
        };
        let intervals: Vec<_> = self.rows.iter().map(of_row).collect();
        let wanted = pairs.iter().flat_map(|pair| columns.iter().map(move |&column| (pair, column)));
        let compared = wanted.filter_map(|(&[a, b], column)| self.rows[a].compare(&self.rows[b], column, clusters));
        self.comparisons = compared.collect();
        self.rows.iter_mut().zip(intervals).for_each(|(row, intervals)| row.intervals = intervals);

        let p: Vec<f64> = self.comparisons.iter().map(|it| it.difference.overall.map_or(1.0, |test| test.p)).collect();
        for (comparison, adjusted) in self.comparisons.iter_mut().zip(holm(&p)) {
            comparison.adjusted_p = comparison.difference.overall.map(|_| adjusted);
        }
    }

    /// A header, and a line for each comparison. Columns 2 to 6 are numbers.
    pub(super) fn comparison_lines(&self) -> Vec<Vec<String>> {
        let header =
            ["comparison", "on", "difference", "95% interval", "p, queries", "p, with seeds", "p, adjusted", "verdict"];
        let show_p =
            |p: Option<f64>| p.map_or("-".into(), |p| if p < 0.001 { "<0.001".into() } else { format!("{p:.3}") });
        let line = |comparison: &Comparison| {
            let Comparison { rows: [a, b], suite, metric, narrowed, difference, adjusted_p } = comparison;
            let (column, Estimate { mean, seeds, over_queries, overall }) =
                (Column { suite, metric: *metric }, *difference);
            let signed = |value: f64| format!("{}{}", if value < 0.0 { '-' } else { '+' }, column.show(value.abs()));
            let interval = |Test { margin, .. }| format!("{} to {}", signed(mean - margin), signed(mean + margin));
            vec![
                format!("{a} - {b}"),
                format!("{} {}{}", column.title(), column.heading(), if *narrowed { ", shared sets" } else { "" }),
                signed(mean),
                overall.map_or("-".into(), interval),
                show_p(over_queries.map(|test| test.p)),
                show_p(overall.filter(|_| seeds > 1).map(|test| test.p)),
                show_p(*adjusted_p),
                self.verdict(comparison),
            ]
        };
        [header.map(String::from).to_vec()].into_iter().chain(self.comparisons.iter().map(line)).collect()
    }

    fn verdict(&self, Comparison { rows, difference, adjusted_p, .. }: &Comparison) -> String {
        let higher = &rows[usize::from(difference.mean < 0.0)];
        let is_trained = self.rows.iter().any(|row| rows.contains(&row.name) && row.log.is_some());
        match adjusted_p {
            None => "no test: too few questions, or none differs from the rest".into(),
            Some(p) if *p >= ALPHA => "no clear difference".into(),
            _ if is_trained && difference.seeds == 1 => format!("{higher} is higher with this seed; others may differ"),
            _ => format!("{higher} is higher"),
        }
    }

    pub(super) fn comparison_note(&self) -> String {
        format!(
            "The tests are paired t-tests: over queries, for these very models; and with the spread between seeds too, for the \
             recipes. A verdict needs p below {ALPHA} after Holm's adjustment for all {} lines; the intervals are not \
             adjusted. \"No clear difference\" does not mean equal: any gap within the interval may be real.",
            self.comparisons.len()
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::eval::SuiteScores;
    use crate::eval::testing::scores;

    /// The lines for `new - old`, if each of new's seeds gains this much on eight queries, give or take 0.01.
    fn compared(gains: &[f64]) -> Vec<String> {
        let run = |name: &str, gain: f64, noise: f64| {
            let values = Vec::from_iter((0..8).map(|n| 0.05 * f64::from(n) + gain + noise * f64::from(n % 2 * 2 - 1)));
            let suites = vec![SuiteScores::new("own", vec![scores("Q", "hi", &values)])];
            Row { name: name.into(), suites, log: Some(0), ..Row::default() }
        };
        let more_seeds = gains[1..].iter().map(|&gain| run("new", gain, 0.01)).collect();
        let rows = vec![run("old", 0.0, 0.0), Row { more_seeds, ..run("new", gains[0], 0.01) }];
        let mut report = Report { rows, ..Report::default() };
        let set = ("own".to_owned(), report.rows[0].suites[0].sets[0].set.clone());
        report.analyse(&Clusters([(set, (0..8).collect())].into()), &[[1, 0]]);
        report.comparison_lines().remove(1)
    }

    #[test]
    fn a_verdict_claims_only_what_the_seeds_and_the_adjustment_allow() {
        assert_eq!(compared(&[0.1])[5..], ["-", "<0.001", "new is higher with this seed; others may differ"]);
        assert_eq!(compared(&[-0.1, -0.101, -0.099])[7], "old is higher");
        let lucky_seed = compared(&[0.3, 0.0, 0.0]);
        assert_eq!([2, 4, 7].map(|at| &*lucky_seed[at]), ["+0.100", "<0.001", "no clear difference"]);
        // SciPy's p is 0.0331, and there are two columns.
        assert_eq!(compared(&[0.01])[4..], ["0.033", "-", "0.066", "no clear difference"]);
    }
}
