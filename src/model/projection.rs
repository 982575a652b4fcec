//! The seven projections of a checkpoint, and the four fused weights that the kernels see in their place.

use serde::{Deserialize, Serialize};

use super::config::{Config, Positions};
use crate::backend::{Activation, GATE_RUN};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Projection {
    #[serde(alias = "q_proj")]
    Q,
    #[serde(alias = "k_proj")]
    K,
    #[serde(alias = "v_proj")]
    V,
    #[serde(alias = "o_proj")]
    O,
    #[serde(alias = "gate_proj")]
    Gate,
    #[serde(alias = "up_proj")]
    Up,
    #[serde(alias = "down_proj")]
    Down,
}

use Projection::*;

impl Projection {
    pub const ALL: [Self; 7] = [Q, K, V, O, Gate, Up, Down];

    /// The module's path within a layer.
    pub fn module(self, config: &Config) -> &'static str {
        let (decoder, encoder) = match self {
            Q => ("self_attn.q_proj", "attention.self.query"),
            K => ("self_attn.k_proj", "attention.self.key"),
            V => ("self_attn.v_proj", "attention.self.value"),
            O => ("self_attn.o_proj", "attention.output.dense"),
            Gate => ("mlp.gate_proj", "intermediate.gate"),
            Up => ("mlp.up_proj", "intermediate.dense"),
            Down => ("mlp.down_proj", "output.dense"),
        };
        if config.is_encoder() { encoder } else { decoder }
    }

    /// The module's path within the bare model.
    pub fn path(self, config: &Config, layer: usize) -> String {
        format!("{}.{}", layer_path(config, layer), self.module(config))
    }

    /// Only SwiGLU has a gate.
    pub fn exists(self, config: &Config) -> bool {
        self != Gate || config.activation == Activation::SwiGlu
    }

    /// Outputs and inputs.
    pub fn shape(self, config: &Config) -> (usize, usize) {
        match self {
            Q => (config.query_width(), config.hidden),
            K | V => (config.key_width(), config.hidden),
            O => (config.hidden, config.query_width()),
            Gate | Up => (config.inner, config.hidden),
            Down => (config.hidden, config.inner),
        }
    }
}

pub fn layer_path(config: &Config, layer: usize) -> String {
    format!("{}.{layer}", if config.is_encoder() { "encoder.layer" } else { "layers" })
}

/// Projections that read the same input are one weight.
#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Fused {
    Qkv,
    Out,
    GateUp,
    Down,
}

impl Fused {
    pub const ALL: [Self; 4] = [Self::Qkv, Self::Out, Self::GateUp, Self::Down];

    pub fn parts(self, config: &Config) -> &'static [Projection] {
        match self {
            Self::Qkv => &[Q, K, V],
            Self::Out => &[O],
            Self::GateUp if Gate.exists(config) => &[Gate, Up],
            Self::GateUp => &[Up],
            Self::Down => &[Down],
        }
    }

    /// Outputs and inputs.
    pub fn shape(self, config: &Config) -> (usize, usize) {
        let parts = self.parts(config);
        (parts.iter().map(|part| part.shape(config).0).sum(), parts[0].shape(config).1)
    }

    pub fn has_bias(self, config: &Config) -> bool {
        match self {
            Self::Qkv => config.qkv_bias,
            Self::Out => config.out_bias,
            Self::GateUp | Self::Down => config.mlp_bias,
        }
    }

    /// Which of `parts`, and which of its rows, is `row` of the fused weight.
    ///
    /// Gate and up alternate in runs. Where RoPE pairs the halves of a head, the rows of q and k are interleaved so
    /// that partners become neighbours; q and k move alike, so their dot products stay the same.
    pub fn origin(self, config: &Config, row: usize) -> (usize, usize) {
        let (head, keys, values) = (config.head, config.query_width(), config.query_width() + config.key_width());
        let turned = |row: usize| match config.positions {
            Positions::Rotary { halves: true, .. } => row / head * head + row % 2 * (head / 2) + row % head / 2,
            _ => row,
        };
        match self {
            Self::Qkv if row < keys => (0, turned(row)),
            Self::Qkv if row < values => (1, turned(row - keys)),
            Self::Qkv => (2, row - values),
            Self::GateUp if Gate.exists(config) => {
                (row / GATE_RUN % 2, row / (2 * GATE_RUN) * GATE_RUN + row % GATE_RUN)
            }
            _ => (0, row),
        }
    }
}
