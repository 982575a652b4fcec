//! How a model reads a text: its prompts, length limit and pooling. Training, scoring and exports share one of these.

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::config::Config;
use super::cut;
use super::json::{Keys, read_json};
use crate::error::problem;
use crate::hub::Repo;

/// The paper's limit, for models that state none and for training.
pub const DEFAULT_MAX_TOKENS: usize = 256;

#[derive(Clone, Copy, PartialEq, Debug, clap::ValueEnum)]
pub enum Role {
    Query,
    Document,
}

/// The names are sentence-transformers' own.
#[derive(Clone, Copy, PartialEq, Debug, Serialize, Deserialize)]
pub enum Pooling {
    #[serde(rename = "lasttoken")]
    Last,
    #[serde(rename = "cls")]
    First,
    #[serde(rename = "mean")]
    Mean,
}

impl Pooling {
    /// The flag for each in a pooling module's config.
    pub const FLAGS: [(Self, &str); 3] = [
        (Self::Last, "pooling_mode_lasttoken"),
        (Self::First, "pooling_mode_cls_token"),
        (Self::Mean, "pooling_mode_mean_tokens"),
    ];

    fn parse(keys: Keys) -> Result<Self> {
        keys.only("include_prompt", &[true.into()])?;
        if let Some(mode) = keys.get("pooling_mode")? {
            return Ok(mode);
        }
        let all = keys.0.as_object().into_iter().flatten();
        let on: Vec<&String> =
            all.filter(|(key, on)| key.starts_with("pooling_mode_") && **on == true).map(|(key, _)| key).collect();
        let known = Self::FLAGS.iter().find(|(_, flag)| on == [flag]).map(|&(pooling, _)| pooling);
        known.ok_or_else(|| {
            problem(format!("pooling by {on:?} is not supported"), "use last-token, CLS or mean pooling alone")
        })
    }
}

#[derive(Clone, PartialEq, Debug, Serialize, Deserialize)]
pub struct Reading {
    pub pooling: Pooling,
    /// Counts the prompt and the special tokens.
    pub max_tokens: usize,
    pub query_prompt: String,
    pub document_prompt: String,
    pub append_eos: bool,
    pub lower_case: bool,
    /// Vectors are cut to their first values, and scaled to unit length again. A run's never are.
    #[serde(skip)]
    pub dim: Option<usize>,
}

/// What a recipe or a flag changes.
#[derive(Clone, PartialEq, Debug, Default)]
pub struct Overrides {
    pub max_tokens: Option<usize>,
    pub query_prompt: Option<String>,
    pub document_prompt: Option<String>,
    pub append_eos: bool,
}

impl Reading {
    /// For a model that says nothing. The e5 encoders need prompts that their files do not declare.
    pub fn default_for(config: &Config, names: [&str; 2]) -> Self {
        let is_e5 = |name: &str| {
            let name = name.trim_end_matches('/').rsplit('/').next().unwrap_or_default().to_lowercase();
            let has = |word| name.split(['-', '_']).any(|part| part == word);
            config.is_encoder() && has("e5") && !has("instruct")
        };
        let [query, document] = if names.into_iter().any(is_e5) { ["query: ", "passage: "] } else { [""; 2] };
        Self {
            pooling: if config.is_encoder() { Pooling::Mean } else { Pooling::Last },
            max_tokens: config.max_tokens.min(if config.is_encoder() { usize::MAX } else { DEFAULT_MAX_TOKENS }),
            query_prompt: query.into(),
            document_prompt: document.into(),
            append_eos: false,
            lower_case: false,
            dim: None,
        }
    }

