//! Dense retrieval: the cosine of a query's vector and a document's, in f32.

use anyhow::{Result, bail, ensure};

use super::metrics::Hit;
use super::search::{BLOCK, Best, Retriever};
use crate::backend::Team;
use crate::data::{Corpus, Item, hash, hash_all, npy};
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

/// `vectors_of` gives the vectors of each block of the corpus in turn. A rank scores them for its share of the queries.
fn search(
    encoder: &mut Encoder,
    queries: &[&str],
    corpus: &Corpus,
    depth: usize,
    label: &str,
    mut vectors_of: impl FnMut(&mut Encoder, &[Item], &mut Progress) -> Result<Vec<f32>>,
) -> Result<Vec<Vec<Hit>>> {
    let mut progress = Progress::new(label, (queries.len() + corpus.len()) as u64);
    let search = || Ok(hash(&format!("{depth} of {} for {}", corpus.len(), hash_all(queries))));
    encoder.team.agree("their queries or corpus", search)?;
    let queries = encoder.encode_share(queries, Role::Query, &mut progress)?;
    let mut best = vec![Best::new(depth); queries.len() / encoder.dim()];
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
    gather(&encoder.team, best.into_iter().map(Best::finish).collect())
}

/// Every rank's rankings in turn. Scores travel as their bits, so that no tie is made or lost.
fn gather(team: &Team, own: Vec<Vec<Hit>>) -> Result<Vec<Vec<Hit>>> {
    if team.size() == 1 {
        return Ok(own);
    }
    let mut lines = Vec::new();
    for hits in own {
        serde_json::to_writer(&mut lines, &Vec::from_iter(hits.iter().map(|hit| (&hit.id, hit.score.to_bits()))))?;
    }
    let (lines, hit) = (team.gather(lines)?, |(id, bits)| Hit { id, score: f32::from_bits(bits) });
    let rankings = serde_json::Deserializer::from_slice(&lines).into_iter::<Vec<(String, u32)>>();
    rankings.map(|hits| Ok(hits?.into_iter().map(hit).collect())).collect()
}
