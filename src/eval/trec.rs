//! TREC run and qrels files. Fields are split on ASCII white space; blank lines and `# comments` are skipped.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::Path;

use anyhow::{Result, bail};

use super::metrics::{DEPTH, Hit, Judgements, Rankings};
use crate::data;
use crate::error::problem;

/// Writes a run, with `prefix` before each query id. Scores are printed so that they read back exactly.
pub fn write_run(out: &mut impl Write, prefix: &str, rankings: &Rankings) -> io::Result<()> {
    for (query, hits) in rankings {
        let query = field(&format!("{prefix}{query}"));
        for (Hit { id, score }, rank) in hits.iter().zip(1..=DEPTH) {
            writeln!(out, "{query} Q0 {} {rank} {score} kern-train", field(id))?;
        }
    }
    Ok(())
}

pub fn write_qrels(out: &mut impl Write, prefix: &str, judgements: &Judgements) -> io::Result<()> {
    for (query, grades) in judgements {
        let query = field(&format!("{prefix}{query}"));
        grades.iter().try_for_each(|(id, grade)| writeln!(out, "{query} 0 {} {grade}", field(id)))?;
    }
    Ok(())
}

/// An id as one field. White space would split it.
fn field(id: &str) -> String {
    id.replace(|c: char| c.is_ascii_whitespace(), "%20")
}

/// Reads `query Q0 document rank score tag` lines. Like trec_eval, it ranks by the score as an f32, not by `rank`.
pub fn read_run(path: &Path) -> Result<Rankings> {
    let mut run: BTreeMap<String, BTreeMap<String, f32>> = BTreeMap::new();
    for_each_line(path, |line| {
        let fields: Vec<&str> = line.split_ascii_whitespace().collect();
        let [query, _, document, _, score, _, ..] = fields[..] else {
            let cause = format!("a line of a run has 6 fields, but this one has {}", fields.len());
            bail!(problem(cause, "write `query Q0 document rank score tag`, with spaces or tabs between them"));
        };
        let Some(score) = score.parse().ok().map(|score: f64| score as f32).filter(|score| score.is_finite()) else {
            bail!(problem(
                format!("the score {score:?} is not a finite number"),
                "write it like 0.25, or remove the line"
            ));
        };
        if run.entry(query.into()).or_default().insert(document.into(), score).is_some() {
            bail!(problem(format!("query {query:?} retrieves {document:?} twice"), "keep one of the two lines"));
        }
        Ok(())
    })?;
    let rank = |(query, scores): (String, BTreeMap<String, f32>)| {
        let mut hits: Vec<Hit> = scores.into_iter().map(|(id, score)| Hit { id, score }).collect();
        hits.sort_unstable();
        (query, hits)
    };
    Ok(run.into_iter().map(rank).collect())
}

/// Reads a table of judgements, or `query 0 document grade` lines. BEIR's own header is known in a pipe too.
pub fn read_qrels(path: &Path) -> Result<Judgements> {
    if is_table(path) {
        let by_field = |grades: BTreeMap<String, i32>| grades.into_iter().map(|(id, n)| (field(&id), n)).collect();
        return Ok(data::judgements(path)?.into_iter().map(|(id, grades)| (field(&id), by_field(grades))).collect());
    }
    let (mut judgements, mut is_beir) = (Judgements::new(), false);
    for_each_line(path, |line| {
        if line.to_lowercase().split_ascii_whitespace().eq(["query-id", "corpus-id", "score"]) {
            is_beir = true;
            return Ok(());
        }
        let fields: Vec<&str> =
            if is_beir { line.split('\t').map(str::trim).collect() } else { line.split_ascii_whitespace().collect() };
        let ((true, &[query, document, grade]) | (false, &[query, _, document, grade])) = (is_beir, &fields[..]) else {
            let cause = format!("a judgement has {} fields, but this line has {}", 4 - u8::from(is_beir), fields.len());
            bail!(problem(
                cause,
                "write `query 0 document grade`, or `query-id corpus-id score` with tabs and that header"
            ));
        };
        let Ok(grade) = grade.trim_end_matches(".0").parse() else {
            bail!(problem(format!("the grade {grade:?} is not a whole number"), "use grades such as 0, 1, 2"));
        };
        let earlier = judgements.entry(field(query)).or_default().insert(field(document), grade);
        if earlier.is_some_and(|earlier| earlier != grade) {
            bail!(problem(format!("query {query:?} has two grades for {document:?}"), "keep one of the two lines"));
        }
        Ok(())
    })?;
    Ok(judgements)
}

