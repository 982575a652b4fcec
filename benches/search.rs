//! Scores a tiny model on a million short passages, and checks that memory stays under their vectors plus 2 GiB.
//!
//! `cargo bench --bench search`. It reads the peak from /proc, so it needs Linux.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use kern_train::cli::Cli;
use rand::prelude::*;
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

const MODEL: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/mistral/model");
const QUERIES: usize = 100;
const MIB: usize = 1 << 20;

fn main() -> Result<()> {
    let config: Value = serde_json::from_reader(File::open(Path::new(MODEL).join("config.json"))?)?;
    let width = config["hidden_size"].as_u64().context("hidden_size")? as usize;
    for passages in [100_000, 1_000_000] {
        let folder = tempfile::tempdir()?;
        write_set(folder.path(), passages)?;
        let start = Instant::now();
        Cli::parse_from(["kern-train", "eval", MODEL, "--json", "--data", &folder.path().to_string_lossy()]).run()?;
        let (peak, limit) = (peak_bytes()? / MIB, passages * width * 4 / MIB + 2048);
        println!("{passages} passages: {:.1?}, peak memory {peak} MiB of the {limit} allowed", start.elapsed());
        ensure!(peak <= limit, "search took more memory than the vectors plus 2 GiB");
    }
    Ok(())
}

/// A BEIR set of random words. Each query is a copy of its passage, so a correct search finds it first.
fn write_set(folder: &Path, passages: usize) -> Result<()> {
    fs::create_dir(folder.join("qrels"))?;
    let create = |name| File::create(folder.join(name)).map(BufWriter::new);
    let (mut corpus, mut queries) = (create("corpus.jsonl")?, create("queries.jsonl")?);
    let mut qrels = create("qrels/test.tsv")?;
    writeln!(qrels, "query-id\tcorpus-id\tscore")?;
    let words: Vec<&str> =
        "the a of and in to is on it at river sea tea hill road bee farm rain city tree".split(' ').collect();
    let mut rng = ChaCha8Rng::seed_from_u64(0);
    for n in 0..passages {
        let text = [(); 8].map(|()| words[rng.random_range(0..words.len())]).join(" ");
        writeln!(corpus, "{}", json!({"_id": format!("d{n}"), "text": text}))?;
        if n % (passages / QUERIES) == 0 {
            writeln!(queries, "{}", json!({"_id": format!("q{n}"), "text": text}))?;
            writeln!(qrels, "q{n}\td{n}\t1")?;
        }
    }
    Ok([corpus, queries, qrels].iter_mut().try_for_each(Write::flush)?)
}

fn peak_bytes() -> Result<usize> {
    let status = fs::read_to_string("/proc/self/status")?;
    let kib = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB")).context("VmHWM")?;
    Ok(kib.trim().parse::<usize>()? << 10)
}
