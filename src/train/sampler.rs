//! Which rows make each step's batch. That follows from the seed, the stage and the step alone.

use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;

/// A source, and a row in it.
pub type Row = (usize, usize);

/// An independent random stream for each purpose within a stage: 0 for the adapter, then one for each epoch.
pub fn stream(seed: u64, stage: usize, purpose: usize) -> ChaCha8Rng {
    let mut rng = ChaCha8Rng::seed_from_u64(seed);
    rng.set_stream((stage as u64) << 40 | purpose as u64);
    rng
}

/// The endless batches of a stage from step `first` on, counted from 0. `sizes` are the sources' rows.
pub fn batches(
    sizes: Vec<usize>,
    batch: usize,
    seed: u64,
    stage: usize,
    first: usize,
) -> impl Iterator<Item = Vec<Row>> {
    let per_epoch = sizes.iter().sum::<usize>().div_ceil(batch);
    let of_epoch = move |number| {
        let rows = epoch(&sizes, &mut stream(seed, stage, 1 + number));
        (0..per_epoch).map(move |step| rows[step * batch..rows.len().min((step + 1) * batch)].to_vec())
    };
    (first / per_epoch..).flat_map(of_epoch).skip(first % per_epoch)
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
    use rand::RngExt;

    use super::*;

    #[test]
    fn p11_each_epoch_uses_each_row_once_in_proportion_and_in_a_new_order() {
        let mut rng = ChaCha8Rng::seed_from_u64(0);
        for seed in 0..100 {
            let sizes: Vec<usize> = (0..rng.random_range(1..6)).map(|_| rng.random_range(10..200)).collect();
            let (total, batch) = (sizes.iter().sum::<usize>(), rng.random_range(1..40));
            let steps = total.div_ceil(batch);
            let all: Vec<_> = batches(sizes.clone(), batch, seed, 1, 0).take(2 * steps).collect();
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

    #[test]
    fn p19_starting_late_gives_the_same_batches() {
        let all: Vec<_> = batches(vec![7, 12], 4, 3, 2, 0).take(20).collect();
        for first in 0..20 {
            assert!(batches(vec![7, 12], 4, 3, 2, first).take(20 - first).eq(all[first..].iter().cloned()));
        }
    }
}