    /// Takes over what a sentence-transformers folder declares, if `repo` is one.
    pub fn declared_in(&mut self, repo: &Repo, config: &Config) -> Result<()> {
        let read = |file: &str, apply: &mut dyn FnMut(Keys) -> Result<()>| match repo.optional(file)? {
            Some(path) => apply(Keys(&read_json(&path)?)).with_context(|| path.display().to_string()),
            None => Ok(()),
        };
        let mut found = None;
        read("modules.json", &mut |list| modules(repo, config, list.0).map(|modules| found = Some(modules)))?;
        let Some((folder, dim)) = found else { return Ok(()) };
        self.dim = dim;
        let path = repo.file(&format!("{folder}/config.json"))?;
        self.pooling = Pooling::parse(Keys(&read_json(&path)?)).with_context(|| path.display().to_string())?;

        // A tokenizer with no limit says 1e30.
        let mut limit: Option<f64> = None;
        read("tokenizer_config.json", &mut |keys| keys.get("model_max_length").map(|found| limit = found))?;
        read("sentence_bert_config.json", &mut |keys| {
            limit = keys.get("max_seq_length")?.or(limit);
            self.lower_case = keys.flag("do_lower_case")?;
            let wraps = !keys.0["modality_config"]["message"].is_null();
            let fix = "remove \"message\" from modality_config, if the model was trained on plain text";
            ensure!(!wraps, problem("this model wraps each text in its chat template, which is not supported", fix));
            Ok(())
        })?;
        self.max_tokens = limit.map_or(config.max_tokens, |limit| config.max_tokens.min(limit as usize));

        read("config_sentence_transformers.json", &mut |keys| {
            let default: String = keys.get("default_prompt_name")?.unwrap_or_default();
            let prompts = &keys.0["prompts"];
            let first =
                |names: &[&str]| names.iter().find_map(|name| prompts[name].as_str().filter(|text| !text.is_empty()));
            let declared = [first(&["query", &default]), first(&["document", "passage", "corpus", &default])];
            // The library saves empty prompts, beside its version, for a model that has none. Our exports mean them.
            if declared != [None; 2] || prompts["query"].is_string() && keys.0["__version__"].is_null() {
                [self.query_prompt, self.document_prompt] = declared.map(|prompt| prompt.unwrap_or_default().into());
            }
            Ok(())
        })
    }

    pub fn apply(&mut self, overrides: &Overrides) {
        self.max_tokens = overrides.max_tokens.unwrap_or(self.max_tokens);
        self.append_eos |= overrides.append_eos;
        overrides.query_prompt.iter().for_each(|prompt| self.query_prompt.clone_from(prompt));
        overrides.document_prompt.iter().for_each(|prompt| self.document_prompt.clone_from(prompt));
    }

    /// Applies `--dim`.
    pub fn cut_to(&mut self, dim: usize, config: &Config) -> Result<()> {
        let most = self.dim.unwrap_or(config.hidden);
        let cause = format!("--dim is {dim}, and the model's vectors have {most} values");
        ensure!((1..=most).contains(&dim), problem(cause, format!("give a number from 1 to {most}")));
        self.dim = Some(dim).filter(|&dim| dim < config.hidden);
        Ok(())
    }

    pub fn prompt(&self, role: Role) -> &str {
        if role == Role::Query { &self.query_prompt } else { &self.document_prompt }
    }
}

/// The folder of the pooling module and the width of any cut, in a list of modules that we can run.
fn modules(repo: &Repo, config: &Config, modules: &Value) -> Result<(String, Option<usize>)> {
    let mut dim = None;
    let (mut folder, fix) = (None, "use a model of a Transformer at the folder's root, Pooling and perhaps Normalize");
    for module in modules.as_array().into_iter().flatten() {
        let (kind, path): (String, String) = (Keys(module).need("type")?, Keys(module).need("path")?);
        match kind.rsplit('.').next() {
            Some("Pooling") => folder = Some(path),
            Some("Transformer") if path.is_empty() => {}
            Some("Normalize") => {}
            Some("Dense") if path == cut::FOLDER => dim = Some(cut::read(repo, config.hidden)?),
            _ => bail!(problem(format!("the module {kind} in {path:?} is not supported"), fix)),
        }
    }
    Ok((folder.ok_or_else(|| problem("there is no Pooling module", fix))?, dim))
}
