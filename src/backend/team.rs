//! The ranks of a job, each with a device of its own, and what they exchange.
//!
//! Every rank runs the same code on the same inputs, and so makes these calls in the same order.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, ensure};
use bytemuck::Pod;

use super::{Matrix, runs};
use crate::error::problem;

/// The most bytes that a collective gives.
pub const MESSAGE: usize = 16 << 20;

/// The two collectives that a team is built on. Both give every rank the same bytes.
pub trait Wire: Send + Sync {
    /// Replaces `values` with their sum over the ranks, in order with the device's operations.
    fn sum(&self, values: &Matrix<f32>) -> Result<()>;
    /// Each rank's `bytes` in turn, which are equally many, and at least one. It returns once all ranks have called it.
    fn gather(&self, bytes: &[u8]) -> Result<Vec<u8>>;
}

/// The default is a rank alone, which exchanges nothing.
#[derive(Clone)]
pub struct Team {
    rank: usize,
    size: usize,
    wire: Option<Arc<dyn Wire>>,
}

impl Default for Team {
    fn default() -> Self {
        Self { rank: 0, size: 1, wire: None }
    }
}

impl Team {
    pub fn new(rank: usize, size: usize, wire: Arc<dyn Wire>) -> Self {
        Self { rank, size, wire: Some(wire) }
    }

    pub fn size(&self) -> usize {
        self.size
    }

    /// Whether this is the one rank that writes files and results.
    pub fn leads(&self) -> bool {
        self.rank == 0
    }

    /// This rank's run of `items`, which may be empty. Their weights are laid end to end and cut into equal parts, and
    /// an item goes where its middle lies.
    pub fn share<T>(&self, items: &[T], weight: impl Fn(&T) -> usize) -> Range<usize> {
        let (total, mut before) = (items.iter().map(&weight).sum::<usize>(), 0);
        let owners = Vec::from_iter(items.iter().map(weight).map(|weight| {
            before += weight;
            ((2 * before - weight) * self.size / (2 * total).max(1)).min(self.size - 1)
        }));
        owners.partition_point(|&owner| owner < self.rank)..owners.partition_point(|&owner| owner <= self.rank)
    }

    pub fn sum(&self, values: &Matrix<f32>) -> Result<()> {
        let Some(wire) = &self.wire else { return Ok(()) };
        runs(values.count(), MESSAGE / 4)
            .into_iter()
            .try_for_each(|run| wire.sum(&values.reshape(run.start, 1, run.len())))
    }

    /// Each rank's `value` in turn.
    fn each(&self, value: u64) -> Result<Vec<u64>> {
        let Some(wire) = &self.wire else { return Ok(vec![value]) };
        Ok(bytemuck::pod_collect_to_vec(&wire.gather(bytemuck::bytes_of(&value))?))
    }

    /// All ranks' `values` end to end, however many each has.
    pub fn gather<T: Pod>(&self, mut values: Vec<T>) -> Result<Vec<T>> {
        let Some(wire) = &self.wire else { return Ok(values) };
        let counts = self.each(values.len() as u64)?;
        values.resize(counts.iter().fold(0, |most, &count| most.max(count as usize)), T::zeroed());
        let mut parts = vec![Vec::new(); self.size];
        for piece in values.chunks(MESSAGE / self.size / size_of::<T>()) {
            let all: Vec<T> = bytemuck::pod_collect_to_vec(&wire.gather(bytemuck::cast_slice(piece))?);
            parts.iter_mut().zip(all.chunks(piece.len())).for_each(|(part, piece)| part.extend_from_slice(piece));
        }
        Ok(Vec::from_iter(parts.iter().zip(counts).map(|(part, count)| &part[..count as usize])).concat())
    }

    /// Whether any rank says so.
    pub fn any(&self, says: bool) -> Result<bool> {
        Ok(self.each(says.into())?.contains(&1))
    }

    /// Returns once every rank has come this far.
    pub fn meet(&self) -> Result<()> {
        self.each(0).map(drop)
    }

    /// Refuses ranks that differ in their `hash` of `what`, since their exchanges would mix unlike things.
    pub fn agree(&self, what: &str, hash: impl FnOnce() -> Result<u64>) -> Result<()> {
        if self.wire.is_none() {
            return Ok(());
        }
        let all = self.each(hash()?)?;
        let other = all.iter().position(|&hash| hash != all[0]).unwrap_or(0);
        let fix =
            "give every rank the same program, the same flags and the same files, on a file system that all share";
        ensure!(other == 0, problem(format!("ranks 0 and {other} differ in {what}"), fix));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;
    use rand_chacha::ChaCha8Rng;

    use super::*;

    fn shares(weights: &[usize], size: usize) -> Vec<Range<usize>> {
        (0..size).map(|rank| Team { rank, size, wire: None }.share(weights, |&weight| weight)).collect()
    }

    #[test]
    fn shares_go_by_weight_and_not_by_count() {
        assert_eq!(shares(&[1, 1, 1, 1, 4], 2), [0..4, 4..5]);
        assert_eq!(shares(&[1, 90, 1], 4), [0..1, 1..1, 1..2, 2..3]);
    }

    #[test]
    fn shares_hold_each_item_once_and_are_within_an_item_of_even() {
        let mut rng = ChaCha8Rng::seed_from_u64(0);
        for _ in 0..500 {
            let (count, size, heaviest) = (rng.random_range(0..40), rng.random_range(1..10), rng.random_range(0..50));
            let weights = Vec::from_iter((0..count).map(|_| rng.random_range(0..=heaviest)));
            let (shares, total) = (shares(&weights, size), weights.iter().sum::<usize>());
            assert!(shares.iter().cloned().flatten().eq(0..count));
            assert!(shares.into_iter().all(|share| weights[share].iter().sum::<usize>() <= total / size + heaviest));
        }
    }
}
