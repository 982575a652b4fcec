//! LoRA adapters on the host, in PEFT's layout and under its names.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};
use rand::RngExt;
use rand_chacha::ChaCha8Rng;
use serde_json::json;

use super::config::Config;
use super::json::{Keys, read_json};
use super::projection::Projection;
use super::tensors::{Named, Tensors, bare_name, digest};
use crate::error::problem;
use crate::hub::Repo;

/// What PEFT puts before a module's path.
pub const PEFT_PREFIX: &str = "base_model.model.";

const ONLY_LORA: &str = "use a LoRA adapter on this model's attention and MLP projections only";

/// `a` is `[rank, inputs]` and `b` is `[outputs, rank]`.
#[derive(Clone, PartialEq, Debug, Default)]
pub struct Pair {
    pub a: Vec<f32>,
    pub b: Vec<f32>,
}

/// Adds `alpha / rank · b a` to each projection that it has a pair for. The default adds nothing.
#[derive(Clone, PartialEq, Debug, Default)]
pub struct Adapter {
    pub rank: usize,
    pub alpha: f32,
    /// By layer and projection.
    pub pairs: BTreeMap<(usize, Projection), Pair>,
}

impl Adapter {
    /// As PEFT starts: `a` uniform within ±1/√inputs, and `b` zero.
    pub fn fresh(config: &Config, targets: &[Projection], rank: usize, alpha: f32, rng: &mut ChaCha8Rng) -> Self {
        let mut pairs = BTreeMap::new();
        for layer in 0..config.layers.len() {
            for &target in targets.iter().filter(|target| target.exists(config)) {
                let (outputs, inputs) = target.shape(config);
                let bound = (inputs as f32).sqrt().recip();
                let a = (0..rank * inputs).map(|_| (2.0 * rng.random::<f32>() - 1.0) * bound).collect();
                pairs.insert((layer, target), Pair { a, b: vec![0.0; outputs * rank] });
            }
        }
        Self { rank, alpha, pairs }
    }

    pub fn scale(&self) -> f32 {
        self.alpha / self.rank as f32
    }

    pub fn is_empty(&self) -> bool {
        self.pairs.is_empty()
    }

    pub fn targets(&self) -> Vec<Projection> {
        BTreeSet::from_iter(self.pairs.keys().map(|&(_, target)| target)).into_iter().collect()
    }

    /// All its values, end to end.
    pub fn values(&self) -> Vec<f32> {
        self.pairs.values().flat_map(|pair| [&pair.a, &pair.b]).flatten().copied().collect()
    }

    /// A hash of all its values, unless it is empty.
    pub fn fingerprint(&self) -> Option<String> {
        let values = self.pairs.values().flat_map(|pair| [&pair.a, &pair.b]);
        (!self.is_empty()).then(|| digest(values.map(|values| bytemuck::cast_slice(values))))
    }

    /// One adapter that adds what both do: their ranks side by side, with zeros where only one has a pair.
    pub fn join(&self, next: &Self, config: &Config) -> Self {
        if self.is_empty() {
            return next.clone();
        }
        let (rank, mut pairs) = (self.rank + next.rank, BTreeMap::new());
        for (adapter, first) in [(self, 0), (next, self.rank)] {
            let rescale = adapter.scale() / self.scale();
            for (&key, pair) in &adapter.pairs {
                let (outputs, inputs) = key.1.shape(config);
                let zeros = || Pair { a: vec![0.0; rank * inputs], b: vec![0.0; outputs * rank] };
                let joined = pairs.entry(key).or_insert_with(zeros);
                joined.a[first * inputs..][..pair.a.len()].copy_from_slice(&pair.a);
                for (to, from) in joined.b.chunks_mut(rank).zip(pair.b.chunks(adapter.rank)) {
                    to[first..].iter_mut().zip(from).for_each(|(to, from)| *to = from * rescale);
                }
            }
        }
        Self { rank, alpha: self.scale() * rank as f32, pairs }
    }

