//! The shapes of real models.

use clap::ValueEnum;
use serde_json::{Value, json};

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Shape {
    /// tiny-aya, the paper's model
    Aya,
    Llama1b,
    /// SmolLM2-135M
    Smol,
}

pub fn config(shape: Shape) -> Value {
    let (family, hidden, inner, layers, heads, kv_heads, vocabulary) = match shape {
        Shape::Aya => ("cohere2", 2048, 11008, 36, 16, 4, 262_144),
        Shape::Llama1b => ("llama", 2048, 8192, 16, 32, 8, 128_256),
        Shape::Smol => ("llama", 576, 1536, 30, 9, 3, 49_152),
    };
    json!({
        "model_type": family, "hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers,
        "num_attention_heads": heads, "num_key_value_heads": kv_heads, "vocab_size": vocabulary,
    })
}
