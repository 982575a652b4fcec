//! The command line: a file per command. Results go to stdout, progress and warnings to stderr.

mod data;
mod eval;
mod score;
mod search;

use anyhow::Result;
use clap::{Parser, Subcommand};

/// Turns a language model into a multilingual dense retriever.
#[derive(Parser)]
#[command(version, args_conflicts_with_subcommands = true)]
pub struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    Data(data::Args),
    Eval(eval::Args),
    Score(score::Args),
    Search(search::Args),
}

impl Cli {
    pub fn run(self) -> Result<()> {
        match self.command {
            Some(Command::Data(args)) => args.run(),
            Some(Command::Eval(args)) => args.run(),
            Some(Command::Score(args)) => args.run(),
            Some(Command::Search(args)) => args.run(),
            None => Ok(()),
        }
    }
}
