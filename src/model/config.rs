//! `config.json` in, a family's maths out. A family is data here: the layers are written once for all of them.

use std::f64::consts::TAU;

use anyhow::{Result, bail, ensure};
use serde_json::Value;

use super::json::Keys;
use crate::backend::{Activation, GATE_RUN};
use crate::error::problem;

const FAMILIES: &str = "cohere2, llama, mistral, qwen2, qwen3, bert or xlm-roberta";

/// How a layer joins its attention and its MLP.
#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Block {
    /// `n = norm(h); h + attention(n) + mlp(n)`
    Parallel,
    /// `h += attention(norm(h)); h + mlp(norm(h))`
    PreNorm,
    /// `h = norm(h + attention(h)); norm(h + mlp(h))`
    PostNorm,
}

#[derive(Clone, PartialEq, Debug)]
pub enum Positions {
    /// The angle per position of each pair. Partners are neighbours, or with `halves`, half a head apart.
    Rotary { frequencies: Vec<f64>, halves: bool },
    /// A table, in which a text starts at row `first`.
    Learned { first: usize },
}

#[derive(Clone, Copy, PartialEq, Debug, Default)]
pub struct LayerConfig {
    pub window: Option<usize>,
    pub rotary: bool,
}

#[derive(Clone, PartialEq, Debug)]
pub struct Config {
    pub vocabulary: usize,
    pub hidden: usize,
    pub inner: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head: usize,
    pub layers: Vec<LayerConfig>,
    pub block: Block,
    pub activation: Activation,
    pub positions: Positions,
    /// The longest text that the model has positions for.
    pub max_tokens: usize,
    pub epsilon: f32,
    /// LayerNorm, as opposed to RMSNorm.
    pub centred_norm: bool,
    /// An RMSNorm on each head of q and k.
    pub head_norm: bool,
    pub qkv_bias: bool,
    pub out_bias: bool,
    pub mlp_bias: bool,
}

impl Config {
    pub fn parse(json: &Value) -> Result<Self> {
        let keys = Keys(json);
        let family: String = keys.need("model_type")?;
        let (block, epsilon_key, epsilon) = match family.as_str() {
            "cohere2" => (Block::Parallel, "layer_norm_eps", 1e-5),
            "llama" | "mistral" | "qwen2" | "qwen3" => (Block::PreNorm, "rms_norm_eps", 1e-6),
            "bert" | "xlm-roberta" => (Block::PostNorm, "layer_norm_eps", 1e-12),
            _ => bail!(problem(format!("model_type {family:?} is not supported"), format!("use {FAMILIES}"))),
        };
        let is_encoder = block == Block::PostNorm;
        keys.only("hidden_act", &[if is_encoder { "gelu" } else { "silu" }.into()])?;
        keys.only("quantization_config", &[])?;
        keys.only("use_qk_norm", &[false.into()])?;
        keys.only("is_causal", &[(!is_encoder).into()])?;
        keys.only("use_bidirectional_attention", &[is_encoder.into()])?;

        let hidden = keys.size("hidden_size", None, 1 << 16)?;
        let heads = keys.size("num_attention_heads", None, 1 << 10)?;
        let head = keys.size("head_dim", Some(if family == "qwen3" { 128 } else { hidden / heads }), 1 << 16)?;
        let positions = if is_encoder { learned(keys, &family)? } else { rotary(keys, head, block)? };
        let first = if let Positions::Learned { first } = positions { first } else { 0 };
        let attention_bias = family != "mistral" && family != "qwen2" && keys.flag("attention_bias")?;
        let config = Self {
            vocabulary: keys.size("vocab_size", None, 1 << 24)?,
            hidden,
            inner: keys.size("intermediate_size", None, 1 << 18)?,
            heads,
            kv_heads: keys.size("num_key_value_heads", Some(heads), heads)?,
            head,
            layers: layers(keys, &family, is_encoder)?,
            block,
            activation: if is_encoder { Activation::Gelu } else { Activation::SwiGlu },
            max_tokens: keys.size("max_position_embeddings", Some(2048), 1 << 30)?.saturating_sub(first),
            positions,
            epsilon: keys.get(epsilon_key)?.unwrap_or(epsilon),
            centred_norm: block != Block::PreNorm,
            head_norm: family == "qwen3",
            qkv_bias: is_encoder || attention_bias || family == "qwen2",
            out_bias: is_encoder || attention_bias,
            mlp_bias: is_encoder || family == "llama" && keys.flag("mlp_bias")?,
        };
        config.check_sizes()?;
        Ok(config)
    }

