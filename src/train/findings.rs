//! What the check-up finds in a job's rows, from a sample small enough not to delay its first step.

use std::collections::HashSet;

use anyhow::Result;

use super::Job;
use crate::eval::{Checkup, Tested};

/// The passages to tokenize: in all, and at least for each source.
const SAMPLE: usize = 256;
const FEWEST: usize = 16;

impl Job {
    /// A sentence for each finding. The rows are compared with the recipe's own sets, and with `others`.
    pub fn findings(&self, others: &[Tested]) -> Result<Vec<String>> {
        let own = self.sets.tasks.iter().map(Tested::of).collect::<Result<Vec<_>>>()?;
        let (sets, mut findings) = (Vec::from_iter(own.iter().chain(others)), Vec::new());
        let sources = Vec::from_iter(self.data[self.stages.clone()].iter().flatten());
        for source in &sources {
            let checkup = Checkup::of(source, &sets, Some((&self.tokenizer, FEWEST.max(SAMPLE / sources.len()))))?;
            findings.extend(checkup.findings().into_iter().map(|finding| (&source.label, finding)));
        }
        // Stages and sources of one language would say the same again, in other figures.
        let mut said = HashSet::new();
        findings.retain(|(label, finding)| said.insert((*label, finding.replace(|c: char| c.is_ascii_digit(), ""))));
        Ok(findings.iter().map(|(label, finding)| format!("{label}: {finding}")).collect())
    }
}
