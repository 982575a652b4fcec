//! Figure 1: each row's mean nDCG@10 on the left, and its P@1 per language on the right.

use std::cmp::Reverse;

use maud::{Markup, html};
use unicode_segmentation::UnicodeSegmentation;

use super::chart::{Plot, colour, label, short};
use super::report::{Cell, Column, Report, Row};
use crate::eval::{Metric, Suite};
use crate::text::one_line;

const WIDTH: f64 = 1060.0;
const LEGEND_COLUMNS: usize = 8;
/// Narrower bars have no room for their value.
const LABELLED_PITCH: f64 = 24.0;

/// Bars that stand together: one for each row of the report that has a score.
struct Group<'a> {
    name: String,
    column: Column<'a>,
    bars: Vec<Bar>,
}

struct Bar {
    row: usize,
    ours: Cell,
    paper: Option<f64>,
}

impl Bar {
    /// Of its interval, within what a score can be.
    fn ends(&self) -> [f64; 2] {
        [-1.0, 1.0].map(|side| (self.ours.value + side * self.ours.margin.unwrap_or(0.0)).clamp(0.0, 1.0))
    }

    fn top(&self) -> f64 {
        self.ends()[1].max(self.paper.unwrap_or(0.0))
    }
}

impl Report {
    /// Figure 1 as an SVG file.
    pub fn svg(&self) -> String {
        self.figure().into_string()
    }

    pub(super) fn figure(&self) -> Markup {
        let (left, right) = (self.suite_groups(), self.language_groups());
        let left_width = if right.is_empty() { WIDTH - 56.0 } else { 440.0 };
        let plot = |left, width| Plot { left, width, top: 46.0, height: 250.0 };
        let quoted = left.iter().any(|group| self.quotes_paper(group.column));
        let slot = |n: usize| {
            let x = 12.0 + (n % LEGEND_COLUMNS) as f64 * (WIDTH / LEGEND_COLUMNS as f64);
            (x, 352.0 + (n / LEGEND_COLUMNS) as f64 * 22.0)
        };
        let (_, legend_end) = slot((self.rows.len() + usize::from(quoted)).max(1) - 1);
        let marks: String = left.iter().chain(&right).flat_map(|g| &g.bars).map(|bar| bar.ours.mark).collect();
        let notes = [('*', "* partial mean"), ('†', "† scored on fewer languages")];
        let mut notes: Vec<&str> = notes.iter().filter(|note| marks.contains(note.0)).map(|note| note.1).collect();
        let has_intervals = left.iter().flat_map(|group| &group.bars).any(|bar| bar.ours.margin.is_some());
        notes.extend(has_intervals.then_some("vertical lines are 95% intervals"));
        let height = legend_end + if notes.is_empty() { 14.0 } else { 36.0 };
        html! {
            svg xmlns="http://www.w3.org/2000/svg" viewBox={ "0 0 " (WIDTH) " " (height) } role="img"
                font-family="system-ui, sans-serif" aria-label="Mean nDCG@10 per row, and P@1 per language" {
                rect.backdrop width="100%" height="100%" fill="white" {}
                (self.panel("Mean nDCG@10", plot(44.0, left_width), &left))
                @if let Some(group) = right.first() {
                    @let title = format!("P@1 % per language, {}", clip(group.column.title(), 40));
                    (self.panel(&title, plot(536.0, WIDTH - 548.0), &right))
                }
                @for (n, row) in self.rows.iter().enumerate() {
                    @let (x, y) = slot(n);
                    rect x=(x) y=(y - 10.0) width="12" height="12" rx="2" fill=(colour(n)) {}
                    (label(x + 18.0, y, "start", &clip(&row.name, 15)))
                }
                @if quoted {
                    @let (x, y) = slot(self.rows.len());
                    (paper_mark(x, 12.0, y - 4.0))
                    (label(x + 18.0, y, "start", "paper's figure"))
                }
                (label(12.0, legend_end + 22.0, "start", &notes.join(";  ")))
            }
        }
    }

