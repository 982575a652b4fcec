//! `kern-train experiment`

use std::io::{Write, stdout};
use std::path::PathBuf;

use anyhow::{Context, Result};

use super::common::ModelFlags;
use super::train::Settings;
use crate::progress::is_quiet;
use crate::study::Experiment;

const EXAMPLES: &str = "\
The settings, prompts and --max-tokens apply to every recipe and to the base row; the reference keeps its own.
Rerunning a command carries on where it stopped, and several processes that run the same one share the work.
So do the cards of --gpus: each trains runs of its own.

Examples:
  kern-train experiment quickstart --out trial
  kern-train experiment paper --dry-run
  kern-train experiment paper --seeds 3 --out study
  kern-train experiment paper --model HuggingFaceTB/SmolLM2-135M --samples 100 --out small";

/// Trains, scores and compares several recipes, and writes their table, figure and page
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// quickstart, paper, controls, or a TOML file
    #[arg(value_name = "NAME|FILE")]
    experiment: String,
    /// The folder for the runs, the scores and the report
    #[arg(long, value_name = "DIR", required_unless_present = "dry_run")]
    out: Option<PathBuf>,
    /// Train each recipe this many times, counting up from its seed
    #[arg(long, value_name = "N")]
    seeds: Option<usize>,
    /// Another model for the row called reference, or bm25
    #[arg(long, value_name = "MODEL")]
    reference: Option<String>,
    /// Only show the stages, tokens, memory and downloads
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    settings: Settings,
    #[command(flatten)]
    flags: ModelFlags,
}

impl Args {
    pub fn run(self) -> Result<()> {
        let mut experiment = Experiment::open(&self.experiment)?;
        self.reference.iter().try_for_each(|model| experiment.set_reference(model))?;
        self.seeds.iter().try_for_each(|&count| experiment.set_seeds(count).context("--seeds"))?;
        for (flag, assignment) in self.settings.assignments(&self.flags) {
            experiment.assign(&assignment).context(flag)?;
        }
        let Some(out) = self.out.filter(|_| !self.dry_run) else {
            return Ok(write!(stdout(), "{}", experiment.plan()?)?);
        };
        self.flags.launch().apart(|machine| {
            let report = experiment.run(machine, &out)?;
            if is_quiet() { Ok(()) } else { Ok(write!(stdout(), "{report}")?) }
        })?;
        eprintln!("the runs, report.html and figure-1.svg are in {}", out.display());
        Ok(())
    }
}
