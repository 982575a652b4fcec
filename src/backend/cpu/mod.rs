//! The CPU backend, and the twin that each kernel is tested against. The operations on single rows are here.

mod attention;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod dense;
mod engine;
mod integer;
mod numbers;
#[cfg(any(target_arch = "x86_64", test))]
mod pairs;
mod product;
#[cfg(test)]
mod tests;
mod training;

use anyhow::Result;
use half::bf16;
use indicatif::HumanBytes;
use memmap2::MmapMut;
use rayon::prelude::*;
use sysinfo::{MemoryRefreshKind, RefreshKind, System};

use super::matrix::Memory;
use super::{
    ActivationGradient, Arena, Attention, Backend, Loss, Matrix, Norm, Parameters, Pool, Product, Quantised, Rope,
    Update,
};
use crate::error::problem;
pub use numbers::{Number, runs};
use numbers::{dot, map, rotate, scale, sum, to_unit_length, update};

pub struct Cpu {
    engine: Box<dyn engine::Engine>,
    integers: Box<dyn engine::Integers>,
}

impl Cpu {
    pub fn open() -> Result<Self> {
        Self::with(&std::env::var("KERN_CPU").unwrap_or_default())
    }

    /// On the processor's bf16 dot products, if it has them, whether or not they are the faster.
    pub fn native() -> Option<Self> {
        Self::with("bf16").ok()
    }

    fn with(setting: &str) -> Result<Self> {
        Ok(Self { engine: engine::choose(setting)?, integers: engine::integers(setting) })
    }
}

fn for_each_row(rows: usize, work: impl Fn(usize) + Send + Sync) -> Result<()> {
    (0..rows).into_par_iter().with_min_len(16).for_each(work);
    Ok(())
}

fn subtract_mean(values: &mut [f32]) {
    let mean = sum(values) / values.len() as f32;
    map(values, move |value| value - mean);
}

/// Brings `x` to unit mean square, and returns the factor that did so.
fn standardise(x: &mut [f32], norm: &Norm) -> f32 {
    if norm.centred {
        subtract_mean(x);
    }
    let factor = (dot(x, x) / x.len() as f32 + norm.epsilon).sqrt().recip();
    scale(x, factor);
    factor
}

/// Turns the gradient of `standardise`'s output into that of its input `x`.
fn standardise_backward(gradient: &mut [f32], x: &mut [f32], norm: &Norm) {
    let factor = standardise(x, norm);
    let along = dot(gradient, x) / x.len() as f32;
    if norm.centred {
        subtract_mean(gradient);
    }
    update(gradient, x, move |gradient, x| factor * (gradient - x * along));
}

fn pooled_rows(pool: &Pool, text: usize) -> std::ops::Range<usize> {
    pool.starts.get(text, 0) as usize..pool.starts.get(text + 1, 0) as usize
}

impl Backend for Cpu {
    fn name(&self) -> String {
        format!("the CPU with {} threads and {}", rayon::current_num_threads(), self.engine.name())
    }

    /// Half of the machine's memory unless told otherwise, which leaves the rest to its owner.
    fn budget(&self, limit: Option<usize>) -> usize {
        let system = System::new_with_specifics(RefreshKind::nothing().with_memory(MemoryRefreshKind::everything()));
        let total = system.cgroup_limits().map_or(system.total_memory(), |limits| limits.total_memory) as usize;
        limit.unwrap_or(total / 2).min(total)
    }

    fn pass_tokens(&self) -> usize {
        (512 * rayon::current_num_threads()).clamp(2048, 16384)
    }

    /// Pages are zero, and cost nothing until they are first written.
    fn allocate(&self, bytes: usize) -> Result<Arena> {
        let mut pages = MmapMut::map_anon(bytes.max(1)).map_err(|error| {
            problem(format!("cannot allocate {}: {error}", HumanBytes(bytes as u64)), "pass a lower --memory")
        })?;
        #[cfg(target_os = "linux")]
        let _ = pages.advise(memmap2::Advice::HugePage);
        Ok(Arena::new(Memory { address: pages.as_mut_ptr() as u64, on_host: true, _owner: Box::new(pages) }, bytes))
    }

