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
    /// Make the model cut its vectors to their first N values, at unit length
    #[arg(long, value_name = "N")]
    dim: Option<usize>,
}

impl Args {
    pub fn run(self) -> Result<()> {
        run::export(
            &Run::open(&self.run)?,
            &self.out,
            if self.adapter { Form::Adapter } else { Form::Merged },
            self.dim,
        )?;
        eprintln!("wrote {}", self.out.display());
        Ok(())
    }
}
