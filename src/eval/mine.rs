//! Hard negatives: the passages that a retriever ranks highest for a query, and that are not known to answer it.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use anyhow::Result;
use rayon::prelude::*;

use super::metrics::Hit;
use super::search::{BLOCK, Retriever};
use crate::data::{Corpus, Passage, Runs, Triplet, hash};
use crate::recipe::Mining;
use crate::text::distinct;

/// A copy shares this much of the shorter text's runs. Texts that differ in a name or a number make the best
/// negatives, so it is more than what parts the paragraphs of an article.
const COPY: f64 = 0.8;

impl Mining {
    /// Replaces each row's negatives with passages of `corpus`, hardest first, and returns how many rows fell short.
    /// `Corpus::of_rows` gives the rows' own passages. `label` names the work in the progress bar.
    pub fn mine(&self, with: &mut dyn Retriever, rows: &mut [Triplet], corpus: &Corpus, label: &str) -> Result<usize> {
        self.check()?;
        let queries: Vec<Arc<str>> = distinct(rows.iter().map(|row| &row.query)).into_iter().cloned().collect();
        let queries: Vec<&str> = queries.iter().map(|query| &**query).collect();
        let hits = with.search(&queries, corpus, self.ranks.last, label)?;
        let hits: HashMap<&str, Vec<Hit>> = queries.into_iter().zip(hits).collect();
        let known = Known::gather(rows, corpus)?;
        let mut waiting: Vec<&[Hit]> =
            rows.iter().map(|row| self.candidates(row, &hits[&*row.query], &known)).collect();
        rows.iter_mut().for_each(|row| row.negatives.clear());

        // The corpus may be on disk, so texts are fetched in rounds: what each row lacks, then twice that, and so on.
        let mut reach = 1;
        while waiting.iter().any(|hits| !hits.is_empty()) {
            let lacking = rows.iter().map(|row| self.negatives - row.negatives.len());
            let next = waiting.iter().zip(lacking).flat_map(|(hits, lacking)| hits.iter().take(reach * lacking));
            let texts = fetch(corpus, &next.map(|hit| hit.id.as_str()).collect())?;
            rows.par_iter_mut().zip(&mut waiting).filter(|(_, hits)| !hits.is_empty()).for_each(|(row, hits)| {
                let (now, later) = hits.split_at(hits.len().min(reach * (self.negatives - row.negatives.len())));
                known.fill(row, now.iter().filter_map(|hit| texts.get(hit.id.as_str())), self.negatives);
                *hits = if row.negatives.len() < self.negatives { later } else { &[] };
            });
            reach *= 2;
        }
        Ok(rows.iter().filter(|row| row.negatives.len() < self.negatives).count())
    }

    /// The hits within the ranks and the margin. If the positive is not among the hits, none is below it.
    fn candidates<'a>(&self, row: &Triplet, hits: &'a [Hit], known: &Known) -> &'a [Hit] {
        let too_close = self.margin.map_or(0, |margin| {
            let is_positive = |hit: &&Hit| known.ids.get(&hit.id).is_some_and(|text| *text == row.positive.text);
            let positive = hits.iter().find(is_positive).map(|hit| f64::from(hit.score));
            let limit = positive.map_or(f64::NEG_INFINITY, |score| score - margin * score.abs());
            hits.partition_point(|hit| f64::from(hit.score) >= limit)
        });
        &hits[too_close.max(self.ranks.first - 1).min(hits.len())..]
    }
}

/// What the rows say about the corpus.
#[derive(Default)]
struct Known {
    /// By the hash of a text. Any other text means only itself.
    meanings: HashMap<u64, u64>,
    /// The passages that answer some query: by id, and each distinct one by meaning.
    ids: HashMap<String, Arc<str>>,
    answers: HashMap<u64, Vec<Arc<str>>>,
}

impl Known {
    fn gather(rows: &[Triplet], corpus: &Corpus) -> Result<Self> {
        let mut known = Self::default();
        known.meanings.extend(rows.iter().flat_map(Triplet::passages).map(|it| (hash(&it.text), it.meaning)));
        known.answers.extend(rows.iter().flat_map(|row| row.answers.iter()).map(|&meaning| (meaning, Vec::new())));
        corpus.blocks(BLOCK, |items| {
            for item in items {
                let Some(texts) = known.answers.get_mut(&known.meaning(&item.text)) else { continue };
                if !texts.contains(&item.text) {
                    texts.push(item.text.clone());
                }
                known.ids.insert(item.id.clone(), item.text.clone());
            }
            Ok(())
        })?;
        Ok(known)
    }

