//! Frozen weights: their place in device memory, and filling it from a checkpoint with the finished adapters merged.

use std::ops::Range;

use anyhow::Result;
use half::bf16;
use rayon::prelude::*;

use super::adapter::Adapter;
use super::config::{Block, Config, Positions};
use super::layer::Layer;
use super::linear::Linear;
use super::lora::Layout;
use super::precision::Int8;
use super::projection::{Fused, Projection, layer_path};
use super::tensors::{Tensor, Tensors};
use crate::backend::{Arena, Backend, Matrix, Norm, Number, Quantised, runs};

/// Weights pass through the host this many rows at a time.
const ROWS: usize = 1024;

pub struct Frozen {
    pub words: Matrix<bf16>,
    /// Encoders only: row `i` is added to a text's token `i`.
    pub positions: Option<Matrix<bf16>>,
    /// Decoders only: `Rope::table`.
    pub angles: Option<Matrix<f32>>,
    pub layers: Vec<Layer>,
    pub final_norm: Norm,
}

/// Where the values come from.
pub struct Source<'a> {
    pub device: &'a dyn Backend,
    pub tensors: &'a Tensors,
    pub adapter: &'a Adapter,
    /// At least `scratch_bytes`.
    pub scratch: Arena,
}

/// Without a source it only lays the weights out, which is how they are measured.
struct Loader<'a> {
    config: &'a Config,
    int8: Int8,
    arena: &'a mut Arena,
    source: Option<&'a Source<'a>>,
}

impl Frozen {
    pub fn bytes(config: &Config, max_tokens: usize, int8: Int8) -> usize {
        Arena::measure(|arena| Loader { config, int8, arena, source: None }.frozen(max_tokens))
    }

    /// The scratch that quantising, and merging an adapter of this rank, need.
    pub fn scratch_bytes(config: &Config, rank: usize, int8: Int8) -> usize {
        let layouts = Fused::ALL.map(|fused| Layout { config, fused, targets: &Projection::ALL, rank });
        layouts.iter().map(|layout| Arena::measure(|arena| Scratch::lay_out(layout, int8, arena))).fold(0, usize::max)
    }

    pub fn load(config: &Config, max_tokens: usize, int8: Int8, source: &Source) -> Result<Self> {
        let arena = &mut source.device.allocate(Self::bytes(config, max_tokens, int8))?;
        Loader { config, int8, arena, source: Some(source) }.frozen(max_tokens)
    }
}

/// What loading one fused weight passes through.
struct Scratch {
    /// An adapter's `a`, and a block of rows of its `b` and of the weight.
    merge: Option<[Matrix<f32>; 3]>,
    /// The weight in bf16, if it is not kept so.
    weight: Option<Matrix<bf16>>,
    transposed: Option<Matrix<bf16>>,
}

impl Scratch {
    fn lay_out(layout: &Layout, int8: Int8, arena: &mut Arena) -> Self {
        let ((outputs, inputs), width) = (layout.fused.shape(layout.config), layout.width());
        let shapes = [(width, inputs), (ROWS.min(outputs), width), (ROWS.min(outputs), inputs)];
        Self {
            merge: (width > 0).then(|| shapes.map(|(rows, cols)| arena.take(rows, cols))),
            weight: int8.forward.then(|| arena.take(outputs, inputs)),
            transposed: int8.backward.then(|| arena.take(inputs, outputs)),
        }
    }
}

/// Rows of `cols` values, each from the one of `parts`, and the row in it, that `origin` names.
fn collect<T: Number>(
    parts: &[&Tensor],
    rows: Range<usize>,
    cols: usize,
    origin: impl Fn(usize) -> (usize, usize) + Sync,
) -> Vec<T> {
    let mut values = bytemuck::zeroed_vec(rows.len() * cols);
    values.par_chunks_mut(cols).zip(rows).with_min_len(64).for_each(|(to, row)| {
        let (part, row) = origin(row);
        parts[part].read(row * cols, to);
    });
    values
}

