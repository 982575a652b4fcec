//! A trial of a device against the CPU: small random models are merged, encode texts and take a step on both.

use anyhow::Result;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::json;

use super::{Batch, Trainer};
use crate::backend::{Choice, Device, Machine};
use crate::model::{Adapter, Encoder, Precision, Pretrained, Projection, Role, Tokenizer, random};
use crate::progress::Progress;
use crate::recipe::Stage;

/// Family, head size and precision. Between them they have both orders of a decoder's block.
const MODELS: [(&str, usize, Precision); 3] =
    [("cohere2", 128, Precision::Bf16), ("llama", 64, Precision::Bf16), ("cohere2", 64, Precision::Int8)];
/// Tokens in each query, then in each document. They end in the middle of the kernels' tiles.
const LENGTHS: [usize; 9] = [5, 17, 9, 150, 64, 33, 71, 20, 1];
const QUERIES: usize = 3;
const VOCABULARY: usize = 500;

/// ‖device − CPU‖ / ‖CPU‖ for the worst text's vector, and for the worst adapter matrix's gradient.
#[derive(Default)]
pub struct Gaps {
    pub vectors: f32,
    pub gradients: f32,
}

impl Gaps {
    /// Sums in another order round to bf16 differently, which stays several times below these limits.
    pub fn are_rounding(&self) -> bool {
        self.vectors < 0.03 && self.gradients < 0.1
    }
}

pub fn compare(device: &Device) -> Result<Gaps> {
    let (cpu, mut gaps) = (Choice::Cpu.open()?, Gaps::default());
    for (family, head, precision) in MODELS {
        let folder = tempfile::tempdir()?;
        let config = json!({
            "model_type": family, "hidden_size": 320, "intermediate_size": 416, "num_hidden_layers": 2,
            "head_dim": head, "num_attention_heads": 256 / head, "num_key_value_heads": 1, "vocab_size": VOCABULARY,
        });
        random::write(folder.path(), &config)?;
        let model = Pretrained { precision, ..Pretrained::open(&folder.path().to_string_lossy(), None)? };
        let ([vectors, gradients], expected) = (outputs(device, model.clone())?, outputs(&cpu, model)?);
        gaps.vectors = gaps.vectors.max(worst_gap(&vectors, &expected[0]));
        gaps.gradients = gaps.gradients.max(worst_gap(&gradients, &expected[1]));
    }
    Ok(gaps)
}

/// Each text's vector, and each adapter matrix's gradient as AdamW's first moment holds it.
fn outputs(device: &Device, mut model: Pretrained) -> Result<[Vec<Vec<f32>>; 2]> {
    let (machine, rng) = (Machine::alone(device.clone(), None), &mut ChaCha8Rng::seed_from_u64(0));
    let (targets, precision) = (Projection::ALL.into(), model.precision);
    let stage = Stage { batch: QUERIES, targets, precision, temperature: 0.5, ..Stage::default() };
    let mut adapter = Adapter::fresh(&model.config, &stage.targets, stage.rank, stage.alpha(), rng);
    adapter.pairs.values_mut().flat_map(|pair| &mut pair.b).for_each(|b| *b = rng.random_range(-0.02..0.02));
    model.adapter = adapter.clone();
    let texts = LENGTHS.map(|n| (0..n).map(|_| format!("w{} ", rng.random_range(0..VOCABULARY))).collect::<String>());
    let texts = texts.each_ref().map(String::as_str);

    let progress = &mut Progress::new("encoding", texts.len() as u64);
    let vectors = Encoder::load(&machine, &model)?.encode(&texts, Role::Document, progress)?;
    let batch = Batch {
        texts: Tokenizer::new(&model)?.encode_all(&texts, Role::Document)?,
        targets: (0..QUERIES as u32).collect(),
        log_counts: vec![0.0; texts.len() - QUERIES],
        excluded: vec![0; QUERIES],
    };
    let trainer = Trainer::new(&machine, &model, &stage, &adapter)?;
    trainer.step(&batch, 1, stage.lr)?;
    let [_, means, _] = trainer.state()?;
    Ok([
        vectors.chunks(model.config.hidden).map(<[f32]>::to_vec).collect(),
        means.pairs.into_values().flat_map(|pair| [pair.a, pair.b]).collect(),
    ])
}

/// The encoder and the trainer have refused any value that is not finite.
fn worst_gap(actual: &[Vec<f32>], expected: &[Vec<f32>]) -> f32 {
    let gap = |(actual, expected): (&Vec<f32>, &Vec<f32>)| {
        let squares: f32 = actual.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
        (squares / expected.iter().map(|x| x * x).sum::<f32>()).sqrt()
    };
    actual.iter().zip(expected).map(gap).fold(0.0, f32::max)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cpu_agrees_with_itself_and_one_wrong_matrix_does_not() {
        let gaps = compare(&Choice::Cpu.open().unwrap()).unwrap();
        assert!(gaps.are_rounding() && gaps.vectors + gaps.gradients == 0.0);
        let gradients = worst_gap(&[vec![900.0], vec![3.0, 5.0]], &[vec![900.0], vec![3.0, 4.0]]);
        assert!(gradients == 0.2 && !Gaps { gradients, ..gaps }.are_rounding());
    }
}
