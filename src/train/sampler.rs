//! Which rows make each step's batch. That follows from the seed, the stage and the validation losses so far.

use std::collections::BTreeMap;

use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;

use crate::data::Loaded;
use crate::recipe::{Sampling, Stage};

/// A source, and a row in it.
pub type Row = (usize, usize);

/// An independent random stream for each purpose within a stage: 0 for the adapter, then one for each epoch of a pool.
pub fn stream(seed: u64, stage: usize, purpose: u64) -> ChaCha8Rng {
    let mut rng = ChaCha8Rng::seed_from_u64(seed);
    rng.set_stream((stage as u64) << 40 | purpose);
    rng
}

/// A stage's endless batches.
pub struct Sampler<'a> {
    stage: &'a Stage,
    /// By language.
    rows: BTreeMap<&'a str, usize>,
    shares: Vec<f64>,
    /// One for each language; under proportional sampling, one for all.
    pools: Vec<Pool>,
}

/// Rows that are dealt out epoch after epoch.
struct Pool {
    /// The rows of each source, or 0 for one that is not in this pool.
    sizes: Vec<usize>,
    /// The arguments of `stream` for the next epoch.
    stream: (u64, usize, u64),
    order: Vec<Row>,
    dealt: usize,
    /// The rows that its share has earned it, less those that it has dealt.
    credit: f64,
}

impl<'a> Sampler<'a> {
    /// For stage `number` of a run with this seed.
    pub fn new(stage: &'a Stage, sources: &'a [Loaded], seed: u64, number: usize) -> Self {
        Self::of_sizes(stage, &Vec::from_iter(sources.iter().map(|it| (&*it.label, it.rows.len()))), seed, number)
    }

    fn of_sizes(stage: &'a Stage, sources: &[(&'a str, usize)], seed: u64, number: usize) -> Self {
        let mut rows = BTreeMap::new();
        sources.iter().for_each(|&(language, size)| *rows.entry(language).or_default() += size);
        let pool = |(only, index): (Option<&str>, u64)| {
            let size = |&(language, size): &(&str, usize)| size * usize::from(only.is_none_or(|it| it == language));
            let (sizes, stream) = (sources.iter().map(size).collect(), (seed, number, (index << 32) + 1));
            Pool { sizes, stream, order: Vec::new(), dealt: 0, credit: 0.0 }
        };
        let pools = match stage.sampling {
            Sampling::Proportional => vec![pool((None, 0))],
            _ => rows.keys().map(|&language| Some(language)).zip(0..).map(pool).collect(),
        };
        Self { stage, shares: stage.sampling.shares(&rows, None, stage.floor), rows, pools }
    }

    /// Takes in a validation's loss for each language, in the order of their names.
    pub fn follow(&mut self, losses: &[f32]) {
        self.shares = self.stage.sampling.shares(&self.rows, Some(losses), self.stage.floor);
    }

    /// Each language's share, unless that is simply its share of the rows.
    pub fn weights(&self) -> Option<BTreeMap<&'a str, f64>> {
        let weights = self.rows.keys().copied().zip(self.shares.iter().copied());
        (self.stage.sampling != Sampling::Proportional).then(|| weights.collect())
    }

    /// A lone pool ends each epoch with a short batch. Of several, the one that is owed most gives each row, so that
    /// any stretch of rows has the languages in their shares, with no noise.
    pub fn draw(&mut self) -> Vec<Row> {
        if let [pool] = &mut self.pools[..] {
            let first = pool.deal();
            let rest = (1..self.stage.batch).map_while(|_| (pool.dealt % pool.order.len() > 0).then(|| pool.deal()));
            return [first].into_iter().chain(rest).collect();
        }
        let row = |_| {
            self.pools.iter_mut().zip(&self.shares).for_each(|(pool, share)| pool.credit += share);
            let pool = self.pools.iter_mut().max_by(|a, b| a.credit.total_cmp(&b.credit)).expect("a stage has data");
            pool.credit -= 1.0;
            pool.deal()
        };
        (0..self.stage.batch).map(row).collect()
    }

    /// Every row that has been drawn, once.
    pub fn seen(&self) -> impl Iterator<Item = Row> {
        self.pools.iter().flat_map(|pool| pool.order.iter().copied().take(pool.dealt))
    }
}

impl Pool {
    fn deal(&mut self) -> Row {
        let at = self.dealt.checked_rem(self.order.len()).unwrap_or(0);
        if at == 0 {
            let (seed, stage, purpose) = self.stream;
            self.order = epoch(&self.sizes, &mut stream(seed, stage, purpose));
            self.stream.2 += 1;
        }
        self.dealt += 1;
        self.order[at]
    }
}

