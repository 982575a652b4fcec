//! Errors that users read: a cause, then a line with the fix.
//!
//! Callers add the place with `anyhow::Context`, so the whole reads `error: FILE:LINE: CAUSE\n  fix: FIX`.

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};

/// An error that says what is wrong and what to do about it.
pub fn problem(cause: impl Display, fix: impl Display) -> anyhow::Error {
    anyhow::anyhow!("{cause}\n  fix: {fix}")
}

/// Prints the error that ends the program, and returns its exit status.
pub fn report(error: &anyhow::Error) -> u8 {
    let fix = match error.downcast_ref().map(io::Error::kind) {
        // The reader has had enough. This is the status that a shell shows for SIGPIPE.
        Some(ErrorKind::BrokenPipe) => return 141,
        Some(ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge) => {
            "\n  fix: make room on that disk and rerun the command; what was saved before is whole"
        }
        _ => "",
    };
    // The log may be on that disk too. One write keeps the lines of several ranks apart.
    let _ = io::stderr().write_all(format!("error: {error:#}{fix}\n").as_bytes());
    1
}