impl Loader<'_> {
    fn matrix<T: Number>(
        &mut self,
        (rows, cols): (usize, usize),
        fill: impl FnOnce(&Source, &Matrix<T>) -> Result<()>,
    ) -> Result<Matrix<T>> {
        let matrix = self.arena.take(rows, cols);
        self.source.map(|source| fill(source, &matrix)).transpose()?;
        Ok(matrix)
    }

    fn vector(&mut self, name: &str) -> Result<Matrix<f32>> {
        let shape = [self.config.hidden];
        self.matrix((1, shape[0]), |source, to| source.device.write(to, &source.tensors.get(name, &shape)?.to_vec()))
    }

    fn norm(&mut self, path: &str) -> Result<Norm> {
        let bias = self.config.is_encoder().then(|| self.vector(&format!("{path}.bias"))).transpose()?;
        let weight = self.vector(&format!("{path}.weight"))?;
        Ok(Norm { weight, bias, epsilon: self.config.epsilon, centred: self.config.centred_norm })
    }

    /// The per-head weights of q and k, repeated for each of their columns.
    fn head_norm(&mut self, layer: &str) -> Result<Norm> {
        let config = self.config;
        let weight = self.matrix((1, config.query_width() + config.key_width()), |source, to| {
            let get = |name| source.tensors.get(&format!("{layer}.self_attn.{name}_norm.weight"), &[config.head]);
            let origin = |col| (Fused::Qkv.origin(config, col).0, Fused::Qkv.origin(config, col).1 % config.head);
            source.device.write(to, &collect(&[get("q")?, get("k")?], 0..to.cols(), 1, origin))
        })?;
        Ok(Norm { weight, bias: None, epsilon: config.epsilon, centred: false })
    }

    fn linear(&mut self, layer: usize, fused: Fused) -> Result<Linear> {
        let (config, (outputs, inputs)) = (self.config, fused.shape(self.config));
        let origin = |row| fused.origin(config, row);
        let mut linear = Linear {
            weight: (!self.int8.forward).then(|| self.arena.take(outputs, inputs)),
            quantised: [(self.int8.forward, outputs, inputs), (self.int8.backward, inputs, outputs)]
                .map(|(is_wanted, rows, cols)| is_wanted.then(|| Quantised::take(self.arena, rows, cols))),
            bias: None,
        };
        self.source.map(|source| source.fill(&mut linear, config, layer, fused, self.int8)).transpose()?;
        let fill_bias = |source: &Source, to: &Matrix<f32>| {
            source.device.write(to, &collect(&source.parts(config, layer, fused, "bias")?, 0..outputs, 1, origin))
        };
        let bias = fused.has_bias(config).then(|| self.matrix((1, outputs), fill_bias)).transpose()?;
        Ok(Linear { bias, ..linear })
    }

    /// The norm that a layer starts with; the one after the last layer is the final norm.
    /// A post-norm model's layer starts with the norm that, in its checkpoint, ends the layer before.
    fn first_norm(&mut self, layer: usize) -> Result<Norm> {
        let config = self.config;
        self.norm(&match (config.is_encoder(), layer) {
            (true, 0) => "embeddings.LayerNorm".into(),
            (true, _) => format!("{}.output.LayerNorm", layer_path(config, layer - 1)),
            (false, _) if layer == config.layers.len() => "norm".into(),
            (false, _) => format!("{}.input_layernorm", layer_path(config, layer)),
        })
    }

    fn layer(&mut self, index: usize) -> Result<Layer> {
        let (config, path) = (self.config, layer_path(self.config, index));
        let attention_norm = self.first_norm(index)?;
        let mlp_norm = match config.block {
            Block::Parallel => attention_norm.clone(),
            Block::PreNorm => self.norm(&format!("{path}.post_attention_layernorm"))?,
            Block::PostNorm => self.norm(&format!("{path}.attention.output.LayerNorm"))?,
        };
        let [qkv, out, gate_up, down] = Fused::ALL.map(|fused| self.linear(index, fused));
        let head_norm = config.head_norm.then(|| self.head_norm(&path)).transpose()?;
        Ok(Layer { attention_norm, head_norm, mlp_norm, linears: [qkv?, out?, gate_up?, down?] })
    }

    /// An encoder's position rows, with the first token type's row added to each.
    fn positions(&mut self, first: usize, max_tokens: usize) -> Result<Matrix<bf16>> {
        let &Config { hidden, max_tokens: known, .. } = self.config;
        self.matrix((max_tokens, hidden), |source, to| {
            let table = source.tensors.get("embeddings.position_embeddings.weight", &[first + known, hidden])?.to_vec();
            let name = "embeddings.token_type_embeddings.weight";
            let types =
                source.tensors.by_name.get(name).and_then(|types| types.shape().first()).map_or(1, |&n| n.max(1));
            let types = source.tensors.get(name, &[types, hidden])?.to_vec();
            let sums = table[first * hidden..][..to.count()].iter().zip(types[..hidden].iter().cycle());
            source.device.write(to, &sums.map(|(position, kind)| bf16::round(position + kind)).collect::<Vec<_>>())
        })
    }

    fn angles(&mut self, frequencies: &[f64], max_tokens: usize) -> Result<Matrix<f32>> {
        self.matrix((max_tokens, self.config.head), |source, to| {
            let angles =
                (0..max_tokens).flat_map(|position| frequencies.iter().map(move |step| step * position as f64));
            source
                .device
                .write(to, &angles.flat_map(|angle| [angle.cos() as f32, angle.sin() as f32]).collect::<Vec<_>>())
        })
    }

    fn frozen(&mut self, max_tokens: usize) -> Result<Frozen> {
        let config = self.config;
        let words = self.matrix((config.vocabulary, config.hidden), |source, to| {
            let name = if config.is_encoder() { "embeddings.word_embeddings.weight" } else { "embed_tokens.weight" };
            let table = [source.tensors.get(name, &[to.rows(), to.cols()])?];
            runs(to.rows(), ROWS).into_iter().try_for_each(|rows| {
                source.device.write(&to.slice(rows.clone()), &collect(&table, rows, to.cols(), |row| (0, row)))
            })
        })?;
        let (positions, angles) = match &config.positions {
            Positions::Learned { first } => (Some(self.positions(*first, max_tokens)?), None),
            Positions::Rotary { frequencies, .. } => (None, Some(self.angles(frequencies, max_tokens)?)),
        };
        let layers = (0..config.layers.len()).map(|index| self.layer(index)).collect::<Result<_>>()?;
        Ok(Frozen { words, positions, angles, layers, final_norm: self.first_norm(config.layers.len())? })
    }
}