    /// Every suite whose nDCG@10 is in the table; failing any, every suite.
    fn suite_groups(&self) -> Vec<Group<'_>> {
        let mut suites = self.suites();
        if suites.len() > 1 {
            suites.retain(|&suite| Suite::named(suite) != Some(Suite::IndicPassages));
        }
        let group = |suite| {
            let column = Column { suite, metric: Metric::Ndcg10 };
            let bars = self.bars(|row| self.cell(row, column), |row| row.published(column));
            Group { name: column.title().into(), column, bars }
        };
        suites.into_iter().map(group).collect()
    }

    /// The languages of the first suite whose P@1 is in the table, and of own sets the group that has the most.
    fn language_groups(&self) -> Vec<Group<'_>> {
        let has_languages = |column: &Column| column.metric == Metric::P1 && !self.languages(column.suite).is_empty();
        let order = |it: &Column| (Suite::named(it.suite).is_none(), Reverse(self.languages(it.suite).len()));
        let Some(column) = self.columns().into_iter().filter(has_languages).min_by_key(order) else {
            return Vec::new();
        };
        let group = |language: &str| {
            let bars = self.bars(|row| row.language_cell(column, language), |_| None);
            Group { name: language.into(), column, bars }
        };
        self.languages(column.suite).into_iter().map(group).collect()
    }

    fn bars(&self, ours: impl Fn(&Row) -> Option<Cell>, paper: impl Fn(&Row) -> Option<f64>) -> Vec<Bar> {
        let bar = |(n, row)| Some(Bar { row: n, ours: ours(row)?, paper: paper(row) });
        self.rows.iter().enumerate().filter_map(bar).collect()
    }

    /// The axis runs from 0 to a whole number of fifths.
    fn panel(&self, title: &str, plot: Plot, groups: &[Group]) -> Markup {
        let tallest = groups.iter().flat_map(|group| &group.bars).map(Bar::top).fold(0.0, f64::max);
        let fifths = (tallest * 5.0).ceil().max(1.0);
        let y = |value: f64| plot.y(value * 5.0 / fifths);
        let percent = groups.first().is_some_and(|group| group.column.metric == Metric::P1);
        let tick = |n: f64| (n / fifths, if percent { format!("{}", 20.0 * n) } else { format!("{:.1}", n / 5.0) });
        let span = plot.width / groups.len().max(1) as f64;
        let most = groups.iter().map(|group| group.bars.len()).max().unwrap_or(1);
        let pitch = (0.88 * span / most as f64).min(48.0);
        html! {
            text x=(plot.left - 32.0) y="22" font-size="14" font-weight="600" fill="currentColor" { (title) }
            (plot.grid((0..=fifths as u32).map(|n| tick(n.into()))))
            @for (n, group) in groups.iter().enumerate() {
                @let centre = short(plot.left + (n as f64 + 0.5) * span);
                (label(centre, y(0.0) + 20.0, "middle", &clip(&group.name, (span / 7.0) as usize)))
                @for (n, bar) in group.bars.iter().enumerate() {
                    @let x = short(centre + (n as f64 - group.bars.len() as f64 / 2.0 + 0.05) * pitch);
                    @let (width, top) = (short(0.9 * pitch), y(bar.ours.value));
                    @let value = group.column.show(bar.ours.value);
                    rect x=(x) y=(top) width=(width) height=(short(y(0.0) - top)) fill=(colour(bar.row)) {
                        title { (one_line(&format!("{}, {}: {value}", self.rows[bar.row].name, group.name))) }
                    }
                    @if bar.ours.margin.is_some() {
                        @let (middle, [low, high]) = (short(x + width / 2.0), bar.ends().map(y));
                        line x1=(middle) x2=(middle) y1=(low) y2=(high) stroke="currentColor" opacity="0.6" {}
                    }
                    @if let Some(paper) = bar.paper { (paper_mark(x, width, y(paper))) }
                    // At the bar's foot where it fits, so that it is not taken for the paper's figure.
                    @let fits = y(0.0) - top > 20.0;
                    @let (foot, ink) = if fits { (y(0.0), "#111") } else { (y(bar.top()), "currentColor") };
                    text x=(short(x + width / 2.0)) y=(short(foot - 5.0)) text-anchor="middle" font-size="9" fill=(ink) {
                        @if pitch >= LABELLED_PITCH { (value.strip_prefix('0').unwrap_or(&value)) }
                        (bar.ours.mark)
                    }
                }
            }
        }
    }
}

fn paper_mark(x: f64, width: f64, y: f64) -> Markup {
    html! { line x1=(x) x2=(short(x + width)) y1=(y) y2=(y) stroke="currentColor" stroke-width="2" {} }
}

/// SVG text does not wrap. Cuts between graphemes, so that no vowel sign is parted from its letter.
fn clip(text: &str, length: usize) -> String {
    let text = one_line(text);
    match text.grapheme_indices(true).nth(length.max(2)) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::study::report::tests::report;

    #[test]
    fn bars_are_as_tall_as_their_scores() {
        let svg = report().svg();
        let height = |title: &str| {
            let (before, _) = svg.split_once(&format!("<title>{title}</title>")).unwrap();
            before.rsplit_once("height=\"").unwrap().1.split('"').next().unwrap().parse::<f64>().unwrap()
        };
        // The left axis ends at 0.4 and the right one at 100%; both are 250 high.
        assert!((height("both, Bharat-NanoBEIR: 0.250") - 156.25).abs() < 0.1);
        assert_eq!([height("both, hi: 50.0"), height("both, mr: 100.0")], [125.0, 250.0]);
        assert!(svg.contains("one, mr: 12.5") && !svg.contains("one, hi"));
    }

    #[test]
    fn long_names_are_cut_between_graphemes() {
        assert_eq!(clip("मराठी भाषा", 2), "मरा…");
        assert_eq!(clip("मराठी", 3), "मराठी");
    }
}
