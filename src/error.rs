//! Errors that users read: a cause, then a line with the fix.
//!
//! Callers add the place with `anyhow::Context`, so the whole reads `error: FILE:LINE: CAUSE\n  fix: FIX`.

use std::fmt::Display;

/// An error that says what is wrong and what to do about it.
pub fn problem(cause: impl Display, fix: impl Display) -> anyhow::Error {
    anyhow::anyhow!("{cause}\n  fix: {fix}")
}
