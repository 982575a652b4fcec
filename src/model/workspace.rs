//! Where the activations of one pass live, and so how many texts fit in a given amount of memory.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::Result;
use half::bf16;

use super::config::{Block, Config};
use super::linear::Operand;
use super::precision::Int8;
use super::projection::Fused;
use super::reading::Pooling;
use super::tokenizer::Tokens;
use crate::backend::{self, Arena, Backend, Matrix, Quantised, SPAN};

/// Texts laid end to end, with no padding. Each is a column of indices, except for `spans`.
pub struct Packing {
    pub ids: Matrix<u32>,
    pub positions: Matrix<u32>,
    pub spans: Matrix<u32>,
    /// Each text's pooled token.
    pub picks: Matrix<u32>,
    /// Where each text's rows start in the last layer's output, and where the last ends.
    pub starts: Matrix<u32>,
}

/// The pooled tokens' rows, for a last layer that goes on with those alone.
pub struct Picked {
    pub skip: Matrix<bf16>,
    pub attended: Operand,
}

/// One layer's activations. What the backward pass does not read is shared with the other layers.
pub struct Saved {
    pub input: Matrix<bf16>,
    /// What rounding has taken from the residual stream so far, which would otherwise add up over the layers and be
    /// the gradient's largest error. A post-norm model has no such stream.
    pub carry: Option<Matrix<bf16>>,
    pub normed: Operand,
    /// Before the heads' norms, where there are such.
    pub raw_qkv: Matrix<bf16>,
    pub qkv: Matrix<bf16>,
    pub log_sums: Matrix<f32>,
    pub attended: Operand,
    pub picked: Option<Picked>,
    pub middle: Matrix<bf16>,
    pub mlp_normed: Operand,
    pub gate_up: Option<Matrix<bf16>>,
    pub inner: Operand,
    /// By `Fused`.
    pub narrow: [Matrix<bf16>; 4],
}

/// Gradients of activations, which every layer uses in turn.
pub struct Gradients {
    /// Of the layers' inputs, by parity.
    pub stream: [Operand; 2],
    /// Only where the backward pass is INT8.
    pub inner: Matrix<bf16>,
    pub gate_up: Operand,
    pub normed: Matrix<bf16>,
    pub middle: Operand,
    pub picked_attended: Matrix<bf16>,
    pub spread_skip: Matrix<bf16>,
    pub attended: Matrix<bf16>,
    pub deltas: Matrix<f32>,
    pub qkv: Operand,
}

pub struct Activations {
    pub(super) packing: Packing,
    pub(super) layers: Vec<Saved>,
    pub(super) output: Matrix<bf16>,
    pub(super) final_normed: Matrix<bf16>,
    pub(super) scales: Matrix<f32>,
    pub(super) gradients: Option<Gradients>,
}

/// All that decides a pass's memory, apart from its texts.
#[derive(Clone, Copy)]
pub struct Workspace<'a> {
    pub config: &'a Config,
    pub pooling: Pooling,
    /// The adapter's width on each `Fused`, or 0.
    pub widths: [usize; 4],
    /// Whether a backward pass follows.
    pub keep: bool,
    pub int8: Int8,
}

