//! Dense retrieval: the cosine of a query's vector and a document's, in f32.

use anyhow::{Result, bail, ensure};

use super::metrics::Hit;
use super::search::{BLOCK, Best, Retriever};
use crate::data::{Corpus, Item, npy};
use crate::error::problem;
use crate::model::{Encoder, Role};
use crate::progress::Progress;

/// Queries that meet a block of documents at a time. It bounds the matrix of scores.
const QUERY_BLOCK: usize = 1024;
/// A text's vectors from any device, or from PyTorch, are at least this close.
const SAME: f32 = 0.998;
/// Likewise in INT8, for all but the odd text.
const SAME_IN_INT8: f32 = 0.98;

impl Retriever for Encoder {
    fn search(&mut self, queries: &[&str], corpus: &Corpus, depth: usize, label: &str) -> Result<Vec<Vec<Hit>>> {
        search(self, queries, corpus, depth, label, |encoder, items, progress| {
            let texts: Vec<&str> = items.iter().map(|item| &*item.text).collect();
            encoder.encode(&texts, Role::Document, progress)
        })
    }
}

/// An encoder with the vectors that it gave the corpus earlier. It serves one search.
pub struct Stored {
    pub encoder: Encoder,
    pub vectors: npy::Reader,
}

impl Retriever for Stored {
    fn search(&mut self, queries: &[&str], corpus: &Corpus, depth: usize, label: &str) -> Result<Vec<Vec<Hit>>> {
        let Self { encoder, vectors } = self;
        let npy::Reader { name, rows, width, .. } = &*vectors;
        let fix = "search with the --precision, --max-tokens, --dim and prompt that it was made with, or write it again \
                   with `kern-train encode`, from this corpus and model";
        let cause = format!("{name} has {rows} vectors, but the corpus has {} texts", corpus.len());
        ensure!(*rows == corpus.len(), problem(cause, fix));
        let cause = format!("{name} has vectors of {width} numbers, but the model's have {}", encoder.dim());
        ensure!(*width == encoder.dim(), problem(cause, fix));
        search(encoder, queries, corpus, depth, label, |encoder, items, progress| {
            // Encoding the ends of each block again shows most mix-ups, at almost no cost.
            let (stored, dim) = (vectors.read(items.len())?, encoder.dim());
            let (ends, least) = ([0, items.len() - 1], if encoder.is_int8() { SAME_IN_INT8 } else { SAME });
            let fresh =
                encoder.encode(&ends.map(|row| &*items[row].text), Role::Document, &mut Progress::new(label, 2))?;
            let cosine =
                |(fresh, row): (&[f32], usize)| fresh.iter().zip(&stored[row * dim..]).map(|(a, b)| a * b).sum();
            let far = fresh.chunks(dim).zip(ends).map(cosine).filter(|&cosine: &f32| cosine < least).count();
            if far > usize::from(encoder.is_int8()) {
                bail!(problem(format!("{} does not hold this model's vectors of these texts", vectors.name), fix));
            }
            progress.advance(items.len() as u64);
            Ok(stored)
        })
    }
}

/// `vectors_of` gives the vectors of each block of the corpus in turn.
fn search(
    encoder: &mut Encoder,
    queries: &[&str],
    corpus: &Corpus,
    depth: usize,
    label: &str,
    mut vectors_of: impl FnMut(&mut Encoder, &[Item], &mut Progress) -> Result<Vec<f32>>,
) -> Result<Vec<Vec<Hit>>> {
    let mut progress = Progress::new(label, (queries.len() + corpus.len()) as u64);
    let mut best = vec![Best::new(depth); queries.len()];
    let queries = encoder.encode(queries, Role::Query, &mut progress)?;
    corpus.blocks(BLOCK, |items| {
        let documents = vectors_of(encoder, items, &mut progress)?;
        for (queries, best) in queries.chunks(QUERY_BLOCK * encoder.dim()).zip(best.chunks_mut(QUERY_BLOCK)) {
            let scores = encoder.similarities(queries, &documents)?;
            for (best, scores) in best.iter_mut().zip(scores.chunks(items.len())) {
                items.iter().zip(scores).try_for_each(|(item, &score)| best.offer(&item.id, score))?;
            }
        }
        Ok(())
    })?;
    Ok(best.into_iter().map(Best::finish).collect())
}
