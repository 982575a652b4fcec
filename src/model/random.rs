//! A decoder with random weights, to check or time a device without a download.

use std::borrow::Cow;
use std::fs;
use std::path::Path;

use anyhow::Result;
use half::bf16;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use safetensors::{Dtype, View};
use serde_json::{Value, json};

use super::{Config, Projection};

/// A tensor that is drawn as it is written: ones for a norm, and small random values for a matrix.
struct Random(Vec<usize>, u64);

impl View for Random {
    fn dtype(&self) -> Dtype {
        Dtype::BF16
    }

    fn shape(&self) -> &[usize] {
        &self.0
    }

    fn data(&self) -> Cow<'_, [u8]> {
        let mut rng = ChaCha8Rng::seed_from_u64(self.1);
        let value = |_| if self.0.len() == 1 { bf16::ONE } else { bf16::from_f32(rng.random_range(-0.035..0.035)) };
        let period: Vec<u8> = (0..1_000_003.min(self.data_len())).map(value).flat_map(bf16::to_le_bytes).collect();
        let mut bytes = period.repeat(self.data_len().div_ceil(period.len()));
        bytes.truncate(self.data_len());
        bytes.into()
    }

    fn data_len(&self) -> usize {
        2 * self.0.iter().product::<usize>()
    }
}

/// Writes the model that `json` configures. Its tokenizer reads the word `w7` as id 7.
pub fn write(folder: &Path, json: &Value) -> Result<()> {
    let config = &Config::parse(json)?;
    let mut shapes =
        vec![("embed_tokens".to_owned(), vec![config.vocabulary, config.hidden]), ("norm".into(), vec![config.hidden])];
    for layer in 0..config.layers.len() {
        shapes.extend(
            ["input", "post_attention"].map(|norm| (format!("layers.{layer}.{norm}_layernorm"), vec![config.hidden])),
        );
        shapes.extend(
            Projection::ALL.map(|part| (part.path(config, layer), <[usize; 2]>::from(part.shape(config)).into())),
        );
    }
    let tensors = shapes.into_iter().zip(0..).map(|((name, shape), seed)| (name + ".weight", Random(shape, seed)));
    safetensors::serialize_to_file(tensors, None, &folder.join("model.safetensors"))?;
    let words: Value = (0..config.vocabulary).map(|id| (format!("w{id}"), id)).collect();
    let tokenizer = json!({
        "pre_tokenizer": { "type": "WhitespaceSplit" },
        "model": { "type": "WordLevel", "vocab": words, "unk_token": "w0" },
    });
    fs::write(folder.join("tokenizer.json"), tokenizer.to_string())?;
    Ok(fs::write(folder.join("config.json"), json.to_string())?)
}
