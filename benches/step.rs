//! Whole training steps, as the command runs them, on a random model of a real shape; then the time of each kernel.
//!
//! Speed does not depend on the weights having been trained. A word is a token, and lengths are log-normal: short
//! passages for English, and long ones for Indic.

mod common;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::Parser;
use common::{Shape, config, defaults};
use kern_train::backend::{Choice, Machine, Timed, has_card};
use kern_train::model::{Config, GIB, random};
use kern_train::recipe::Recipe;
use kern_train::run::LOG;
use kern_train::train::Job;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

/// The median tokens of a query and of a passage. Rows take turns among a file's kinds.
const ENGLISH: [f64; 2] = [10.0, 80.0];
const INDIC: [f64; 2] = [18.0, 210.0];
const FILES: [(&str, &[[f64; 2]]); 3] = [("english", &[ENGLISH]), ("indic", &[INDIC]), ("mixed", &[ENGLISH, INDIC])];
const ROWS: usize = 4096;

/// Without flags: the paper's shape at batch 32 on a card, and SmolLM2's at batch 8 on a CPU.
#[derive(Parser)]
struct Args {
    #[arg(long)]
    shape: Option<Shape>,
    #[arg(long, default_value = "mixed", value_parser = FILES.map(|file| file.0))]
    data: String,
    #[arg(long, value_name = "GIB")]
    memory: Option<f64>,
    /// A recipe setting, as in batch=1024, targets=all or precision=int8
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// Keep the model and the triplets here, or use those that are here
    #[arg(long, value_name = "DIR")]
    workload: Option<PathBuf>,
    /// cargo passes this
    #[arg(long, hide = true)]
    bench: bool,
}

fn write_workload(folder: &Path, json: &Value) -> Result<()> {
    let vocabulary = Config::parse(json)?.vocabulary;
    for (name, kinds) in FILES {
        let mut rng = ChaCha8Rng::seed_from_u64(0);
        let mut text = |median: f64, spread: f64| {
            let normal = (0..12).map(|_| rng.random::<f64>()).sum::<f64>() - 6.0;
            let length = (median * (spread * normal).exp()).round().clamp(3.0, 256.0) as usize;
            (0..length).map(|_| format!("w{}", rng.random_range(1..vocabulary))).collect::<Vec<_>>().join(" ")
        };
        let line = |&[query, passage]: &[f64; 2]| {
            let (query, positive, negative) = (text(query, 0.35), text(passage, 0.45), text(passage, 0.45));
            format!("{}\n", json!({ "query": query, "positive": positive, "negative": negative }))
        };
        fs::write(folder.join(format!("{name}.jsonl")), kinds.iter().cycle().take(ROWS).map(line).collect::<String>())?;
    }
    fs::create_dir(folder.join("model"))?;
    random::write(&folder.join("model"), json)
}

/// Each step's tokens and seconds.
fn train(machine: &Machine, recipe: &Recipe) -> Result<Vec<[f64; 2]>> {
    let folder = tempfile::tempdir()?;
    Job::prepare(machine, recipe, None)?.run(machine, folder.path(), &[], &mut std::io::sink())?;
    let step = |line| {
        let line: Value = serde_json::from_str(line)?;
        Ok(["tokens", "seconds"].map(|key| line[key].as_f64().unwrap_or(f64::NAN)))
    };
    fs::read_to_string(folder.path().join(LOG))?.lines().map(step).collect()
}

/// A row for each kernel, over the steps after the first `warm_up`. Timing keeps kernels from overlapping.
fn profile(timeline: &[Timed], warm_up: usize) {
    let steps: Vec<&[Timed]> =
        timeline.split_inclusive(|kernel| kernel.name.ends_with("adamw")).skip(warm_up).collect();
    let (mut totals, count) = (BTreeMap::<&str, (f64, f64)>::new(), steps.len() as f64);
    for kernel in steps.iter().copied().flatten() {
        let (calls, seconds) = totals.entry(&kernel.name).or_default();
        (*calls, *seconds) = (*calls + 1.0, *seconds + kernel.seconds);
    }
    let mut rows: Vec<_> = totals.into_iter().collect();
    rows.sort_by(|a, b| b.1.1.total_cmp(&a.1.1));
    let wall = timeline[timeline.len() - 1].start - steps[0][0].start;
    let busy: f64 = rows.iter().map(|(_, (_, seconds))| seconds).sum();
    println!("{:54}{:>8}{:>10}{:>10}{:>8}", "kernel", "calls", "µs each", "ms a step", "share");
    for (name, (calls, seconds)) in rows {
        let (each, share) = (1e6 * seconds / calls, 100.0 * seconds / wall);
        println!("{name:54}{:8.0}{each:10.1}{:10.2}{share:7.1}%", calls / count, 1e3 * seconds / count);
    }
    println!("{:72}{:10.2}{:7.1}%", "between kernels", 1e3 * (wall - busy) / count, 100.0 * (1.0 - busy / wall));
}

fn main() -> Result<()> {
    let (args, (shape, batch), temporary) = (Args::parse(), defaults(), tempfile::tempdir()?);
    let folder = args.workload.as_deref().unwrap_or(temporary.path());
    if !folder.join("model").exists() {
        fs::create_dir_all(folder)?;
        write_workload(folder, &config(args.shape.unwrap_or(shape)))?;
    }
    let mut recipe = Recipe { model: folder.join("model").display().to_string(), ..Recipe::default() };
    let (data, steps) = (folder.join(args.data + ".jsonl"), if has_card() { 24 } else { 4 });
    let defaults = [format!("data={}", data.display()), format!("batch={batch}"), format!("steps={steps}")];
    defaults.iter().chain(&args.set).try_for_each(|assignment| recipe.assign(assignment))?;
    let machine = Machine::alone(Choice::Auto.open()?, args.memory.map(|gib| (gib * GIB) as usize));

    let log = train(&machine, &recipe)?;
    // The first quarter warms the card up to its power limit.
    let warm_up = log.len().div_ceil(4).min(log.len() - 1);
    let warm = &log[warm_up..];
    let [tokens, seconds] = [0, 1].map(|i| warm.iter().map(|step| step[i]).sum::<f64>() / warm.len() as f64);
    let device = machine.device.name();
    println!("{tokens:.0} tokens a step in {:.1} ms, {:.0} tokens/s, on {device}", 1e3 * seconds, tokens / seconds);
    if has_card() {
        profile(&machine.device.time(&mut || train(&machine, &recipe).map(drop))?, warm_up);
    }
    Ok(())
}
