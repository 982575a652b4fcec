//! The model on a device: packed tokens to unit vectors, and their gradient back to the adapters.

use anyhow::{Result, ensure};

use super::config::Config;
use super::layer::LayerPass;
use super::load::{Frozen, Source};
use super::lora::Trainable;
use super::precision::Int8;
use super::pretrained::Pretrained;
use super::reading::Pooling;
use super::tokenizer::Tokens;
use super::workspace::{Activations, Workspace};
use crate::backend::{Arena, Device, Matrix, Pool, Rope};
use crate::error::problem;

pub const GIB: f64 = (1u64 << 30) as f64;

/// A job's memory, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Needs {
    /// Weights, adapters and whatever else does not depend on how the texts are split.
    pub fixed: usize,
    /// The least and the most working memory that it can use.
    pub least: usize,
    pub most: usize,
}

impl Needs {
    /// The working memory to take within `budget`. If there is room, some is left to the driver and the process.
    pub fn working_bytes(self, budget: usize) -> Result<usize> {
        let needed = ((self.fixed + self.least) as f64 / GIB * 1000.0).ceil() / 1000.0;
        let cause = format!("this job needs {needed} GiB of memory, and may use {:.3} GiB", budget as f64 / GIB);
        let fix = format!(
            "pass --memory {needed} or more if the device has it; else lower --max-tokens, the batch or the rank, or use a smaller model"
        );
        ensure!(self.fixed + self.least <= budget, problem(cause, fix));
        let spare = (budget / 16).min(640 << 20);
        Ok((budget - self.fixed).saturating_sub(spare).min(self.most).max(self.least))
    }
}

pub struct Network {
    pub device: Device,
    pub config: Config,
    pooling: Pooling,
    pub(super) int8: Int8,
    frozen: Frozen,
}

/// A forward pass whose activations are still there.
pub struct Pass {
    activations: Activations,
    rope: Option<Rope>,
    vectors: Matrix<f32>,
}

impl Network {
    /// The memory for `model`'s weights, and for quantising them and merging adapters of `rank` in all into them.
    pub fn needs(model: &Pretrained, rank: usize, int8: Int8) -> Needs {
        let scratch = Frozen::scratch_bytes(&model.config, rank, int8);
        Needs { fixed: Frozen::bytes(&model.config, model.reading.max_tokens, int8), least: scratch, most: scratch }
    }

    /// Loads the weights with the model's finished adapters merged in. `scratch` is free again afterwards.
    pub fn load(device: &Device, model: &Pretrained, int8: Int8, scratch: Arena) -> Result<Self> {
        let source = Source { device: &**device, tensors: &model.weights()?, adapter: &model.adapter, scratch };
        let frozen = Frozen::load(&model.config, model.reading.max_tokens, int8, &source)?;
        Ok(Self { device: device.clone(), config: model.config.clone(), pooling: model.reading.pooling, int8, frozen })
    }

    pub fn workspace(&self, trainable: Option<&Trainable>, keep: bool) -> Workspace<'_> {
        Workspace {
            config: &self.config,
            pooling: self.pooling,
            widths: trainable.map_or([0; 4], Trainable::widths),
            keep,
            int8: self.int8,
        }
    }

    /// Writes a row of `vectors` for each text. With `keep`, `backward` may follow until `arena` is used again.
    pub fn forward(
        &self,
        trainable: Option<&Trainable>,
        arena: &Arena,
        texts: &[Tokens],
        vectors: Matrix<f32>,
        keep: bool,
    ) -> Result<Pass> {
        let device = &*self.device;
        let activations = self.workspace(trainable, keep).pack(device, arena.clone(), texts)?;
        let (positions, columns) =
            (activations.packing.positions.clone(), self.config.query_width() + self.config.key_width());
        let rope = self.frozen.angles.clone().map(|table| Rope { table, positions, columns });
        let pass = Pass { activations, rope, vectors };
        let Activations { packing, layers, output, final_normed, .. } = &pass.activations;

        device.gather(&layers[0].input, &self.frozen.words, &packing.ids, false)?;
        if let Some(table) = &self.frozen.positions {
            device.gather(&layers[0].input, table, &packing.positions, true)?;
        }
        layers[0].carry.iter().try_for_each(|carry| device.zero(carry))?;
        for index in 0..layers.len() {
            self.layer(&pass, trainable, index).forward(layers.get(index + 1).map_or(output, |next| &next.input))?;
        }
        device.normalise(final_normed, None, output, &self.frozen.final_norm)?;
        device.pool(&pass.pool(), final_normed)?;
        Ok(pass)
    }

    /// A unit row for each text, in as few passes as fit in `arena`. `passed` gets the number of texts in each.
    pub fn embed(
        &self,
        trainable: Option<&Trainable>,
        mut arena: Arena,
        texts: &[Tokens],
        mut passed: impl FnMut(usize),
    ) -> Result<Vec<f32>> {
        let vectors = arena.take(texts.len(), self.config.hidden);
        for run in self.workspace(trainable, false).split(texts, arena.free(), self.device.pass_tokens()) {
            self.forward(trainable, &arena, &texts[run.clone()], vectors.slice(run.clone()), false)?;
            passed(run.len());
        }
        self.device.read(&vectors)
    }

    /// Adds this pass's share to the adapters' gradients.
    pub fn backward(&self, trainable: &Trainable, pass: Pass, d_vectors: &Matrix<f32>) -> Result<()> {
        let Activations { layers, output, gradients, .. } = &pass.activations;
        let d = gradients.as_ref().expect("the forward pass kept its activations");
        let d_normed = d.normed.slice(0..output.rows());
        let mut d_output = d.stream[layers.len() % 2].first(output.rows());
        self.device.pool_backward(&pass.pool(), &d_normed, d_vectors)?;
        self.device.normalise_backward(
            &d_output,
            d_output.copy.as_ref(),
            &d_normed,
            output,
            None,
            &self.frozen.final_norm,
        )?;
        for index in (0..layers.len()).rev() {
            let d_input = &d.stream[index % 2];
            self.layer(&pass, Some(trainable), index).backward(&d_output, (index > 0).then_some(d_input), d)?;
            d_output = d_input.clone();
        }
        Ok(())
    }

    fn layer<'a>(&'a self, pass: &'a Pass, trainable: Option<&'a Trainable>, index: usize) -> LayerPass<'a> {
        let kind = self.config.layers[index];
        LayerPass {
            device: &*self.device,
            config: &self.config,
            kind,
            layer: &self.frozen.layers[index],
            loras: trainable.map(|trainable| &trainable.layers[index]),
            packing: &pass.activations.packing,
            rope: pass.rope.as_ref().filter(|_| kind.rotary),
            saved: &pass.activations.layers[index],
        }
    }
}

impl Pass {
    fn pool(&self) -> Pool<'_> {
        Pool { vectors: &self.vectors, scales: &self.activations.scales, starts: &self.activations.packing.starts }
    }
}
