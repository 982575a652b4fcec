//! `kern-train mine`

use std::path::PathBuf;

use anyhow::Result;
use serde_json::Value;

use super::common::EncoderFlags;
use super::data::{line_of, write_lines};
use crate::backend::Machine;
use crate::data::{self, Columns, Corpus, Detail, Loaded, Options, Source, Triplet};
use crate::output::{self, Output};
use crate::recipe::{Mining, Ranks};

const EXAMPLES: &str = "\
Examples:
  kern-train mine bm25 hi=questions.csv --out triplets.jsonl
  kern-train mine run hi=questions.csv --ranks 5-100 --margin 0.05 --out triplets.jsonl";

/// Finds hard negatives for each row among its source's passages
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A hub name, a model folder, a run folder, or `bm25`
    model: String,
    /// A file, a folder or a hub data set
    #[arg(value_name = "[LANG=]PATH")]
    source: Source,
    /// Gets a line per row, with `query`, `positive`, `negatives` (hardest first) and any `id` and `title`
    #[arg(long, value_name = "FILE.jsonl")]
    out: PathBuf,
    /// The most negatives for a row
    #[arg(long, value_name = "N", default_value_t = 5)]
    negatives: usize,
    /// Take them from these places in the query's ranking
    #[arg(long, value_name = "FIRST-LAST", default_value_t)]
    ranks: Ranks,
    /// Take only passages that score below the positive, by this fraction of its score
    #[arg(long, value_name = "FRACTION")]
    margin: Option<f64>,
    /// Your own column names, as query=NAME,positive=NAME
    #[arg(long)]
    columns: Option<Columns>,
    #[command(flatten)]
    flags: EncoderFlags,
}

impl Args {
    pub fn run(self) -> Result<()> {
        let mining = Mining { negatives: self.negatives, ranks: self.ranks, margin: self.margin };
        mining.check()?;
        output::check_apart([&self.out], &[self.source.path.as_ref(), self.model.as_ref()])?;
        self.flags.run(&self.model, &[&self.out], |machine| self.mine(machine, &mining))
    }

    fn mine(&self, machine: &Machine, mining: &Mining) -> Result<()> {
        let file = machine.team.leads().then(|| Output::create(&self.out)).transpose()?;
        let sources = [Source { columns: self.columns.clone().unwrap_or_default(), ..self.source.clone() }];
        let Loaded { mut rows, details, .. } =
            data::load(&sources, &Options { seed: 0, negatives: 0, holdout: 0.0 })?.remove(0);
        let corpus = Corpus::of_source(&sources[0], &rows)?;
        let short = mining.mine(&mut *self.flags.retriever(machine, &self.model)?, &mut rows, &corpus, "mining")?;
        let Some(file) = file else { return Ok(()) };
        write_lines(file, rows.iter().zip(details).map(line))?;
        eprintln!("mined for {} rows among {} passages", rows.len(), corpus.len());
        if short > 0 {
            let (wanted, none) = (self.negatives, rows.iter().filter(|row| row.negatives.is_empty()).count());
            let cure = if self.margin.is_some() { "wider --ranks or a smaller --margin" } else { "wider --ranks" };
            eprintln!("warning: {short} rows have fewer than {wanted} negatives, {none} of them none; try {cure}");
        }
        Ok(())
    }
}

/// With the id and the title, without which a later `--holdout` would split articles and translations.
fn line((row, Detail { id, title, .. }): (&Triplet, Detail)) -> Value {
    let mut line = line_of(row);
    for (key, text) in [("id", id), ("title", title)] {
        if let Some(text) = text {
            line[key] = text.into();
        }
    }
    line
}
