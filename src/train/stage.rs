//! One stage from its first step, or its checkpoint, to its finished adapter.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use super::batch::Batch;
use super::interrupt::Interrupt;
use super::meter::{Line, Meter};
use super::sampler::{Row, Sampler};
use super::start::Start;
use super::step::{self, Trainer};
use super::validation::{Scores, Validation};
use crate::backend::Machine;
use crate::data::{self, Loaded};
use crate::model::{Tokenizer, ahead};
use crate::recipe::Stage;
use crate::run::{Checkpoint, Position, Shared, Steering};

const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(240);

/// Trains stage `number` of the run, counted from 1, on top of the stages before it.
pub fn train(
    machine: &Machine,
    folder: &mut Shared,
    number: usize,
    tokenizer: &Tokenizer,
    sources: &[Loaded],
) -> Result<()> {
    let (record, seed) = (folder.run.manifest.stages[number - 1].clone(), folder.run.manifest.seed);
    let (stage, steps) = (&record.settings, record.steps());
    let Start { trainer, position, steering, sources } = Start::new(machine, folder, number, tokenizer, sources)?;
    let (sources, done) = (&*sources, position.step);
    let validation = Validation::new(stage, sources, tokenizer, seed, number)?;
    let mut sampler = Sampler::new(stage, sources, seed, number);
    let (interrupt, meter, last_save) = (Interrupt::catch()?, Meter::new(&stage.name, done, steps), Instant::now());
    let mut underway =
        Underway { stage, steps, sources, folder, trainer, position, steering, meter, interrupt, last_save };

    // A validation can change the batches after it, so none is prepared across one.
    for (index, span) in validation.spans().enumerate() {
        let (last, weights) = (*span.end(), sampler.weights());
        // The steps that a checkpoint holds are drawn again, which leaves the sampler as it was then.
        let drawn = span.map(|step| (step, sampler.draw())).filter(|&(step, _)| step > done);
        let prepared = drawn.map(|(step, rows)| (step, Batch::drawn(tokenizer, sources, &rows), rows));
        ahead(prepared, |(step, batch, rows)| {
            let mut line = underway.learn(step, &batch?, &rows)?;
            line.weights.clone_from(&weights);
            if step == last {
                line.validation = underway.validate(&validation)?;
            }
            underway.record(&line)
        })?;
        if let Some(losses) = validation.losses(&underway.steering, index) {
            sampler.follow(losses);
        }
    }
    underway.finish(&validation, sampler.seen())
}

/// What lasts from step to step.
struct Underway<'a> {
    stage: &'a Stage,
    steps: usize,
    sources: &'a [Loaded],
    folder: &'a mut Shared,
    trainer: Trainer,
    /// After the latest step.
    position: Position,
    steering: Steering,
    meter: Meter<'a>,
    interrupt: Interrupt,
    last_save: Instant,
}

impl<'a> Underway<'a> {
    fn place(&self) -> String {
        format!("stage {}", self.stage.name)
    }

    fn learn(&mut self, step: usize, batch: &Batch, rows: &[Row]) -> Result<Line<'a>> {
        let rate = step::rate(self.stage, step, self.steps);
        let outcome = self.trainer.step(batch, step, rate).with_context(|| self.place())?;
        self.position.step = step;
        let labels: Vec<&str> = rows.iter().map(|&(source, _)| self.sources[source].label.as_str()).collect();
        Ok(self.meter.record(step, rate, batch.tokens(), &labels, &outcome))
    }

    fn validate(&mut self, validation: &Validation<'a>) -> Result<Scores<'a>> {
        let scores = validation.run(&self.trainer, &mut self.steering).with_context(|| self.place())?;
        Ok(self.meter.validated(scores))
    }

    /// Logs the latest step, and saves a checkpoint if one is due. After an interrupt, that ends the job.
    fn record(&mut self, line: &Line) -> Result<()> {
        // A signal may reach only some of the ranks.
        let (is_interrupted, position) = (self.trainer.team.any(self.interrupt.happened())?, self.position);
        self.folder.write(|writer| {
            writer.log(&serde_json::to_value(line)?)?;
            if is_interrupted || self.last_save.elapsed() >= CHECKPOINT_INTERVAL {
                let checkpoint = Checkpoint { position, state: self.trainer.state()?, steering: self.steering.clone() };
                writer.save_checkpoint(&self.trainer.network.config, &checkpoint)?;
                self.last_save = Instant::now();
            }
            Ok(())
        })?;
        if is_interrupted {
            self.folder.settle()?;
            bail!(
                "stopped after step {} of {}, which is saved; the same command carries on",
                position.step,
                self.place()
            );
        }
        Ok(())
    }

    /// Saves the last adapter or the best, with the queries of the rows that were `seen`.
    fn finish(self, validation: &Validation, seen: impl Iterator<Item = Row>) -> Result<()> {
        let (place, mut summary) = (self.place(), self.meter.finish());
        let [mut adapter, ..] = self.trainer.state()?;
        if let Some(step) = validation.best_step(&self.steering) {
            summary += &format!("kept the adapter of step {step}, whose mean validation loss was the lowest\n");
            adapter = self.steering.best;
        }
        let queries = seen.map(|(source, row)| data::hash(&self.sources[source].rows[row].query)).collect();
        let (number, config) = (self.position.stage, &self.trainer.network.config);
        self.folder.write(|writer| writer.finish_stage(number, config, &adapter, queries))?;
        self.folder.settle()?;
        if self.trainer.team.any(self.interrupt.happened())? {
            bail!("stopped after {place}, which is finished; the same command carries on");
        }
        eprint!("{summary}");
        Ok(())
    }
}
