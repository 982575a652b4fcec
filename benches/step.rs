//! Whole training steps, as the command runs them, on a random model of a real shape.
//!
//! Speed does not depend on the weights having been trained. A word is a token, and lengths are log-normal: short
//! passages for English, and long ones for Indic.

mod common;

use std::fs;
use std::time::Instant;

use anyhow::Result;
use clap::{Parser, ValueEnum};
use common::{Shape, config};
use kern_train::backend::{Choice, Machine, has_card};
use kern_train::model::{Config, GIB, Projection, random};
use kern_train::recipe::Recipe;
use kern_train::run::LOG;
use kern_train::train::Job;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Data {
    Mixed,
    English,
    Indic,
}

/// Without flags: the paper's shape at batch 32 on a card, and SmolLM2's at batch 8 on a CPU.
#[derive(Parser)]
struct Args {
    #[arg(long)]
    shape: Option<Shape>,
    #[arg(long, default_value = "mixed")]
    data: Data,
    #[arg(long, value_name = "GIB")]
    memory: Option<f64>,
    /// A recipe setting, as in batch=1024 or targets=all
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// cargo passes this
    #[arg(long, hide = true)]
    bench: bool,
}

fn triplets(data: Data, rows: usize, vocabulary: usize) -> String {
    let mut rng = ChaCha8Rng::seed_from_u64(0);
    let mut text = |median: f64, spread: f64| {
        let normal = (0..12).map(|_| rng.random::<f64>()).sum::<f64>() - 6.0;
        let length = (median * (spread * normal).exp()).round().clamp(3.0, 256.0) as usize;
        (0..length).map(|_| format!("w{} ", rng.random_range(0..vocabulary))).collect::<String>()
    };
    let line = |row: usize| {
        let is_indic = matches!((data, row % 2), (Data::Indic, _) | (Data::Mixed, 1));
        let (query, passage) = if is_indic { (18.0, 210.0) } else { (10.0, 80.0) };
        format!(
            "{}\n",
            json!({ "query": text(query, 0.35), "positive": text(passage, 0.45), "negative": text(passage, 0.45) })
        )
    };
    (0..rows).map(line).collect()
}

fn main() -> Result<()> {
    let args = Args::parse();
    let (shape, batch, steps) = if has_card() { (Shape::Aya, 32, 48) } else { (Shape::Smol, 8, 4) };
    let (shape, folder) = (args.shape.unwrap_or(shape), tempfile::tempdir()?);
    let (json, data, out) = (config(shape), folder.path().join("triplets.jsonl"), folder.path().join("run"));
    let config = Config::parse(&json)?;

    let mut recipe = Recipe { model: folder.path().display().to_string(), ..Recipe::default() };
    let defaults = [format!("data={}", data.display()), format!("batch={batch}"), format!("steps={steps}")];
    defaults.iter().chain(&args.set).try_for_each(|assignment| recipe.assign(assignment))?;
    let (batch, steps) = (recipe.stages[0].batch, recipe.stages[0].steps_for(1));
    random::write(folder.path(), &json)?;
    fs::write(&data, triplets(args.data, batch * steps, config.vocabulary))?;

    let start = Instant::now();
    let machine = Machine { device: Choice::Auto.open()?, memory: args.memory.map(|gib| (gib * GIB) as usize) };
    Job::prepare(&machine, &recipe, None)?.run(&machine, &out, &[], &mut std::io::sink())?;
    let elapsed = start.elapsed().as_secs_f64();

    let log: Vec<Value> =
        fs::read_to_string(out.join(LOG))?.lines().map(serde_json::from_str).collect::<Result<_, _>>()?;
    let sum = |lines: &[Value], key: &str| lines.iter().filter_map(|line| line[key].as_f64()).sum::<f64>();
    // The first quarter warms the card up to its power limit.
    let warm = &log[steps / 4..];
    let (tokens, seconds) = (sum(warm, "tokens"), sum(warm, "seconds"));
    let frozen: usize = Projection::ALL.iter().map(|part| part.shape(&config)).map(|(rows, cols)| rows * cols).sum();
    println!(
        "{shape:?} on {}, {:?} data, batch {batch}: {:.0} tokens a step in {:.1} ms, {:.0} tokens/s, \
         {:.3} TFLOP/s of frozen products; {:.1} s outside the steps",
        machine.device.name(),
        args.data,
        tokens / warm.len() as f64,
        1e3 * seconds / warm.len() as f64,
        tokens / seconds,
        4e-12 * (frozen * config.layers.len()) as f64 * tokens / seconds,
        elapsed - sum(&log, "seconds"),
    );
    Ok(())
}
