//! A run as a folder that sentence-transformers loads: merged weights, or one PEFT adapter for the original base.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use half::bf16;
use safetensors::{Dtype, View};
use serde_json::{Value, json};

use super::{Run, card};
use crate::backend::{Arena, Choice};
use crate::error::problem;
use crate::model::tensors::{self, Tensor};
use crate::model::{PEFT_PREFIX, Pair, Pooling, Pretrained, Tokenizer, cut};
use crate::output::{self, TEMPORARY};

#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Merged,
    Adapter,
}

/// The folder appears whole or not at all, and never in place of one that has files in it.
pub fn export(run: &Run, out: &Path, form: Form, dim: Option<usize>) -> Result<()> {
    let is_free = !out.exists() || out.read_dir().is_ok_and(|mut entries| entries.next().is_none());
    ensure!(is_free, problem(format!("{} already exists", out.display()), "give --out a new or empty folder"));
    let mut model = run.model()?;
    dim.into_iter().try_for_each(|dim| model.reading.cut_to(dim, &model.config))?;
    let target = output::resolve(out)?;
    let parent = target.parent().unwrap_or(&target);
    let make = || fs::create_dir_all(parent).and_then(|()| tempfile::TempDir::with_prefix_in(TEMPORARY, parent));
    let draft =
        make().map_err(|error| problem(format!("cannot write {}: {error}", out.display()), "choose another --out"))?;
    let folder = &draft.path().join("model");
    fs::create_dir_all(folder.join("1_Pooling"))?;

    let (tokenizer, filler) = Tokenizer::new(&model)?.export()?;
    output::write(&folder.join("tokenizer.json"), tokenizer)?;
    output::write(&folder.join("README.md"), card::write(run, &model, form)?)?;
    model.reading.dim.into_iter().try_for_each(|dim| cut::write(folder, model.config.hidden, dim))?;
    let weights = match form {
        Form::Merged => write_merged(&model, folder),
        Form::Adapter => write_adapter(&model, folder),
    };
    for (name, json) in settings(&model, &filler).into_iter().chain([weights?]) {
        output::write(&folder.join(name), format!("{json:#}\n"))?;
    }
    fs::rename(folder, &target).with_context(|| out.display().to_string())
}

/// In the spelling that sentence-transformers reads from release 3 on.
fn settings(model @ Pretrained { reading, config, .. }: &Pretrained, filler: &str) -> [(&'static str, Value); 5] {
    let last = match reading.dim {
        Some(_) => &[(cut::FOLDER, "Dense"), ("3_Normalize", "Normalize")][..],
        None => &[("2_Normalize", "Normalize")],
    };
    let modules = [&[("", "Transformer"), ("1_Pooling", "Pooling")], last].concat().into_iter().enumerate();
    let module = |(idx, (path, kind)): (usize, _)| json!({ "idx": idx, "name": idx.to_string(), "path": path, "type": format!("sentence_transformers.models.{kind}") });
    let mut pooling = json!({ "word_embedding_dimension": config.hidden, "include_prompt": true });
    Pooling::FLAGS.iter().for_each(|(kind, flag)| pooling[flag] = json!(*kind == reading.pooling));
    // A family's own class may rebuild the tokenizer in its own way; this one keeps to the file.
    let mut tokenizer = json!({
        "tokenizer_class": "PreTrainedTokenizerFast",
        "pad_token": filler,
        "padding_side": "right",
        "model_max_length": reading.max_tokens,
        "model_input_names": ["input_ids", "attention_mask"],
    });
    for key in ["pad_token", "eos_token"] {
        if let Some(token) = model.special_token(key) {
            tokenizer[key] = json!(token);
        }
    }
    let prompts = json!({ "query": reading.query_prompt, "document": reading.document_prompt });
    [
        ("modules.json", modules.map(module).collect()),
        ("1_Pooling/config.json", pooling),
        (
            "sentence_bert_config.json",
            json!({ "max_seq_length": reading.max_tokens, "do_lower_case": reading.lower_case }),
        ),
        (
            "config_sentence_transformers.json",
            json!({ "prompts": prompts, "default_prompt_name": null, "similarity_fn_name": "cosine" }),
        ),
        ("tokenizer_config.json", tokenizer),
    ]
}

/// Writes the tensors, and returns the config that goes with them.
fn write_adapter(model: &Pretrained, folder: &Path) -> Result<(&'static str, Value)> {
    let Pretrained { adapter, config, base, .. } = model;
    // PEFT would load it on whatever a folder holds by now. A commit on the hub cannot change.
    if base.revision.is_none() {
        model.weights()?;
    }
    let note = ("base", base.fingerprint.clone().unwrap_or_default());
    tensors::save(&folder.join("adapter_model.safetensors"), adapter.tensors(config, PEFT_PREFIX), note)?;
    // PEFT takes a name for any module whose path ends with it, which for encoders needs whole paths.
    let is_everywhere = !config.is_encoder() && adapter.pairs.len() == adapter.targets().len() * config.layers.len();
    let targets: Vec<String> = if is_everywhere {
        adapter.targets().iter().filter_map(|target| target.module(config).rsplit('.').next()).map(Into::into).collect()
    } else {
        adapter.pairs.keys().map(|&(layer, target)| target.path(config, layer)).collect()
    };
    let alpha = if adapter.alpha.fract() == 0.0 { json!(adapter.alpha as i64) } else { json!(adapter.alpha) };
    let settings = json!({
        "peft_type": "LORA",
        "task_type": "FEATURE_EXTRACTION",
        "base_model_name_or_path": base.name,
        "revision": base.revision,
        "r": adapter.rank,
        "lora_alpha": alpha,
        "lora_dropout": 0.0,
        "target_modules": targets,
        "bias": "none",
        "inference_mode": true,
    });
    Ok(("adapter_config.json", settings))
}

/// Likewise. Tensors are merged one at a time, as they are written.
fn write_merged(model: &Pretrained, folder: &Path) -> Result<(&'static str, Value)> {
    let Pretrained { adapter, config, .. } = model;
    let (weights, mut pairs) = (model.weights()?, BTreeMap::new());
    for (&(layer, target), pair) in &adapter.pairs {
        let name = format!("{}.weight", target.path(config, layer));
        weights.get(&name, &<[usize; 2]>::from(target.shape(config)))?;
        pairs.insert(name, pair);
    }
    let body = weights.by_name.iter().filter(|(name, _)| !name.starts_with("lm_head.") && !name.starts_with("cls."));
    let merged =
        body.map(|(name, tensor)| (name, Merged { tensor, pair: pairs.get(name).copied(), scale: adapter.scale() }));
    let path = folder.join("model.safetensors");
    safetensors::serialize_to_file(merged, Some([("format".into(), "pt".into())].into()), &path)?;
    // The library's file is private to its owner, and not yet on the disk.
    fs::set_permissions(&path, fs::metadata(folder.join("README.md"))?.permissions())?;
    fs::File::open(&path)?.sync_all()?;
    Ok(("config.json", bare_config(model.json.clone())))
}

struct Merged<'a> {
    tensor: &'a Tensor,
    pair: Option<&'a Pair>,
    scale: f32,
}

