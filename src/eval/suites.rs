//! The built-in suites, and where the hub keeps their sets.

use anyhow::{Context, Result, bail};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use super::scores::{SetName, SuiteScores};
use super::search::{Retriever, score};
use crate::data::{self, INDIC_SQUAD, LANGUAGES, Source, Task};
use crate::error::problem;
use crate::hub;
use crate::run::Run;
use crate::text::list;

/// In the order of the paper's table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Suite {
    /// NanoBEIR's 13 tasks, translated into ten Indic languages
    BharatNanobeir,
    /// Passage retrieval on IndicSQuAD's test questions, in ten languages
    IndicPassages,
    /// 13 small English tasks
    Nanobeir,
}

const NANO_TASKS: [&str; 13] = [
    "ArguAna",
    "ClimateFEVER",
    "DBPedia",
    "FEVER",
    "FiQA2018",
    "HotpotQA",
    "MSMARCO",
    "NFCorpus",
    "NQ",
    "QuoraRetrieval",
    "SCIDOCS",
    "SciFact",
    "Touche2020",
];

impl Suite {
    /// As on the command line.
    pub fn name(self) -> String {
        self.to_possible_value().expect("no suite is hidden").get_name().to_owned()
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::from_str(name, false).ok()
    }

    pub fn title(self) -> &'static str {
        match self {
            Self::BharatNanobeir => "Bharat-NanoBEIR",
            Self::IndicPassages => "Indic passages",
            Self::Nanobeir => "NanoBEIR",
        }
    }

    /// Each set and its place on the hub. Any `languages` restrict the Indic suites; NanoBEIR is always whole.
    pub fn sources(self, languages: &[String]) -> Result<Vec<(SetName, Source)>> {
        let codes = LANGUAGES.map(|language| language.code);
        if let Some(unknown) = languages.iter().find(|code| !codes.contains(&code.as_str())) {
            bail!(problem(format!("the Indic suites have no language {unknown:?}"), format!("use {}", list(codes))));
        }
        let chosen = LANGUAGES.iter().filter(|one| languages.is_empty() || languages.iter().any(|c| c == one.code));
        let set = |task: &str, code: &str, path: String| {
            let language = Some(code.to_owned());
            (SetName { task: task.into(), language: language.clone() }, Source { path, language, ..Source::default() })
        };
        let bharat = |code| NANO_TASKS.map(|task| set(task, code, format!("carlfeynman/Bharat_Nano{task}_{code}")));
        let squad = |code, folder| set("IndicSQuAD", code, format!("{INDIC_SQUAD}/{folder}/test.json"));
        Ok(match self {
            Self::BharatNanobeir => chosen.flat_map(|language| bharat(language.code)).collect(),
            Self::IndicPassages => chosen.map(|language| squad(language.code, language.folder)).collect(),
            Self::Nanobeir => NANO_TASKS.map(|task| set(task, "en", format!("zeta-alpha-ai/Nano{task}"))).into(),
        })
    }

    /// Downloads and checks every set. One that the hub lacks is noted; any other failure is an error.
    pub fn open(self, languages: &[String]) -> Result<Sets> {
        let mut sets = Sets { name: self.name(), tasks: Vec::new(), missing: Vec::new() };
        for (set, source) in self.sources(languages)? {
            match data::task(&source) {
                Ok(task) => sets.tasks.push(Task { name: set.task, ..task }),
                Err(error) if hub::is_missing(&error) => {
                    eprintln!("warning: the hub lacks {}, so the means of {} are partial", source.path, sets.name);
                    sets.missing.push(set);
                }
                Err(error) => return Err(error).context(self.name()),
            }
        }
        Ok(sets)
    }
}

/// Sets that are ready to be scored, any number of times, with no further download.
pub struct Sets {
    /// The suite's name, or what else to call the group.
    pub name: String,
    pub tasks: Vec<Task>,
    pub missing: Vec<SetName>,
}

impl Sets {
    /// Opens the user's own sets, each of which must exist. Namesakes go by their whole paths.
    pub fn open(name: &str, sources: &[Source]) -> Result<Self> {
        let open = |source: &Source| {
            let mut task = data::task(source)?;
            if sources.iter().filter(|s| s.name() == source.name() && s.language == source.language).count() > 1 {
                task.name.clone_from(&source.path);
            }
            Ok(task)
        };
        Ok(Self { name: name.into(), tasks: sources.iter().map(open).collect::<Result<_>>()?, missing: Vec::new() })
    }

    /// A sentence for each set that has questions which `run` trained on, so that its scores flatter the run.
    pub fn overlaps(&self, run: &Run) -> Result<Vec<String>> {
        let trained = run.trained_queries()?;
        let sentence = |task: &Task| {
            let seen = task.queries.iter().filter(|query| trained.contains(&data::hash(&query.text))).count();
            let (set, all) = (SetName::of(task), task.queries.len());
            (seen > 0).then(|| format!("{seen} of the {all} questions of {set} were among the run's training rows"))
        };
        Ok(self.tasks.iter().filter_map(sentence).collect())
    }

    pub fn score(&self, retriever: &mut dyn Retriever) -> Result<SuiteScores> {
        let sets = self.tasks.iter().map(|task| score(retriever, task)).collect::<Result<_>>()?;
        Ok(SuiteScores { name: self.name.clone(), sets, missing: self.missing.clone() })
    }
}
