//! One stage from its first step, or its checkpoint, to its finished adapter.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use super::batch::Batch;
use super::interrupt::Interrupt;
use super::meter::Meter;
use super::sampler::Sampler;
use super::start::Start;
use super::step;
use super::validation::Validation;
use crate::backend::Machine;
use crate::data::{self, Loaded};
use crate::model::{Tokenizer, ahead};
use crate::run::{Checkpoint, Position, Writer};

const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(240);

/// Trains stage `number` of the run, counted from 1, on top of the stages before it.
pub fn train(
    machine: &Machine,
    writer: &mut Writer,
    number: usize,
    tokenizer: &Tokenizer,
    sources: &[Loaded],
) -> Result<()> {
    let (record, seed) = (writer.run.manifest.stages[number - 1].clone(), writer.run.manifest.seed);
    let (stage, steps) = (&record.settings, record.steps());
    let Start { trainer, position, mut steering, sources } = Start::new(machine, writer, number, tokenizer, sources)?;
    let (config, done, place) = (&trainer.network.config, position.step, || format!("stage {}", stage.name));
    let validation = Validation::new(stage, &sources, tokenizer, seed, number)?;
    let mut sampler = Sampler::new(stage, &sources, seed, number);
    let (interrupt, mut meter, mut last_save) =
        (Interrupt::catch()?, Meter::new(&stage.name, done, steps), Instant::now());

    // A validation can change the batches after it, so none is prepared across one.
    for (index, span) in validation.spans().enumerate() {
        let (last, weights) = (*span.end(), sampler.weights());
        // The steps that a checkpoint holds are drawn again, which leaves the sampler as it was then.
        let drawn = span.map(|step| (step, sampler.draw())).filter(|&(step, _)| step > done);
        let prepared = drawn.map(|(step, rows)| (step, Batch::drawn(tokenizer, &sources, &rows), rows));
        ahead(prepared, |(step, batch, rows)| {
            let (batch, rate) = (batch?, step::rate(stage, step, steps));
            let outcome = trainer.step(&batch, step, rate).with_context(place)?;
            let labels: Vec<&str> = rows.iter().map(|&(source, _)| sources[source].label.as_str()).collect();
            let mut line = meter.record(step, rate, batch.tokens(), &labels, &outcome);
            line.weights.clone_from(&weights);
            if step == last {
                line.validation = meter.validated(validation.run(&trainer, &mut steering).with_context(place)?);
            }
            writer.log(&serde_json::to_value(line)?)?;

            let is_interrupted = interrupt.happened();
            if is_interrupted || last_save.elapsed() >= CHECKPOINT_INTERVAL {
                let (position, steering) = (Position { step, ..position }, steering.clone());
                writer.save_checkpoint(config, &Checkpoint { position, state: trainer.state()?, steering })?;
                last_save = Instant::now();
            }
            if is_interrupted {
                bail!("stopped after step {step} of stage {}, which is saved; the same command carries on", stage.name);
            }
            Ok(())
        })?;
        validation.losses(&steering, index).into_iter().for_each(|losses| sampler.follow(losses));
    }
    let mut summary = meter.finish();

    let [mut adapter, ..] = trainer.state()?;
    if let Some(step) = validation.best_step(&steering) {
        summary += &format!("kept the adapter of step {step}, whose mean validation loss was the lowest\n");
        adapter = steering.best;
    }
    let queries = sampler.seen().map(|(source, row)| data::hash(&sources[source].rows[row].query)).collect();
    writer.finish_stage(number, config, &adapter, queries)?;
    if interrupt.happened() {
        bail!("stopped after stage {}, which is finished; the same command carries on", stage.name);
    }
    eprint!("{summary}");
    Ok(())
}
