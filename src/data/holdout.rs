//! Which rows are kept back from training: whole articles, or passages where there are no titles.
//!
//! A source's choice depends on the seed and on its own rows alone, so it is the same in every stage.

use std::collections::{HashMap, HashSet};

use anyhow::Result;

use super::example::{Example, Examples};
use super::related::Links;
use super::{hash, seeded_hash};

#[derive(Default)]
pub(super) struct Holdout {
    pub groups: HashSet<u64>,
    /// The hashes of the held groups' passages.
    passages: HashSet<u64>,
    links: Links,
}

#[derive(Default)]
struct Group {
    /// The lowest link of its questions. Titles get translated, so this is what names it in every language.
    link: Option<u64>,
    passages: HashSet<u64>,
    is_usable: bool,
}

fn group(row: &Example) -> Option<u64> {
    row.title.as_deref().or(row.positives.first().map(|text| &**text)).map(hash)
}

impl Holdout {
    /// Holds back `fraction` of the groups, and at least one unless it is 0.
    pub fn choose(examples: &Examples, fraction: f64, seed: u64) -> Result<Self> {
        let (mut holdout, mut groups) = (Self::default(), HashMap::<u64, Group>::new());
        if fraction == 0.0 {
            return Ok(holdout);
        }
        examples.skim(|_, _, row| {
            let Some(group) = group(&row).map(|key| groups.entry(key).or_default()) else { return };
            group.link = group.link.into_iter().chain(holdout.links.add(&row)).min();
            group.passages.extend(row.positives.iter().map(|text| hash(text)));
            group.is_usable |= row.flaw.is_none();
        })?;
        let mut groups: Vec<(u64, Group)> = groups.into_iter().filter(|(_, group)| group.is_usable).collect();
        groups.sort_by_cached_key(|(key, group)| (seeded_hash(seed, &group.link.unwrap_or(*key).to_le_bytes()), *key));
        let held = (fraction * groups.len() as f64).round().max(1.0) as usize;
        for (key, group) in groups.into_iter().take(held) {
            holdout.groups.insert(key);
            holdout.passages.extend(group.passages);
        }
        Ok(holdout)
    }

    pub fn holds(&self, row: &Example) -> bool {
        !self.groups.is_empty() && group(row).is_some_and(|key| self.groups.contains(&key))
    }

    /// The hashes of the passages that no source may train on: those held back, and their translations.
    pub fn barred(all: &[Self]) -> HashSet<u64> {
        let mut barred: HashSet<u64> = all.iter().flat_map(|holdout| &holdout.passages).copied().collect();
        let links = || all.iter().flat_map(|holdout| holdout.links.iter());
        let held: HashSet<u64> =
            links().filter(|(_, passage)| barred.contains(passage)).map(|(link, _)| link).collect();
        barred.extend(links().filter(|(link, _)| held.contains(link)).map(|(_, passage)| passage));
        barred
    }
}
