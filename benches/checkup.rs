//! Checks the paper's 100,000 Indic rows, drawn from ten generated files with IndicSQuAD's layout and size.
//!
//! `cargo bench --bench checkup`. It writes 280 MB to the temporary folder, and fetches a real tokenizer.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::Path;
use std::time::Instant;

use anyhow::Result;
use clap::Parser;
use kern_train::cli::Cli;
use kern_train::data::LANGUAGES;
use rand::prelude::*;
use rand_chacha::ChaCha8Rng;
use serde_json::json;

const MODEL: &str = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2";
const ROWS: usize = 118_516;
const ROWS_PER_PARAGRAPH: usize = 7;
const ROWS_PER_ARTICLE: usize = 294;

fn main() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let rows = folder.path().join("rows.json");
    write_rows(&rows)?;
    let mut line = ["kern-train", "data", "--model", MODEL, "--samples", "10000"].map(String::from).to_vec();
    for language in LANGUAGES {
        let path = folder.path().join(format!("{}.json", language.code));
        fs::hard_link(&rows, &path)?;
        line.push(format!("{}={}", language.code, path.display()));
    }
    let start = Instant::now();
    Cli::parse_from(line).run()?;
    println!("ten files of {} MB: {:.1?}", rows.metadata()?.len() / 1_000_000, start.elapsed());
    Ok(())
}

/// Paragraphs of made-up Devanagari words. A third of the questions have no answer.
fn write_rows(path: &Path) -> Result<()> {
    let mut rng = ChaCha8Rng::seed_from_u64(0);
    let mut word = || (0..rng.random_range(2..9)).map(|_| rng.random_range('क'..='ह')).collect::<String>();
    let words: Vec<String> = (0..50_000).map(|_| word()).collect();
    let mut text = |length: usize| Vec::from_iter(words.sample(&mut rng, length).map(String::as_str));
    let (mut file, mut paragraph) = (BufWriter::new(File::create(path)?), Vec::new());
    for row in 0..ROWS {
        if row % ROWS_PER_PARAGRAPH == 0 {
            paragraph = text(80 + row % 100);
        }
        let answers = if row % 3 == 0 { vec![] } else { vec![paragraph[row % paragraph.len()]] };
        let json = json!({
            "id": format!("56be85543aeaaa1400{row:06x}"), "title": words[row / ROWS_PER_ARTICLE],
            "context": paragraph.join(" "), "question": text(10).join(" "), "answers": {"text": answers},
        });
        write!(file, "{}{json}", if row == 0 { '[' } else { ',' })?;
    }
    write!(file, "]")?;
    Ok(file.flush()?)
}
