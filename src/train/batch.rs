//! Triplets to what a step needs: tokens, and who is whose positive and negative.

use std::collections::HashMap;

use anyhow::Result;

use super::sampler::Row;
use crate::data::{Loaded, Triplet};
use crate::model::{Role, Tokenizer, Tokens};

/// The fields after `texts` are those of `backend::Loss`.
pub struct Batch {
    /// The queries, then the documents. Passages with the same tokens are one document, and are encoded once.
    pub texts: Vec<Tokens>,
    pub targets: Vec<u32>,
    pub log_counts: Vec<f32>,
    pub excluded: Vec<u32>,
}

impl Batch {
    pub fn new(tokenizer: &Tokenizer, rows: &[&Triplet]) -> Result<Self> {
        let passages: Vec<_> =
            rows.iter().map(|row| &row.positive).chain(rows.iter().flat_map(|row| &row.negatives)).collect();
        let mut texts = tokenizer.encode_all(&rows.iter().map(|row| &*row.query).collect::<Vec<_>>(), Role::Query)?;
        let tokens =
            tokenizer.encode_all(&passages.iter().map(|passage| &*passage.text).collect::<Vec<_>>(), Role::Document)?;

        let (mut index_of, mut counts, mut targets) = (HashMap::new(), Vec::<f32>::new(), Vec::new());
        let mut by_meaning: HashMap<u64, Vec<usize>> = HashMap::new();
        for (passage, tokens) in passages.iter().zip(&tokens) {
            let document = *index_of.entry(tokens).or_insert_with(|| {
                texts.push(tokens.clone());
                counts.push(0.0);
                counts.len() - 1
            });
            counts[document] += 1.0;
            targets.push(document as u32);
            let documents = by_meaning.entry(passage.meaning).or_default();
            if !documents.contains(&document) {
                documents.push(document);
            }
        }
        targets.truncate(rows.len());

        let words = counts.len().div_ceil(32);
        let mut excluded = vec![0; rows.len() * words];
        for (row, bits) in rows.iter().zip(excluded.chunks_mut(words)) {
            for document in row.answers.iter().filter_map(|meaning| by_meaning.get(meaning)).flatten() {
                bits[document / 32] |= 1 << (document % 32);
            }
        }
        Ok(Self { texts, targets, log_counts: counts.into_iter().map(f32::ln).collect(), excluded })
    }

    pub(super) fn drawn(tokenizer: &Tokenizer, sources: &[Loaded], rows: &[Row]) -> Result<Self> {
        Self::new(tokenizer, &rows.iter().map(|&(source, row)| &sources[source].rows[row]).collect::<Vec<_>>())
    }

    pub fn tokens(&self) -> usize {
        self.texts.iter().map(Vec::len).sum()
    }
}
