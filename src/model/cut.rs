//! Vectors cut to their first values, and the sentence-transformers module by which an export does the same.
//!
//! That is a `Dense` layer of ones and zeros before `Normalize`. The library's own `truncate_dim` cuts after it, which
//! leaves vectors short of unit length, and older releases do not read it.

use std::path::Path;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::read_json;
use super::tensors::{self, Tensors};
use crate::error::problem;
use crate::hub::Repo;
use crate::output;

pub const FOLDER: &str = "2_Cut";
const WEIGHT: &str = "linear.weight";

/// The first `dim` of each row's `width` values, at unit length unless they are all zero.
pub fn apply(vectors: &[f32], width: usize, dim: usize) -> Vec<f32> {
    let rows = vectors.chunks(width).map(|row| &row[..dim]);
    let length = |row: &[f32]| row.iter().map(|value| value * value).sum::<f32>().sqrt().max(1e-12);
    rows.map(|row| (row, length(row))).flat_map(|(row, length)| row.iter().map(move |value| value / length)).collect()
}

/// The module's config, and its weight `[dim, width]`.
fn module(width: usize, dim: usize) -> (Value, Vec<f32>) {
    let identity = "torch.nn.modules.linear.Identity";
    let config = json!({ "in_features": width, "out_features": dim, "bias": false, "activation_function": identity });
    (config, (0..dim * width).map(|at| f32::from(at / width == at % width)).collect())
}

pub fn write(export: &Path, width: usize, dim: usize) -> Result<()> {
    let (folder, (config, weight)) = (export.join(FOLDER), module(width, dim));
    std::fs::create_dir(&folder)?;
    output::write(&folder.join("config.json"), format!("{config:#}\n"))?;
    let all = [(WEIGHT.into(), [dim, width], &weight[..])];
    tensors::save(&folder.join("model.safetensors"), all.into_iter(), ("format", "pt".into()))
}

/// The width that an export's module cuts to. Training it elsewhere makes it a real layer, which is refused.
pub(super) fn read(repo: &Repo, width: usize) -> Result<usize> {
    let found = read_json(&repo.file(&format!("{FOLDER}/config.json"))?)?;
    let dim = found["out_features"].as_u64().map_or(width, |dim| (dim as usize).clamp(1, width));
    let (file, (config, weight)) =
        (Tensors::open(&repo.file(&format!("{FOLDER}/model.safetensors"))?)?, module(width, dim));
    let is_same = config.as_object().into_iter().flatten().all(|(key, value)| found[key] == *value)
        && file.get(WEIGHT, &[dim, width])?.to_vec() == weight;
    let cause = format!("the module in {FOLDER} does more than cut vectors, which is not supported");
    ensure!(is_same, problem(cause, "use the export as it was written"));
    Ok(dim)
}
