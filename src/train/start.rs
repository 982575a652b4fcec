//! A stage made ready for its next step: afresh, or from its checkpoint.

use std::borrow::Cow;

use anyhow::Result;

use super::batch::Batch;
use super::sampler::{self, Sampler};
use super::step::Trainer;
use super::{mining, precision};
use crate::backend::Machine;
use crate::data::Loaded;
use crate::model::{Adapter, Tokenizer};
use crate::run::{Checkpoint, Position, Steering, Writer};

pub struct Start<'a> {
    pub trainer: Trainer,
    pub position: Position,
    pub steering: Steering,
    /// With their mined negatives, if the stage mines.
    pub sources: Cow<'a, [Loaded]>,
}

impl<'a> Start<'a> {
    pub fn new(
        machine: &Machine,
        writer: &mut Writer,
        number: usize,
        tokenizer: &Tokenizer,
        sources: &'a [Loaded],
    ) -> Result<Self> {
        let (model, device) = (writer.run.model_after(number - 1)?, &machine.device);
        let checkpoint = writer.begin_stage(number, &model.config)?;
        let (stage, seed) = (&writer.run.manifest.stages[number - 1].settings, writer.run.manifest.seed);
        let memory = device.budget(machine.memory.or(checkpoint.as_ref().map(|checkpoint| checkpoint.position.memory)));
        let (trainer, step, steering) = match checkpoint {
            Some(Checkpoint { position, state: [values, means, squares], steering }) => {
                let trainer = Trainer::new(device, &model, stage, &values, memory)?;
                trainer.restore_moments(&means, &squares)?;
                eprintln!("carrying on from step {}", position.step);
                (trainer, position.step, steering)
            }
            None => {
                // Mining gives its memory back before the trainer takes any.
                let found = stage.mining().map(|how| mining::search(machine, &model, &how, sources)).transpose()?;
                let steering = Steering { negatives: found.unwrap_or_default(), ..Steering::default() };
                let rng = &mut sampler::stream(seed, number, 0);
                let fresh = Adapter::fresh(&model.config, &stage.targets, stage.rank, stage.alpha(), rng);
                let load = |stage: &_| Trainer::new(device, &model, stage, &fresh, memory);
                let first = || Batch::drawn(tokenizer, sources, &Sampler::new(stage, sources, seed, number).draw());
                (precision::checked(stage, load, first)?, 0, steering)
            }
        };
        let mined = stage.mining().map(|how| mining::apply(&steering.negatives, &how, sources));
        let position = Position { stage: number, step, memory };
        Ok(Self { trainer, position, steering, sources: mined.map_or(sources.into(), Cow::Owned) })
    }
}
