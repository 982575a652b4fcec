//! What jobs would download, train and score, worked out from small files and from data that is already here.

use std::collections::{BTreeMap, HashSet};
use std::fmt::{self, Display};

use anyhow::Result;
use indicatif::HumanBytes;

use super::count::{Count, Known, Texts, tokens_per_row};
use super::{Trainer, Validation, check_shape, load_data, open_model};
use crate::backend::Choice;
use crate::data::{self, Loaded, Purpose, Source};
use crate::model::tensors::Tensors;
use crate::model::{Encoder, GIB, Needs, Pretrained, Tokenizer};
use crate::recipe::{Recipe, Stage};
use crate::text::{align, one_line};

/// Displays as the tables of `--dry-run`.
#[derive(Default)]
pub struct Plan {
    training: Vec<[String; 5]>,
    scoring: Vec<[String; 4]>,
    tokens_to_train: Count,
    tokens_to_score: Count,
    /// Bytes by label, and the paths that they count.
    downloads: BTreeMap<String, u64>,
    counted: HashSet<String>,
    /// All that decides each planned stage's result, and the stage's title.
    stages: Vec<(Recipe, String)>,
    pub notes: Vec<String>,
}

/// A stage's sources, as far as they can be read without a download.
struct Rows {
    /// For each source.
    counts: Vec<Count>,
    loaded: Vec<Loaded>,
}

impl Plan {
    /// Adds every stage, or only the one at index `only`, and the recipe's own scoring.
    pub fn train(&mut self, name: &str, recipe: &Recipe, only: Option<usize>) -> Result<()> {
        recipe.check()?;
        let model = open_model(recipe)?;
        let (tokenizer, mut rank, mut sets) = (Tokenizer::new(&model)?, model.adapter.rank, Vec::new());
        self.download_weights(&model)?;
        for (index, stage) in recipe.stages.iter().enumerate().take(only.map_or(usize::MAX, |only| only + 1)) {
            check_shape(stage, &model.config)?;
            let (title, identity) = (format!("{name}: {}", stage.name), identity(recipe, index));
            let rows = self.read(recipe, stage)?;
            if rows.loaded.len() == stage.data.len() {
                Validation::check(stage, &rows.loaded, &tokenizer)?;
            }
            let held_out = rows.loaded.iter().filter_map(|source| source.held_out.as_ref()).map(Texts::of);
            let unread = (recipe.holdout > 0.0 && rows.loaded.len() < stage.data.len()).then_some(Texts::Unread(None));
            for texts in held_out.chain(unread.map(Ok)) {
                sets.extend(Some(texts?).filter(|texts| !sets.contains(texts)));
            }
            if let Some((_, first)) = self.stages.iter().find(|(known, _)| *known == identity) {
                self.training.push(line(&[&format!("{title}, copied from {first}")]));
            } else if only.is_none_or(|only| only == index) {
                let total: Count = rows.counts.iter().copied().sum();
                let steps = stage.steps.map_or(Count(stage.steps_for(total.0), total.1), |n| Count(n, Known::Exactly));
                let tokens = rows.tokens(&tokenizer, model.reading.max_tokens, recipe.seed, index + 1, stage)?;
                let needs = Trainer::needs(&model, rank, stage);
                let memory = format!("{} to {}", gib(needs, needs.least), gib(needs, needs.most));
                self.training.push(line(&[&title, &total, &steps, &tokens, &memory]));
                for (source, count) in stage.data.iter().zip(&rows.counts) {
                    let language = source.language.as_ref().map_or(String::new(), |language| format!("{language}="));
                    self.training.push(line(&[&format!("  {language}{}", source.path), count]));
                }
                self.tokens_to_train = self.tokens_to_train + tokens;
                self.notes
                    .extend(stage.mine.map(|_| format!("{title} also encodes its texts once, to mine negatives.")));
                self.stages.push((identity, title));
            }
            rank += stage.rank;
        }
        for source in &recipe.eval {
            sets.push(self.set(&source.path, source, None)?);
        }
        for (when, rank) in [("before", model.adapter.rank), ("after", rank)].into_iter().filter(|_| !sets.is_empty()) {
            self.score(&format!("{name}, {when} training"), &model, rank, &sets.iter().collect::<Vec<_>>())?;
        }
        Ok(())
    }

    /// Adds scoring `model` on `sets`, once its adapters have come to `rank`.
    pub fn score(&mut self, name: &str, model: &Pretrained, rank: usize, sets: &[&Texts]) -> Result<()> {
        let tokenizer = Tokenizer::new(model)?;
        let tokens = sets.iter().map(|set| set.tokens(&tokenizer, model.reading.max_tokens)).sum::<Result<Count>>()?;
        // The least memory is the same on every device.
        let needs = Encoder::needs(&Choice::Cpu.open()?, model, rank);
        self.scoring.push(line(&[&name, &sets.len(), &tokens, &gib(needs, needs.least)]));
        self.tokens_to_score = self.tokens_to_score + tokens;
        self.download_weights(model)
    }

