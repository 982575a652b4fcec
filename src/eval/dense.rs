//! Search with a model's vectors.

use anyhow::Result;

use super::metrics::Hit;
use super::search::{BLOCK, Best, Retriever};
use crate::data::Corpus;
use crate::model::{Encoder, Role};
use crate::progress::Progress;

impl Retriever for Encoder {
    fn search(&mut self, queries: &[&str], corpus: &Corpus, depth: usize, label: &str) -> Result<Vec<Vec<Hit>>> {
        let progress = &mut Progress::new(label, (queries.len() + corpus.len()) as u64);
        let (mut best, queries) = (vec![Best::new(depth); queries.len()], self.encode(queries, Role::Query, progress)?);
        corpus.blocks(BLOCK, |items| {
            let texts: Vec<&str> = items.iter().map(|item| &*item.text).collect();
            let documents = self.encode(&texts, Role::Document, progress)?;
            for (best, queries) in best.chunks_mut(BLOCK).zip(queries.chunks(BLOCK * self.dim())) {
                for (best, scores) in best.iter_mut().zip(self.similarities(queries, &documents)?.chunks(items.len())) {
                    items.iter().zip(scores).try_for_each(|(item, &score)| best.offer(&item.id, score))?;
                }
            }
            Ok(())
        })?;
        Ok(best.into_iter().map(Best::finish).collect())
    }
}
