//! One stage's settings, and what each may be.

use anyhow::{Result, bail, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use toml::Value;

use super::mining::{Mine, Mining};
use super::sampling::Sampling;
use crate::data::{INDIC_SQUAD, LANGUAGES, Source};
use crate::error::problem;
use crate::model::{Precision, Projection};

/// A run folder from before a setting existed gets its default.
#[derive(Clone, PartialEq, Debug, Serialize, Deserialize)]
pub struct Stage {
    pub name: String,
    pub data: Vec<Source>,
    /// For the sources that state no number of their own.
    pub samples: Option<usize>,
    pub negatives: usize,
    pub epochs: usize,
    /// Takes the place of `epochs`.
    pub steps: Option<usize>,
    pub batch: usize,
    pub lr: f64,
    pub warmup: f64,
    pub weight_decay: f64,
    pub clip: f64,
    pub temperature: f64,
    pub targets: Vec<Projection>,
    pub rank: usize,
    /// Twice the rank if absent.
    pub alpha: Option<f64>,
    #[serde(default)]
    pub precision: Precision,
    /// An 8-bit stage starts only if its first gradient has this cosine with bf16's.
    #[serde(default = "default_min_cosine")]
    pub min_cosine: f64,
    /// The widths, besides the model's own, that vectors are trained to be cut to. Descending, and at most 8.
    #[serde(default)]
    pub matryoshka: Vec<usize>,
    #[serde(default)]
    pub sampling: Sampling,
    /// The share of the rows that adaptive sampling gives to all languages equally.
    #[serde(default = "default_floor")]
    pub floor: f64,
    /// In steps; 0 for never. If absent, this and the passages are what the stage can afford.
    pub validate_every: Option<usize>,
    /// For each language.
    pub validation_passages: Option<usize>,
    /// Whether the stage ends with the adapter of its best validation.
    #[serde(default)]
    pub keep_best: bool,
    /// Replaces the rows' negatives with those that the model so far finds hardest.
    pub mine: Option<Mine>,
}

fn default_floor() -> f64 {
    0.25
}

fn default_min_cosine() -> f64 {
    0.9
}

/// The paper's settings.
impl Default for Stage {
    fn default() -> Self {
        Self {
            name: String::new(),
            data: Vec::new(),
            samples: None,
            negatives: 1,
            epochs: 1,
            steps: None,
            batch: 32,
            lr: 2e-4,
            warmup: 0.1,
            weight_decay: 0.0,
            clip: 1.0,
            temperature: 0.05,
            targets: vec![Projection::Q, Projection::V],
            rank: 16,
            alpha: None,
            precision: Precision::Bf16,
            min_cosine: default_min_cosine(),
            matryoshka: Vec::new(),
            sampling: Sampling::default(),
            floor: default_floor(),
            validate_every: None,
            validation_passages: None,
            keep_best: false,
            mine: None,
        }
    }
}

impl Stage {
    #[rustfmt::skip]
    pub const KEYS: [&str; 24] = [
        "name", "data", "samples", "negatives", "epochs", "steps", "batch", "lr", "warmup", "weight_decay", "clip",
        "temperature", "targets", "rank", "alpha", "matryoshka", "sampling", "floor", "validate_every",
        "validation_passages", "keep_best", "mine", "precision", "min_cosine",
    ];

    pub fn set(&mut self, key: &str, value: Value) -> Result<()> {
        let count = |least, most| {
            checked(&value, |n| (least..=most).contains(n), &format!("a whole number from {least} to {most}"))
        };
        let positive = || checked(&value, |x: &f64| (1e-30..1e30).contains(x), "a number above 0");
        let fraction = || checked(&value, |x| (0.0..=1.0).contains(x), "a number from 0 to 1");
        match key {
            "name" => {
                self.name = checked(
                    &value,
                    |name: &String| is_name(name),
                    "a name with no space, dot or =, that is not a number",
                )?
            }
            "data" => self.data = sources(value)?,
            "samples" => {
                self.samples = Some(count(1, 1_000_000_000)?);
                self.data.iter_mut().for_each(|source| source.samples = None);
            }
            "negatives" => self.negatives = count(0, 255)?,
            "epochs" => (self.epochs, self.steps) = (count(1, 1_000_000)?, None),
            "steps" => self.steps = Some(count(1, 1_000_000_000)?),
            "batch" => self.batch = count(1, 16_384)?,
            "lr" => self.lr = fraction()?,
            "warmup" => self.warmup = fraction()?,
            "weight_decay" => self.weight_decay = fraction()?,
            "clip" => self.clip = positive()?,
            "temperature" => self.temperature = positive()?,
            "targets" => self.targets = targets(value)?,
            "rank" => self.rank = count(1, 256)?,
            "alpha" => self.alpha = Some(positive()?),
            "precision" => self.precision = checked(&value, |_| true, "bf16, int8-backward or int8")?,
            "min_cosine" => self.min_cosine = checked(&value, |x| (-1.0..=1.0).contains(x), "a number from -1 to 1")?,
            "matryoshka" => self.matryoshka = widths(value)?,
            "sampling" => self.sampling = Sampling::parse(&value)?,
            "floor" => self.floor = fraction()?,
            "validate_every" => self.validate_every = Some(count(0, 1_000_000_000)?),
            "validation_passages" => self.validation_passages = Some(count(2, 4096)?),
            "keep_best" => self.keep_best = checked(&value, |_| true, "true or false")?,
            "mine" => self.mine = Mine::parse(&value)?,
            _ => bail!(unknown_key(key, &Self::KEYS)),
        }
        Ok(())
    }

    pub fn alpha(&self) -> f32 {
        self.alpha.map_or(2.0 * self.rank as f32, |alpha| alpha as f32)
    }

    pub fn mining(&self) -> Option<Mining> {
        self.mine.map(|Mine { ranks, margin }| Mining { negatives: self.negatives, ranks, margin })
    }

    /// The sources, each with the number of rows to draw from it.
    pub fn sources(&self) -> Vec<Source> {
        self.data.iter().map(|source| Source { samples: source.samples.or(self.samples), ..source.clone() }).collect()
    }

    /// The stage's length, for this many rows. An epoch ends with a short batch.
    pub fn steps_for(&self, rows: usize) -> usize {
        self.steps.unwrap_or(self.epochs * rows.div_ceil(self.batch))
    }

    /// The same length in epochs.
    pub fn epochs_for(&self, rows: usize) -> f64 {
        let (steps, epoch) = (self.steps_for(rows), rows.div_ceil(self.batch));
        (steps / epoch) as f64 + (steps % epoch * self.batch) as f64 / rows as f64
    }

    /// Whether validation decides anything about the stage's adapter.
    pub fn is_steered(&self) -> bool {
        self.keep_best || self.sampling == Sampling::Adaptive
    }

    /// The setting that makes no sense without validation, if it has one.
    pub fn needs_validation(&self) -> Option<&'static str> {
        let needs = [
            (self.sampling == Sampling::Adaptive, "adaptive sampling"),
            (self.keep_best, "keep_best"),
            (self.validate_every.is_some_and(|every| every > 0), "validate_every"),
        ];
        needs.into_iter().find_map(|(is_set, need)| is_set.then_some(need))
    }

    /// Whether its adapter depends on what its sources' languages are called.
    pub fn goes_by_language(&self) -> bool {
        self.keep_best || self.sampling != Sampling::Proportional
    }
}