    fn write_bytes(&self, to: &Matrix<u8>, bytes: &[u8]) -> Result<()> {
        to.store_with(0, 0, bytes, |byte| byte);
        Ok(())
    }

    fn read_bytes(&self, from: &Matrix<u8>, bytes: &mut [u8]) -> Result<()> {
        from.load_with(0, 0, bytes, |byte| byte);
        Ok(())
    }

    fn zero_bytes(&self, bytes: &Matrix<u8>) -> Result<()> {
        bytes.store_with(0, 0, &vec![(); bytes.count()], |()| 0);
        Ok(())
    }

    fn gather(&self, out: &Matrix<bf16>, table: &Matrix<bf16>, index: &Matrix<u32>, accumulate: bool) -> Result<()> {
        for_each_row(out.rows(), |row| {
            let mut values = table.row(index.get(row, 0) as usize);
            if accumulate {
                update(&mut values, &out.row(row), |new, old| new + old);
            }
            out.store(row, 0, &values);
        })
    }

    fn scatter(&self, out: &Matrix<bf16>, rows: &Matrix<bf16>, index: &Matrix<u32>) -> Result<()> {
        (0..rows.rows()).for_each(|row| out.store(index.get(row, 0) as usize, 0, &rows.row(row)));
        Ok(())
    }

    fn quantise(&self, to: &Quantised, x: &Matrix<bf16>) -> Result<()> {
        for_each_row(x.rows(), |row| integer::quantise_row(to, x, row))
    }

    fn quantise_gradient(&self, to: &Quantised, of: &ActivationGradient) -> Result<()> {
        for_each_row(of.input.rows(), |row| {
            product::activate_backward(of, row);
            integer::quantise_row(to, of.d_input, row);
        })
    }

    fn transpose(&self, out: &Matrix<bf16>, x: &Matrix<bf16>) -> Result<()> {
        let x = x.view();
        for_each_row(out.rows(), |row| {
            out.store_with(row, 0, &x.values[row..].iter().step_by(x.stride).collect::<Vec<_>>(), |&value| value)
        })
    }

    fn normalise(&self, y: &Matrix<bf16>, copy: Option<&Quantised>, x: &Matrix<bf16>, norm: &Norm) -> Result<()> {
        let (weight, bias) = (norm.weight.row(0), norm.bias.as_ref().map(|bias| bias.row(0)).unwrap_or_default());
        for_each_row(x.rows(), |row| {
            let mut values = x.row(row);
            standardise(&mut values, norm);
            update(&mut values, &weight, |value, weight| value * weight);
            update(&mut values, &bias, |value, bias| value + bias);
            y.store(row, 0, &values);
            copy.inspect(|copy| integer::quantise_row(copy, y, row));
        })
    }

    fn normalise_backward(
        &self,
        d_x: &Matrix<bf16>,
        copy: Option<&Quantised>,
        d_y: &Matrix<bf16>,
        x: &Matrix<bf16>,
        residual: Option<&Matrix<bf16>>,
        norm: &Norm,
    ) -> Result<()> {
        let weight = norm.weight.row(0);
        for_each_row(x.rows(), |row| {
            let mut gradient = d_y.row(row);
            update(&mut gradient, &weight, |gradient, weight| gradient * weight);
            standardise_backward(&mut gradient, &mut x.row(row), norm);
            if let Some(residual) = residual {
                update(&mut gradient, residual.view().line(row), |gradient, residual| gradient + residual);
            }
            d_x.store(row, 0, &gradient);
            copy.inspect(|copy| integer::quantise_row(copy, d_x, row));
        })
    }

