//! `kern-train search`

use std::io::Write;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde_json::json;

use super::common::{EncoderFlags, results};
use crate::backend::Machine;
use crate::data::{self, Columns, Item, npy};
use crate::error::problem;
use crate::eval::{Bm25, Retriever, Stored};
use crate::text::{align, one_line};

const EXAMPLES: &str = "\
Examples:
  kern-train search run passages.txt \"Where does the Ganges rise?\"
  kern-train encode run passages.txt --out passages.npy
  kern-train search run passages.txt \"गंगा कहाँ से निकलती है?\" --vectors passages.npy";

/// Prints the best passages for each query
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A hub name, a model folder, a run folder, or `bm25`
    model: String,
    /// A passage per line, or a table or JSON Lines file with a `text` column
    corpus: PathBuf,
    /// Put quotes around a query of several words
    #[arg(required = true)]
    query: Vec<String>,
    /// The corpus's vectors, from `kern-train encode` with the same model
    #[arg(long, value_name = "FILE.npy")]
    vectors: Option<PathBuf>,
    /// Passages to print for each query
    #[arg(long, value_name = "N", default_value = "5")]
    top: NonZeroUsize,
    /// Your own column names, as text=NAME,id=NAME
    #[arg(long)]
    columns: Option<Columns>,
    /// Print a line of JSON for each passage
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    flags: EncoderFlags,
}

impl Args {
    pub fn run(self) -> Result<()> {
        let queries: Vec<&str> = self.query.iter().map(|query| query.trim()).collect();
        ensure!(!queries.contains(&""), problem("a query is empty", "give the words to search for"));
        self.flags.run(&self.model, &[], |machine| self.search(machine, &queries))
    }

    fn search(&self, machine: &Machine, queries: &[&str]) -> Result<()> {
        let passages = data::passages(&self.corpus, &self.columns.clone().unwrap_or_default())?;
        // The file's own ids may repeat, so the search goes by row.
        let rows = passages.iter().enumerate().map(|(row, item)| Item { id: row.to_string(), text: item.text.clone() });
        let corpus = rows.collect::<Vec<_>>().into();
        let found = self.retriever(machine, &passages)?.search(queries, &corpus, self.top.get(), "searching")?;

        let mut out = results(machine);
        for (n, (query, hits)) in queries.iter().zip(found).enumerate() {
            let mut lines = Vec::new();
            for (hit, rank) in hits.iter().zip(1..) {
                let Item { id, text } = &passages[hit.id.parse::<usize>()?];
                if self.json {
                    writeln!(
                        out,
                        "{}",
                        json!({"query": query, "rank": rank, "score": hit.score, "id": id, "text": text})
                    )?;
                }
                lines.push(vec![format!("{rank}."), format!("{:.4}", hit.score), format!("[{id}]"), text.to_string()]);
            }
            if !self.json {
                let table =
                    if hits.is_empty() { "no passage has any of its words\n".into() } else { align(&lines, 0..2) };
                write!(out, "{}{}\n{table}", if n > 0 { "\n" } else { "" }, one_line(query))?;
            }
        }
        Ok(())
    }

    fn retriever(&self, machine: &Machine, passages: &[Item]) -> Result<Box<dyn Retriever>> {
        let Some(path) = &self.vectors else { return self.flags.retriever(machine, &self.model) };
        ensure!(self.model != Bm25::NAME, problem("bm25 uses no vectors", "leave out --vectors"));
        let vectors = npy::Reader::open(path)?;
        npy::check_hashes(path, passages.iter().map(|passage| &*passage.text))?;
        Ok(Box::new(Stored { vectors, encoder: self.flags.load(machine, &self.model)? }))
    }
}
