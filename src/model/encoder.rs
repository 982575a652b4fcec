//! A loaded model that turns texts into unit vectors, and compares them.

use anyhow::{Result, ensure};

use super::network::{Needs, Network};
use super::pretrained::Pretrained;
use super::reading::Role;
use super::tokenizer::Tokenizer;
use super::workspace::Workspace;
use super::{Tokens, ahead, cut};
use crate::backend::{Arena, Device, Machine, Team};
use crate::data;
use crate::error::problem;
use crate::progress::Progress;

/// Texts are tokenized this many at a time, while the device works on the ones before.
const BLOCK: usize = 2048;
/// The least memory holds the longest text and this many vectors.
const FEW: usize = 8;

pub struct Encoder {
    pub team: Team,
    network: Network,
    tokenizer: Tokenizer,
    /// Holds the vectors of up to `texts` texts, and then the activations of one pass over some of them.
    arena: Arena,
    texts: usize,
    dim: Option<usize>,
}

impl Encoder {
    /// The memory to encode with `model`, if its adapters come to `rank`.
    pub fn needs(device: &Device, model: &Pretrained, rank: usize) -> Needs {
        let (config, pooling, int8) = (&model.config, model.reading.pooling, model.precision.in_encoding());
        let workspace = Workspace { config, pooling, widths: [0; 4], keep: false, int8 };
        let bytes = |tokens, texts| {
            workspace.bytes(tokens, texts) + Arena::measure(|arena| arena.take::<f32>(texts, model.config.hidden))
        };
        let (weights, longest) = (Network::needs(model, rank, int8), model.reading.max_tokens);
        let least = weights.least.max(bytes(longest.max(FEW), FEW));
        Needs { least, most: least.max(bytes(longest.max(device.pass_tokens()).max(BLOCK), BLOCK)), ..weights }
    }

    pub fn load(machine: &Machine, model: &Pretrained) -> Result<Self> {
        let Machine { device, team, .. } = machine;
        team.agree("their model", || Ok(data::hash(&format!("{} in {}", model.identity()?, model.precision))))?;
        let (tokenizer, needs) = (Tokenizer::new(model)?, Self::needs(device, model, model.adapter.rank));
        let bytes = needs.working_bytes(machine.budget())?;
        // Vectors get an eighth of whatever there is beyond the least.
        let texts = (FEW + (bytes - needs.least) / 8 / (model.config.hidden * size_of::<f32>())).min(BLOCK);
        let arena = device.allocate(bytes)?;
        Ok(Self {
            team: team.clone(),
            network: Network::load(device, model, model.precision.in_encoding(), arena.clone())?,
            tokenizer,
            arena,
            texts,
            dim: model.reading.dim,
        })
    }

    pub fn is_int8(&self) -> bool {
        self.network.int8.forward
    }

    pub fn dim(&self) -> usize {
        self.dim.unwrap_or(self.network.config.hidden)
    }

    /// A unit row for each text, in order. `progress` advances by texts.
    pub fn encode(&mut self, texts: &[&str], role: Role, progress: &mut Progress) -> Result<Vec<f32>> {
        self.team.agree("their texts", || Ok(data::hash_all(texts).wrapping_add(role as u64)))?;
        let own = self.encode_share(texts, role, progress)?;
        self.team.gather(own)
    }

    /// The rows of this rank's share of `texts`. They are dealt by their bytes, so that each is tokenized only once.
    pub fn encode_share(&mut self, texts: &[&str], role: Role, progress: &mut Progress) -> Result<Vec<f32>> {
        let (count, texts) = (texts.len(), &texts[self.team.share(texts, |text| text.len())]);
        let mut all = Vec::with_capacity(texts.len() * self.dim());
        let blocks = texts.chunks(BLOCK).map(|block| self.tokenizer.encode_all(block, role));
        ahead(blocks, |block| block?.chunks(self.texts).try_for_each(|texts| self.embed(texts, &mut all, progress)))?;
        let fix = "the model's weights are damaged or too large for bf16: fetch or train it again";
        ensure!(all.iter().all(|value| value.is_finite()), problem("the model gives vectors that are not finite", fix));
        progress.advance((count - texts.len()) as u64);
        Ok(all)
    }

    fn embed(&self, texts: &[Tokens], all: &mut Vec<f32>, progress: &mut Progress) -> Result<()> {
        let whole = self.network.embed(None, self.arena.clone(), texts, |texts| progress.advance(texts as u64))?;
        all.extend(match self.dim {
            Some(dim) => cut::apply(&whole, self.network.config.hidden, dim),
            None => whole,
        });
        Ok(())
    }

    /// The f32 dot product of each query with each document, `[queries, documents]`.
    pub fn similarities(&mut self, queries: &[f32], documents: &[f32]) -> Result<Vec<f32>> {
        let (device, dim) = (&self.network.device, self.dim());
        let bytes = |side| Arena::measure(|arena| [dim, dim, side].map(|cols| arena.take::<f32>(side, cols)));
        let side = (0..=12).map(|power| 1 << power).rfind(|&side| bytes(side) <= self.arena.free()).unwrap_or(1);
        let count = documents.len() / dim;
        let mut scores = vec![0.0; queries.len() / dim * count];
        for (queries, rows) in queries.chunks(side * dim).zip(scores.chunks_mut(side * count.max(1))) {
            let mut arena = self.arena.clone();
            let queries = device.upload(&mut arena, queries, dim)?;
            for (index, documents) in documents.chunks(side * dim).enumerate() {
                let mut arena = arena.clone();
                let documents = device.upload(&mut arena, documents, dim)?;
                let block = arena.take(queries.rows(), documents.rows());
                device.similarities(&block, &queries, &documents)?;
                for (to, from) in rows.chunks_mut(count).zip(device.read(&block)?.chunks(block.cols())) {
                    to[index * side..][..from.len()].copy_from_slice(from);
                }
            }
        }
        Ok(scores)
    }
}
