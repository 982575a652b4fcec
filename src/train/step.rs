//! One training step, through a gradient cache.
//!
//! The loss needs every vector before any gradient can flow. So the first texts, as many as fit, keep their
//! activations; the rest are encoded without, and replayed one run at a time once their gradient is known.
//!
//! With several ranks, each does that for its share of the texts. All get every vector and work out the whole loss, so
//! the sum of their adapters' gradients is the whole batch's.

use std::ops::Range;

use anyhow::{Result, ensure};

use super::batch::Batch;
use crate::backend::{Arena, Loss, Machine, Matrix, Team, Update};
use crate::error::problem;
use crate::model::{Adapter, Config, Needs, Network, Pretrained, Tokens, Trainable, Workspace};
use crate::recipe::Stage;

/// The queries that are scored at a time: enough to fill a card.
const SCORED: usize = 512;

/// All that a step holds for the whole batch, however its texts are split.
struct Whole {
    vectors: Matrix<f32>,
    d_vectors: Matrix<f32>,
    loss: Loss,
    norm: Matrix<f32>,
}

impl Whole {
    fn lay_out(arena: &mut Arena, config: &Config, queries: usize, documents: usize, stage: &Stage) -> Self {
        let texts = queries + documents;
        let (vectors, d_vectors) = (arena.take(texts, config.hidden), arena.take(texts, config.hidden));
        let loss = Loss {
            queries: vectors.slice(0..queries),
            documents: vectors.slice(queries..texts),
            targets: arena.take(queries, 1),
            log_counts: arena.take(documents, 1),
            excluded: arena.take(queries, documents.div_ceil(32)),
            temperature: stage.temperature as f32,
            cuts: stage.matryoshka.clone(),
            losses: arena.take(queries, 1),
            of_rows: arena.take(2, texts),
            scores: arena.take(queries.min(SCORED), documents),
            d_queries: d_vectors.slice(0..queries),
            d_documents: d_vectors.slice(queries..texts),
        };
        Self { vectors, d_vectors, loss, norm: arena.take(1, 1) }
    }
}

pub struct Trainer {
    pub network: Network,
    pub trainable: Trainable,
    pub team: Team,
    stage: Stage,
    arena: Arena,
}

/// What one step gave.
pub struct Outcome {
    /// For each query.
    pub losses: Vec<f32>,
    /// Before clipping.
    pub gradient_norm: f32,
}

impl Trainer {
    /// The memory for the worst batch of `stage`, on `model` with adapters of `merged_rank` merged in.
    pub fn needs(model: &Pretrained, merged_rank: usize, stage: &Stage) -> Needs {
        let (config, longest, mut widths) = (&model.config, model.reading.max_tokens, [0; 4]);
        let adapter = Arena::measure(|arena| widths = Self::trainable(config, stage, arena).widths());
        let documents = stage.batch * (1 + stage.negatives);
        let whole = Arena::measure(|arena| Whole::lay_out(arena, config, stage.batch, documents, stage));
        let int8 = stage.precision.in_training();
        let workspace = Workspace { config, pooling: model.reading.pooling, widths, keep: true, int8 };
        let (weights, texts) = (Network::needs(model, merged_rank, int8), stage.batch + documents);
        let [least, most] = [1, texts].map(|texts| weights.least.max(whole + workspace.bytes(texts * longest, texts)));
        Needs { fixed: weights.fixed + adapter, least, most }
    }

    fn trainable(config: &Config, stage: &Stage, arena: &mut Arena) -> Trainable {
        Trainable::lay_out(config, &stage.targets, stage.rank, stage.alpha(), arena)
    }

    /// Takes all the memory that the stage will use, and starts from `adapter`.
    pub fn new(machine: &Machine, model: &Pretrained, stage: &Stage, adapter: &Adapter) -> Result<Self> {
        let device = &machine.device;
        let working = Self::needs(model, model.adapter.rank, stage).working_bytes(machine.budget())?;
        let mut arena =
            device.allocate(Arena::measure(|arena| Self::trainable(&model.config, stage, arena)) + working)?;
        let trainable = Self::trainable(&model.config, stage, &mut arena);
        trainable.start(&**device, adapter)?;
        let network = Network::load(device, model, stage.precision.in_training(), arena.clone())?;
        Ok(Self { network, trainable, team: machine.team.clone(), stage: stage.clone(), arena })
    }

    /// Each query's loss, and the gradient of their mean. It leaves no trace in the trainer.
    pub fn gradient(&self, batch: &Batch) -> Result<(Vec<f32>, Adapter)> {
        let (device, gradients) = (&*self.network.device, &self.trainable.parameters.gradients);
        let losses = device.read(&self.enqueue_gradient(batch)?.loss.losses)?;
        let gradient = self.trainable.read(device, gradients)?;
        device.zero(gradients)?;
        Ok((losses, gradient))
    }