impl Source<'_> {
    /// INT8 copies are made from the weight after the merge, which starts from the checkpoint's own values.
    fn fill(&self, linear: &mut Linear, config: &Config, layer: usize, fused: Fused, int8: Int8) -> Result<()> {
        let layout = Layout { config, fused, targets: &self.adapter.targets(), rank: self.adapter.rank };
        let scratch = Scratch::lay_out(&layout, int8, &mut self.scratch.clone());
        let weight = linear.weight.as_ref().or(scratch.weight.as_ref()).expect("a weight is kept or in scratch");
        self.merge(weight, &layout, layer, scratch.merge)?;
        scratch.transposed.iter().try_for_each(|transposed| self.device.transpose(transposed, weight))?;
        for (to, from) in linear.quantised.iter().zip([Some(weight), scratch.transposed.as_ref()]) {
            to.iter().zip(from).try_for_each(|(to, from)| self.device.quantise(to, from))?;
        }
        linear.weight.iter_mut().for_each(|weight| self.device.pack(weight));
        Ok(())
    }

    fn merge(&self, to: &Matrix<bf16>, layout: &Layout, layer: usize, scratch: Option<[Matrix<f32>; 3]>) -> Result<()> {
        let (&Layout { config, fused, .. }, device, width) = (layout, self.device, layout.width());
        let (parts, origin) = (self.parts(config, layer, fused, "weight")?, |row| fused.origin(config, row));
        let mut blocks = runs(to.rows(), ROWS).into_iter();
        let Some([a, b, weight]) = scratch else {
            return blocks
                .try_for_each(|rows| device.write(&to.slice(rows.clone()), &collect(&parts, rows, to.cols(), origin)));
        };
        let mut flat = vec![0.0; layout.bounds().1];
        layout.pack(self.adapter, layer, &mut flat);
        let (flat_a, flat_b) = flat.split_at_mut(layout.bounds().0);
        flat_b.iter_mut().for_each(|value| *value *= self.adapter.scale());
        device.write(&a, &flat_a[..a.count()])?;
        blocks.try_for_each(|rows| {
            let (b, weight) = (b.slice(0..rows.len()), weight.slice(0..rows.len()));
            device.write(&b, &flat_b[rows.start * width..rows.end * width])?;
            device.write(&weight, &collect(&parts, rows.clone(), to.cols(), origin))?;
            device.merge(&to.slice(rows), &weight, &b, &a)
        })
    }

    /// The `weight` or `bias` tensor of each part.
    fn parts(&self, config: &Config, layer: usize, fused: Fused, kind: &str) -> Result<Vec<&Tensor>> {
        let tensor = |part: &Projection| {
            let shape: [usize; 2] = part.shape(config).into();
            self.tensors
                .get(&format!("{}.{kind}", part.path(config, layer)), &shape[..if kind == "bias" { 1 } else { 2 }])
        };
        fused.parts(config).iter().map(tensor).collect()
    }
}
