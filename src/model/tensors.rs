//! Memory-mapped safetensors files, whole or in shards, in bf16, f16 or f32.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use half::{bf16, f16};
use memmap2::Mmap;
use safetensors::tensor::{TensorInfo, TensorView};
use safetensors::{Dtype, SafeTensors};
use sha2::{Digest, Sha256};

use super::json::{Keys, read_json};
use crate::backend::Number;
use crate::error::problem;
use crate::hub::Repo;
use crate::output;
use crate::text::hex;

const DAMAGED: &str = "the file is cut off or damaged: delete it and fetch or make it again";

struct Shard {
    path: PathBuf,
    bytes: Mmap,
    /// Where the header ends.
    start: usize,
}

#[derive(Clone)]
pub struct Tensor {
    shard: Arc<Shard>,
    info: TensorInfo,
}

impl Tensor {
    pub fn shape(&self) -> &[usize] {
        &self.info.shape
    }

    pub fn dtype(&self) -> Dtype {
        self.info.dtype
    }

    pub fn bytes(&self) -> &[u8] {
        &self.shard.bytes[self.shard.start..][self.info.data_offsets.0..self.info.data_offsets.1]
    }

    /// Fills `to` with the values from `start` on.
    pub fn read<T: Number>(&self, start: usize, to: &mut [T]) {
        fn convert<const SIZE: usize, T: Number>(from: &[u8], to: &mut [T], value: impl Fn([u8; SIZE]) -> f32) {
            let from = &from.as_chunks().0[..to.len()];
            to.iter_mut().zip(from).for_each(|(to, &from)| *to = T::round(value(from)));
        }
        let from = &self.bytes()[start * self.dtype().bitsize() / 8..];
        match self.dtype() {
            Dtype::BF16 => convert(from, to, |bytes| bf16::from_le_bytes(bytes).widen()),
            Dtype::F16 => convert(from, to, |bytes| f16::from_le_bytes(bytes).to_f32()),
            _ => convert(from, to, f32::from_le_bytes),
        }
    }

    pub fn to_vec(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.shape().iter().product()];
        self.read(0, &mut values);
        values
    }
}

#[derive(Default)]
pub struct Tensors {
    pub by_name: BTreeMap<String, Tensor>,
    pub metadata: HashMap<String, String>,
    /// The file or index that names the tensors.
    pub path: PathBuf,
    /// For a model, a hash of the config and the tokenizer, which decide what its weights mean.
    companions: String,
}

impl Tensors {
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::open(path).with_context(|| path.display().to_string())?;
        // SAFETY: nothing here writes to a mapped file; files are replaced by renaming.
        let bytes = unsafe { Mmap::map(&file) }.with_context(|| path.display().to_string())?;
        let (length, header) = SafeTensors::read_metadata(&bytes)
            .map_err(|error| problem(format!("{}: {error}", path.display()), DAMAGED))?;
        let shard = Arc::new(Shard { path: path.to_owned(), bytes, start: size_of::<u64>() + length });
        let tensor = |(name, info): (String, &TensorInfo)| (name, Tensor { shard: shard.clone(), info: info.clone() });
        let by_name = header.tensors().into_iter().map(tensor).collect();
        let metadata = header.metadata().clone().unwrap_or_default();
        Ok(Self { by_name, metadata, path: path.to_owned(), companions: String::new() })
    }

    /// The files that hold a model's weights, without fetching them.
    pub fn files_of(repo: &Repo) -> Result<Vec<String>> {
        let Some(index) = repo.optional("model.safetensors.index.json")? else {
            return Ok(vec!["model.safetensors".into()]);
        };
        let shards: BTreeMap<String, String> =
            Keys(&read_json(&index)?).need("weight_map").with_context(|| index.display().to_string())?;
        Ok(BTreeSet::from_iter(shards.into_values()).into_iter().collect())
    }

    /// A model's weights, under the names that they have in a bare model of today.
    pub fn of_model(repo: &Repo) -> Result<Self> {
        let [config, tokenizer] = [fs::read(repo.file("config.json")?)?, fs::read(repo.file("tokenizer.json")?)?];
        let mut all = Self { companions: digest([&config[..], &tokenizer].into_iter()), ..Self::default() };
        for file in Self::files_of(repo)? {
            let shard = Self::open(&repo.file(&file).context("the weights must be safetensors files")?)?;
            all.path = shard.path.parent().unwrap_or(&shard.path).to_owned();
            all.by_name.extend(shard.by_name.into_iter().map(|(name, tensor)| (bare_name(&name), tensor)));
        }
        Ok(all)
    }

    /// The tensor `name`, if it has this shape and holds floats.
    pub fn get(&self, name: &str, shape: &[usize]) -> Result<&Tensor> {
        let fix = "use the config that was saved with these weights, or fetch them again";
        let missing = || problem(format!("{}: there is no tensor {name}", self.path.display()), fix);
        let tensor = self.by_name.get(name).ok_or_else(missing)?;
        let (file, found, dtype) = (tensor.shard.path.display(), tensor.shape(), tensor.dtype());
        ensure!(found == shape, problem(format!("{file}: {name} has shape {found:?}, not {shape:?}"), fix));
        let is_float = [Dtype::BF16, Dtype::F16, Dtype::F32].contains(&dtype);
        ensure!(is_float, problem(format!("{file}: {name} holds {dtype}"), "use weights in bf16, f16 or f32"));
        Ok(tensor)
    }

    /// Tells one model from another without reading it all: a hash of its companions and every tensor's start.
    pub fn fingerprint(&self) -> String {
        let starts = self.by_name.values().map(|tensor| &tensor.bytes()[..tensor.bytes().len().min(4096)]);
        digest(starts.chain([self.companions.as_bytes()]))
    }
}

pub fn digest<'a>(parts: impl Iterator<Item = &'a [u8]>) -> String {
    hex(&parts.fold(Sha256::new(), Sha256::chain_update).finalize())
}

/// Drops the prefix that a model with a head adds, and renames old BERT files' `gamma` and `beta`.
pub fn bare_name(name: &str) -> String {
    let bare = ["model.", "roberta.", "bert."].iter().find_map(|prefix| name.strip_prefix(prefix)).unwrap_or(name);
    bare.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
}

/// A named f32 matrix to be saved.
pub type Named<'a> = (String, [usize; 2], &'a [f32]);

/// Writes the file whole or not at all. It has one metadata entry, as several would come in a random order.
pub fn save<'a>(path: &Path, tensors: impl Iterator<Item = Named<'a>>, (key, value): (&str, String)) -> Result<()> {
    let view = |(name, shape, values): Named<'a>| {
        Ok((name, TensorView::new(Dtype::F32, shape.into(), bytemuck::cast_slice(values))?))
    };
    let bytes =
        safetensors::serialize(tensors.map(view).collect::<Result<Vec<_>>>()?, Some([(key.into(), value)].into()))?;
    output::write(path, bytes)
}
