//! `kern-train eval`

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use clap::ArgGroup;

use super::common::{EncoderFlags, results};
use crate::backend::Machine;
use crate::data::{Columns, Source, Task};
use crate::error::problem;
use crate::eval::{self, Rankings, Sets, Suite, SuiteScores, trec};
use crate::output::{self, Output};
use crate::run::Run;
use crate::text::{distinct, list};

const EXAMPLES: &str = "\
Examples:
  kern-train eval run --data hi=questions.csv
  kern-train eval bm25 --suite nanobeir
  kern-train eval intfloat/multilingual-e5-base --suite bharat-nanobeir --languages hi,ta";

/// Scores a model by nDCG@10, P@1, hit@5, MRR@10 and recall@100
#[derive(clap::Args)]
#[command(after_help = EXAMPLES, group = ArgGroup::new("sets").args(["suite", "data"]).required(true).multiple(true))]
pub struct Args {
    /// A hub name, a model folder, a run folder, or `bm25`
    model: String,
    /// A built-in suite, downloaded from the hub
    #[arg(long, value_name = "NAME", ignore_case = true)]
    suite: Vec<Suite>,
    /// Only these languages of the Indic suites, as in hi,ta
    #[arg(long, value_name = "CODES", value_delimiter = ',', requires = "suite")]
    languages: Vec<String>,
    /// A BEIR set, or a question-answer file, whose own passages are then searched
    #[arg(long, value_name = "[LANG=]PATH")]
    data: Vec<Source>,
    /// Your own column names, as query=NAME,positive=NAME
    #[arg(long, requires = "data")]
    columns: Option<Columns>,
    /// In the set of this name, leave out the document that has the query's id, as BEIR does
    #[arg(long, value_name = "SET")]
    exclude_self: Vec<String>,
    /// Write each query's best 100 documents as a TREC run
    #[arg(long, value_name = "FILE")]
    trec_run: Option<PathBuf>,
    /// Write the judgements that go with that run
    #[arg(long, value_name = "FILE")]
    trec_qrels: Option<PathBuf>,
    /// Print a line of JSON for each set
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    flags: EncoderFlags,
}

impl Args {
    pub fn run(self) -> Result<()> {
        let inputs: Vec<_> =
            self.data.iter().map(|source| &source.path).chain([&self.model]).map(AsRef::as_ref).collect();
        let outputs = || self.trec_run.iter().chain(&self.trec_qrels);
        output::check_apart(outputs(), &inputs)?;
        self.flags.run(&self.model, &Vec::from_iter(outputs().map(PathBuf::as_path)), |machine| self.score(machine))
    }

    fn score(&self, machine: &Machine) -> Result<()> {
        let create = |path: &Option<PathBuf>| path.as_deref().filter(|_| machine.team.leads()).map(Output::create);
        let (mut run, mut qrels) = (create(&self.trec_run).transpose()?, create(&self.trec_qrels).transpose()?);
        let groups = self.open()?;
        if let Some(trained) = Run::find(self.model.as_ref())? {
            for sets in &groups {
                sets.overlaps(&trained)?.iter().for_each(|overlap| eprintln!("warning: {overlap}"));
            }
        }
        let (mut retriever, mut out) = (self.flags.retriever(machine, &self.model)?, results(machine));

        let several = groups.iter().flat_map(|sets| &sets.tasks).count() > 1;
        for (n, Sets { name, tasks, missing }) in groups.into_iter().enumerate() {
            let mut sets = Vec::new();
            for task in &tasks {
                let exclude_self = self.exclude_self.contains(&task.name);
                let (rankings, scores) = eval::rank_and_score(&mut *retriever, task, exclude_self)?;
                warn_of_self_matches(task, &rankings);
                // Sets can have the same query ids, and here they share a file.
                let language = task.language.as_ref().map_or(String::new(), |language| format!("{language}/"));
                let prefix = if several { format!("{language}{}/", task.name) } else { String::new() };
                run.iter_mut().try_for_each(|file| trec::write_run(file, &prefix, &rankings))?;
                qrels.iter_mut().try_for_each(|file| trec::write_qrels(file, &prefix, &task.judgements))?;
                if self.json {
                    writeln!(out, "{}", scores.json())?;
                }
                sets.push(scores);
            }
            if !self.json {
                write!(out, "{}{}", if n > 0 { "\n" } else { "" }, SuiteScores { name, sets, missing })?;
            }
        }
        run.into_iter().chain(qrels).try_for_each(Output::finish)
    }

    /// Every set is downloaded and checked before any is scored. The user's own come first, as they fail soonest.
    fn open(&self) -> Result<Vec<Sets>> {
        let mut groups = Vec::new();
        if !self.data.is_empty() {
            let columns = self.columns.clone().unwrap_or_default();
            let sources = self.data.iter().map(|source| Source { columns: columns.clone(), ..source.clone() });
            groups.push(Sets::open("set", &sources.collect::<Vec<_>>())?);
        }
        for suite in distinct(self.suite.iter().copied()) {
            groups.push(suite.open(&self.languages)?);
        }
        let names = distinct(groups.iter().flat_map(|sets| &sets.tasks).map(|task| task.name.as_str()));
        ensure!(!names.is_empty(), problem("the hub has none of these sets", "check HF_ENDPOINT, or use --data"));
        if let Some(unknown) = self.exclude_self.iter().find(|name| !names.contains(&name.as_str())) {
            bail!(problem(format!("--exclude-self: no set is called {unknown:?}"), format!("use {}", list(names))));
        }
        Ok(groups)
    }
}

/// Some corpora, such as ArguAna's, hold the queries themselves. In others, an id is shared only by chance.
fn warn_of_self_matches(task: &Task, rankings: &Rankings) {
    let finds_itself = |query: &&String| rankings[*query].first().is_some_and(|hit| hit.id == **query);
    let count = rankings.keys().filter(finds_itself).filter(|&id| !task.judgements[id].contains_key(id)).count();
    if 2 * count > rankings.len() {
        let name = &task.name;
        eprintln!("warning: {count} queries of {name} retrieve themselves first; --exclude-self {name:?} prevents it");
    }
}
