//! Draws 200,000 triplets from a generated Parquet set with RLHN's columns, size and order.
//!
//! `cargo bench --bench data [-- SCALE]`. At scale 1 it writes about 8 GB to the temporary folder. Linux only.

#[path = "../tests/common/parquet.rs"]
mod files;

use std::fs;
use std::ops::Range;
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use kern_train::data::{self, Options, Source};
use parquet::data_type::ByteArray;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rayon::prelude::*;

const ROWS: f64 = 648_766.0;
const SAMPLES: f64 = 200_000.0;
const SHARDS: usize = 20;
/// Rows have 20 negatives, except in this share of them, which stands for the `nq` subset with its 98.
const NQ: Range<f64> = 0.83..0.92;
/// Names the generated folder for the child process, whose memory and CPU time are then the reader's alone.
const FOLDER: &str = "KERN_BENCH_DATA";

fn main() -> Result<()> {
    let scale = std::env::args().find_map(|argument| argument.parse().ok()).unwrap_or(1.0);
    if let Ok(path) = std::env::var(FOLDER) {
        return measure(path, (SAMPLES * scale) as usize);
    }
    let (folder, rows, prose) = (tempfile::tempdir()?, (ROWS * scale) as usize, prose());
    let sizes = (0..SHARDS).into_par_iter().map(|shard| {
        let path = folder.path().join(format!("train-{shard:05}-of-{SHARDS:05}.parquet"));
        write_shard(&path, rows * shard / SHARDS..rows * (shard + 1) / SHARDS, rows, &prose);
        Ok(path.metadata()?.len())
    });
    println!("{rows} rows in {:.2} GB of Parquet", sizes.sum::<Result<u64>>()? as f64 / 1e9);
    let child = Command::new(std::env::current_exe()?).arg(scale.to_string()).env(FOLDER, folder.path()).status()?;
    ensure!(child.success(), "reading failed");
    Ok(())
}

fn measure(path: String, samples: usize) -> Result<()> {
    let (source, start) = (Source { path, samples: Some(samples), ..Source::default() }, Instant::now());
    let loaded = data::load(&[source], &Options { seed: 42, negatives: 1, holdout: 0.0 })?;
    let wall = start.elapsed().as_secs_f64();
    ensure!(loaded[0].rows.iter().filter(|row| row.negatives.len() == 1).count() == samples, "triplets are missing");

    let (stat, status) = (fs::read_to_string("/proc/self/stat")?, fs::read_to_string("/proc/self/status")?);
    // User and system time, in hundredths of a second.
    let ticks: f64 = stat.split(' ').skip(13).take(2).map(str::parse::<f64>).sum::<Result<_, _>>()?;
    let peak: f64 = status.split_whitespace().skip_while(|&word| word != "VmHWM:").nth(1).context("VmHWM")?.parse()?;
    println!("{samples} triplets in {wall:.1} s ({:.1} s of CPU), peak {:.2} GiB", ticks / 100.0, peak / 1_048_576.0);
    Ok(())
}

/// Made-up words with Zipf's frequencies, which compress about as well as English. Every text is a slice of it.
fn prose() -> ByteArray {
    let mut random = ChaCha8Rng::seed_from_u64(0);
    let mut word = || (0..random.random_range(2..10)).map(|_| random.random_range(b'a'..=b'z')).chain([b' ']).collect();
    let words: Vec<Vec<u8>> = (0..50_000).map(|_| word()).collect();
    let picks = (0..10_000_000).map(|_| &words[49_999f64.powf(random.random()) as usize]);
    picks.flatten().copied().collect::<Vec<u8>>().into()
}

fn write_shard(path: &Path, rows: Range<usize>, total: usize, prose: &ByteArray) {
    let mut random = ChaCha8Rng::seed_from_u64(rows.start as u64);
    files::write(path, &files::rlhn_fields(), rows, |leaf, row| {
        let count = match leaf[0].as_str() {
            "negative_passages" if NQ.contains(&(row as f64 / total as f64)) => 98,
            "negative_passages" => 20,
            "positive_passages" => random.random_range(1..4),
            _ => 1,
        };
        let value = |_| {
            let length = match leaf[leaf.len() - 1].as_str() {
                "text" => random.random_range(300..900),
                "title" => 0,
                _ => 32,
            };
            prose.slice(random.random_range(0..prose.len() - length), length)
        };
        (0..count).map(value).collect()
    });
}