    fn check_sizes(&self) -> Result<()> {
        let &Self { hidden, inner, heads, kv_heads, head, .. } = self;
        for (fits, size, wanted) in [
            ([32, 64, 128].contains(&head), format!("a head size of {head}"), "32, 64 or 128"),
            (hidden % 8 == 0, format!("hidden_size {hidden}"), "a multiple of 8"),
            (inner % GATE_RUN == 0, format!("intermediate_size {inner}"), "a multiple of 32"),
            (heads % kv_heads == 0, format!("num_key_value_heads {kv_heads}"), "a divisor of num_attention_heads"),
        ] {
            ensure!(fits, problem(format!("{size} is not supported"), format!("use a model in which it is {wanted}")));
        }
        Ok(())
    }

    /// Encoders see the whole text, and have biases in their norms.
    pub fn is_encoder(&self) -> bool {
        self.block == Block::PostNorm
    }

    pub fn query_width(&self) -> usize {
        self.heads * self.head
    }

    pub fn key_width(&self) -> usize {
        self.kv_heads * self.head
    }
}

fn learned(keys: Keys, family: &str) -> Result<Positions> {
    keys.only("position_embedding_type", &["absolute".into()])?;
    keys.only("is_decoder", &[false.into()])?;
    let padding: u32 = keys.get("pad_token_id")?.unwrap_or(1);
    Ok(Positions::Learned { first: if family == "bert" { 0 } else { padding as usize + 1 } })
}

/// transformers 4 writes `rope_theta` and `rope_scaling`; 5 puts both in `rope_parameters`.
fn rotary(keys: Keys, head: usize, block: Block) -> Result<Positions> {
    let rope = Keys(&keys.0[if keys.0["rope_scaling"].is_null() { "rope_parameters" } else { "rope_scaling" }]);
    let kind = if rope.0["rope_type"].is_null() { "type" } else { "rope_type" };
    rope.only(kind, &["default".into(), "llama3".into()])?;
    for keys in [keys, rope] {
        keys.only("partial_rotary_factor", &[1.0.into(), 1.into()])?;
        keys.only("sliding_attention", &[])?;
    }
    let theta: f64 = rope.get("rope_theta")?.or(keys.get("rope_theta")?).unwrap_or(10_000.0);
    let mut frequencies: Vec<f64> = (0..head / 2).map(|i| theta.powf(-2.0 * i as f64 / head as f64)).collect();
    if rope.0[kind] == "llama3" {
        let (low, high): (f64, f64) = (rope.need("low_freq_factor")?, rope.need("high_freq_factor")?);
        let (factor, length): (f64, f64) = (rope.need("factor")?, rope.need("original_max_position_embeddings")?);
        for frequency in &mut frequencies {
            let kept = ((length * *frequency / TAU - low) / (high - low)).clamp(0.0, 1.0);
            *frequency *= kept + (1.0 - kept) / factor;
        }
    }
    Ok(Positions::Rotary { frequencies, halves: block != Block::Parallel })
}

fn layers(keys: Keys, family: &str, is_encoder: bool) -> Result<Vec<LayerConfig>> {
    let count = keys.size("num_hidden_layers", None, 1 << 10)?;
    // Absent means the default, and null means none.
    let unlimited = keys.0.get("sliding_window").is_some_and(Value::is_null);
    let is_qwen = family.starts_with("qwen");
    let has_window =
        !unlimited && (family == "cohere2" || family == "mistral" || is_qwen && keys.flag("use_sliding_window")?);
    let window = has_window.then(|| keys.size("sliding_window", Some(4096), 1 << 30)).transpose()?;
    let sliding: Vec<bool> = match keys.get::<Vec<String>>("layer_types")? {
        Some(types) if family == "cohere2" || is_qwen => {
            let known = types.iter().all(|kind| kind == "sliding_attention" || kind == "full_attention");
            let fix = format!("list sliding_attention or full_attention for each of the {count} layers");
            ensure!(known && types.len() == count, problem("layer_types is not supported as it is", fix));
            types.iter().map(|kind| kind == "sliding_attention").collect()
        }
        _ if family == "cohere2" => {
            let pattern = keys.size("sliding_window_pattern", Some(4), 1 << 10)?;
            (1..=count).map(|layer| layer % pattern != 0).collect()
        }
        _ => {
            let first: usize = if is_qwen { keys.get("max_window_layers")?.unwrap_or(28) } else { 0 };
            (0..count).map(|layer| layer >= first).collect()
        }
    };
    let layer = |sliding: bool| {
        let window = window.filter(|_| sliding);
        LayerConfig { window, rotary: if family == "cohere2" { window.is_some() } else { !is_encoder } }
    };
    Ok(sliding.into_iter().map(layer).collect())
}