/// Every row once. Each source is shuffled and spread evenly over the epoch, so any stretch has them in proportion.
fn epoch(sizes: &[usize], rng: &mut ChaCha8Rng) -> Vec<Row> {
    let mut placed = Vec::new();
    for (source, &size) in sizes.iter().enumerate() {
        let mut rows: Vec<usize> = (0..size).collect();
        rows.shuffle(rng);
        placed
            .extend(rows.into_iter().enumerate().map(|(turn, row)| ((turn as f64 + 0.5) / size as f64, (source, row))));
    }
    placed.sort_by(|a, b| a.0.total_cmp(&b.0));
    placed.into_iter().map(|(_, row)| row).collect()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use rand::RngExt;

    use super::*;

    fn batches(sizes: &[usize], batch: usize, seed: u64, steps: usize) -> Vec<Vec<Row>> {
        let stage = Stage { batch, ..Stage::default() };
        let sources: Vec<_> = ["en", "hi"].into_iter().cycle().zip(sizes.iter().copied()).collect();
        let mut sampler = Sampler::of_sizes(&stage, &sources, seed, 2);
        (0..steps).map(|_| sampler.draw()).collect()
    }

    #[test]
    fn p11_each_epoch_uses_each_row_once_in_proportion_and_in_a_new_order() {
        let mut rng = ChaCha8Rng::seed_from_u64(0);
        for seed in 0..100 {
            let sizes: Vec<usize> = (0..rng.random_range(1..6)).map(|_| rng.random_range(10..200)).collect();
            let (total, batch) = (sizes.iter().sum::<usize>(), rng.random_range(1..40));
            let steps = total.div_ceil(batch);
            let all = batches(&sizes, batch, seed, 2 * steps);
            assert_ne!(all[..steps], all[steps..]);
            for epoch in all.chunks(steps) {
                let mut rows = epoch.concat();
                rows.sort();
                assert!(
                    rows.into_iter().eq(sizes.iter().enumerate().flat_map(|(s, &n)| (0..n).map(move |row| (s, row))))
                );
            }
            for (rows, (source, &size)) in all.iter().flat_map(|rows| sizes.iter().enumerate().map(move |s| (rows, s)))
            {
                let (share, count) = (size as f64 / total as f64, rows.iter().filter(|row| row.0 == source).count());
                // Each source's count in a stretch is within one of even, which shifts the stretch by one per source.
                assert!((count as f64 - share * rows.len() as f64).abs() <= 1.0 + share * sizes.len() as f64);
            }
        }
    }

    /// Its checkpoints hold only a step, so they resume rightly only while this holds.
    #[test]
    fn p19_the_batches_are_those_of_the_first_release() {
        let released: [&[Row]; 4] =
            [&[(1, 2), (0, 0), (1, 0)], &[(0, 1), (1, 1)], &[(1, 0), (0, 0), (1, 1)], &[(0, 1), (1, 2)]];
        assert_eq!(batches(&[2, 3], 3, 3, 4), released);
    }

    #[test]
    fn languages_come_in_their_shares_and_use_all_their_rows_before_any_again() {
        let mut rng = ChaCha8Rng::seed_from_u64(0);
        for seed in 0..50 {
            let stage = Stage { batch: rng.random_range(1..20), sampling: Sampling::Adaptive, ..Stage::default() };
            let sources = ["hi", "en", "ta", "hi"].map(|language| (language, rng.random_range(1..90)));
            let (mut sampler, mut drawn) = (Sampler::of_sizes(&stage, &sources, seed, 1), Vec::new());
            let mut owed = BTreeMap::<&str, f64>::new();
            for step in 1..30 {
                for (language, share) in sampler.weights().unwrap() {
                    *owed.entry(language).or_default() += share * stage.batch as f64;
                }
                for row in sampler.draw() {
                    *owed.entry(sources[row.0].0).or_default() -= 1.0;
                    drawn.push(row);
                }
                assert!(owed.values().all(|rows| rows.abs() < 2.0), "{owed:?}");
                if step % 7 == 0 {
                    sampler.follow(&rng.random::<[f32; 3]>());
                }
            }
            for (&language, &size) in &sampler.rows {
                let own: Vec<_> = drawn.iter().filter(|row| sources[row.0].0 == language).collect();
                assert!(own.chunks(size).all(|epoch| BTreeSet::from_iter(epoch).len() == epoch.len()));
            }
            assert_eq!(BTreeSet::from_iter(sampler.seen()), BTreeSet::from_iter(drawn));
        }
    }
}
