//! `kern-train export`

use std::path::PathBuf;

use anyhow::Result;

use crate::run::{self, Form, Run};

/// Writes a run as a folder that sentence-transformers loads
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  kern-train export run --out retriever\n  kern-train export run --out adapter --adapter"
)]
pub struct Args {
    /// A run folder
    run: PathBuf,
    /// A new or empty folder
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// Write one PEFT adapter for the original base, with all stages in it, in place of merged weights
    #[arg(long)]
    adapter: bool,
}

impl Args {
    pub fn run(self) -> Result<()> {
        run::export(&Run::open(&self.run)?, &self.out, if self.adapter { Form::Adapter } else { Form::Merged })?;
        eprintln!("wrote {}", self.out.display());
        Ok(())
    }
}
