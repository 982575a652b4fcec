use std::process::ExitCode;

use clap::Parser;
use kern_train::cli::Cli;
use kern_train::error::report;

fn main() -> ExitCode {
    Cli::parse().run().map_or_else(|error| report(&error).into(), |()| ExitCode::SUCCESS)
}
