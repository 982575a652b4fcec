//! The flags of every command that runs a model.

use std::io::{Write, sink, stdout};
use std::num::NonZeroUsize;
use std::path::Path;

use anyhow::{Result, ensure};

use crate::backend::{Choice, Machine};
use crate::error::problem;
use crate::eval::{Bm25, Retriever};
use crate::launch::Launch;
use crate::model::{Encoder, GIB, Overrides, Precision};
use crate::run;

#[derive(clap::Args)]
#[command(next_help_heading = "Running the model")]
pub struct ModelFlags {
    /// auto, cpu, cuda or cuda:N
    #[arg(long, default_value = "auto")]
    device: Choice,
    /// Use this many of the machine's cards. Under torchrun, srun or mpirun leave it out, or give 1 to work alone
    #[arg(long, value_name = "N")]
    gpus: Option<NonZeroUsize>,
    /// The most memory to use on each device [default: all that is free on a card; half of the machine's on a CPU]
    #[arg(long, value_name = "GIB", value_parser = bytes)]
    memory: Option<usize>,
    /// The frozen weights' products. INT8 is a little less exact, but faster on a card or with AVX-512 VNNI;
    /// int8-backward changes only training [default: bf16]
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
    pub fn launch(&self) -> Launch {
        Launch { device: self.device, gpus: self.gpus.map(NonZeroUsize::get), memory: self.memory }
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
    dim: Option<usize>,
}

impl EncoderFlags {
    /// Runs `work` on every rank. BM25 has no use for a card, so rank 0 runs it alone.
    pub fn run(&self, model: &str, outputs: &[&Path], work: impl FnOnce(&Machine) -> Result<()>) -> Result<()> {
        let launch = self.model.launch();
        if model != Bm25::NAME {
            return launch.together(outputs, work);
        }
        ensure!(self.dim.is_none(), problem("bm25 has no vectors to cut", "leave out --dim"));
        if launch.leads()? { work(&Machine::alone(Choice::Cpu.open()?, None)) } else { Ok(()) }
    }

    pub fn retriever(&self, machine: &Machine, model: &str) -> Result<Box<dyn Retriever>> {
        Ok(if model == Bm25::NAME { Box::new(Bm25) } else { Box::new(self.load(machine, model)?) })
    }

    /// Loads a hub name, a model folder, an adapter folder or a run folder.
    pub fn load(&self, machine: &Machine, name: &str) -> Result<Encoder> {
        let mut model = run::open_model(name, None)?;
        model.reading.apply(&self.model.overrides());
        self.dim.into_iter().try_for_each(|dim| model.reading.cut_to(dim, &model.config))?;
        model.precision = self.model.precision.unwrap_or_default();
        Encoder::load(machine, &model)
    }
}

/// Where results go: stdout, on one rank.
pub fn results(machine: &Machine) -> Box<dyn Write> {
    if machine.team.leads() { Box::new(stdout()) } else { Box::new(sink()) }
}
