//! A study's results, and the table that the terminal and the page both show.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::compare::{Comparison, Interval};
use super::curves::StageCurves;
use crate::eval::{Mean, Metric, Metrics, Suite, SuiteScores};
use crate::text::{align, distinct, list, one_line};

/// Displays as the terminal's table. `html` and `svg` give the page and its figure.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Report {
    pub title: String,
    /// A sentence on what the rows share, such as the base model and the seed.
    pub description: String,
    pub rows: Vec<Row>,
    #[serde(default)]
    pub comparisons: Vec<Comparison>,
}

/// A training strategy with the run of its first seed, or a model scored as it is.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Row {
    pub name: String,
    /// In words, such as "en 200K → en 100K + Indic 100K".
    pub stages: String,
    pub suites: Vec<SuiteScores>,
    pub paper: Published,
    pub curves: Vec<StageCurves>,
    /// The hash of its run's log.
    pub log: Option<u64>,
    /// The runs of its other seeds, each under its folder's name.
    #[serde(default)]
    pub more_seeds: Vec<Row>,
    /// Over all its seeds.
    #[serde(default)]
    pub intervals: Vec<Interval>,
}

/// A row of the paper's table, as fractions.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Published {
    bharat: Option<f64>,
    p1: Option<f64>,
    hit5: Option<f64>,
    english: Option<f64>,
}

/// A column of the table: one metric of one suite.
#[derive(Clone, Copy)]
pub(super) struct Column<'a> {
    pub suite: &'a str,
    pub metric: Metric,
}

impl Column<'_> {
    pub fn title(&self) -> &str {
        Suite::named(self.suite).map_or(self.suite, |suite| suite.title())
    }

    /// In the paper's units: nDCG as a fraction, the rates in percent.
    pub fn show(&self, value: f64) -> String {
        if self.metric == Metric::Ndcg10 { format!("{value:.3}") } else { format!("{:.1}", 100.0 * value) }
    }

    pub fn heading(&self) -> String {
        format!("{}{}", self.metric.label(), if self.metric == Metric::Ndcg10 { "" } else { " %" })
    }
}

/// One of our means, with the mark that points to a note on it.
#[derive(Clone, Copy)]
pub(super) struct Cell {
    pub value: f64,
    /// Half of its interval.
    pub margin: Option<f64>,
    pub mark: &'static str,
}

impl Row {
    /// Its own run, and those of its other seeds.
    pub(super) fn runs(&self) -> impl Iterator<Item = &Row> {
        [self].into_iter().chain(&self.more_seeds)
    }

    /// The mean over its seeds, of the whole suite or of one language.
    fn cell(&self, Column { suite, metric }: Column, language: Option<&str>, fewer_languages: bool) -> Option<Cell> {
        let of_run =
            |run: &Row| language.map_or(run.suite(suite)?.mean(), |code| run.suite(suite)?.language_mean(code));
        let means: Vec<Mean> = self.runs().map(of_run).collect::<Option<_>>()?;
        let is_ours = |it: &&Interval| it.suite == suite && it.metric == metric && it.language.as_deref() == language;
        Some(Cell {
            value: Metrics::mean(means.iter().map(|mean| mean.metrics))?[metric],
            margin: self.intervals.iter().find(is_ours).and_then(|it| Some(it.estimate.overall?.margin)),
            mark: ["", "*", "†", "*†"][usize::from(means[0].partial) + 2 * usize::from(fewer_languages)],
        })
    }

    pub(super) fn suite(&self, name: &str) -> Option<&SuiteScores> {
        self.suites.iter().find(|suite| suite.name == name)
    }

    pub(super) fn published(&self, column: Column) -> Option<f64> {
        match (Suite::named(column.suite)?, column.metric) {
            (Suite::BharatNanobeir, Metric::Ndcg10) => self.paper.bharat,
            (Suite::IndicPassages, Metric::P1) => self.paper.p1,
            (Suite::IndicPassages, Metric::Hit5) => self.paper.hit5,
            (Suite::Nanobeir, Metric::Ndcg10) => self.paper.english,
            _ => None,
        }
    }

    pub(super) fn language_cell(&self, column: Column, language: &str) -> Option<Cell> {
        self.cell(column, Some(language), false)
    }
}

pub(super) const PAPER_NOTE: &str = "The figures marked \"paper\" are quoted from the paper, not measured here.";

impl Report {
    /// Every suite that a row was scored on. The built-in ones come first, in the order of the paper's table.
    pub(super) fn suites(&self) -> Vec<&str> {
        let mut names = distinct(self.rows.iter().flat_map(|row| &row.suites).map(|suite| suite.name.as_str()));
        names.sort_by_key(|name| Suite::named(name).map_or(usize::MAX, |suite| suite as usize));
        names
    }

