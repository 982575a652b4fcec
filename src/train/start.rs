//! A stage made ready for its next step: afresh, or from its checkpoint.

use std::borrow::Cow;

use anyhow::Result;

use super::batch::Batch;
use super::sampler::{self, Sampler};
use super::step::Trainer;
use super::{mining, precision};
use crate::backend::Machine;
use crate::data::{self, Loaded};
use crate::model::{Adapter, Tokenizer};
use crate::run::{Checkpoint, Position, Shared, Steering};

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
        folder: &mut Shared,
        number: usize,
        tokenizer: &Tokenizer,
        sources: &'a [Loaded],
    ) -> Result<Self> {
        let model = folder.run.model_after(number - 1)?;
        let checkpoint = folder.run.checkpoint(number, &model.config)?;
        let saved = checkpoint.as_ref().map(|checkpoint| checkpoint.position);
        machine.team.agree("their checkpoint", || Ok(data::hash(&format!("{number} from {saved:?}"))))?;
        let step = saved.map_or(0, |position| position.step);
        folder.write(|writer| writer.begin_stage(number, step))?;
        let (stage, seed) = (&folder.run.manifest.stages[number - 1].settings, folder.run.manifest.seed);
        let memory = machine.device.budget(machine.memory.or(saved.map(|position| position.memory)));
        let machine = &Machine { memory: Some(memory), ..machine.clone() };
        let (trainer, steering) = match checkpoint {
            Some(Checkpoint { state: [values, means, squares], steering, .. }) => {
                let trainer = Trainer::new(machine, &model, stage, &values)?;
                trainer.restore_moments(&means, &squares)?;
                eprintln!("carrying on from step {step}");
                (trainer, steering)
            }
            None => {
                // Mining gives its memory back before the trainer takes any.
                let found = stage.mining().map(|how| mining::search(machine, &model, &how, sources)).transpose()?;
                let steering = Steering { negatives: found.unwrap_or_default(), ..Steering::default() };
                let rng = &mut sampler::stream(seed, number, 0);
                let fresh = Adapter::fresh(&model.config, &stage.targets, stage.rank, stage.alpha(), rng);
                let load = |stage: &_| Trainer::new(machine, &model, stage, &fresh);
                let first = || Batch::drawn(tokenizer, sources, &Sampler::new(stage, sources, seed, number).draw());
                (precision::checked(stage, load, first)?, steering)
            }
        };
        let mined = stage.mining().map(|how| mining::apply(&steering.negatives, &how, sources));
        let position = Position { stage: number, step, memory };
        Ok(Self { trainer, position, steering, sources: mined.map_or(sources.into(), Cow::Owned) })
    }
}
