//! A model as files: a base from the hub or a folder, how it reads texts, and the adapters finished on it so far.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::adapter::Adapter;
use super::config::Config;
use super::json::{Keys, read_json};
use super::precision::Precision;
use super::reading::Reading;
use super::tensors::Tensors;
use crate::data;
use crate::error::problem;
use crate::hub::{Kind, Repo};

/// Which weights a model's adapters belong to.
#[derive(Clone, PartialEq, Debug, Serialize, Deserialize)]
pub struct Base {
    /// A hub name or an absolute path.
    pub name: String,
    /// The hub's commit.
    pub revision: Option<String>,
    /// `Tensors::fingerprint`, once it is known. A model that does not match it is refused.
    pub fingerprint: Option<String>,
}

#[derive(Clone)]
pub struct Pretrained {
    pub base: Base,
    pub repo: Arc<Repo>,
    /// `config.json` as it was written, and what it means.
    pub json: Value,
    pub config: Config,
    pub tokenizer: PathBuf,
    pub tokenizer_config: Value,
    pub reading: Reading,
    /// Every finished adapter, joined. It is merged as the weights load.
    pub adapter: Adapter,
    /// For encoding. A stage of training has its own.
    pub precision: Precision,
}

impl Pretrained {
    /// Opens a model or a PEFT adapter, by hub name or folder. The weights are fetched when they are first needed.
    pub fn open(name: &str, revision: Option<&str>) -> Result<Self> {
        let repo = Repo::open(Kind::Model, name, revision)?;
        let Some(path) = repo.optional("adapter_config.json")? else { return Self::open_base(name, repo) };
        let (json, place) = (read_json(&path)?, || path.display().to_string());
        let base: String = Keys(&json).need("base_model_name_or_path").with_context(place)?;
        let revision: Option<String> = Keys(&json).get("revision").with_context(place)?;
        let base_repo =
            Repo::open(Kind::Model, &base, revision.as_deref()).with_context(|| format!("the base of {name}"))?;
        let mut model = Self::open_base(&base, base_repo)?;
        model.adapter = Adapter::from_peft(&repo, &model.config)?;
        model.base.fingerprint = Tensors::open(&repo.file("adapter_model.safetensors")?)?.metadata.remove("base");
        model.reading.declared_in(&repo, &model.config)?;
        model.tokenizer = repo.optional("tokenizer.json")?.unwrap_or(model.tokenizer);
        Ok(model)
    }

    /// All that decides a text's vector, apart from the precision. It is the same wherever the files lie.
    pub fn identity(&self) -> Result<Value> {
        let tokenizer = fs::read_to_string(&self.tokenizer).with_context(|| self.tokenizer.display().to_string())?;
        Ok(json!({
            "weights": [self.base.revision, self.weights()?.fingerprint()],
            "adapter": [self.adapter.fingerprint(), self.adapter.alpha],
            "config": self.json,
            "tokenizer": [data::hash(&tokenizer), self.tokenizer_config],
            "reading": self.reading,
        }))
    }

    fn open_base(name: &str, repo: Repo) -> Result<Self> {
        let path = repo.file("config.json")?;
        let json = read_json(&path)?;
        let config = Config::parse(&json).with_context(|| format!("{name}: config.json"))?;
        let name = match repo.commit() {
            Some(_) => name.to_owned(),
            None => fs::canonicalize(name)?.display().to_string(),
        };
        let mut reading = Reading::default_for(&config, [&name, json["_name_or_path"].as_str().unwrap_or_default()]);
        reading.declared_in(&repo, &config)?;
        Ok(Self {
            base: Base { name, revision: repo.commit().map(Into::into), fingerprint: None },
            tokenizer: repo.file("tokenizer.json")?,
            tokenizer_config: repo
                .optional("tokenizer_config.json")?
                .map_or(Ok(Value::Null), |path| read_json(&path))?,
            repo: Arc::new(repo),
            json,
            config,
            reading,
            adapter: Adapter::default(),
            precision: Precision::default(),
        })
    }

    /// The base's tensors, without any adapter.
    pub fn weights(&self) -> Result<Tensors> {
        let tensors = Tensors::of_model(&self.repo)?;
        let cause = format!("{} no longer holds the model that these adapters were trained on", self.base.name);
        let is_same = self.base.fingerprint.as_ref().is_none_or(|known| *known == tensors.fingerprint());
        ensure!(is_same, problem(cause, "put the original weights, config.json and tokenizer.json back there"));
        Ok(tensors)
    }

    /// The text of a token that `tokenizer_config.json` names, such as `pad_token`.
    pub fn special_token(&self, key: &str) -> Option<&str> {
        self.tokenizer_config[key].as_str().or(self.tokenizer_config[key]["content"].as_str())
    }

    /// The tokenizer's own EOS, else the config's.
    pub(super) fn eos(&self, id_of: impl Fn(&str) -> Option<u32>) -> Option<u32> {
        let ids = &self.json["eos_token_id"];
        let of_config = || ids.as_u64().or(ids[0].as_u64())?.try_into().ok();
        self.special_token("eos_token").and_then(id_of).or_else(of_config)
    }
}
