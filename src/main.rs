use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;

use clap::Parser;
use kern_train::cli::Cli;

fn main() -> ExitCode {
    let Err(error) = Cli::parse().run() else { return ExitCode::SUCCESS };
    let fix = match error.downcast_ref().map(io::Error::kind) {
        // The reader has had enough. This is the status that a shell shows for SIGPIPE.
        Some(ErrorKind::BrokenPipe) => return 141.into(),
        Some(ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge) => {
            "\n  fix: make room on that disk and rerun the command; what was saved before is whole"
        }
        _ => "",
    };
    // The log may be on that disk too.
    let _ = writeln!(io::stderr(), "error: {error:#}{fix}");
    ExitCode::FAILURE
}
