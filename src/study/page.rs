//! The report as one HTML page that needs no other file, script or network.

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::chart::colour;
use super::curves::Kind;
use super::report::{Cell, Column, Report, Row};
use crate::data::LANGUAGES;
use crate::text::distinct;

impl Report {
    pub fn html(&self) -> String {
        let page = html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    title { (self.title) }
                    style { (PreEscaped(include_str!("page.css"))) }
                }
                body {
                    h1 { (self.title) }
                    p.quiet { (self.description) }
                    @if !self.suites().is_empty() {
                        h2 { "Results" }
                        (self.results())
                        ul.notes.quiet { @for note in self.notes() { li { (note) } } }
                        @if !self.comparisons.is_empty() { (self.comparison_table()) }
                        h2 { "Figure 1" }
                        .card.figure { (self.figure()) }
                        (self.results_by_language())
                    }
                    (self.curves())
                }
            }
        };
        page.into_string()
    }

    fn results(&self) -> Markup {
        let columns = self.columns();
        let span = |column: &Column| 1 + usize::from(self.quotes_paper(*column));
        html! {
            .card { table {
                thead {
                    tr {
                        th.name rowspan="2" { "Row" }
                        th.name rowspan="2" { "Stages" }
                        @for suite in columns.chunk_by(|a, b| a.suite == b.suite) {
                            th.suite colspan=(suite.iter().map(span).sum::<usize>()) { (suite[0].title()) }
                        }
                    }
                    tr { @for &column in &columns {
                        th.first { (column.heading()) }
                        @if self.quotes_paper(column) { th.paper { "paper" } }
                    } }
                }
                tbody { @for (n, row) in self.rows.iter().enumerate() { tr {
                    (row_name(n, row))
                    td.stages { (row.stages) }
                    @for &column in &columns {
                        td.first { (value(column, self.cell(row, column))) }
                        @if self.quotes_paper(column) {
                            td.paper { @if let Some(value) = row.published(column) { (column.show(value)) } }
                        }
                    }
                } } }
            } }
        }
    }

    /// A table for each column of the results whose suite has several languages.
    fn results_by_language(&self) -> Markup {
        let columns = self.columns().into_iter().map(|column| (column, self.languages(column.suite)));
        let columns: Vec<_> = columns.filter(|(_, languages)| languages.len() > 1).collect();
        html! {
            @if !columns.is_empty() { h2 { "By language" } }
            @for (column, languages) in columns { .card { table {
                caption { (column.title()) span.quiet { " · " (column.heading()) } }
                thead { tr {
                    th.name { "Row" }
                    @for &code in &languages { th {
                        @if let Some(language) = LANGUAGES.iter().find(|language| language.code == code) {
                            span.native lang=(code) { (language.native) } " "
                        }
                        (code)
                    } }
                } }
                tbody { @for (n, row) in self.rows.iter().enumerate() { @if row.suite(column.suite).is_some() { tr {
                    (row_name(n, row))
                    @for language in &languages { td { (value(column, row.language_cell(column, language))) } }
                } } } }
            } } }
        }
    }

    fn comparison_table(&self) -> Markup {
        let lines = self.comparison_lines();
        let class = |at: usize| (!(2..7).contains(&at)).then_some("name");
        html! {
            h2 { "Comparisons" }
            .card { table {
                thead { tr { @for (at, text) in lines[0].iter().enumerate() { th class=[class(at)] { (text) } } } }
                tbody { @for line in &lines[1..] { tr {
                    @for (at, text) in line.iter().enumerate() { td class=[class(at)] { (text) } }
                } } }
            } }
            p.notes.quiet { (self.comparison_note()) }
        }
    }

    /// A section for each kind of chart that some stage has.
    fn curves(&self) -> Markup {
        let stages = || self.rows.iter().flat_map(|row| row.curves.iter().map(move |stage| (row, stage)));
        let languages = distinct(
            stages()
                .flat_map(|(_, stage)| Kind::ALL.into_iter().flat_map(|kind| stage.lines(kind)))
                .map(|(name, _)| name),
        );
        let colour_of = |name: &str| colour(1 + languages.iter().take_while(|other| other.as_str() != name).count());
        html! {
            @for kind in Kind::ALL {
                @let shown = || stages().filter(|(_, stage)| kind == Kind::Loss || stage.lines(kind).next().is_some());
                @if shown().next().is_some() {
                    h2 { (kind.title()) }
                    p.quiet { (kind.caption()) }
                    .losses { @for (row, stage) in shown() { figure.card {
                        figcaption { (row.name) span.quiet {
                            " · " (stage.stage) @if !row.more_seeds.is_empty() { " · first seed" }
                        } }
                        (stage.chart(kind, colour_of))
                        ul.legend {
                            @if kind == Kind::Loss { li { (swatch("currentColor")) "all rows" } }
                            @for (name, _) in stage.lines(kind) { li { (swatch(colour_of(name))) (name) } }
                        }
                    } } }
                }
            }
        }
    }
}

