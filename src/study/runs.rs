//! Rows and reports from the folders of runs and studies.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::curves::{StageCurves, Step};
use super::folder::{self, RESULTS};
use super::report::{Report, Row};
use crate::data::{self, LANGUAGES};
use crate::error::problem;
use crate::model::Precision;
use crate::recipe::{Sampling, Stage};
use crate::run::{Drawn, LOG, Run, StageRecord};
use crate::text::distinct;

impl Row {
    /// A run's stages and curves, as far as it has come, with no name or scores.
    pub(super) fn of_run(run: &Run) -> Result<Self> {
        let (path, log) = (run.folder.join(LOG), run.log_lines(0..usize::MAX)?);
        let log = String::from_utf8_lossy(&log);
        let step = |(line, number)| {
            let damaged = |error| problem(format!("{}:{number}: {error}", path.display()), "remove the line");
            serde_json::from_str(line).map_err(damaged)
        };
        let steps: Vec<Step> = log.lines().zip(1..).map(step).collect::<Result<_>>()?;
        let stages: Vec<_> = run.manifest.stages.iter().map(describe).collect();
        let (curves, log) = (StageCurves::from_log(&steps), Some(data::hash(&log)));
        Ok(Self { stages: stages.join(" → "), curves, log, ..Self::default() })
    }
}

/// What a stage really trained on, as in "en 100K + Indic 100K, LoRA on 7 projections".
fn describe(StageRecord { settings, drawn }: &StageRecord) -> String {
    let part = |label: &str, rows: usize| match rows % 1000 {
        0 => format!("{label} {}K", rows / 1000),
        _ => format!("{label} {rows}"),
    };
    let is_indic = |source: &Drawn| LANGUAGES.iter().any(|language| language.code == source.label);
    let parts = drawn.chunk_by(|a, b| is_indic(a) && is_indic(b)).map(|sources| match sources {
        [one] => part(&one.label, one.rows),
        several => part("Indic", several.iter().map(|source| source.rows).sum()),
    });
    let mut words = vec![if drawn.is_empty() { settings.name.clone() } else { parts.collect::<Vec<_>>().join(" + ") }];
    words.extend(settings.steps.map(|steps| format!("{steps} steps")));
    words.extend((settings.epochs > 1 && settings.steps.is_none()).then(|| format!("{} epochs", settings.epochs)));
    let targets = &settings.targets;
    words.extend((*targets != Stage::default().targets).then(|| format!("LoRA on {} projections", targets.len())));
    words.extend((settings.precision != Precision::Bf16).then(|| format!("{} products", settings.precision)));
    words.extend(match settings.sampling {
        Sampling::Proportional => None,
        Sampling::Adaptive => Some("adaptive sampling".into()),
        Sampling::Temperature(temperature) => Some(format!("sampling at temperature {temperature}")),
        Sampling::Weights(_) => Some("weighted sampling".into()),
    });
    words.extend(settings.mine.map(|_| "mined negatives".into()));
    words.extend(settings.keep_best.then(|| "best checkpoint".into()));
    words.join(", ")
}

impl Report {
    /// One report on runs and studies. With several folders, rows go by their paths.
    pub fn of_folders(folders: &[PathBuf]) -> Result<Self> {
        let mut reports = folders.iter().map(|folder| Self::of_folder(folder)).collect::<Result<Vec<_>>>()?;
        if reports.len() == 1 {
            return Ok(reports.remove(0));
        }
        let description = distinct(reports.iter().map(|report| report.description.as_str())).join(" ");
        let mut rows = Vec::new();
        for (folder, report) in folders.iter().zip(reports) {
            let path =
                |row: &Row| if is_study(folder) { folder.join(&row.name) } else { folder.components().collect() };
            rows.extend(report.rows.into_iter().map(|row| Row { name: path(&row).display().to_string(), ..row }));
        }
        Ok(Self { title: "Training runs".into(), description, rows, comparisons: Vec::new() })
    }

    fn of_folder(folder: &Path) -> Result<Self> {
        if is_study(folder) {
            return folder::read(&folder.join(RESULTS));
        }
        let (run, name, study) = (Run::open(folder)?, folder.display().to_string(), folder.join(".."));
        let row = Row::of_run(&run)?;
        if row.curves.is_empty() {
            eprintln!("warning: {name} has not taken a step yet");
        }
        // The log holds each step's time, so it tells the run that was scored from any other in its place.
        let study: Option<Self> = is_study(&study).then(|| folder::read(&study.join(RESULTS))).transpose()?;
        let own_name = folder.canonicalize()?.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let mut runs = study.iter().flat_map(|study| &study.rows).flat_map(Row::runs);
        let mut scored = runs.find(|it| it.log == row.log && it.name == own_name).cloned().unwrap_or(row);
        if !std::mem::take(&mut scored.more_seeds).is_empty() {
            scored.intervals.clear();
        }
        let description = format!("Trained from {}, with seed {}.", run.manifest.base.name, run.manifest.seed);
        Ok(Self { title: name, description, rows: vec![Row { name: own_name, ..scored }], comparisons: Vec::new() })
    }
}

fn is_study(folder: &Path) -> bool {
    folder.join(RESULTS).is_file()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stage_is_described_with_what_sets_it_apart_from_one_on_the_same_rows() {
        let settings = Stage { sampling: Sampling::Adaptive, keep_best: true, ..Stage::default() };
        let drawn = ["en", "hi", "ta"].map(|label| Drawn {
            label: label.into(),
            rows: 1000,
            fingerprint: "".into(),
            held_out: None,
        });
        let words = describe(&StageRecord { settings, drawn: drawn.into() });
        assert_eq!(words, "en 1K + Indic 2K, adaptive sampling, best checkpoint");
    }
}
