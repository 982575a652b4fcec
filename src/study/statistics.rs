//! A mean over queries and seeds, with its interval and its test against 0. `docs/experiments.md` has the method.

use serde::{Deserialize, Serialize};
use statrs::distribution::{ContinuousCDF, StudentsT};

use crate::text::distinct;

/// Intervals miss, and verdicts are false, with this probability.
pub const ALPHA: f64 = 0.05;
/// A variance below this is rounding.
const NOTHING: f64 = 1e-24;

/// The values of one set.
pub struct Sample<'a> {
    /// `[seeds][queries]`. Every set of an estimate has the same seeds.
    pub values: Vec<Vec<f64>>,
    /// For each query. Queries in one cluster, of any set, are not independent.
    pub clusters: &'a [usize],
}

/// An interval, and the two-sided p of the mean being 0.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Test {
    /// Half of the interval.
    pub margin: f64,
    pub p: f64,
}

/// There is no test where nothing varies, or a set has only one cluster.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Estimate {
    /// The plain mean over sets and seeds.
    pub mean: f64,
    pub seeds: usize,
    /// For these very models, on other queries.
    pub over_queries: Option<Test>,
    /// For other seeds too. With one seed it is `over_queries`.
    pub overall: Option<Test>,
}

/// The variance of a mean, and its degrees of freedom.
#[derive(Clone, Copy)]
struct Spread {
    variance: f64,
    freedom: f64,
}

impl Estimate {
    pub fn of(sets: &[Sample]) -> Self {
        let of_seed = |seed: usize| mean(sets.iter().map(|set| mean(set.values[seed].iter().copied())));
        let by_seed: Vec<f64> = (0..sets[0].values.len()).map(of_seed).collect();
        let (centre, count) = (mean(by_seed.iter().copied()), by_seed.len() as f64);
        let variance = mean(by_seed.iter().map(|value| (value - centre).powi(2))) / (count - 1.0);
        let queries = Spread::over_queries(sets);
        let seeds = (by_seed.len() > 1).then_some(Spread { variance, freedom: count - 1.0 });
        let over_queries = queries.and_then(|queries| Test::of(centre, &[queries]));
        let overall = over_queries.and_then(|_| Test::of(centre, &Vec::from_iter(queries.into_iter().chain(seeds))));
        Self { mean: centre, seeds: by_seed.len(), over_queries, overall }
    }
}

impl Spread {
    /// The cluster-robust variance, with each set a stratum. The freedom is that of the set with the fewest clusters.
    fn over_queries(sets: &[Sample]) -> Option<Self> {
        let mut totals = vec![0.0; sets.iter().flat_map(|set| set.clusters).max()? + 1];
        let mut freedom = f64::INFINITY;
        for Sample { values, clusters } in sets {
            let count = distinct(*clusters).len() as f64;
            let by_query: Vec<f64> = (0..clusters.len()).map(|at| mean(values.iter().map(|seed| seed[at]))).collect();
            let centre = mean(by_query.iter().copied());
            let weight = (count / (count - 1.0)).sqrt() / (sets.len() * by_query.len()) as f64;
            clusters.iter().zip(by_query).for_each(|(&cluster, value)| totals[cluster] += weight * (value - centre));
            freedom = freedom.min(count - 1.0);
        }
        (freedom > 0.0).then(|| Self { variance: totals.iter().map(|total| total * total).sum(), freedom })
    }

    fn student(self) -> StudentsT {
        StudentsT::new(0.0, 1.0, self.freedom).expect("there are two values or more")
    }
}

impl Test {
    /// With two parts it is Cochran and Cox's test: the critical value is the mean of theirs, weighted by variance.
    /// Welch's test would be simpler, but errs too often where one part is three seeds.
    fn of(mean: f64, parts: &[Spread]) -> Option<Self> {
        let parts = Vec::from_iter(parts.iter().filter(|part| part.variance > NOTHING));
        let (first, error) = (parts.first()?, parts.iter().map(|part| part.variance).sum::<f64>().sqrt());
        let margin = parts.iter().map(|it| it.student().inverse_cdf(1.0 - ALPHA / 2.0) * it.variance / error).sum();
        // p is the level whose margin is the mean. A part that gives `share` of that margin is at this level:
        let level = |part: &Spread, share: f64| 2.0 * part.student().sf(share * mean.abs() * error / part.variance);
        let (mut low, mut high) = (0.0, 1.0);
        if let Some(second) = parts.get(1) {
            for _ in 0..64 {
                let share = (low + high) / 2.0;
                *(if level(first, share) > level(second, 1.0 - share) { &mut low } else { &mut high }) = share;
            }
        }
        Some(Self { margin, p: level(first, high) })
    }
}

