//! The command line: a file per command. Results go to stdout, progress and warnings to stderr.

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
    Score(score::Args),
}

impl Cli {
    pub fn run(self) -> Result<()> {
        match self.command {
            Some(Command::Score(args)) => args.run(),
            None => Ok(()),
        }
    }
}