    /// Step `number`, counted from 1. If the loss or the gradient is not finite, the adapter stays as it was.
    pub fn step(&self, batch: &Batch, number: usize, rate: f64) -> Result<Outcome> {
        let (device, Stage { weight_decay, clip, .. }) = (&self.network.device, &self.stage);
        let whole = self.enqueue_gradient(batch)?;
        let update = Update { rate: rate as f32, weight_decay: *weight_decay as f32, clip: *clip as f32, step: number };
        device.adamw(&self.trainable.parameters, update, &whole.norm)?;
        let (losses, gradient_norm) = (device.read(&whole.loss.losses)?, device.read(&whole.norm)?[0]);
        let fix = "lower --lr or raise the temperature; if it is the first step, check the model's weights";
        let is_finite = gradient_norm.is_finite() && losses.iter().all(|loss| loss.is_finite());
        ensure!(is_finite, problem(format!("the loss or its gradient is not finite at step {number}"), fix));
        Ok(Outcome { losses, gradient_norm })
    }

    fn enqueue_gradient(&self, batch: &Batch) -> Result<Whole> {
        let (network, trainable, texts) = (&self.network, &self.trainable, &batch.texts);
        let (device, mut arena) = (&network.device, self.arena.clone());
        let (queries, documents) = (batch.targets.len(), batch.log_counts.len());
        let whole = Whole::lay_out(&mut arena, &network.config, queries, documents, &self.stage);
        device.write(&whole.loss.targets, &batch.targets)?;
        device.write(&whole.loss.log_counts, &batch.log_counts)?;
        device.write(&whole.loss.excluded, &batch.excluded)?;

        let forward = |run: &Range<usize>, keep| {
            network.forward(Some(trainable), &arena, &texts[run.clone()], whole.vectors.slice(run.clone()), keep)
        };
        let split = |own: Range<usize>, keep, max_tokens| {
            let runs = network.workspace(Some(trainable), keep).split(&texts[own.clone()], arena.free(), max_tokens);
            runs.into_iter().map(move |run| own.start + run.start..own.start + run.end)
        };
        let share = self.team.share(texts, Vec::len);
        let mut runs = split(share.clone(), true, usize::MAX);
        let kept = runs.next();
        // The other ranks' rows are zeros here, so the sum over the ranks gathers them exactly.
        device.zero(&whole.vectors)?;
        for run in split(kept.as_ref().map_or(share.end, |kept| kept.end)..share.end, false, device.pass_tokens()) {
            forward(&run, false)?;
        }
        let mut pass = kept.as_ref().map(|kept| forward(kept, true)).transpose()?;
        self.team.sum(&whole.vectors)?;
        device.contrastive_loss(&whole.loss)?;
        for run in kept.into_iter().chain(runs) {
            let pass = pass.take().map_or_else(|| forward(&run, true), Ok)?;
            network.backward(trainable, pass, &whole.d_vectors.slice(run))?;
        }
        self.team.sum(&trainable.parameters.gradients)?;
        Ok(whole)
    }

    /// A unit row for each text, with the adapter as it is now. It takes no more memory than a step, and changes nothing.
    pub fn vectors(&self, texts: &[Tokens]) -> Result<Vec<f32>> {
        let mut own = Vec::new();
        for texts in texts[self.team.share(texts, Vec::len)].chunks(self.stage.batch * (2 + self.stage.negatives)) {
            own.extend(self.network.embed(Some(&self.trainable), self.arena.clone(), texts, drop)?);
        }
        self.team.gather(own)
    }

    /// The adapter's values and AdamW's two moments.
    pub fn state(&self) -> Result<[Adapter; 3]> {
        let parameters = &self.trainable.parameters;
        let read = |matrix| self.trainable.read(&*self.network.device, matrix);
        Ok([read(&parameters.values)?, read(&parameters.means)?, read(&parameters.squares)?])
    }

    pub fn restore_moments(&self, means: &Adapter, squares: &Adapter) -> Result<()> {
        let (device, parameters) = (&*self.network.device, &self.trainable.parameters);
        self.trainable.write(device, &parameters.means, means)?;
        self.trainable.write(device, &parameters.squares, squares).map(drop)
    }
}

/// The rate of step `number` of `steps`: transformers' linear warm-up from zero, then linear decay towards zero.
pub fn rate(stage: &Stage, number: usize, steps: usize) -> f64 {
    // The margin keeps 0.1 of 30 at 3, and some step must learn.
    let (warmup, done) = (((stage.warmup * steps as f64 - 1e-9).ceil() as usize).min(steps - 1), number - 1);
    stage.lr * if done < warmup { done as f64 / warmup as f64 } else { (steps - done) as f64 / (steps - warmup) as f64 }
}
