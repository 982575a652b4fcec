//! Recipes: TOML in, checked values out. A file's lines and the command's flags all go through `Recipe::set`.

pub mod file;
mod mining;
mod sampling;
mod stage;

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde::de::IntoDeserializer;
use toml::de::{DeTable, DeValue};
use toml::{Spanned, Value};

use crate::data::Source;
use crate::error::problem;
use crate::model::Overrides;
use file::{beside, line_of, syntax_error, text_of};
pub use mining::{Mining, Ranks};
pub use sampling::Sampling;
pub use stage::Stage;
use stage::{checked, sources, unknown_key};

const BUILT_IN: [(&str, &str); 11] = [
    ("quickstart", include_str!("../../recipes/quickstart.toml")),
    ("quickstart-joint", include_str!("../../recipes/quickstart-joint.toml")),
    ("a1", include_str!("../../recipes/a1.toml")),
    ("a2", include_str!("../../recipes/a2.toml")),
    ("a3", include_str!("../../recipes/a3.toml")),
    ("a4", include_str!("../../recipes/a4.toml")),
    ("a5", include_str!("../../recipes/a5.toml")),
    ("a5-adaptive", include_str!("../../recipes/a5-adaptive.toml")),
    ("e5", include_str!("../../recipes/e5.toml")),
    ("a5-joint", include_str!("../../recipes/a5-joint.toml")),
    ("a5-reversed", include_str!("../../recipes/a5-reversed.toml")),
];

#[derive(Clone, PartialEq, Debug)]
pub struct Recipe {
    /// Empty if there is no recipe, only flags.
    pub name: String,
    pub model: String,
    pub revision: Option<String>,
    pub seed: u64,
    pub holdout: f64,
    pub reading: Overrides,
    /// Scored before and after training.
    pub eval: Vec<Source>,
    pub stages: Vec<Stage>,
}

/// One stage with the paper's settings, and as yet no model or data.
impl Default for Recipe {
    fn default() -> Self {
        Self {
            name: String::new(),
            model: String::new(),
            revision: None,
            seed: 42,
            holdout: 0.0,
            reading: Overrides::default(),
            eval: Vec::new(),
            stages: vec![Stage { name: "train".into(), ..Stage::default() }],
        }
    }
}

impl Recipe {
    const KEYS: [&str; 9] =
        ["model", "revision", "seed", "holdout", "max_tokens", "query_prompt", "document_prompt", "append_eos", "eval"];

    /// A built-in recipe or a file. Paths in a file are tried beside it first.
    pub fn open(name: &str) -> Result<Self> {
        let mut recipe = Self::parse(name, &text_of("recipe", name, &BUILT_IN)?)?;
        let sources = recipe.stages.iter_mut().flat_map(|stage| &mut stage.data).chain(&mut recipe.eval);
        for path in sources.map(|source| &mut source.path).chain([&mut recipe.model]) {
            *path = beside(name.as_ref(), path, Path::exists);
        }
        Ok(recipe)
    }

    fn parse(file: &str, text: &str) -> Result<Self> {
        let place = |offset: usize| line_of(file, text, offset);
        let syntax = |error| syntax_error(file, text, &error);
        let apply = |table: DeTable, set: &mut dyn FnMut(&str, Value) -> Result<()>| {
            // `samples` resets the sources' own numbers, so it must come before them.
            let mut entries: Vec<_> = table.into_iter().collect();
            entries.sort_by_key(|(key, _)| (key.get_ref() != "samples", key.span().start));
            entries.into_iter().try_for_each(|(key, value)| {
                let value = Value::deserialize(value.into_deserializer()).map_err(syntax)?;
                set(key.get_ref(), value).with_context(|| format!("{}: {}", place(key.span().start), key.get_ref()))
            })
        };
        let mut top = DeTable::parse(text).map_err(syntax)?.into_inner();
        let stages = top.remove("stage");
        let name = Path::new(file).file_stem().unwrap_or_default().to_string_lossy().into_owned();
        let mut recipe = Self { name, ..Self::default() };
        apply(top, &mut |key, value| recipe.set(key, value))?;

        let Some(stages) = stages else { return Ok(recipe) };
        let not_tables = problem(
            format!("{}: stage is not a list of tables", place(stages.span().start)),
            "start each with [[stage]]",
        );
        let as_table = |stage: &Spanned<DeValue<'_>>| stage.get_ref().is_table();
        let Some(stages) = stages.get_ref().as_array().filter(|all| !all.is_empty() && all.iter().all(as_table)) else {
            bail!(not_tables)
        };
        let shared = recipe.stages.remove(0);
        for (index, table) in stages.iter().filter_map(|stage| stage.get_ref().as_table()).enumerate() {
            let mut stage = Stage { name: format!("stage-{}", index + 1), ..shared.clone() };
            apply(table.clone(), &mut |key, value| {
                let fix = "move it above the first [[stage]]";
                ensure!(!Self::KEYS.contains(&key), problem("this setting is for the whole recipe", fix));
                stage.set(key, value)
            })?;
            recipe.stages.push(stage);
        }
        Ok(recipe)
    }