    fn meaning(&self, text: &str) -> u64 {
        let hash = hash(text);
        self.meanings.get(&hash).copied().unwrap_or(hash)
    }

    /// Adds the candidates that are neither the query, nor an answer or a copy of one, nor there already.
    fn fill<'a>(&self, row: &mut Triplet, candidates: impl Iterator<Item = &'a Arc<str>>, most: usize) {
        let answers = row.answers.iter().flat_map(|meaning| &self.answers[meaning]);
        let answers: Vec<Runs> = answers.map(|text| Runs::new(text)).collect();
        for text in candidates {
            let meaning = self.meaning(text);
            let is_new = row.negatives.len() < most && row.negatives.iter().all(|other| other.meaning != meaning);
            if is_new && *text != row.query && row.answers.binary_search(&meaning).is_err() {
                let runs = Runs::new(text);
                if !answers.iter().any(|answer| answer.shares(&runs, COPY)) {
                    row.negatives.push(Passage { text: text.clone(), meaning });
                }
            }
        }
    }
}

fn fetch<'a>(corpus: &Corpus, ids: &HashSet<&'a str>) -> Result<HashMap<&'a str, Arc<str>>> {
    let mut texts = HashMap::new();
    corpus.blocks(BLOCK, |items| {
        texts.extend(items.iter().filter_map(|item| Some((*ids.get(item.id.as_str())?, item.text.clone()))));
        Ok(())
    })?;
    Ok(texts)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::Item;

    const POSITIVE: &str = "The Ganges rises in the western Himalayas, in Uttarakhand.";
    /// Best first. The n-th scores 10 − n.
    const RANKING: [&str; 9] = [
        "above the positive",
        POSITIVE,
        "गंगा हिमालय से निकलती है।",
        "the Ganges rises in the Western Himalayas in Uttarakhand, India",
        "a second known answer",
        "query",
        "first below",
        "first below",
        "last of all",
    ];

    struct Fixed;

    impl Retriever for Fixed {
        fn search(&mut self, queries: &[&str], _: &Corpus, depth: usize, _: &str) -> Result<Vec<Vec<Hit>>> {
            let hits = (0..RANKING.len().min(depth)).map(|n| Hit { id: n.to_string(), score: 10.0 - n as f32 });
            Ok(vec![hits.collect(); queries.len()])
        }
    }

    fn mined(negatives: usize, ranks: &str, margin: Option<f64>) -> Vec<String> {
        let passage = |text: &str| Passage { text: text.into(), meaning: 1 };
        let answers = [1, hash(RANKING[4])].into();
        let row = Triplet { query: "query".into(), positive: passage(POSITIVE), negatives: Vec::new(), answers };
        let mut rows = [row.clone(), Triplet { query: "प्रश्न".into(), positive: passage(RANKING[2]), ..row }];
        let items = RANKING.iter().zip(0..).map(|(&text, n)| Item { id: n.to_string(), text: text.into() });
        let mining = Mining { negatives, ranks: ranks.parse().unwrap(), margin };
        mining.mine(&mut Fixed, &mut rows, &items.collect::<Vec<_>>().into(), "").unwrap();
        rows[0].negatives.iter().map(|passage| passage.text.to_string()).collect()
    }

    #[test]
    fn p10_no_answer_translation_copy_or_repeat_is_mined() {
        assert_eq!(mined(5, "1-9", None), ["above the positive", "first below", "last of all"]);
        assert_eq!(mined(2, "1-9", None), ["above the positive", "first below"]);
    }

    #[test]
    fn negatives_keep_within_the_ranks_and_the_margin() {
        assert_eq!(mined(5, "2-8", None), ["first below"]);
        assert_eq!(mined(5, "1-9", Some(0.0)), ["first below", "last of all"]);
        // The positive scores 9, so the limit is 2.7.
        assert_eq!(mined(5, "1-9", Some(0.7)), ["last of all"]);
        assert!(mined(1, "1-1", Some(0.0)).is_empty());
    }
}
