//! The kernels' parameter structs, field for field as in `kernels/`.

use super::module::{View, int, pointer, view};
use crate::backend::{self, Matrix, Update};

#[repr(C)]
#[derive(Default)]
pub struct Rope {
    table: View,
    positions: u64,
    columns: i32,
}

impl From<&backend::Rope> for Rope {
    fn from(rope: &backend::Rope) -> Self {
        Self { table: view(&rope.table), positions: pointer(&rope.positions), columns: int(rope.columns) }
    }
}

#[repr(C)]
pub struct Norm {
    weight: u64,
    bias: u64,
    epsilon: f32,
    centred: i32,
}

impl From<&backend::Norm> for Norm {
    fn from(norm: &backend::Norm) -> Self {
        let bias = norm.bias.as_ref().map_or(0, pointer);
        Self { weight: pointer(&norm.weight), bias, epsilon: norm.epsilon, centred: norm.centred.into() }
    }
}

#[repr(C)]
#[derive(Default)]
pub struct Quantised {
    values: View,
    scales: u64,
}

impl From<Option<&backend::Quantised>> for Quantised {
    fn from(rows: Option<&backend::Quantised>) -> Self {
        rows.map(|rows| Self { values: view(&rows.values), scales: pointer(&rows.scales) }).unwrap_or_default()
    }
}

#[repr(i32)]
enum Finish {
    Linear,
    Rope,
    SwiGlu,
    Gelu,
    SwiGluGradient,
    GeluGradient,
}

#[repr(C)]
pub struct Epilogue {
    out: View,
    extra: View,
    carry: View,
    rope: Rope,
    bias: u64,
    scales: [u64; 2],
    scale: f32,
    finish: Finish,
    rows: i32,
    cols: i32,
    band: i32,
}

impl Epilogue {
    pub fn new(product: &backend::Product, band: usize) -> Self {
        use backend::Activation::{Gelu, SwiGlu};
        use backend::Epilogue::*;
        let (rows, cols) = product.shape();
        let (finish, extra) = match product.epilogue {
            Store | Scale(_) => (Finish::Linear, None),
            Add(residual) | AddCarrying(residual, _) => (Finish::Linear, Some(residual)),
            Rope(_) => (Finish::Rope, None),
            Activate(SwiGlu, input) => (Finish::SwiGlu, input),
            Activate(Gelu, input) => (Finish::Gelu, input),
            ActivateBackward(SwiGlu, input) => (Finish::SwiGluGradient, Some(input)),
            ActivateBackward(Gelu, input) => (Finish::GeluGradient, Some(input)),
        };
        Self {
            out: view(product.out),
            extra: extra.map(view).unwrap_or_default(),
            carry: if let AddCarrying(_, carry) = product.epilogue { view(carry) } else { View::default() },
            rope: if let Rope(rope) = product.epilogue { rope.into() } else { Default::default() },
            bias: product.bias.map_or(0, pointer),
            scales: product.integer.map_or([0; 2], |term| [term.x, term.w].map(|of| pointer(&of.scales))),
            scale: if let Scale(scale) = product.epilogue { scale } else { 1.0 },
            finish,
            rows: int(rows),
            cols: int(cols),
            band: int(band),
        }
    }
}

#[repr(C)]
pub struct Attention {
    qkv: View,
    spans: View,
    log_sums: View,
    heads: i32,
    kv_heads: i32,
    behind: i32,
    ahead: i32,
    scale: f32,
}

impl From<&backend::Attention<'_>> for Attention {
    fn from(attention: &backend::Attention) -> Self {
        let (behind, ahead) = attention.reach();
        Self {
            qkv: view(attention.qkv),
            spans: view(attention.spans),
            log_sums: view(attention.log_sums),
            heads: int(attention.heads()),
            kv_heads: int(attention.kv_heads()),
            behind: int(behind),
            ahead: int(ahead),
            scale: attention.scale(),
        }
    }
}

#[repr(C)]
pub struct Gradients {
    pub d_qkv: View,
    pub out: View,
    pub d_out: View,
    pub deltas: View,
    pub rope: Rope,
}

#[repr(C)]
pub struct Loss {
    inputs: [View; 3],
    arrays: [u64; 5],
    gradients: [View; 2],
    scale: f32,
    share: f32,
}

impl Loss {
    pub fn new(loss: &backend::Loss, width: usize, share: f32) -> Self {
        let [log_counts, losses, units, alongs] =
            [&loss.log_counts, &loss.losses, &loss.of_rows, &loss.of_rows.slice(1..2)].map(pointer);
        Self {
            inputs: [view(&loss.queries).cut(width), view(&loss.documents).cut(width), view(&loss.excluded)],
            arrays: [pointer(&loss.targets), log_counts, losses, units, alongs],
            gradients: [&loss.d_queries, &loss.d_documents].map(|gradient| view(gradient).cut(width)),
            scale: loss.temperature.recip(),
            share,
        }
    }
}

#[repr(C)]
pub struct AdamW {
    state: [u64; 4],
    rounded: u64,
    live: u64,
    partials: u64,
    norm: u64,
    count: i64,
    rate: f32,
    decay: f32,
    epsilon: f32,
    clip: f32,
    rates: [f32; 2],
    corrections: [f32; 2],
}

impl AdamW {
    pub fn new(of: &backend::Parameters, update: Update, partials: &Matrix<f32>, norm: &Matrix<f32>) -> Self {
        Self {
            state: [&of.values, &of.gradients, &of.means, &of.squares].map(pointer),
            rounded: pointer(&of.rounded),
            live: pointer(&of.live),
            partials: pointer(partials),
            norm: pointer(norm),
            count: of.values.count() as i64,
            rate: update.rate,
            decay: update.weight_decay,
            epsilon: Update::EPSILON,
            clip: update.clip,
            rates: update.rates(),
            corrections: update.corrections(),
        }
    }
}