    /// Sets a recipe's key, a stage's key in every stage, or `STAGE.key` in one.
    pub fn set(&mut self, key: &str, value: Value) -> Result<()> {
        let text = || checked(&value, |_: &String| true, "text in quotes");
        match key {
            "model" => (self.model, self.revision) = (text()?, self.revision.take().filter(|_| self.model.is_empty())),
            "revision" => self.revision = Some(text()?),
            "seed" => self.seed = checked(&value, |_| true, "a whole number from 0 up")?,
            "holdout" => self.holdout = checked(&value, |x| (0.0..1.0).contains(x), "a number from 0 to below 1")?,
            "max_tokens" => self.reading.max_tokens = Some(checked(&value, |&n| n > 0, "a whole number from 1 up")?),
            "query_prompt" => self.reading.query_prompt = Some(text()?),
            "document_prompt" => self.reading.document_prompt = Some(text()?),
            "append_eos" => self.reading.append_eos = checked(&value, |_| true, "true or false")?,
            "eval" => self.eval = sources(value)?,
            _ if Stage::KEYS.contains(&key) => {
                self.stages.iter_mut().try_for_each(|stage| stage.set(key, value.clone()))?
            }
            _ => {
                let Some((stage, key)) = key.split_once('.') else {
                    bail!(unknown_key(key, &[&Self::KEYS[..], &Stage::KEYS, &["stage"]].concat()))
                };
                let index = self.stage(stage)?;
                self.stages[index].set(key, value)?;
            }
        }
        Ok(())
    }

    /// Applies `KEY=VALUE`. A value that is not TOML is text.
    pub fn assign(&mut self, assignment: &str) -> Result<()> {
        let (key, value) =
            assignment.split_once('=').ok_or_else(|| problem("there is no '='", "write KEY=VALUE, as in rank=8"))?;
        self.set(key.trim(), value.parse().unwrap_or_else(|_| value.into()))
    }

    /// The index of the stage with this name or position.
    pub fn stage(&self, wanted: &str) -> Result<usize> {
        let names: Vec<_> = self.stages.iter().zip(1..).map(|(stage, n)| format!("{} ({n})", stage.name)).collect();
        let found = self.stages.iter().zip(1..).position(|(stage, n)| stage.name == wanted || wanted.parse() == Ok(n));
        found.ok_or_else(|| problem(format!("there is no stage {wanted:?}"), format!("use {}", names.join(" or "))))
    }

    /// What only the whole can show, once every flag is in.
    pub fn check(&self) -> Result<()> {
        ensure!(!self.model.is_empty(), problem("no model is named", "pass --model, or --recipe with a model in it"));
        for (index, Stage { name, data, .. }) in self.stages.iter().enumerate() {
            ensure!(
                !data.is_empty(),
                problem(format!("stage {name} has no data"), "pass --data, or set data in the recipe")
            );
            ensure!(self.stage(name)? == index, problem(format!("two stages are called {name}"), "rename one"));
        }
        self.stages.iter().try_for_each(|stage| {
            let mining = stage.mining().as_ref().map_or(Ok(()), Mining::check).context("mine");
            mining
                .and(self.check_validation(stage))
                .and(self.check_weights(stage))
                .with_context(|| format!("stage {}", stage.name))
        })
    }

    fn check_validation(&self, stage: &Stage) -> Result<()> {
        let Some(need) = stage.needs_validation() else { return Ok(()) };
        ensure!(self.holdout > 0.0, problem(format!("{need} needs held-out rows"), "pass --holdout, as in 0.05"));
        let cause = format!("{need} needs validation, and validate_every is 0");
        ensure!(stage.validate_every != Some(0), problem(cause, "leave one of them out"));
        Ok(())
    }