fn mean(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = values.len() as f64;
    values.sum::<f64>() / count
}

/// Holm's adjustment: rejecting where it is below a level errs at all with at most that probability.
pub fn holm(p: &[f64]) -> Vec<f64> {
    let mut order: Vec<usize> = (0..p.len()).collect();
    order.sort_by(|&a, &b| p[a].total_cmp(&p[b]));
    let (mut adjusted, mut highest) = (vec![0.0; p.len()], 0.0_f64);
    for (rank, at) in order.into_iter().enumerate() {
        highest = highest.max((p.len() - rank) as f64 * p[at]);
        adjusted[at] = highest.min(1.0);
    }
    adjusted
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;
    use rand_chacha::ChaCha8Rng;

    use super::*;

    #[derive(Deserialize)]
    struct Case {
        name: String,
        sets: Vec<(Vec<Vec<f64>>, Vec<usize>)>,
        mean: f64,
        over_queries: Test,
        overall: Test,
    }

    /// From `tests/make_statistics_fixture.py`.
    #[test]
    fn intervals_and_tests_equal_scipys() {
        let cases: Vec<Case> = serde_json::from_str(include_str!("../../tests/fixtures/statistics.json")).unwrap();
        assert_eq!(cases.len(), 6);
        for Case { name, sets, mean, over_queries, overall } in cases {
            let sets: Vec<_> =
                sets.iter().map(|(values, clusters)| Sample { values: values.clone(), clusters }).collect();
            let ours = Estimate::of(&sets);
            let numbers = |mean, a: Test, b: Test| [mean, a.margin, a.p, b.margin, b.p];
            let actual = numbers(ours.mean, ours.over_queries.unwrap(), ours.overall.unwrap());
            for (actual, expected) in actual.into_iter().zip(numbers(mean, over_queries, overall)) {
                assert!((actual / expected - 1.0).abs() < 1e-8, "{name}: {actual} and {expected}");
            }
        }
    }

    /// Two equal recipes, whose seeds vary about as much as their queries, on 40 questions in 5 languages.
    #[test]
    fn seeds_and_translations_do_not_raise_false_alarms() {
        let (mut rng, clusters) = (ChaCha8Rng::seed_from_u64(0), Vec::from_iter(0..40));
        let mut alarms = [0; 2];
        for _ in 0..2000 {
            let mut noise = |count, size: f64| Vec::from_iter((0..count).map(|_| rng.random_range(-size..size)));
            let (seeds, questions) = (noise(3, 0.3), noise(40, 1.0));
            let mut values = |seed: &f64| questions.iter().zip(noise(40, 0.5)).map(|(a, b)| seed + a + b).collect();
            let sets =
                [(); 5].map(|()| Sample { values: seeds.iter().map(&mut values).collect(), clusters: &clusters });
            let Estimate { over_queries, overall, .. } = Estimate::of(&sets);
            alarms[0] += usize::from(overall.unwrap().p < ALPHA);
            alarms[1] += usize::from(over_queries.unwrap().p < ALPHA);
        }
        // At most 100 are due, give or take 10. Queries alone cannot speak for the recipes.
        assert!((20..110).contains(&alarms[0]) && alarms[1] > 250, "{alarms:?}");
    }

    #[test]
    fn nothing_is_claimed_without_variation_or_from_one_cluster() {
        for (values, clusters) in [(vec![0.1; 3], [0, 1, 2]), (vec![0.1, 0.5, 0.9], [4, 4, 4])] {
            let estimate = Estimate::of(&[Sample { values: vec![values; 2], clusters: &clusters }]);
            assert_eq!((estimate.over_queries, estimate.overall), (None, None));
        }
    }

    #[test]
    fn holm_steps_down_and_keeps_the_order() {
        assert_eq!(holm(&[0.125, 0.75, 0.0625, 0.140625, 0.625]), [0.5, 1.0, 0.3125, 0.5, 1.0]);
    }
}
