//! `kern-train doctor`

use std::io::{Write, stdout};

use anyhow::{Result, ensure};

use crate::backend::{self, Choice, Device, Nccl};
use crate::error::problem;
use crate::hub;
use crate::model::GIB;
use crate::train::trial;

/// Checks the card, its driver, the kernels and the hub token
#[derive(clap::Args)]
#[command(after_help = "Example:\n  kern-train doctor --device cuda:1")]
pub struct Args {
    /// auto, cpu, cuda or cuda:N
    #[arg(long, default_value = "auto")]
    device: Choice,
}

impl Args {
    pub fn run(self) -> Result<()> {
        let mut failed = Vec::new();
        let mut report = |check: &'static str, outcome: Result<String>| {
            let line = outcome.unwrap_or_else(|error| {
                failed.push(check);
                format!("FAILED: {error:#}")
            });
            writeln!(stdout(), "{check:<10} {line}")
        };
        let [driver, build] = backend::versions();
        report("build", Ok(format!("{}, {build}", env!("CARGO_PKG_VERSION"))))?;
        report("driver", Ok(driver))?;
        match self.device.open() {
            Err(error) => report("device", Err(error))?,
            Ok(device) => {
                report("device", Ok(device.name()))?;
                report("memory", Ok(format!("a job may use {:.1} GiB", device.budget(None) as f64 / GIB)))?;
                if self.device != Choice::Cpu && backend::has_card() {
                    report("kernels", check_kernels(&device))?;
                }
            }
        }
        // One card needs no NCCL, so its absence is no failure.
        if backend::has_card() {
            let nccl = Nccl::load().and_then(|nccl| nccl.version());
            let nccl = nccl.map_or_else(|error| error.to_string(), |version| format!("NCCL {version}"));
            report("cards", Ok(format!("{}; {nccl}", backend::cards())))?;
        }
        report("hub token", hub::CLIENT.token_state())?;
        ensure!(failed.is_empty(), "failed checks: {}", failed.join(", "));
        Ok(())
    }
}

fn check_kernels(device: &Device) -> Result<String> {
    let fix = "free the card and update the driver; on sm_90, try KERN_ARCH=80; else use another card or --device cpu";
    let gaps = trial::compare(device).map_err(|error| {
        // A fix that it has is about a model or a recipe, and this trial has none of the user's.
        problem(format!("{error:#}").lines().next().unwrap_or_default(), fix)
    })?;
    let (vectors, gradients) = (100.0 * gaps.vectors, 100.0 * gaps.gradients);
    let found = format!("vectors differ from the CPU's by up to {vectors:.2}% and gradients by {gradients:.2}%");
    ensure!(gaps.are_rounding(), problem(found, fix));
    Ok(format!("{found}, which is rounding"))
}