    /// Weights at the top of a recipe may name the languages of other stages.
    fn check_weights(&self, stage: &Stage) -> Result<()> {
        let Sampling::Weights(weights) = &stage.sampling else { return Ok(()) };
        let known = BTreeSet::from_iter(self.stages.iter().flat_map(|stage| &stage.data).map(Source::label));
        if let Some(unknown) = weights.keys().find(|language| !known.contains(language.as_str())) {
            let fix = format!("use {}, or name a source's language with LANG=PATH", Vec::from_iter(known).join(", "));
            bail!(problem(format!("sampling has a weight for {unknown:?}, which is no source's language"), fix));
        }
        if let Some(lacking) = stage.data.iter().map(Source::label).find(|&label| !weights.contains_key(label)) {
            bail!(problem(format!("sampling has no weight for {lacking:?}"), "give each language of the stage one"));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_built_in_recipes_are_the_papers_table() {
        let rows = |name| -> Vec<Vec<usize>> {
            let recipe = Recipe::open(name).unwrap();
            recipe.check().unwrap();
            recipe.stages.iter().map(|stage| stage.sources().iter().map(|s| s.samples.unwrap()).collect()).collect()
        };
        let mixed = |english| [vec![english], vec![10_000; 10]].concat();
        assert_eq!(rows("a1"), [[10_000]]);
        assert_eq!(rows("a2"), [[10_000], [20_000]]);
        assert_eq!(rows("a3"), [mixed(10_000)]);
        assert_eq!(rows("a4"), [mixed(100_000)]);
        assert_eq!(rows("a5"), [vec![200_000], mixed(100_000)]);
        assert!(["a5-adaptive", "e5"].into_iter().all(|name| rows(name) == rows("a5")));
        assert_eq!(rows("a5-joint"), [rows("a5").concat()]);
        assert!(rows("a5-reversed").iter().eq(rows("a5").iter().rev()));
        assert_eq!(Recipe::open("a4").unwrap().stages[0].targets.len(), 7);
        assert_eq!(Recipe::open("a2").unwrap().stages[1].data[0].path, "l3cube-pune/indic-squad/Marathi/train.json");
    }

    #[test]
    fn a_stage_overrides_the_top_and_a_flag_overrides_both() {
        let text = "\u{feff}lr = 1e-3\r\nbatch = 4\r\n[[stage]]\r\nlr = 0.5\r\n[[stage]]\r\nname = 'b'\r\nsteps = 9\r\n\
                    data = [{ path = 'x', samples = 3 }, 'hi=y']\r\nsamples = 7";
        let mut recipe = Recipe::parse("r.toml", text).unwrap();
        let samples =
            |recipe: &Recipe| recipe.stages[1].sources().iter().map(|s| s.samples.unwrap()).collect::<Vec<_>>();
        assert_eq!((recipe.stages[0].lr, recipe.stages[1].lr, recipe.stages[1].batch), (0.5, 1e-3, 4));
        assert_eq!(samples(&recipe), [3, 7]);
        for assignment in ["lr=0.25", "b.targets=v_proj, q", "1.rank=8", "samples=5", "epochs=2"] {
            recipe.assign(assignment).unwrap();
        }
        assert_eq!((recipe.stages[0].lr, recipe.stages[0].alpha(), recipe.stages[1].rank), (0.25, 16.0, 16));
        assert_eq!((samples(&recipe), recipe.stages[1].steps_for(10)), (vec![5, 5], 6));
        assert_eq!(recipe.stages[1].targets, Stage::default().targets);
    }

    #[test]
    fn a_mistake_is_named_with_its_line_and_fix() {
        for (text, expected) in [
            ("seed = 1\nmodle = 'x'", ["r.toml:2: modle: there is no such setting", "did you mean model?"]),
            ("[[stage]]\n\nwarmpu = 0.1", ["r.toml:3: warmpu", "did you mean warmup?"]),
            ("[[stages]]\nlr = 0.1", ["r.toml:1: stages", "did you mean stage?"]),
            ("[stage]\nlr = 0.1", ["r.toml:1", "[[stage]]"]),
            ("[[stage]]\nseed = 1", ["r.toml:2: seed", "move it above"]),
            ("rank = 257", ["r.toml:1: rank: 257 is not allowed", "from 1 to 256"]),
            ("sampling = 'loss'", ["r.toml:1: sampling", "\"adaptive\""]),
            ("sampling.weights = { en = 0 }", ["r.toml:1: sampling", "above 0"]),
            ("matryoshka = [9, 8, 7, 6, 5, 4, 3, 2, 1]", ["r.toml:1: matryoshka", "up to 8 widths"]),
            ("mine = { ranks = '9-1' }", ["r.toml:1: mine", "5-100"]),
            ("lr = nan", ["r.toml:1: lr", "from 0 to 1"]),
            ("targets = ['query']", ["r.toml:1: targets", "gate, up and down"]),
            ("data = { path = 'x', sample = 1 }", ["r.toml:1: data", "unknown field `sample`"]),
            ("\nmodel = x/y", ["r.toml:2", "quotes"]),
        ] {
            let message = format!("{:#}", Recipe::parse("r.toml", text).unwrap_err());
            assert!(expected.iter().all(|part| message.contains(part)), "{message}");
        }
    }
}