    /// Reads an evaluation set if it is here. If not, its download goes under `label`, and `most` bounds its texts.
    pub fn set(&mut self, label: &str, source: &Source, most: Option<usize>) -> Result<Texts> {
        let bytes = data::download_size(source, Purpose::Scoring)?;
        self.download(label, &format!("scoring {}", source.path), bytes);
        if bytes == 0 { Texts::of(&data::task(source)?) } else { Ok(Texts::Unread(most)) }
    }

    fn read(&mut self, recipe: &Recipe, stage: &Stage) -> Result<Rows> {
        let (mut here, mut bounds) = (Stage { data: Vec::new(), ..stage.clone() }, Vec::new());
        for source in stage.sources() {
            let bytes = data::download_size(&source, Purpose::Training)?;
            self.download(&source.path, &source.path, bytes);
            bounds.push((bytes > 0).then(|| Count::at_most(source.samples)));
            here.data.extend((bytes == 0).then_some(source));
        }
        // Holding rows back reads the other stages' sources too.
        let mut local = recipe.clone();
        for stage in local.stages.iter_mut().filter(|_| recipe.holdout > 0.0) {
            stage.data.retain(|source| matches!(data::download_size(source, Purpose::Training), Ok(0)));
        }
        let loaded = load_data(&local, &here)?;
        let mut read = loaded.iter().map(|source| Count(source.rows.len(), Known::Exactly));
        Ok(Rows { counts: bounds.into_iter().filter_map(|bound| bound.or_else(|| read.next())).collect(), loaded })
    }

    fn download_weights(&mut self, model: &Pretrained) -> Result<()> {
        let bytes = model.repo.download_size(&Tensors::files_of(&model.repo)?)?;
        self.download(&model.base.name, &model.base.name, bytes);
        Ok(())
    }

    fn download(&mut self, label: &str, path: &str, bytes: u64) {
        if bytes > 0 && self.counted.insert(path.into()) {
            *self.downloads.entry(label.into()).or_default() += bytes;
        }
    }
}

impl Rows {
    /// The tokens of stage `number`. A row that has not been read counts as the longest there can be.
    fn tokens(&self, tokenizer: &Tokenizer, longest: usize, seed: u64, number: usize, stage: &Stage) -> Result<Count> {
        let read: usize = self.loaded.iter().map(|source| source.rows.len()).sum();
        let most = (2 + stage.negatives) * longest;
        let Count(total, known) = self.counts.iter().copied().sum();
        if known != Known::Exactly && (known == Known::Not || stage.steps.is_some()) {
            return Ok(Count::at_most(stage.steps.map(|steps| (steps * stage.batch).saturating_mul(most))));
        }
        let per_row = if read > 0 { tokens_per_row(tokenizer, stage, &self.loaded, seed, number)? } else { 0.0 };
        let per_epoch = per_row * read as f64 + ((total - read) * most) as f64;
        Ok(Count((stage.epochs_for(total) * per_epoch).round() as usize, known.max(Known::About)))
    }
}

/// The recipe up to the stage at `index`, without what has no effect on that stage's result.
fn identity(recipe: &Recipe, index: usize) -> Recipe {
    let plain = |stage: &Stage| Stage { data: stage.sources(), samples: None, ..stage.clone() };
    let stages = recipe.stages[..=index].iter().map(plain).collect();
    Recipe { name: String::new(), eval: Vec::new(), stages, ..recipe.clone() }
}

/// Rounded up, so that the figure is enough as `--memory`.
fn gib(needs: Needs, working: usize) -> String {
    format!("{:.2}", ((needs.fixed + working) as f64 / GIB * 100.0).ceil() / 100.0)
}

/// A table's line, with empty cells after the given ones.
fn line<const N: usize>(cells: &[&dyn Display]) -> [String; N] {
    std::array::from_fn(|at| cells.get(at).map_or(String::new(), ToString::to_string))
}

/// With no lines, there is no table.
fn table<const N: usize>(header: [&str; N], lines: &[[String; N]], total: [String; N]) -> String {
    let all = [&[header.map(String::from)], lines, &[total]].concat();
    if lines.is_empty() {
        String::new()
    } else {
        align(&all.into_iter().map(Vec::from).collect::<Vec<_>>(), 1..N) + "\n"
    }
}

impl Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let total = line(&[&"total", &"", &"", &self.tokens_to_train]);
        f.write_str(&table(["to train", "rows", "steps", "tokens", "memory in GiB"], &self.training, total))?;
        let total = line(&[&"total", &"", &self.tokens_to_score]);
        f.write_str(&table(["to score", "sets", "tokens", "memory in GiB"], &self.scoring, total))?;
        let lines: Vec<_> = self.downloads.iter().map(|(label, &bytes)| line(&[label, &HumanBytes(bytes)])).collect();
        let total = line(&[&"total", &HumanBytes(self.downloads.values().sum())]);
        f.write_str(&table(["to download", "size"], &lines, total))?;
        self.notes.iter().try_for_each(|note| writeln!(f, "{}", one_line(note)))?;
        writeln!(f, "Memory runs from the least that a stage needs to the most that can speed it up.")?;
        writeln!(f, "~ is estimated from a tokenized sample.")?;
        match lines.len() {
            0 => writeln!(f, "There is nothing to download."),
            _ => writeln!(
                f,
                "Of data still to download, ≤ is a bound, with every text at full length, and ? is unknown."
            ),
        }
    }
}
