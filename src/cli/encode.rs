//! `kern-train encode`

use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::common::EncoderFlags;
use crate::backend::Machine;
use crate::data::{self, Columns, npy};
use crate::error::problem;
use crate::eval::Bm25;
use crate::model::Role;
use crate::output;
use crate::progress::Progress;

/// Vectors are held in memory for this many texts at a time.
const BLOCK: usize = 16_384;

/// Writes a unit f32 vector for each text, in order
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  kern-train encode run passages.txt --out passages.npy\n  kern-train encode run questions.csv --out questions.npy --prompt query --columns text=question"
)]
pub struct Args {
    /// A hub name, a model folder or a run folder
    model: String,
    /// A text on each line, or a table or JSON Lines file with a `text` column
    texts: PathBuf,
    /// The NumPy file to write
    #[arg(long, value_name = "FILE.npy")]
    out: PathBuf,
    /// Which of the model's prompts the texts get
    #[arg(long, default_value = "document")]
    prompt: Role,
    /// Your own column name, as text=NAME
    #[arg(long)]
    columns: Option<Columns>,
    #[command(flatten)]
    flags: EncoderFlags,
}

impl Args {
    pub fn run(self) -> Result<()> {
        output::check_apart([&self.out, &npy::hashes_path(&self.out)], &[&self.texts, self.model.as_ref()])?;
        ensure!(self.model != Bm25::NAME, problem("bm25 has no vectors", "use it with `search` or `eval`"));
        self.flags.run(&self.model, &[&self.out], |machine| self.encode(machine))
    }

    fn encode(&self, machine: &Machine) -> Result<()> {
        let texts = data::texts(&self.texts, &self.columns.clone().unwrap_or_default())?;
        let texts: Vec<&str> = texts.iter().map(String::as_str).collect();
        let mut encoder = self.flags.load(machine, &self.model)?;
        machine.team.agree("their number of texts", || Ok(texts.len() as u64))?;
        let (mut progress, dim) = (Progress::new("encoding", texts.len() as u64), encoder.dim());
        let mut blocks = texts.chunks(BLOCK).map(|block| encoder.encode(block, self.prompt, &mut progress));
        if !machine.team.leads() {
            return blocks.try_for_each(|block| block.map(drop));
        }
        npy::write(&self.out, texts.len(), dim, blocks)?;
        npy::write_hashes(&self.out, &texts)?;
        drop(progress);
        eprintln!("wrote {} vectors of {dim} values to {}", texts.len(), self.out.display());
        Ok(())
    }
}
