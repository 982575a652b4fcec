//! The shapes of real models, and the job that the benchmarks time by default.

use clap::ValueEnum;
use kern_train::backend::has_card;
use serde_json::{Value, json};

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Shape {
    /// tiny-aya, the paper's model
    Aya,
    Llama1b,
    Mistral7b,
    /// SmolLM2-135M
    Smol,
    /// multilingual-e5-base, an encoder
    E5,
}

/// The shape and the batch: the paper's on a card, and a small one on a CPU.
pub fn defaults() -> (Shape, usize) {
    if has_card() { (Shape::Aya, 32) } else { (Shape::Smol, 8) }
}

pub fn config(shape: Shape) -> Value {
    let (family, hidden, inner, layers, heads, kv_heads, vocabulary) = match shape {
        Shape::Aya => ("cohere2", 2048, 11008, 36, 16, 4, 262_144),
        Shape::Llama1b => ("llama", 2048, 8192, 16, 32, 8, 128_256),
        Shape::Mistral7b => ("mistral", 4096, 14336, 32, 32, 8, 32_768),
        Shape::Smol => ("llama", 576, 1536, 30, 9, 3, 49_152),
        Shape::E5 => ("xlm-roberta", 768, 3072, 12, 12, 12, 250_002),
    };
    json!({
        "model_type": family, "hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers,
        "num_attention_heads": heads, "num_key_value_heads": kv_heads, "vocab_size": vocabulary,
        "max_position_embeddings": 8192, "type_vocab_size": 1, "pad_token_id": 0, "use_cache": false,
    })
}
