//! One stage from its first step, or its checkpoint, to its finished adapter.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use super::batch::Batch;
use super::interrupt::Interrupt;
use super::meter::Meter;
use super::sampler;
use super::step::{self, Trainer};
use crate::backend::Machine;
use crate::data::{self, Loaded};
use crate::model::{Adapter, Tokenizer, ahead};
use crate::run::{Checkpoint, Position, Writer};

const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(240);

/// Trains stage `number` of the run, counted from 1, on top of the stages before it.
pub fn train(
    Machine { device, memory }: &Machine,
    writer: &mut Writer,
    number: usize,
    tokenizer: &Tokenizer,
    sources: &[Loaded],
) -> Result<()> {
    let (record, seed) = (writer.run.manifest.stages[number - 1].clone(), writer.run.manifest.seed);
    let (stage, steps, model) = (&record.settings, record.steps(), writer.run.model_after(number - 1)?);
    let checkpoint = writer.begin_stage(number, &model.config)?;
    let budget = device.budget(memory.or(checkpoint.as_ref().map(|checkpoint| checkpoint.position.memory)));
    let (trainer, done) = match checkpoint {
        Some(Checkpoint { position, state: [values, means, squares] }) => {
            let trainer = Trainer::new(device, &model, stage, &values, budget)?;
            trainer.restore_moments(&means, &squares)?;
            eprintln!("carrying on from step {}", position.step);
            (trainer, position.step)
        }
        None => {
            let rng = &mut sampler::stream(seed, number, 0);
            let fresh = Adapter::fresh(&model.config, &stage.targets, stage.rank, stage.alpha(), rng);
            (Trainer::new(device, &model, stage, &fresh, budget)?, 0)
        }
    };

    let sizes: Vec<usize> = sources.iter().map(|source| source.rows.len()).collect();
    let batches = |first| sampler::batches(sizes.clone(), stage.batch, seed, number, first).take(steps - first);
    let prepared = batches(done).zip(done + 1..).map(|(rows, step)| {
        let triplets: Vec<_> = rows.iter().map(|&(source, row)| &sources[source].rows[row]).collect();
        (step, Batch::new(tokenizer, &triplets), rows)
    });
    let (interrupt, mut meter, mut last_save) =
        (Interrupt::catch()?, Meter::new(&stage.name, done, steps), Instant::now());
    ahead(prepared, |(step, batch, rows)| {
        let (batch, rate) = (batch?, step::rate(stage, step, steps));
        let outcome = trainer.step(&batch, step, rate).with_context(|| format!("stage {}", stage.name))?;
        let labels: Vec<&str> = rows.iter().map(|&(source, _)| sources[source].label.as_str()).collect();
        writer.log(&meter.record(step, rate, batch.tokens(), &labels, &outcome))?;

        let is_interrupted = interrupt.happened();
        if is_interrupted || last_save.elapsed() >= CHECKPOINT_INTERVAL {
            let position = Position { stage: number, step, memory: budget };
            writer.save_checkpoint(&model.config, &Checkpoint { position, state: trainer.state()? })?;
            last_save = Instant::now();
        }
        if is_interrupted {
            bail!("stopped after step {step} of stage {}, which is saved; the same command carries on", stage.name);
        }
        Ok(())
    })?;
    let summary = meter.finish();

    // One epoch holds every row that the stage has seen.
    let seen = batches(0).flatten().take(sizes.iter().sum());
    let queries = seen.map(|(source, row)| data::hash(&sources[source].rows[row].query)).collect();
    let [adapter, ..] = trainer.state()?;
    writer.finish_stage(number, &model.config, &adapter, queries)?;
    if interrupt.happened() {
        bail!("stopped after stage {}, which is finished; the same command carries on", stage.name);
    }
    summary.iter().for_each(|summary| eprintln!("{summary}"));
    Ok(())
}
