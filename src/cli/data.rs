//! `kern-train data`: what training would read.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::Result;
use serde_json::json;

use crate::data::{self, Columns, Loaded, Options, Source, Triplet};
use crate::output::{self, Output};

/// Shows the rows that each source gives, and writes them as training would read them
#[derive(clap::Args)]
#[command(after_help = "Example:\n  kern-train data hi=questions.csv --triplets triplets.jsonl")]
pub struct Args {
    /// A file, a folder or a hub data set
    #[arg(required = true, value_name = "[LANG=]PATH")]
    sources: Vec<Source>,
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
}

impl Args {
    pub fn run(mut self) -> Result<()> {
        for source in &mut self.sources {
            (source.samples, source.columns) = (self.samples, self.columns.clone().unwrap_or_default());
        }
        let inputs: Vec<_> = self.sources.iter().map(|source| source.path.as_ref()).collect();
        output::check_apart(&self.triplets, &inputs)?;
        let triplets = self.triplets.as_deref().map(Output::create).transpose()?;
        let options = Options { seed: self.seed, negatives: self.negatives, holdout: self.holdout };
        let loaded = data::load(&self.sources, &options)?;
        if let Some(file) = triplets {
            write_triplets(file, loaded.iter().flat_map(|source| &source.rows))?;
        }
        let mut out = io::stdout().lock();
        if !self.json {
            writeln!(out, "     used  with negative     usable   held out    dropped  source")?;
        }
        for (source, loaded) in self.sources.iter().zip(&loaded) {
            let Loaded { label, rows, usable, held, dropped, skipped, fingerprint, .. } = loaded;
            let (used, hard) = (rows.len(), rows.iter().filter(|row| !row.negatives.is_empty()).count());
            if self.json {
                let line = json!({
                    "source": label, "path": source.path, "used": used, "with_negative": hard, "usable": usable,
                    "held_out": held, "dropped": dropped.total(), "dropped_rows": dropped, "skipped_passages": skipped,
                    "fingerprint": fingerprint,
                });
                writeln!(out, "{line}")?;
            } else {
                writeln!(out, "{used:9} {hard:14} {usable:10} {held:10} {:10}  {label}", dropped.total())?;
            }
        }
        Ok(())
    }
}

pub(super) fn write_triplets<'a>(mut file: Output, rows: impl IntoIterator<Item = &'a Triplet>) -> Result<()> {
    for row in rows {
        let negatives: Vec<&str> = row.negatives.iter().map(|passage| &*passage.text).collect();
        writeln!(file, "{}", json!({"query": row.query, "positive": row.positive.text, "negatives": negatives}))?;
    }
    file.finish()
}
