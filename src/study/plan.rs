//! What running an experiment would take.

use anyhow::{Context, Result};

use super::experiment::Experiment;
use crate::eval::Suite;
use crate::hub;
use crate::text::list;
use crate::train::Plan;

impl Experiment {
    /// The whole experiment, whatever part of it is done already.
    pub fn plan(&self) -> Result<Plan> {
        let (mut plan, mut sets, trials) = (Plan::default(), Vec::new(), self.trials());
        for source in self.data.iter().flat_map(|(_, sources)| sources) {
            sets.push((None, plan.set(&source.path, source, None)?));
        }
        for trial in &trials {
            if let Some(recipe) = &trial.recipe {
                plan.train(&trial.name, recipe, None).with_context(|| trial.place())?;
            }
        }
        for &suite in &self.suites {
            // As published: the rows of a test file, each a question and a paragraph; NanoBEIR's largest task.
            let most_texts = if suite == Suite::IndicPassages { 2 * 11_803 } else { 6_045 + 50 };
            let mut missing = Vec::new();
            for (name, source) in suite.sources(&self.languages())? {
                match plan.set(suite.title(), &source, Some(most_texts)) {
                    Err(error) if hub::is_missing(&error) => missing.push(name),
                    texts => sets.push((name.language, texts?)),
                }
            }
            if !missing.is_empty() {
                plan.notes.push(format!("The hub lacks these sets of {}: {}.", suite.title(), list(missing)));
            }
        }
        for trial in &trials {
            let Some(model) = self.model(&trial.entry.subject).with_context(|| trial.place())? else { continue };
            let stages = trial.recipe.iter().flat_map(|recipe| &recipe.stages);
            let rank = model.adapter.rank + stages.map(|stage| stage.rank).sum::<usize>();
            let wanted = sets.iter().filter(|(language, _)| trial.entry.wants(language)).map(|(_, texts)| texts);
            plan.score(&trial.name, &model, rank, &wanted.collect::<Vec<_>>())?;
        }
        Ok(plan)
    }
}
