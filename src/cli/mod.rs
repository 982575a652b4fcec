//! The command line: a file per command. Results go to stdout, progress and warnings to stderr.

mod common;
mod data;
mod doctor;
mod encode;
mod eval;
mod experiment;
mod export;
mod mine;
mod report;
mod score;
mod search;
mod train;

use std::io::{Write, stdout};

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};
use clap_complete::Shell;

/// Turns a language model into a multilingual dense retriever.
#[derive(Parser)]
#[command(version, args_conflicts_with_subcommands = true, arg_required_else_help = true, after_help = train::EXAMPLES)]
pub struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    train: train::Args,
}

#[derive(Subcommand)]
enum Command {
    /// Prints a script that completes commands and flags in a shell
    #[command(after_help = "Example:\n  source <(kern-train completions bash)    # put this in ~/.bashrc")]
    Completions {
        shell: Shell,
    },
    Data(data::Args),
    Doctor(doctor::Args),
    Encode(encode::Args),
    Eval(eval::Args),
    Experiment(Box<experiment::Args>),
    Export(export::Args),
    Mine(mine::Args),
    Report(report::Args),
    Score(score::Args),
    Search(search::Args),
}

impl Cli {
    pub fn run(self) -> Result<()> {
        match self.command {
            Some(Command::Completions { shell }) => {
                // The generator panics if it cannot write, as to a closed pipe.
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Self::command(), "kern-train", &mut script);
                Ok(stdout().write_all(&script)?)
            }
            Some(Command::Data(args)) => args.run(),
            Some(Command::Doctor(args)) => args.run(),
            Some(Command::Encode(args)) => args.run(),
            Some(Command::Eval(args)) => args.run(),
            Some(Command::Experiment(args)) => args.run(),
            Some(Command::Export(args)) => args.run(),
            Some(Command::Mine(args)) => args.run(),
            Some(Command::Report(args)) => args.run(),
            Some(Command::Score(args)) => args.run(),
            Some(Command::Search(args)) => args.run(),
            None => self.train.run(),
        }
    }
}
