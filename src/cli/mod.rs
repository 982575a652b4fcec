//! The command line: a file per command. Results go to stdout, progress and warnings to stderr.

mod data;
mod score;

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
    Score(score::Args),
}

impl Cli {
    pub fn run(self) -> Result<()> {
        match self.command {
            Some(Command::Data(args)) => args.run(),
            Some(Command::Score(args)) => args.run(),
            None => Ok(()),
        }
    }
}