    /// Every matrix, named `{prefix}{module path}.lora_A.weight` or `…lora_B.weight`.
    pub fn tensors<'a>(&'a self, config: &'a Config, prefix: &'a str) -> impl Iterator<Item = Named<'a>> {
        self.pairs.iter().flat_map(move |(&(layer, target), pair)| {
            let [(a, a_shape), (b, b_shape)] = names(config, layer, target, self.rank);
            [(format!("{prefix}{a}"), a_shape, &pair.a[..]), (format!("{prefix}{b}"), b_shape, &pair.b[..])]
        })
    }

    /// The inverse of `tensors`. A tensor under `prefix` that fits no projection is an error.
    pub fn read(file: &Tensors, config: &Config, prefix: &str, rank: usize, alpha: f32) -> Result<Self> {
        let mut unused: BTreeMap<String, &String> =
            file.by_name.keys().filter_map(|name| Some((bare_name(name.strip_prefix(prefix)?), name))).collect();
        let mut pairs = BTreeMap::new();
        for layer in 0..config.layers.len() {
            for target in Projection::ALL {
                let [(a, a_shape), (b, b_shape)] = names(config, layer, target, rank);
                if unused.contains_key(&a) && unused.contains_key(&b) {
                    let a = file.get(unused.remove(&a).expect("just seen"), &a_shape)?.to_vec();
                    let b = file.get(unused.remove(&b).expect("just seen"), &b_shape)?.to_vec();
                    pairs.insert((layer, target), Pair { a, b });
                }
            }
        }
        refuse_strays(file, unused.into_values())?;
        ensure!(!pairs.is_empty(), problem(format!("{} has no tensor under {prefix}", file.path.display()), ONLY_LORA));
        Ok(Self { rank, alpha, pairs })
    }

    /// Reads a PEFT folder, and refuses the variants that are not plain LoRA.
    pub fn from_peft(repo: &Repo, config: &Config) -> Result<Self> {
        let path = repo.file("adapter_config.json")?;
        let (rank, alpha) = peft_settings(Keys(&read_json(&path)?)).with_context(|| path.display().to_string())?;
        let file = Tensors::open(&repo.file("adapter_model.safetensors")?)?;
        refuse_strays(&file, file.by_name.keys().filter(|name| !name.starts_with(PEFT_PREFIX)))?;
        Self::read(&file, config, PEFT_PREFIX, rank, alpha)
    }
}

fn refuse_strays<'a>(file: &Tensors, mut names: impl Iterator<Item = &'a String>) -> Result<()> {
    let Some(name) = names.next() else { return Ok(()) };
    bail!(problem(format!("{}: {name} belongs to no projection of the base model", file.path.display()), ONLY_LORA))
}

fn names(config: &Config, layer: usize, target: Projection, rank: usize) -> [(String, [usize; 2]); 2] {
    let (path, (outputs, inputs)) = (target.path(config, layer), target.shape(config));
    [(format!("{path}.lora_A.weight"), [rank, inputs]), (format!("{path}.lora_B.weight"), [outputs, rank])]
}

fn peft_settings(keys: Keys) -> Result<(usize, f32)> {
    keys.only("peft_type", &[json!("LORA")])?;
    keys.only("bias", &[json!("none")])?;
    keys.only("use_dora", &[json!(false)])?;
    // The other ways to start an adapter also change the base's weights.
    keys.only("init_lora_weights", &[json!(true), json!(false), json!("gaussian"), json!("eva"), json!("orthogonal")])?;
    for key in ["rank_pattern", "alpha_pattern", "modules_to_save", "layer_replication", "alora_invocation_tokens"] {
        keys.only(key, &[json!({}), json!([])])?;
    }
    let (rank, alpha): (usize, f32) = (keys.need("r")?, keys.need("lora_alpha")?);
    ensure!(rank > 0 && alpha != 0.0, problem("r or lora_alpha is 0", "use the config that was saved with it"));
    Ok((rank, if keys.flag("use_rslora")? { alpha * (rank as f32).sqrt() } else { alpha }))
}
