//! An export's model card: its base, licence, recipe and scores. It names files, but not the folders they were in.

use std::fs;

use anyhow::Result;
use serde_json::json;

use super::{Form, Run, SCORES, StageRecord};
use crate::model::{Precision, Pretrained};
use crate::recipe::Sampling;

pub fn write(run: &Run, model: &Pretrained, form: Form) -> Result<String> {
    let (manifest, base) = (&run.manifest, &model.base);
    let licence = licence(model)?;
    // JSON's strings are YAML's too.
    let mut front = vec![
        "library_name: sentence-transformers".to_owned(),
        "pipeline_tag: sentence-similarity".into(),
        format!("tags: {}", json!(["sentence-transformers", "feature-extraction", "kern-train"])),
    ];
    front.extend(base.revision.as_ref().map(|_| format!("base_model: {}", json!(base.name))));
    front.extend(licence.as_ref().map(|licence| format!("license: {}", json!(licence))));

    let name = match &base.revision {
        Some(revision) => format!("{} at {revision}", base.name),
        None => base.name.rsplit(['/', '\\']).next().unwrap_or_default().to_owned(),
    };
    let mut facts = vec![
        format!("base model: {name}"),
        format!(
            "its licence, which also covers this model: {}",
            licence.as_deref().unwrap_or("not stated in its card")
        ),
        format!("vectors: {} values of unit length", model.reading.dim.unwrap_or(model.config.hidden)),
        format!("reading: {}", json!(model.reading)),
    ];
    facts.extend(
        manifest.inherited.as_ref().map(|_| "training began from an earlier adapter, which is included".into()),
    );
    let stages = run.history().map(describe);
    let named = (!manifest.recipe.is_empty()).then(|| format!("recipe {}, ", json!(manifest.recipe)));
    let recipe = [format!("{}seed {}", named.unwrap_or_default(), manifest.seed)].into_iter().chain(stages);
    let scores = fs::read_to_string(run.folder.join(SCORES)).unwrap_or_else(|_| "None were taken in training.".into());
    let kind = if form == Form::Adapter { "A PEFT adapter that holds every stage" } else { "Merged weights" };

    Ok(format!(
        "---\n{}\n---\n\n# A dense retriever trained with kern-train\n\n{kind}. Compare vectors by cosine.\n\n{}\n\
         ## Use\n\n```python\nfrom sentence_transformers import SentenceTransformer\n\n\
         model = SentenceTransformer(\"path/to/this/folder\")\n\
         queries = model.encode([\"a question\"], prompt_name=\"query\")\n\
         documents = model.encode([\"a passage\"], prompt_name=\"document\")\n\
         print(model.similarity(queries, documents))\n```\n\n## Recipe\n\n{}\n## Scores\n\n{}",
        front.join("\n"),
        verbatim(&facts.join("\n")),
        verbatim(&recipe.collect::<Vec<_>>().join("\n")),
        verbatim(&scores),
    ))
}

fn describe(record: &StageRecord) -> String {
    let stage = &record.settings;
    let sources = stage.data.iter().zip(&record.drawn);
    let data: String = sources
        .map(|(source, drawn)| format!("\n  {} rows of {} ({})", drawn.rows, source.name(), drawn.label))
        .collect();
    let (name, steps, targets) = (&stage.name, record.steps(), json!(stage.targets));
    let options = [
        (stage.precision != Precision::Bf16).then(|| format!("{} products", stage.precision)),
        (!stage.matryoshka.is_empty()).then(|| format!("Matryoshka widths {:?}", stage.matryoshka)),
        (stage.sampling != Sampling::Proportional).then(|| format!("sampling {}", json!(stage.sampling))),
        stage.mine.map(|mine| format!("negatives mined at ranks {}", mine.ranks)),
        stage.keep_best.then(|| "the checkpoint with the lowest validation loss".into()),
    ];
    let options: String = options.into_iter().flatten().map(|option| format!("; {option}")).collect();
    format!(
        "stage {name}: {steps} steps of {} at rate {}, temperature {}; LoRA of rank {} and alpha {} on {targets}{options}{data}",
        stage.batch,
        stage.lr,
        stage.temperature,
        stage.rank,
        stage.alpha()
    )
}

/// An indented block, in which Markdown takes everything as text.
fn verbatim(text: &str) -> String {
    text.trim_end().split(['\n', '\r']).map(|line| format!("    {line}\n")).collect()
}

/// The `license` in the front matter of the base's own card.
fn licence(model: &Pretrained) -> Result<Option<String>> {
    let card = model.repo.optional("README.md")?.and_then(|path| fs::read_to_string(path).ok()).unwrap_or_default();
    let mut front = card.lines().skip(1).take_while(|line| line.trim() != "---");
    Ok(front
        .find_map(|line| line.strip_prefix("license:"))
        .map(|name| name.trim().trim_matches(['"', '\'']).to_owned()))
}
