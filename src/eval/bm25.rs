//! BM25 with Lucene's formula, for any script. There is no stemming and no stop list, so no language is favoured.

use std::collections::HashMap;

use anyhow::Result;
use rayon::prelude::*;
use unicode_normalization::UnicodeNormalization;
use unicode_segmentation::UnicodeSegmentation;

use super::metrics::Hit;
use super::search::{BLOCK, Best, Retriever};
use crate::data::Corpus;
use crate::progress::Progress;

const K1: f64 = 1.2;
const B: f64 = 0.75;

/// Needs no index: one pass over the corpus counts the queries' terms, and a second one scores.
/// A document that shares no term with a query is not retrieved.
pub struct Bm25;

impl Bm25 {
    /// What users write in place of a model.
    pub const NAME: &str = "bm25";
}

/// A term of the queries.
#[derive(Default)]
struct Term {
    /// The queries that have it, once for each time.
    queries: Vec<usize>,
    /// How many documents have it.
    documents: usize,
}

/// A document's length, and the terms that it shares with any query: sorted, once for each time.
struct Counted {
    length: usize,
    shared: Vec<usize>,
}

impl Retriever for Bm25 {
    fn search(&mut self, queries: &[&str], corpus: &Corpus, depth: usize, label: &str) -> Result<Vec<Vec<Hit>>> {
        let (mut numbers, mut terms) = (HashMap::new(), Vec::<Term>::new());
        for (query, text) in queries.iter().enumerate() {
            for word in words(text) {
                let number = *numbers.entry(word).or_insert(terms.len());
                terms.resize_with(numbers.len(), Term::default);
                terms[number].queries.push(query);
            }
        }
        let count = |text: &str| {
            let words = words(text);
            let mut shared: Vec<usize> = words.iter().filter_map(|word| numbers.get(word).copied()).collect();
            shared.sort_unstable();
            Counted { length: words.len(), shared }
        };
        let mut progress = Progress::new(label, 2 * corpus.len() as u64);
        let mut pass = |each: &mut dyn FnMut(&str, Counted) -> Result<()>| {
            corpus.blocks(BLOCK, |items| {
                progress.advance(items.len() as u64);
                let counted: Vec<Counted> = items.par_iter().map(|item| count(&item.text)).collect();
                items.iter().zip(counted).try_for_each(|(item, counted)| each(&item.id, counted))
            })
        };

        let mut total_length = 0;
        pass(&mut |_, document| {
            total_length += document.length;
            document.shared.chunk_by(usize::eq).for_each(|repeats| terms[repeats[0]].documents += 1);
            Ok(())
        })?;

        let size = corpus.len() as f64;
        let (mut best, mut scores) = (vec![Best::new(depth); queries.len()], vec![0.0; queries.len()]);
        pass(&mut |id, document| {
            scores.fill(0.0);
            let damping = K1 * (1.0 - B + B * document.length as f64 * size / total_length as f64);
            for repeats in document.shared.chunk_by(usize::eq) {
                let (term, frequency) = (&terms[repeats[0]], repeats.len() as f64);
                let idf = ((size + 1.0) / (term.documents as f64 + 0.5)).ln();
                let weight = idf * frequency / (frequency + damping);
                term.queries.iter().for_each(|&query| scores[query] += weight);
            }
            let mut matches = best.iter_mut().zip(&scores).filter(|(_, score)| **score > 0.0);
            matches.try_for_each(|(best, &score)| best.offer(id, score as f32))
        })?;
        Ok(best.into_iter().map(Best::finish).collect())
    }
}

/// Words by Unicode's rules (UAX #29), which never cut at a combining mark or a joiner.
///
/// Those rules cut Chinese, Japanese and Thai into single letters. So where two words touch, the pair counts too.
fn words(text: &str) -> Vec<String> {
    // Joiners only choose a letter's shape, and writers differ in using them.
    let text = text.chars().filter(|c| !matches!(c, '\u{200c}' | '\u{200d}')).nfkc().collect::<String>().to_lowercase();
    let (mut words, mut previous) = (Vec::new(), None);
    for (start, word) in text.unicode_word_indices() {
        let end = start + word.len();
        if let Some((pair_start, _)) = previous.filter(|&(_, previous_end)| previous_end == start) {
            words.push(text[pair_start..end].to_owned());
        }
        words.push(word.to_owned());
        previous = Some((start, end));
    }
    words
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::Item;

    #[test]
    fn indic_words_stay_whole_and_match_however_they_are_encoded() {
        for word in ["বাংলা", "ગુજરાતી", "हिन्दी", "ಕನ್ನಡ", "മലയാളം", "मराठी", "ଓଡ଼ିଆ", "ਪੰਜਾਬੀ", "தமிழ்", "తెలుగు"]
        {
            assert_eq!(words(&format!("({word}), {word}।")), [word, word]);
        }
        assert_eq!(words("क्\u{200d}षमा क्\u{200c}षमा"), ["क्षमा", "क्षमा"]);
        assert_eq!(words("\u{95b}रा \u{b95}\u{bca}"), words("\u{91c}\u{93c}रा \u{b95}\u{bc6}\u{bbe}"));
    }

    #[test]
    fn scripts_without_spaces_give_letters_and_pairs() {
        assert_eq!(words("北京大学。Hi, THERE"), ["北", "北京", "京", "京大", "大", "大学", "学", "hi", "there"]);
        assert_eq!(words("น้ำใจ").len(), 7);
    }

    /// The expected scores are from the bm25s package: `BM25(k1=1.2, b=0.75, method="lucene")`.
    #[test]
    fn scores_equal_an_independent_librarys() {
        let texts = ["the cat sat on the mat", "the dog", "a cat a cat a cat", "", "birds sing"];
        let items = texts.iter().zip(0..).map(|(&text, n)| Item { id: n.to_string(), text: text.into() });
        let hits = Bm25.search(&["the cat cat", "fish"], &items.collect::<Vec<_>>().into(), 10, "").unwrap();
        let expected = [("2", 1.0531955), ("0", 1.0251945), ("1", 0.47005033)];
        assert_eq!((hits[0].len(), hits[1].len()), (3, 0));
        for (hit, (id, score)) in hits[0].iter().zip(expected) {
            assert!(hit.id == id && (hit.score - score).abs() < 1e-6, "{hit:?}");
        }
    }
}
