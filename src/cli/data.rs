//! `kern-train data`: what training would read, and a check-up of it.

use std::io::{Write, stdout};
use std::path::PathBuf;

use anyhow::Result;
use serde::Serialize;
use serde_json::{Value, json};

use super::common::ModelFlags;
use crate::data::{self, Columns, Loaded, Options, Source, Triplet};
use crate::eval::{Checkup, Fit, Sets, Suite, Tested};
use crate::model::Tokenizer;
use crate::output::{self, Output};
use crate::recipe::Recipe;
use crate::text::{align, distinct};
use crate::train;

const EXAMPLES: &str = "\
Examples:
  kern-train data hi=questions.csv --triplets triplets.jsonl
  kern-train data hi=hi.csv ml=ml.csv --model CohereLabs/tiny-aya-global --eval hi=test.csv";

#[rustfmt::skip]
const HEADER: [&str; 11] = [
    "used", "with negative", "usable", "held out", "dropped", "duplicates", "overlap", "tokens/word", "passages cut",
    "answers cut", "source",
];
/// The distinct passages to tokenize: in all, and at least for each source.
const MEASURED: usize = 30_000;
const FEWEST_MEASURED: usize = 1_000;

/// Checks the rows that each source gives, and writes them as training would read them
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A file, a folder or a hub data set
    #[arg(required = true, value_name = "[LANG=]PATH")]
    sources: Vec<Source>,
    /// Measure how this model's tokenizer and length limit treat the passages
    #[arg(long)]
    model: Option<String>,
    /// Count the rows that share a question or a passage with this evaluation set
    #[arg(long, value_name = "[LANG=]PATH")]
    eval: Vec<Source>,
    /// Or with this built-in suite
    #[arg(long, value_name = "NAME", ignore_case = true)]
    suite: Vec<Suite>,
    /// Write a line per row, with `query`, `positive` and `negatives`
    #[arg(long, value_name = "FILE.jsonl")]
    triplets: Option<PathBuf>,
    /// Print a JSON line per source
    #[arg(long)]
    json: bool,
    /// Draw this many rows from each source
    #[arg(long, value_name = "N")]
    samples: Option<usize>,
    /// Decides the samples, the hard negatives and the held-out rows
    #[arg(long, value_name = "N", default_value_t = 42)]
    seed: u64,
    /// Keep back this fraction of the articles or passages
    #[arg(long, value_name = "FRACTION", default_value_t = 0.0)]
    holdout: f64,
    /// The most hard negatives for a row
    #[arg(long, value_name = "N", default_value_t = 1)]
    negatives: usize,
    /// Your own column names, as query=NAME,positive=NAME,negative=NAME+NAME
    #[arg(long, value_name = "FIELD=NAME,...")]
    columns: Option<Columns>,
    #[command(flatten)]
    flags: ModelFlags,
}

impl Args {
    pub fn run(mut self) -> Result<()> {
        let columns = self.columns.clone().unwrap_or_default();
        for source in &mut self.sources {
            (source.samples, source.columns) = (self.samples, columns.clone());
        }
        let inputs: Vec<_> = self
            .sources
            .iter()
            .chain(&self.eval)
            .map(|source| &source.path)
            .chain(&self.model)
            .map(AsRef::as_ref)
            .collect();
        output::check_apart(&self.triplets, &inputs)?;
        let triplets = self.triplets.as_deref().map(Output::create).transpose()?;
        let (tokenizer, tested) = (self.tokenizer()?, self.tested(&columns)?);
        let options = Options { seed: self.seed, negatives: self.negatives, holdout: self.holdout };
        let loaded = data::load(&self.sources, &options)?;
        if let Some(file) = triplets {
            write_lines(file, loaded.iter().flat_map(|source| &source.rows).map(line_of))?;
        }
        let most = FEWEST_MEASURED.max(MEASURED / loaded.len());
        let mut lines = vec![HEADER.map(String::from).to_vec()];
        for (source, loaded) in self.sources.iter().zip(&loaded) {
            let checkup = Checkup::of(loaded, &tested, tokenizer.as_ref().map(|tokenizer| (tokenizer, most)))?;
            let Loaded { label, rows, usable, held, dropped, skipped, fingerprint, .. } = loaded;
            checkup.findings().iter().for_each(|finding| eprintln!("warning: {label}: {}", finding.text));
            let (used, hard) = (rows.len(), rows.iter().filter(|row| !row.negatives.is_empty()).count());
            if self.json {
                let counts = json!({
                    "source": label, "path": source.path, "used": used, "with_negative": hard, "usable": usable,
                    "held_out": held, "dropped": dropped.total(), "dropped_rows": dropped, "skipped_passages": skipped,
                    "fingerprint": fingerprint,
                });
                writeln!(stdout(), "{}", json!(Line { counts, checkup }))?;
            } else {
                let counts = [used, hard, *usable, *held, dropped.total(), checkup.duplicates];
                let shared = tested.names().next().map(|_| checkup.overlapping.to_string());
                let cells = counts.map(|count| count.to_string()).into_iter().chain([shared.unwrap_or_default()]);
                let fit = checkup.fit.map(|fit| cells_of(&fit, used)).unwrap_or_default();
                lines.push(cells.chain(fit).chain([label.clone()]).collect());
            }
        }
        // A column that nothing was measured for loses its heading, and so vanishes.
        for at in 0..HEADER.len() {
            if lines[1..].iter().all(|line| line[at].is_empty()) {
                lines[0][at].clear();
            }
        }
        Ok(write!(stdout(), "{}", if self.json { String::new() } else { align(&lines, 0..HEADER.len() - 1) })?)
    }

    /// Reading texts as it would in training. No weights are fetched.
    fn tokenizer(&self) -> Result<Option<Tokenizer>> {
        let recipe =
            |model: &String| Recipe { model: model.clone(), reading: self.flags.overrides(), ..Recipe::default() };
        self.model.as_ref().map(|model| Tokenizer::new(&train::open_model(&recipe(model))?)).transpose()
    }

    fn tested(&self, columns: &Columns) -> Result<Tested> {
        let own = Vec::from_iter(self.eval.iter().map(|set| Source { columns: columns.clone(), ..set.clone() }));
        let suites = distinct(&self.suite).into_iter().map(|suite| suite.open(&[]));
        let mut tested = Tested::default();
        for sets in [Sets::open("set", &own)].into_iter().chain(suites) {
            tested.add(&sets?)?;
        }
        Ok(tested)
    }
}

#[derive(Serialize)]
struct Line {
    #[serde(flatten)]
    counts: Value,
    #[serde(flatten)]
    checkup: Checkup,
}

fn cells_of(fit: &Fit, rows: usize) -> [String; 3] {
    let about = if fit.measured < rows { "~" } else { "" };
    let percent = |share: f64| format!("{about}{:.1}%", 100.0 * share);
    [
        format!("{about}{:.2}", fit.tokens_per_word),
        percent(fit.passages_cut),
        fit.answers_cut.map_or("-".into(), percent),
    ]
}

pub(super) fn line_of(row: &Triplet) -> Value {
    let negatives: Vec<&str> = row.negatives.iter().map(|passage| &*passage.text).collect();
    json!({"query": row.query, "positive": row.positive.text, "negatives": negatives})
}

pub(super) fn write_lines(mut file: Output, mut lines: impl Iterator<Item = Value>) -> Result<()> {
    lines.try_for_each(|line| writeln!(file, "{line}"))?;
    file.finish()
}
