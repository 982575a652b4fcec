//! `kern-train score`

use std::io::{Write, stdout};
use std::path::PathBuf;

use anyhow::{Result, bail};

use crate::error::problem;
use crate::eval::{Scores, SetName, SuiteScores, trec};

/// Scores a TREC run file against judgements, as `trec_eval -c` does
#[derive(clap::Args)]
#[command(after_help = "Example:\n  kern-train score scifact/qrels/test.tsv run.trec")]
pub struct Args {
    /// Judgements: `query 0 document grade` lines, or a BEIR qrels table
    qrels: PathBuf,
    /// Rankings: `query Q0 document rank score tag` lines
    trec_run: PathBuf,
    /// Leave out a document that has its query's id, as BEIR does
    #[arg(long)]
    exclude_self: bool,
    /// Print a line of JSON
    #[arg(long)]
    json: bool,
}

impl Args {
    pub fn run(self) -> Result<()> {
        let (judgements, mut rankings) = (trec::read_qrels(&self.qrels)?, trec::read_run(&self.trec_run)?);
        let common = rankings.keys().filter(|query| judgements.contains_key(*query)).count();
        if common == 0 {
            let cause = format!("no query of {} is judged in {}", self.trec_run.display(), self.qrels.display());
            bail!(problem(cause, "give the judgements of the same set and split, with the same query ids"));
        }
        if common < judgements.len() {
            eprintln!("warning: judged queries that the run lacks, counted as 0: {}", judgements.len() - common);
        }
        if common < rankings.len() {
            eprintln!("warning: queries of the run with no judgement, left out: {}", rankings.len() - common);
        }
        let task = self.trec_run.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let scores = Scores::new(SetName { task, language: None }, &mut rankings, &judgements, self.exclude_self);
        if self.json {
            writeln!(stdout(), "{}", scores.json())?;
        } else {
            write!(stdout(), "{}", SuiteScores::new("run", vec![scores]))?;
        }
        Ok(())
    }
}
