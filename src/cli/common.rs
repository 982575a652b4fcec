//! The flags of every command that runs a model.

use anyhow::Result;

use crate::backend::{Choice, Machine};
use crate::model::{Encoder, GIB, Overrides, Precision};
use crate::run;

#[derive(clap::Args)]
#[command(next_help_heading = "Running the model")]
pub struct ModelFlags {
    /// auto, cpu, cuda or cuda:N
    #[arg(long, default_value = "auto")]
    device: Choice,
    /// The most device memory to use [default: all that is free on a card; half of the machine's on a CPU]
    #[arg(long, value_name = "GIB", value_parser = bytes)]
    memory: Option<usize>,
    /// The frozen weights' products. INT8 is a little less exact, and faster only on a card; int8-backward changes
    /// only training [default: bf16]
    #[arg(long)]
    pub precision: Option<Precision>,
    /// Cut texts at this many tokens, prompt and special tokens included
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
    /// Put this before each query, in place of the model's own prompt
    #[arg(long, value_name = "TEXT")]
    query_prompt: Option<String>,
    /// Put this before each document, likewise
    #[arg(long, value_name = "TEXT")]
    document_prompt: Option<String>,
}

fn bytes(gib: &str) -> Result<usize, &'static str> {
    let gib = gib.parse::<f64>().ok().filter(|&gib| gib > 0.0);
    gib.map(|gib| (gib * GIB) as usize).ok_or("expected a number of GiB above 0, such as 10 or 0.5")
}

impl ModelFlags {
    pub fn machine(&self) -> Result<Machine> {
        let device = self.device.open()?;
        eprintln!("running on {}", device.name());
        Ok(Machine { device, memory: self.memory })
    }

    pub fn overrides(&self) -> Overrides {
        let (query_prompt, document_prompt) = (self.query_prompt.clone(), self.document_prompt.clone());
        Overrides { max_tokens: self.max_tokens, query_prompt, document_prompt, append_eos: false }
    }
}

// For the commands that only encode.
#[derive(clap::Args)]
pub struct EncoderFlags {
    #[command(flatten)]
    model: ModelFlags,
    /// Cut vectors to their first N values, at unit length; best for a model trained with matryoshka
    #[arg(long, value_name = "N")]
    pub dim: Option<usize>,
}

impl EncoderFlags {
    /// Loads a hub name, a model folder, an adapter folder or a run folder.
    pub fn load(&self, name: &str) -> Result<Encoder> {
        let machine = self.model.machine()?;
        let mut model = run::open_model(name, None)?;
        model.reading.apply(&self.model.overrides());
        self.dim.into_iter().try_for_each(|dim| model.reading.cut_to(dim, &model.config))?;
        model.precision = self.model.precision.unwrap_or_default();
        Encoder::load(&machine, &model)
    }
}
