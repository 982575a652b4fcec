//! Training, which is what `kern-train` does without a command.

use std::io::{Write, stdout};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use toml::Value;

use super::common::{ModelFlags, results};
use crate::data::Columns;
use crate::recipe::Recipe;
use crate::train::{Job, Plan};

pub const EXAMPLES: &str = "Without a command, it trains. Rerunning a command carries on where it stopped.

Examples:
  kern-train --recipe quickstart
  kern-train --model HuggingFaceTB/SmolLM2-135M --data hi=pairs.csv --holdout 0.1 --out run
  kern-train --recipe a5 --stage english --out runs/a5
  kern-train --recipe a5 --gpus 8 --batch 256
  kern-train export run --out my-retriever";

#[derive(clap::Args)]
#[command(next_help_heading = "Training")]
pub struct Args {
    /// quickstart, quickstart-joint, a1 to a5, a5-adaptive, a5-joint, a5-reversed, e5, or a TOML file. The flags below override it in every stage
    #[arg(long, value_name = "NAME|FILE")]
    recipe: Option<String>,
    /// Run only this stage, on the finished earlier ones in --out
    #[arg(long, value_name = "NAME|N")]
    stage: Option<String>,
    /// A file, a folder or a hub data set; give it once for each source
    #[arg(long, value_name = "[LANG=]PATH")]
    data: Vec<String>,
    /// Your own column names, as query=NAME,positive=NAME
    #[arg(long)]
    columns: Option<Columns>,
    /// The run folder [default: runs/ and the name of the recipe or model]
    #[arg(long, value_name = "RUN")]
    out: Option<PathBuf>,
    /// Only show the stages, tokens, memory and downloads
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    settings: Settings,
    #[command(flatten)]
    flags: ModelFlags,
}

// The flags that override a recipe, here and in an experiment.
#[derive(clap::Args)]
pub struct Settings {
    /// A hub name, a model folder or a run folder
    #[arg(long)]
    model: Option<String>,
    /// Draw this many rows from each source
    #[arg(long, value_name = "N")]
    samples: Option<i64>,
    /// Passes over the data [default: 1]
    #[arg(long, value_name = "N")]
    epochs: Option<i64>,
    /// A stage's length, repeating the data as needed
    #[arg(long, value_name = "N", conflicts_with = "epochs")]
    steps: Option<i64>,
    /// Queries in a step over all GPUs, up to 16384 [default: 32]
    #[arg(long, value_name = "N")]
    batch: Option<i64>,
    /// The peak learning rate [default: 2e-4]
    #[arg(long, value_name = "X")]
    lr: Option<f64>,
    /// The share of a stage over which the rate rises [default: 0.1]
    #[arg(long, value_name = "FRACTION")]
    warmup: Option<f64>,
    /// Keep this share of the articles back, to validate on and to score before and after
    #[arg(long, value_name = "FRACTION")]
    holdout: Option<f64>,
    /// Decides the rows drawn, their order and the adapters' start [default: 42]
    #[arg(long, value_name = "N")]
    seed: Option<i64>,
    /// Any recipe setting, as in rank=8 or targets=all; STAGE.KEY sets it in one stage
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
}

impl Settings {
    /// Each flag that was given, and the `KEY=VALUE` that it stands for.
    pub fn assignments(&self, flags: &ModelFlags) -> Vec<(String, String)> {
        let reading = flags.overrides();
        let flags: [(&str, Option<Value>); 13] = [
            ("model", self.model.clone().map(Into::into)),
            ("samples", self.samples.map(Into::into)),
            ("epochs", self.epochs.map(Into::into)),
            ("steps", self.steps.map(Into::into)),
            ("batch", self.batch.map(Into::into)),
            ("lr", self.lr.map(Into::into)),
            ("warmup", self.warmup.map(Into::into)),
            ("holdout", self.holdout.map(Into::into)),
            ("seed", self.seed.map(Into::into)),
            ("precision", flags.precision.map(|precision| precision.to_string().into())),
            ("max_tokens", reading.max_tokens.map(|limit| (limit as i64).into())),
            ("query_prompt", reading.query_prompt.map(Into::into)),
            ("document_prompt", reading.document_prompt.map(Into::into)),
        ];
        let assignment = |(key, value): (&str, Option<Value>)| {
            Some((format!("--{}", key.replace('_', "-")), format!("{key}={}", value?)))
        };
        let set = self.set.iter().map(|assignment| (format!("--set {assignment}"), assignment.clone()));
        flags.into_iter().filter_map(assignment).chain(set).collect()
    }
}

impl Args {
    pub fn run(self) -> Result<()> {
        let recipe = self.recipe()?;
        let only = self.stage.as_deref().map(|stage| recipe.stage(stage)).transpose()?;
        let name = if recipe.name.is_empty() { &recipe.model } else { &recipe.name };
        if self.dry_run {
            let mut plan = Plan::default();
            plan.train(name, &recipe, only)?;
            return Ok(write!(stdout(), "{plan}")?);
        }
        let out =
            self.out.unwrap_or_else(|| Path::new("runs").join(Path::new(name).file_name().unwrap_or("run".as_ref())));
        self.flags.launch().together(&[&out], |machine| {
            let job = Job::prepare(machine, &recipe, only)?;
            job.findings(Default::default())?.iter().for_each(|finding| eprintln!("warning: {}", finding.text));
            job.run(machine, &out, &[], &mut results(machine))?;
            eprintln!("the run is in {}; `kern-train export` makes a model of it for other tools", out.display());
            Ok(())
        })
    }

    fn recipe(&self) -> Result<Recipe> {
        let mut recipe = self.recipe.as_deref().map_or(Ok(Recipe::default()), Recipe::open)?;
        if !self.data.is_empty() {
            recipe.set("data", self.data.clone().into()).context("--data")?;
        }
        for (flag, assignment) in self.settings.assignments(&self.flags) {
            recipe.assign(&assignment).context(flag)?;
        }
        if let Some(columns) = &self.columns {
            recipe
                .stages
                .iter_mut()
                .flat_map(|stage| &mut stage.data)
                .for_each(|source| source.columns = columns.clone());
        }
        recipe.check()?;
        Ok(recipe)
    }
}