fn row_name(n: usize, row: &Row) -> Markup {
    html! { th.name scope="row" { (swatch(colour(n))) (row.name) } }
}

fn swatch(colour: &'static str) -> Markup {
    html! { span.swatch style={ "background:" (colour) } {} }
}

fn value(column: Column, cell: Option<Cell>) -> Markup {
    html! {
        @if let Some(cell) = cell {
            (column.show(cell.value))
            @if !cell.mark.is_empty() { span.mark { (cell.mark) } }
            @if let Some(margin) = cell.margin { span.margin { "±" (column.show(margin)) } }
        } @else { span.quiet { "–" } }
    }
}

#[cfg(test)]
mod tests {
    use crate::study::Report;
    use crate::study::curves::StageCurves;
    use crate::study::curves::tests::log;
    use crate::study::report::PAPER_NOTE;
    use crate::study::report::tests::report;

    #[test]
    fn the_page_has_the_table_the_figure_and_the_curves_and_loads_nothing() {
        let mut report = report();
        report.rows[0].curves = StageCurves::from_log(&[log("first", 50), log("second", 1)].concat());
        let page = report.html();
        for part in ["75.0</td><td class=\"paper\">70.7", &PAPER_NOTE.replace('"', "&quot;"), &report.svg(), "मराठी"]
        {
            assert!(page.contains(part), "{part}");
        }
        // Three lines in the first stage; the second has a lone language, so only its loss is drawn.
        assert_eq!(page.matches("<polyline").count(), 4);
        for part in ["<script", "<link", "src=", "href=", "url(", "@import", "NaN", "inf"] {
            assert!(!page.contains(part), "{part}");
        }
    }

    #[test]
    fn users_text_stays_text_wherever_it_appears() {
        let mut report = report();
        report.rows[0].curves = StageCurves::from_log(&log("first", 3));
        let mut json = serde_json::to_string(&report).unwrap();
        for text in ["A study", "One seed.", "both", "En → Indic", "indic-passages", "NQ", "mr", "first", "rare"] {
            json = json.replace(&format!("\"{text}\""), &format!(r#""<x>\"&हि{text}""#));
        }
        let report: Report = serde_json::from_str(&json).unwrap();
        for output in [report.html(), report.svg()] {
            assert!(output.contains("&lt;x&gt;&quot;&amp;हिboth"));
            assert!(!output.contains("<x>") && !output.contains("\"&हि"));
        }
    }

    #[test]
    fn validation_and_weights_are_drawn_only_for_the_stages_that_log_them() {
        let line = |step: u32, rest: &str| {
            let line = format!(r#"{{"stage": "mixed", "step": {step}, "loss": 1, "languages": {{}}{rest}}}"#);
            serde_json::from_str(&line).unwrap()
        };
        let logged = r#", "weights": {"en": 0.1, "ml": 0.9}, "validation": {"ml": {"loss": 2, "p@1": 0.25}}"#;
        let mut report = report();
        report.rows[0].curves = StageCurves::from_log(&log("first", 3));
        assert!(!report.html().contains("Validation") && !report.html().contains("Sampling"));
        report.rows[1].curves = StageCurves::from_log(&[line(1, ""), line(2, logged)]);
        let page = report.html();
        let section = |title: &str| page.split("<h2>").find(|part| part.starts_with(title)).unwrap();
        // The plot runs from y = 200 up to 10, and the last step is at x = 446.
        for (title, lines, point) in
            [("Validation loss", 1, "446,200"), ("Validation P@1", 1, "446,81.3"), ("Sampling", 2, "446,29")]
        {
            assert_eq!(section(title).matches("<polyline").count(), lines);
            assert!(section(title).contains(&format!("{point}\"")), "{}", section(title));
        }
    }

    #[test]
    fn a_run_without_scores_gets_only_its_curves() {
        let mut report = report();
        report.rows.iter_mut().for_each(|row| row.suites.clear());
        report.rows[0].curves = StageCurves::from_log(&log("first", 3));
        let page = report.html();
        assert!(page.contains("Training loss") && !page.contains("<table"));
    }
}