/// A stage goes by its name in `--stage` and `--set`, so the name must not look like a position or hold a dot.
fn is_name(name: &str) -> bool {
    name.chars().any(|c| !c.is_ascii_digit()) && !name.contains(|c: char| c.is_control() || " .=".contains(c))
}

pub(super) fn checked<T: DeserializeOwned>(value: &Value, is_valid: impl Fn(&T) -> bool, wanted: &str) -> Result<T> {
    let parsed = value.clone().try_into().ok().filter(is_valid);
    parsed.ok_or_else(|| problem(format!("{value} is not allowed"), format!("give {wanted}")))
}

pub(super) fn unknown_key(key: &str, known: &[&str]) -> anyhow::Error {
    let likeness = |other: &&str| strsim::jaro_winkler(key, other);
    let nearest =
        known.iter().copied().max_by(|a, b| likeness(a).total_cmp(&likeness(b))).filter(|key| likeness(key) > 0.8);
    let fix = nearest.map_or_else(|| format!("use one of {}", known.join(", ")), |key| format!("did you mean {key}?"));
    problem("there is no such setting", fix)
}

fn one_or_many(value: Value) -> Vec<Value> {
    if let Value::Array(values) = value { values } else { vec![value] }
}

fn targets(value: Value) -> Result<Vec<Projection>> {
    let names = match value.as_str() {
        Some("all") => return Ok(Projection::ALL.into()),
        Some(list) => list.split(',').map(|name| name.trim().into()).collect::<Vec<Value>>().into(),
        None => value,
    };
    let wanted = "\"all\", or a list of q, k, v, o, gate, up and down";
    let chosen: Vec<Projection> = checked(&names, |list: &Vec<_>| !list.is_empty(), wanted)?;
    Ok(Projection::ALL.into_iter().filter(|target| chosen.contains(target)).collect())
}

fn widths(value: Value) -> Result<Vec<usize>> {
    let is_valid = |widths: &Vec<usize>| widths.len() <= 8 && !widths.contains(&0);
    let mut widths = checked(&one_or_many(value).into(), is_valid, "up to 8 widths from 1 up, as in [256, 128]")?;
    widths.sort_unstable_by(|a, b| b.cmp(a));
    widths.dedup();
    Ok(widths)
}

/// One source or a list, each a table or `"[LANG=]PATH"`. `builtin:indic-squad` stands for a source per language.
pub(super) fn sources(value: Value) -> Result<Vec<Source>> {
    let mut all = Vec::new();
    for value in one_or_many(value) {
        let source: Source = match value {
            Value::String(text) => text.parse()?,
            table => table
                .try_into()
                .map_err(|error| problem(error.message(), "write \"LANG=PATH\", or a table with a path"))?,
        };
        if source.path != "builtin:indic-squad" {
            all.push(source);
            continue;
        }
        let wanted = |code: &str| source.language.as_ref().is_none_or(|language| language == code);
        let codes = LANGUAGES.map(|language| language.code);
        let cause = format!("IndicSQuAD has no language {:?}", source.label());
        ensure!(codes.into_iter().any(wanted), problem(cause, format!("use one of {}", codes.join(", "))));
        all.extend(LANGUAGES.iter().filter(|language| wanted(language.code)).map(|language| Source {
            path: format!("{INDIC_SQUAD}/{}/train.json", language.folder),
            language: Some(language.code.into()),
            ..source.clone()
        }));
    }
    Ok(all)
}
