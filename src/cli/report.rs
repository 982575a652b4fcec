//! `kern-train report`

use std::path::PathBuf;

use anyhow::Result;

use crate::output;
use crate::study::Report;

/// Writes a page with the loss curves of runs, and their scores if a study made any
#[derive(clap::Args)]
#[command(after_help = "Example:\n  kern-train report study/a3 study/a5 run --out report.html")]
pub struct Args {
    /// A run's folder, finished or not, or a study's
    #[arg(required = true, value_name = "RUN")]
    folders: Vec<PathBuf>,
    /// The page, which needs no other file
    #[arg(long, value_name = "FILE.html")]
    out: PathBuf,
}

impl Args {
    pub fn run(self) -> Result<()> {
        output::check_apart([&self.out], &self.folders.iter().map(AsRef::as_ref).collect::<Vec<_>>())?;
        output::write(&self.out, Report::of_folders(&self.folders)?.html())
    }
}