impl Workspace<'_> {
    pub fn bytes(&self, tokens: usize, texts: usize) -> usize {
        Arena::measure(|arena| self.lay_out(arena, tokens, texts))
    }

    /// Splits `texts` into runs, each as long as fits in `bytes` and `max_tokens`, and of one text at least.
    pub fn split(&self, texts: &[Tokens], bytes: usize, max_tokens: usize) -> Vec<Range<usize>> {
        let mut ends = vec![(0, 0)];
        texts.iter().for_each(|text| ends.push((ends.len(), ends[ends.len() - 1].1 + text.len())));
        let (mut runs, mut start) = (Vec::new(), 0);
        while start < texts.len() {
            let fits = |&(end, tokens): &(usize, usize)| {
                let tokens = tokens - ends[start].1;
                tokens <= max_tokens && self.bytes(tokens, end - start) <= bytes
            };
            let count = ends[start + 1..].partition_point(fits).max(1);
            runs.push(start..start + count);
            start += count;
        }
        runs
    }

    /// Lays out a pass over `texts` in `arena`, and uploads their tokens.
    pub fn pack(&self, device: &dyn Backend, mut arena: Arena, texts: &[Tokens]) -> Result<Activations> {
        let lengths = || texts.iter().map(Vec::len);
        let mut activations = self.lay_out(&mut arena, lengths().sum(), texts.len());
        let mut bounds = vec![0];
        lengths().for_each(|length| bounds.push(bounds[bounds.len() - 1] + length as u32));
        let (picks, starts): (Vec<u32>, _) = match self.pooling {
            Pooling::Last => (bounds[1..].iter().map(|end| end - 1).collect(), (0..=texts.len() as u32).collect()),
            Pooling::First => (bounds[..texts.len()].to_vec(), (0..=texts.len() as u32).collect()),
            Pooling::Mean => (vec![0; texts.len()], bounds),
        };
        let (packing, spans) = (&mut activations.packing, backend::spans(lengths()));
        packing.spans = packing.spans.slice(0..spans.len() / 3);
        device.write(&packing.spans, &spans)?;
        device.write(&packing.ids, &texts.concat())?;
        device.write(&packing.positions, &lengths().flat_map(|length| 0..length as u32).collect::<Vec<_>>())?;
        device.write(&packing.picks, &picks)?;
        device.write(&packing.starts, &starts)?;
        Ok(activations)
    }

    fn lay_out(&self, arena: &mut Arena, tokens: usize, texts: usize) -> Activations {
        let Self { config, keep, .. } = *self;
        let (hidden, count, parallel) = (config.hidden, config.layers.len(), config.block == Block::Parallel);
        let (qkv, gate_up) = (Fused::Qkv.shape(config).0, Fused::GateUp.shape(config).0);
        let picks = self.pooling != Pooling::Mean;
        let pooled = if picks { texts } else { tokens };
        let adapted = |fused: Fused| keep && self.widths[fused as usize] > 0;

        // No INT8 copy is read after its own layer.
        let [normed, attended, inner] = [hidden, config.query_width(), config.inner]
            .map(|cols| self.int8.forward.then(|| Quantised::take(arena, tokens, cols)));
        let operand = |copy: &Option<Quantised>, values: Matrix<bf16>| Operand {
            copy: copy.as_ref().map(|copy| copy.first(values.rows())),
            values,
        };
        let gradient = |arena: &mut Arena, cols| Operand {
            values: arena.take(tokens, cols),
            copy: self.int8.backward.then(|| Quantised::take(arena, tokens, cols)),
        };

        // Each kind of activation is one matrix for all layers, unless it is kept.
        let mut shared = BTreeMap::new();
        let mut layer = |arena: &mut Arena, index: usize| {
            let is_picked = picks && index + 1 == count;
            let tail = if is_picked { texts } else { tokens };
            let mut place = |name: (&'static str, usize), kept: bool, rows: usize, cols: usize| {
                if kept {
                    arena.take(rows, cols)
                } else {
                    shared.entry(name).or_insert_with(|| arena.take(tokens, cols)).slice(0..rows)
                }
            };
            let own_mlp_norm = !parallel || is_picked;
            let normed_is_read = adapted(Fused::Qkv) || !own_mlp_norm && adapted(Fused::GateUp);
            let mlp_normed_is_read = own_mlp_norm && adapted(Fused::GateUp);
            Saved {
                input: place(("input", index % 2), keep, tokens, hidden),
                carry: (config.block != Block::PostNorm && !is_picked)
                    .then(|| place(("carry", 0), false, tokens, hidden)),
                normed: operand(&normed, place(("normed", 0), normed_is_read, tokens, hidden)),
                raw_qkv: place(("raw_qkv", 0), keep, tokens, if config.head_norm { qkv } else { 0 }),
                qkv: place(("qkv", 0), keep, tokens, qkv),
                attended: operand(&attended, place(("attended", 0), keep, tokens, config.query_width())),
                middle: place(("middle", 0), keep, tail, if parallel { 0 } else { hidden }),
                mlp_normed: operand(&normed, place(("mlp_normed", 0), mlp_normed_is_read, tail, hidden)),
                inner: operand(&inner, place(("inner", 0), adapted(Fused::Down), tail, config.inner)),
                narrow: std::array::from_fn(|i| {
                    place(("narrow", i), keep, if i == 0 { tokens } else { tail }, self.widths[i])
                }),
                gate_up: keep.then(|| arena.take(tail, gate_up)),
                log_sums: arena.take(config.heads, tokens),
                picked: is_picked.then(|| Picked {
                    skip: arena.take(texts, hidden),
                    attended: operand(&attended, arena.take(texts, config.query_width())),
                }),
            }
        };
        Activations {
            layers: (0..count).map(|index| layer(arena, index)).collect(),
            packing: Packing {
                ids: arena.take(tokens, 1),
                positions: arena.take(tokens, 1),
                spans: arena.take(tokens / SPAN + texts, 3),
                picks: arena.take(texts, 1),
                starts: arena.take(texts + 1, 1),
            },
            output: arena.take(pooled, hidden),
            final_normed: arena.take(pooled, hidden),
            scales: arena.take(texts, 1),
            gradients: keep.then(|| Gradients {
                stream: [gradient(arena, hidden), gradient(arena, hidden)],
                inner: arena.take(tokens, if self.int8.backward { config.inner } else { 0 }),
                gate_up: gradient(arena, gate_up),
                normed: arena.take(tokens, hidden),
                middle: gradient(arena, hidden),
                picked_attended: arena.take(texts, config.query_width()),
                spread_skip: arena.take(tokens, hidden),
                attended: arena.take(tokens, config.query_width()),
                deltas: arena.take(config.heads, tokens),
                qkv: gradient(arena, qkv),
            }),
        }
    }
}