impl Merged<'_> {
    /// The very values that the CPU backend runs with.
    fn merge(&self, Pair { a, b }: &Pair) -> Result<Vec<bf16>> {
        let (cpu, weight) = (Choice::Cpu.open()?, self.tensor.to_vec());
        let (outputs, inputs) = (self.shape()[0], self.shape()[1]);
        let b: Vec<f32> = b.iter().map(|value| value * self.scale).collect();
        let bytes = Arena::measure(|arena| [&weight, &weight, a, &b].map(|values| arena.take::<f32>(1, values.len())));
        let arena = &mut cpu.allocate(bytes)?;
        let (merged, weight) = (arena.take(outputs, inputs), cpu.upload(arena, &weight, inputs)?);
        cpu.merge(&merged, &weight, &cpu.upload(arena, &b, b.len() / outputs)?, &cpu.upload(arena, a, inputs)?)?;
        cpu.read(&merged)
    }
}

impl View for Merged<'_> {
    fn dtype(&self) -> Dtype {
        if self.pair.is_some() { Dtype::BF16 } else { self.tensor.dtype() }
    }

    fn shape(&self) -> &[usize] {
        self.tensor.shape()
    }

    fn data(&self) -> Cow<'_, [u8]> {
        let merged = |pair| bytemuck::pod_collect_to_vec(&self.merge(pair).expect("one tensor fits in memory"));
        self.pair.map_or(self.tensor.bytes().into(), |pair| merged(pair).into())
    }

    fn data_len(&self) -> usize {
        self.shape().iter().product::<usize>() * self.dtype().bitsize() / 8
    }
}

/// The base's config without its head, in the spelling of transformers 4, which 5 reads too.
fn bare_config(mut json: Value) -> Value {
    let Some(config) = json.as_object_mut() else { return json };
    if let Some(Value::Object(mut rope)) = config.shift_remove("rope_parameters") {
        config.extend(rope.shift_remove_entry("rope_theta"));
        if rope.get("rope_type").or(rope.get("type")).is_some_and(|kind| kind != "default") {
            config.insert("rope_scaling".into(), rope.into());
        }
    }
    if let Some(dtype) = config.shift_remove("dtype") {
        config.insert("torch_dtype".into(), dtype);
    }
    if let Some((family, _)) = config.get("architectures").and_then(|names| names[0].as_str()?.split_once("For")) {
        config.insert("architectures".into(), json!([format!("{family}Model")]));
    }
    // It may be a path on somebody's machine.
    config.shift_remove("_name_or_path");
    config.entry("transformers_version").or_insert("4.57.0".into());
    json
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_config_is_written_in_the_older_spelling() {
        let newer = json!({
            "architectures": ["LlamaForCausalLM"],
            "dtype": "bfloat16",
            "rope_parameters": { "rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0 },
            "transformers_version": "5.17.0",
        });
        let older = json!({
            "architectures": ["LlamaModel"],
            "torch_dtype": "bfloat16",
            "rope_theta": 5e5,
            "rope_scaling": { "rope_type": "llama3", "factor": 8.0 },
            "transformers_version": "5.17.0",
        });
        assert_eq!(bare_config(newer), older);
    }
}
