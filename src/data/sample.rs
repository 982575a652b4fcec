//! A uniform draw from a stream of unknown length, in the memory of the draw alone.

use std::collections::BTreeMap;

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::hash;

/// Gives each item a random rank and keeps the lowest, so a larger draw contains every smaller one.
pub(super) struct Draw<T> {
    seed: u64,
    size: Option<usize>,
    ranks: Option<ChaCha8Rng>,
    /// By rank, then by position in the stream.
    kept: BTreeMap<(u64, usize), T>,
    pub offered: usize,
}

impl<T> Draw<T> {
    /// Without a size, every item is kept.
    pub fn new(seed: u64, size: Option<usize>) -> Self {
        Self { seed, size, ranks: None, kept: BTreeMap::new(), offered: 0 }
    }

    /// The first item's `text` picks the random stream, so that translations of one set draw different rows.
    pub fn offer(&mut self, text: &str, item: T) {
        let ranks = self.ranks.get_or_insert_with(|| {
            let mut ranks = ChaCha8Rng::seed_from_u64(self.seed);
            ranks.set_stream(hash(text));
            ranks
        });
        self.kept.insert((ranks.next_u64(), self.offered), item);
        self.offered += 1;
        if self.size.is_some_and(|size| self.kept.len() > size) {
            self.kept.pop_last();
        }
    }

    /// The drawn items in their original order. Says so if `path` had fewer than were asked for.
    pub fn finish(self, path: &str) -> Vec<T> {
        if let Some(size) = self.size.filter(|&size| size > self.offered) {
            eprintln!("warning: {path}: {size} samples were asked for, but it has {}; using them all", self.offered);
        }
        let mut kept: Vec<_> = self.kept.into_iter().collect();
        kept.sort_unstable_by_key(|&((_, position), _)| position);
        kept.into_iter().map(|(_, item)| item).collect()
    }
}