    pub(super) fn columns(&self) -> Vec<Column<'_>> {
        let columns = |suite| {
            let metrics: &[Metric] = match Suite::named(suite) {
                Some(Suite::IndicPassages) => &[Metric::P1, Metric::Hit5],
                Some(_) => &[Metric::Ndcg10],
                None => &[Metric::Ndcg10, Metric::P1],
            };
            metrics.iter().map(move |&metric| Column { suite, metric })
        };
        self.suites().into_iter().flat_map(columns).collect()
    }

    pub(super) fn languages(&self, suite: &str) -> Vec<&str> {
        let mut languages = distinct(self.rows.iter().filter_map(|row| row.suite(suite)).flat_map(|s| s.languages()));
        languages.sort_unstable();
        languages
    }

    pub(super) fn cell(&self, row: &Row, column: Column) -> Option<Cell> {
        row.cell(column, None, self.has_fewer_languages(row.suite(column.suite)?))
    }

    fn has_fewer_languages(&self, suite: &SuiteScores) -> bool {
        suite.languages().len() < self.languages(&suite.name).len()
    }

    pub(super) fn quotes_paper(&self, column: Column) -> bool {
        self.rows.iter().any(|row| row.published(column).is_some())
    }

    /// What the marks in the table mean.
    pub(super) fn notes(&self) -> Vec<String> {
        let mut notes = Vec::new();
        if self.rows.iter().flat_map(|row| &row.intervals).any(|it| it.estimate.overall.is_some()) {
            let alone = self.rows.iter().filter(|row| row.log.is_some() && row.more_seeds.is_empty());
            notes.push(match list(alone.map(|row| &row.name)) {
                names if names.is_empty() => "± gives a 95% interval over queries and seeds.".into(),
                names => format!("± gives a 95% interval. With one seed, it covers the queries only: {names}."),
            });
        }
        if self.columns().into_iter().any(|column| self.quotes_paper(column)) {
            notes.push(PAPER_NOTE.to_owned());
        }
        for name in self.suites() {
            let title = Column { suite: name, metric: Metric::Ndcg10 }.title().to_owned();
            let suites = || self.rows.iter().filter_map(|row| Some((row, row.suite(name)?)));
            let missing = distinct(suites().flat_map(|(_, suite)| &suite.missing));
            if !missing.is_empty() {
                notes.push(format!("* Partial mean. The hub lacks these sets of {title}: {}.", list(missing)));
            }
            for (row, suite) in suites().filter(|(_, suite)| self.has_fewer_languages(suite)) {
                notes.push(format!("† {} is scored on {title} in {} only.", row.name, list(suite.languages())));
            }
        }
        notes
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut lines = vec![vec![String::new()], vec!["row".into()]];
        lines.extend(self.rows.iter().map(|row| vec![row.name.clone()]));
        for column in self.columns() {
            let quoted = self.quotes_paper(column);
            let margin = |cell: Cell| cell.margin.map_or(String::new(), |margin| format!(" ±{}", column.show(margin)));
            let margins = self.rows.iter().filter_map(|row| self.cell(row, column)).map(margin);
            let width = margins.map(|text| text.chars().count()).max().unwrap_or(0);
            let ours = |cell: Cell| format!("{}{}{:width$}", cell.mark, column.show(cell.value), margin(cell));
            let beside = |ours: String, paper: String| if quoted { format!("{ours} {paper:>7}") } else { ours };
            lines[0].push(column.title().into());
            lines[1].push(beside(column.heading(), "(paper)".into()));
            for (line, row) in lines[2..].iter_mut().zip(&self.rows) {
                let paper = row.published(column).map_or(String::new(), |value| format!("({})", column.show(value)));
                line.push(beside(self.cell(row, column).map_or("-".into(), ours), paper));
            }
        }
        let numbers = 1..lines[0].len();
        // The stages go last: they can be long, and terminals disagree on the width of Indic text.
        let stages = ["", "stages"].into_iter().chain(self.rows.iter().map(|row| row.stages.as_str()));
        lines.iter_mut().zip(stages).for_each(|(line, stages)| line.push(stages.into()));
        f.write_str(&align(&lines, numbers))?;
        [&self.description].into_iter().chain(&self.notes()).try_for_each(|note| writeln!(f, "{}", one_line(note)))?;
        if self.comparisons.is_empty() {
            return Ok(());
        }
        writeln!(f, "\n{}{}", align(&self.comparison_lines(), 2..7), self.comparison_note())
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;
    use crate::eval::testing::{name, scores};

    /// Made-up scores: one row in two languages with a set missing, and one row in one language.
    pub fn report() -> Report {
        let passages = |sets| SuiteScores::new("indic-passages", sets);
        let bharat = SuiteScores {
            name: "bharat-nanobeir".into(),
            sets: vec![scores("NQ", "hi", &[0.25])],
            missing: vec![name("NQ", "mr")],
        };
        let both = Row {
            name: "both".into(),
            stages: "En → Indic".into(),
            suites: vec![passages(vec![scores("Q", "hi", &[0.5]), scores("Q", "mr", &[1.0])]), bharat],
            paper: Published { p1: Some(0.707), ..Published::default() },
            ..Row::default()
        };
        let suites = vec![passages(vec![scores("Q", "mr", &[0.125])])];
        let one = Row { name: "one".into(), stages: "Marathi".into(), suites, ..Row::default() };
        Report { title: "A study".into(), description: "One seed.".into(), rows: vec![both, one], ..Report::default() }
    }

    #[test]
    fn the_table_marks_the_papers_figures_partial_means_and_rows_with_fewer_languages() {
        let expected = r#"      Bharat-NanoBEIR  Indic passages  Indic passages
row           nDCG@10   P@1 % (paper)         hit@5 %  stages
both           *0.250    75.0  (70.7)            75.0  En → Indic
one                 -   †12.5                   †12.5  Marathi
One seed.
The figures marked "paper" are quoted from the paper, not measured here.
* Partial mean. The hub lacks these sets of Bharat-NanoBEIR: NQ (mr).
† one is scored on Indic passages in mr only.
"#;
        assert_eq!(report().to_string(), expected);
    }
}
