//! What the check-up finds in a job's rows, from a sample small enough not to delay its first step.

use anyhow::Result;

use super::Job;
use crate::eval::{Checkup, Finding, Tested};

/// The passages to tokenize: in all, and at least for each source.
const SAMPLE: usize = 256;
const FEWEST: usize = 16;

impl Job {
    /// The worst finding on each topic for each language, which its text begins with.
    /// The rows are compared with the recipe's own sets, besides those already `tested`.
    pub fn findings(&self, mut tested: Tested) -> Result<Vec<Finding>> {
        tested.add(&self.sets)?;
        let mut worst = Vec::<(&str, Finding)>::new();
        let sources = Vec::from_iter(self.data[self.stages.clone()].iter().flatten());
        for source in &sources {
            let checkup = Checkup::of(source, &tested, Some((&self.tokenizer, FEWEST.max(SAMPLE / sources.len()))))?;
            for finding in checkup.findings() {
                match worst.iter_mut().find(|(label, known)| *label == source.label && known.topic == finding.topic) {
                    Some((_, known)) if known.size < finding.size => *known = finding,
                    Some(_) => {}
                    None => worst.push((&source.label, finding)),
                }
            }
        }
        Ok(worst.into_iter().map(|(label, it)| Finding { text: format!("{label}: {}", it.text), ..it }).collect())
    }
}