    fn normalise_heads(&self, y: &Matrix<bf16>, x: &Matrix<bf16>, norm: &Norm, rope: &Rope) -> Result<()> {
        let weight = norm.weight.row(0);
        for_each_row(x.rows(), |row| {
            let mut values = x.row(row);
            for head in values[..rope.columns].chunks_mut(rope.table.cols()) {
                standardise(head, norm);
            }
            update(&mut values, &weight, |value, weight| value * weight);
            rotate(&mut values, rope, row, 0, 1.0);
            y.store(row, 0, &values);
        })
    }

    fn normalise_heads_backward(&self, d: &Matrix<bf16>, x: &Matrix<bf16>, norm: &Norm, rope: &Rope) -> Result<()> {
        let (weight, head) = (norm.weight.row(0), rope.table.cols());
        for_each_row(x.rows(), |row| {
            let mut gradient = d.row(row);
            update(&mut gradient, &weight, |gradient, weight| gradient * weight);
            for (gradient, x) in gradient[..rope.columns].chunks_mut(head).zip(x.row(row).chunks_mut(head)) {
                standardise_backward(gradient, x, norm);
            }
            d.store(row, 0, &gradient);
        })
    }

    fn pack(&self, weight: &mut Matrix<bf16>) {
        self.engine.pack(weight);
    }

    fn multiply(&self, product: &Product) -> Result<()> {
        product::multiply(&*self.engine, &*self.integers, product);
        Ok(())
    }

    fn accumulate_outer(&self, gradient: &Matrix<f32>, x: &Matrix<bf16>, y: &Matrix<bf16>) -> Result<()> {
        product::accumulate_outer(&*self.engine, gradient, x, y);
        Ok(())
    }

    fn attend(&self, attention: &Attention) -> Result<()> {
        attention::forward(&*self.engine, attention);
        Ok(())
    }

    fn attend_backward(
        &self,
        attention: &Attention,
        d_qkv: &Matrix<bf16>,
        d_out: &Matrix<bf16>,
        _deltas: &Matrix<f32>,
        rope: Option<&Rope>,
    ) -> Result<()> {
        attention::backward(&*self.engine, attention, d_qkv, d_out, rope);
        Ok(())
    }

    fn pool(&self, pool: &Pool, x: &Matrix<bf16>) -> Result<()> {
        for_each_row(pool.vectors.rows(), |text| {
            let mut vector = vec![0.0; x.cols()];
            pooled_rows(pool, text).for_each(|row| update(&mut vector, x.view().line(row), |sum, value| sum + value));
            let factor = to_unit_length(&mut vector);
            pool.vectors.store(text, 0, &vector);
            pool.scales.store(text, 0, &[factor]);
        })
    }

    fn pool_backward(&self, pool: &Pool, d_x: &Matrix<bf16>, d_vectors: &Matrix<f32>) -> Result<()> {
        for_each_row(pool.vectors.rows(), |text| {
            let (mut gradient, vector, factor) =
                (d_vectors.row(text), pool.vectors.row(text), pool.scales.get(text, 0));
            let along = dot(&gradient, &vector);
            update(&mut gradient, &vector, |gradient, value| (gradient - value * along) * factor);
            pooled_rows(pool, text).for_each(|row| d_x.store(row, 0, &gradient));
        })
    }

    fn contrastive_loss(&self, loss: &Loss) -> Result<()> {
        training::contrastive_loss(loss);
        Ok(())
    }

    fn adamw(&self, parameters: &Parameters, update: Update, norm: &Matrix<f32>) -> Result<()> {
        training::adamw(parameters, update, norm);
        Ok(())
    }

    fn merge(&self, merged: &Matrix<bf16>, weight: &Matrix<f32>, b: &Matrix<f32>, a: &Matrix<f32>) -> Result<()> {
        product::merge(merged, weight, b, a);
        Ok(())
    }

    fn similarities(&self, scores: &Matrix<f32>, queries: &Matrix<f32>, documents: &Matrix<f32>) -> Result<()> {
        product::similarities(scores, queries, documents);
        Ok(())
    }
}
