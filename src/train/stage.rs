//! One stage from its first step, or its checkpoint, to its finished adapter.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use super::batch::Batch;
use super::count::tokens_per_row;
use super::interrupt::Interrupt;
use super::meter::Meter;
use super::precision;
use super::sampler::{self, Sampler};
use super::step::{self, Trainer};
use super::validation::Validation;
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
    let rows: usize = sources.iter().map(|source| source.rows.len()).sum();
    let tokens = || Ok(tokens_per_row(tokenizer, stage, sources, seed, number)? * stage.epochs_for(rows) * rows as f64);
    let mut validation = Validation::new(stage, sources, tokenizer, tokens)?;
    let (trainer, done) = match checkpoint {
        Some(Checkpoint { position, state: [values, means, squares], steering }) => {
            let trainer = Trainer::new(device, &model, stage, &values, budget)?;
            trainer.restore_moments(&means, &squares)?;
            validation.steering = steering;
            eprintln!("carrying on from step {}", position.step);
            (trainer, position.step)
        }
        None => {
            let rng = &mut sampler::stream(seed, number, 0);
            let fresh = Adapter::fresh(&model.config, &stage.targets, stage.rank, stage.alpha(), rng);
            let load = |stage: &_| Trainer::new(device, &model, stage, &fresh, budget);
            let first = || Batch::drawn(tokenizer, sources, &Sampler::new(stage, sources, seed, number).draw());
            (precision::checked(stage, load, first)?, 0)
        }
    };

    let mut sampler = Sampler::new(stage, sources, seed, number);
    let (interrupt, mut meter, mut last_save) =
        (Interrupt::catch()?, Meter::new(&stage.name, done, steps), Instant::now());
    // A validation can change the batches after it, so none is prepared across one.
    for (index, span) in validation.spans().enumerate() {
        let (last, weights) = (*span.end(), sampler.weights());
        // The steps that a checkpoint holds are drawn again, which leaves the sampler as it was then.
        let drawn = span.map(|step| (step, sampler.draw())).filter(|&(step, _)| step > done);
        ahead(
            drawn.map(|(step, rows)| (step, Batch::drawn(tokenizer, sources, &rows), rows)),
            |(step, batch, rows)| {
                let (batch, rate, place) = (batch?, step::rate(stage, step, steps), || format!("stage {}", stage.name));
                let outcome = trainer.step(&batch, step, rate).with_context(place)?;
                let labels: Vec<&str> = rows.iter().map(|&(source, _)| sources[source].label.as_str()).collect();
                let mut line = meter.record(step, rate, batch.tokens(), &labels, &outcome);
                line.weights.clone_from(&weights);
                if step == last {
                    line.validation = meter.validated(validation.run(&trainer).with_context(place)?);
                }
                writer.log(&serde_json::to_value(line)?)?;

                let is_interrupted = interrupt.happened();
                if is_interrupted || last_save.elapsed() >= CHECKPOINT_INTERVAL {
                    let (position, steering) =
                        (Position { stage: number, step, memory: budget }, validation.steering.clone());
                    writer
                        .save_checkpoint(&model.config, &Checkpoint { position, state: trainer.state()?, steering })?;
                    last_save = Instant::now();
                }
                if is_interrupted {
                    bail!(
                        "stopped after step {step} of stage {}, which is saved; the same command carries on",
                        stage.name
                    );
                }
                Ok(())
            },
        )?;
        validation.losses(index).into_iter().for_each(|losses| sampler.follow(losses));
    }
    let mut summary = meter.finish();

    let [mut adapter, ..] = trainer.state()?;
    if let Some(step) = validation.best_step() {
        summary += &format!("kept the adapter of step {step}, whose mean validation loss was the lowest\n");
        adapter = validation.steering.best;
    }
    let queries = sampler.seen().map(|(source, row)| data::hash(&sources[source].rows[row].query)).collect();
    writer.finish_stage(number, &model.config, &adapter, queries)?;
    if interrupt.happened() {
        bail!("stopped after stage {}, which is finished; the same command carries on", stage.name);
    }
    eprint!("{summary}");
    Ok(())
}
