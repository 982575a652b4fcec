//! A model with random weights, to check or time a device without a download.

use std::borrow::Cow;
use std::fs;
use std::path::Path;

use anyhow::Result;
use half::bf16;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use safetensors::{Dtype, View};
use serde_json::{Value, json};

use super::config::Positions;
use super::projection::layer_path;
use super::{Config, Projection};

/// A tensor that is drawn as it is written: ones for a norm, and small random values for the rest.
struct Random {
    shape: Vec<usize>,
    seed: u64,
    is_ones: bool,
}

impl View for Random {
    fn dtype(&self) -> Dtype {
        Dtype::BF16
    }

    fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn data(&self) -> Cow<'_, [u8]> {
        let mut rng = ChaCha8Rng::seed_from_u64(self.seed);
        let value = |_| if self.is_ones { bf16::ONE } else { bf16::from_f32(rng.random_range(-0.035..0.035)) };
        let period: Vec<u8> = (0..1_000_003.min(self.data_len())).map(value).flat_map(bf16::to_le_bytes).collect();
        let mut bytes = period.repeat(self.data_len().div_ceil(period.len()));
        bytes.truncate(self.data_len());
        bytes.into()
    }

    fn data_len(&self) -> usize {
        2 * self.shape.iter().product::<usize>()
    }
}

/// Writes the model that `json` configures. Its tokenizer reads the word `w7` as id 7.
pub fn write(folder: &Path, json: &Value) -> Result<()> {
    let config = &Config::parse(json)?;
    let (hidden, mut shapes) = (config.hidden, Vec::new());
    let mut module = |path: String, shape: &[usize], has_bias: bool| {
        shapes.push((format!("{path}.weight"), shape.to_vec()));
        shapes.extend(has_bias.then(|| (format!("{path}.bias"), shape[..1].to_vec())));
    };
    let (tables, norms) = match config.positions {
        Positions::Learned { first } => (
            vec![
                ("embeddings.word_embeddings", config.vocabulary),
                ("embeddings.position_embeddings", first + config.max_tokens),
                ("embeddings.token_type_embeddings", 1),
            ],
            ["embeddings.LayerNorm", "attention.output.LayerNorm", "output.LayerNorm"],
        ),
        _ => (vec![("embed_tokens", config.vocabulary)], ["norm", "input_layernorm", "post_attention_layernorm"]),
    };
    let biased = config.is_encoder();
    tables.into_iter().for_each(|(name, rows)| module(name.into(), &[rows, hidden], false));
    module(norms[0].into(), &[hidden], biased);
    for layer in 0..config.layers.len() {
        norms[1..].iter().for_each(|norm| module(format!("{}.{norm}", layer_path(config, layer)), &[hidden], biased));
        for part in Projection::ALL.into_iter().filter(|part| part.exists(config)) {
            module(part.path(config, layer), &<[usize; 2]>::from(part.shape(config)), biased);
        }
    }
    let tensors = shapes.into_iter().zip(0..).map(|((name, shape), seed)| {
        let is_ones = shape.len() == 1 && name.ends_with("weight");
        (name, Random { shape, seed, is_ones })
    });
    safetensors::serialize_to_file(tensors, None, &folder.join("model.safetensors"))?;
    let words: Value = (0..config.vocabulary).map(|id| (format!("w{id}"), id)).collect();
    let tokenizer = json!({
        "added_tokens": [],
        "pre_tokenizer": { "type": "WhitespaceSplit" },
        "model": { "type": "WordLevel", "vocab": words, "unk_token": "w0" },
    });
    fs::write(folder.join("tokenizer.json"), tokenizer.to_string())?;
    let for_transformers = json!({ "tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "w0" });
    fs::write(folder.join("tokenizer_config.json"), for_transformers.to_string())?;
    Ok(fs::write(folder.join("config.json"), json.to_string())?)
}