/// Whether `path` is named like a table and does not start like a TREC file, as MS MARCO's `qrels.dev.tsv` does.
fn is_table(path: &Path) -> bool {
    if !data::has_known_format(path) {
        return false;
    }
    let mut is_trec = false;
    // The table's reader explains a file that is not text.
    let _ = for_each_line(path, |line| {
        let fields: Vec<&str> = line.split_ascii_whitespace().collect();
        is_trec = matches!(fields[..], [_, _, _, grade] if grade.parse::<f64>().is_ok());
        bail!("one line is enough")
    });
    !is_trec
}

fn for_each_line(path: &Path, mut visit: impl FnMut(&str) -> Result<()>) -> Result<()> {
    // An id can start with `#`, so a comment needs a space after it.
    let is_comment = |line: &str| line.split_whitespace().next().is_none_or(|word| word.chars().all(|c| c == '#'));
    data::lines(path, |line| if is_comment(line) { Ok(()) } else { visit(line.trim()) })
}

#[cfg(test)]
mod tests {
    use std::fs::File;

    use super::*;
    use crate::eval::{Metric, Metrics, Scores, SetName};

    fn score(qrels: &Path, run: &Path, exclude_self: bool) -> Scores {
        let set = SetName { task: String::new(), language: None };
        Scores::new(set, &mut read_run(run).unwrap(), &read_qrels(qrels).unwrap(), exclude_self)
    }

    /// tests/make_trec_fixture.py wrote the expected values with trec_eval's own code.
    fn assert_equals_trec_eval(key: &str, exclude_self: bool) {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/trec");
        let expected: BTreeMap<String, BTreeMap<String, Metrics>> =
            serde_json::from_reader(File::open(folder.join("expected.json")).unwrap()).unwrap();
        let ours = score(&folder.join("qrels.txt"), &folder.join("run.txt"), exclude_self).per_query;
        assert!(ours.keys().eq(expected[key].keys()));
        for (query, expected) in &expected[key] {
            for metric in Metric::ALL {
                assert!((ours[query][metric] - expected[metric]).abs() < 1e-12, "{metric:?} of query {query}");
            }
        }
    }

    #[test]
    fn p26_metrics_equal_trec_evals_with_grades_ties_and_missing_documents() {
        assert_equals_trec_eval("kept", false);
    }

    #[test]
    fn p27_excluding_self_matches_equals_beirs_convention() {
        assert_equals_trec_eval("excluded", true);
    }

    #[test]
    #[ignore = "needs KERN_TEST_DATA"]
    fn p26_metrics_equal_trec_evals_published_output() {
        let folder = Path::new(&std::env::var("KERN_TEST_DATA").unwrap()).join("trec_eval");
        let scores = score(&folder.join("qrels.test"), &folder.join("results.test"), false);
        let published = std::fs::read_to_string(folder.join("out.test.aq")).unwrap();
        let published: Vec<Vec<&str>> = published.lines().map(|line| line.split_whitespace().collect()).collect();
        let measures = [
            ("ndcg_cut_10", Metric::Ndcg10),
            ("success_1", Metric::P1),
            ("success_5", Metric::Hit5),
            ("recall_100", Metric::Recall100),
        ];
        for (query, metrics) in scores.per_query.iter().chain([(&"all".to_owned(), &scores.mean())]) {
            for (measure, metric) in measures {
                let value = format!("{:.4}", metrics[metric]);
                assert!(published.contains(&vec![measure, query, &value]), "{measure} {query} {value}");
            }
        }
        assert_eq!(format!("{:.4}", scores.mean()[Metric::Ndcg10]), "0.3016");
    }
}
