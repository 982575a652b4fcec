//! A stage's own hard negatives, mined with the model so far.
//!
//! They are kept as places in each source's passages, so that a checkpoint can hold them. A resumed stage then needs
//! no second search, and has the same negatives on any device.

use std::collections::HashMap;

use anyhow::Result;

use crate::backend::Machine;
use crate::data::{Corpus, Loaded, Passage, Triplet};
use crate::model::{Encoder, Pretrained};
use crate::recipe::Mining;

/// Fills the places of the negatives that a row lacks.
const NONE: u32 = u32::MAX;

fn passages(source: &Loaded) -> Vec<&Passage> {
    source.rows.iter().flat_map(Triplet::passages).collect()
}

/// `[all rows, mining.negatives]`. A source is searched among the passages of its drawn rows, so none is held out.
pub fn search(machine: &Machine, model: &Pretrained, mining: &Mining, sources: &[Loaded]) -> Result<Vec<u32>> {
    let (mut encoder, mut all) = (Encoder::load(machine, model)?, Vec::new());
    for source in sources {
        let (mut rows, label) = (source.rows.clone(), format!("mining {}", source.label));
        mining.mine(&mut encoder, &mut rows, &Corpus::of_rows(&source.rows), &label)?;
        let places: HashMap<&str, u32> = passages(source).into_iter().map(|it| &*it.text).zip(0..).collect();
        for row in &rows {
            let found = row.negatives.iter().map(|passage| places[&*passage.text]);
            all.extend(found.chain(std::iter::repeat(NONE)).take(mining.negatives));
        }
        let found = rows.iter().filter(|row| !row.negatives.is_empty()).count();
        eprintln!("mined negatives for {found} of {} {} rows", rows.len(), source.label);
    }
    Ok(all)
}

/// The sources with the negatives that `search` found. A row for which it found none keeps its own.
pub fn apply(found: &[u32], mining: &Mining, sources: &[Loaded]) -> Vec<Loaded> {
    let (mut mined, mut found) = (sources.to_vec(), found.chunks(mining.negatives));
    for (source, passages) in mined.iter_mut().zip(sources.iter().map(passages)) {
        for (row, places) in source.rows.iter_mut().zip(&mut found).filter(|(_, places)| places[0] != NONE) {
            row.negatives = places.iter().filter(|&&at| at != NONE).map(|&at| passages[at as usize].clone()).collect();
        }
    }
    mined
}
