//! The fused operations that models are made of, on the CPU or on a CUDA card.
//!
//! Both backends store activations and frozen weights as bf16, compute in f32, and sum in a fixed order.
//! An operation overwrites its outputs unless it says otherwise, and they must not overlap its inputs.

mod cpu;
mod cuda;
mod matrix;
mod operations;
mod team;

use std::str::FromStr;
use std::sync::Arc;

use anyhow::Result;
use bytemuck::Pod;
use half::bf16;

pub use cpu::{Cpu, Number, runs};
pub use cuda::{Nccl, NcclWire, cards, has_card, versions};
pub use matrix::{ALIGNMENT, Arena, Matrix};
pub use operations::*;
pub use team::{MESSAGE, Team, Wire};

pub trait Backend: Send + Sync {
    /// The device and the kernels in use, for people.
    fn name(&self) -> String;
    /// The bytes that a job may take, given the user's limit if there is one.
    fn budget(&self, limit: Option<usize>) -> usize;
    /// A forward pass gains nothing from more tokens than this.
    fn pass_tokens(&self) -> usize;
    /// Runs `work`, and returns the kernels that it launched.
    fn time(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<Vec<Timed>> {
        work().map(|()| Vec::new())
    }
    fn allocate(&self, bytes: usize) -> Result<Arena>;
    fn write_bytes(&self, to: &Matrix<u8>, bytes: &[u8]) -> Result<()>;
    /// Waits for all earlier operations.
    fn read_bytes(&self, from: &Matrix<u8>, bytes: &mut [u8]) -> Result<()>;
    fn zero_bytes(&self, bytes: &Matrix<u8>) -> Result<()>;

    /// `out[i] = table[index[i]]`, added to what is there if `accumulate`.
    fn gather(&self, out: &Matrix<bf16>, table: &Matrix<bf16>, index: &Matrix<u32>, accumulate: bool) -> Result<()>;
    /// `out[index[i]] = rows[i]`; the other rows stay.
    fn scatter(&self, out: &Matrix<bf16>, rows: &Matrix<bf16>, index: &Matrix<u32>) -> Result<()>;

    fn quantise(&self, to: &Quantised, x: &Matrix<bf16>) -> Result<()>;
    /// Quantises the gradient that `Epilogue::ActivateBackward` would make of `d_output`.
    fn quantise_gradient(&self, to: &Quantised, of: &ActivationGradient) -> Result<()>;
    fn transpose(&self, out: &Matrix<bf16>, x: &Matrix<bf16>) -> Result<()>;

    /// `copy` gets the output quantised, here and going backward.
    fn normalise(&self, y: &Matrix<bf16>, copy: Option<&Quantised>, x: &Matrix<bf16>, norm: &Norm) -> Result<()>;
    /// `d_x` is the gradient of `x`, plus `residual`.
    fn normalise_backward(
        &self,
        d_x: &Matrix<bf16>,
        copy: Option<&Quantised>,
        d_y: &Matrix<bf16>,
        x: &Matrix<bf16>,
        residual: Option<&Matrix<bf16>>,
        norm: &Norm,
    ) -> Result<()>;
    /// RMSNorm and then RoPE on each head of q and k; `norm` has a weight for each of their columns. v is copied.
    fn normalise_heads(&self, y: &Matrix<bf16>, x: &Matrix<bf16>, norm: &Norm, rope: &Rope) -> Result<()>;
    /// In place, on a gradient that `attend_backward` has turned back.
    fn normalise_heads_backward(&self, d: &Matrix<bf16>, x: &Matrix<bf16>, norm: &Norm, rope: &Rope) -> Result<()>;

    /// May reorder a finished frozen weight in place. From then on only `multiply` reads it, whole, as a `Term::w`.
    fn pack(&self, _weight: &mut Matrix<bf16>) {}
    fn multiply(&self, product: &Product) -> Result<()>;
    /// `gradient += xᵀ y`
    fn accumulate_outer(&self, gradient: &Matrix<f32>, x: &Matrix<bf16>, y: &Matrix<bf16>) -> Result<()>;

    fn attend(&self, attention: &Attention) -> Result<()>;
    /// `d_qkv` is the gradient from before `rope`. `deltas` is scratch in the shape of `log_sums`.
    fn attend_backward(
        &self,
        attention: &Attention,
        d_qkv: &Matrix<bf16>,
        d_out: &Matrix<bf16>,
        deltas: &Matrix<f32>,
        rope: Option<&Rope>,
    ) -> Result<()>;

    fn pool(&self, pool: &Pool, x: &Matrix<bf16>) -> Result<()>;
    fn pool_backward(&self, pool: &Pool, d_x: &Matrix<bf16>, d_vectors: &Matrix<f32>) -> Result<()>;

    fn contrastive_loss(&self, loss: &Loss) -> Result<()>;
    /// Clips, steps and zeroes the gradients, and leaves their norm in `norm`. If that is not finite, nothing moves.
    fn adamw(&self, parameters: &Parameters, update: Update, norm: &Matrix<f32>) -> Result<()>;
    /// `merged = weight + b a` in f32, rounded once.
    fn merge(&self, merged: &Matrix<bf16>, weight: &Matrix<f32>, b: &Matrix<f32>, a: &Matrix<f32>) -> Result<()>;
    /// `scores = queries documentsᵀ` in f32.
    fn similarities(&self, scores: &Matrix<f32>, queries: &Matrix<f32>, documents: &Matrix<f32>) -> Result<()>;
}

/// One launch of a kernel.
pub struct Timed {
    pub name: String,
    /// In seconds since the timing began.
    pub start: f64,
    pub seconds: f64,
}

pub type Device = Arc<dyn Backend>;

impl dyn Backend + '_ {
    pub fn write<T: Pod>(&self, to: &Matrix<T>, values: &[T]) -> Result<()> {
        assert_eq!(to.count(), values.len());
        self.write_bytes(&to.as_bytes(), bytemuck::cast_slice(values))
    }

    pub fn read<T: Pod>(&self, from: &Matrix<T>) -> Result<Vec<T>> {
        let mut values = bytemuck::zeroed_vec(from.count());
        self.read_bytes(&from.as_bytes(), bytemuck::cast_slice_mut(&mut values))?;
        Ok(values)
    }

    pub fn zero<T: Pod>(&self, matrix: &Matrix<T>) -> Result<()> {
        self.zero_bytes(&matrix.as_bytes())
    }

    /// Takes a matrix of `cols` columns from `arena` and fills it.
    pub fn upload<T: Pod>(&self, arena: &mut Arena, values: &[T], cols: usize) -> Result<Matrix<T>> {
        let matrix = arena.take(values.len() / cols, cols);
        self.write(&matrix, values)?;
        Ok(matrix)
    }
}

/// Where this rank of a job runs, and the user's limit on its memory in bytes.
#[derive(Clone)]
pub struct Machine {
    pub device: Device,
    pub memory: Option<usize>,
    pub team: Team,
}

impl Machine {
    pub fn alone(device: Device, memory: Option<usize>) -> Self {
        Self { device, memory, team: Team::default() }
    }

    pub fn budget(&self) -> usize {
        self.device.budget(self.memory)
    }
}

/// What `--device` says.
#[derive(Clone, Copy, PartialEq, Debug, Default)]
pub enum Choice {
    /// A card if there is one, even one that cannot be used; else the CPU.
    #[default]
    Auto,
    Cpu,
    AnyCard,
    Cuda(usize),
}

impl FromStr for Choice {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "auto" => Some(Self::Auto),
            "cpu" => Some(Self::Cpu),
            "cuda" => Some(Self::AnyCard),
            _ => text.strip_prefix("cuda:").and_then(|ordinal| ordinal.parse().ok()).map(Self::Cuda),
        }
        .ok_or("expected auto, cpu, cuda or cuda:N")
    }
}

impl Choice {
    /// The card for the rank that comes `place`-th on its machine; `None` is the CPU. Some launchers show each rank
    /// all cards, and others only its own.
    pub fn card(self, place: usize) -> Option<usize> {
        match self {
            Self::Cuda(ordinal) => Some(ordinal),
            Self::Cpu => None,
            Self::Auto if !has_card() => None,
            Self::Auto | Self::AnyCard => Some(place % cards().max(1)),
        }
    }

    pub fn open(self) -> Result<Device> {
        Ok(match self.card(0) {
            Some(ordinal) => Arc::new(cuda::Cuda::open(ordinal)?),
            None => Arc::new(Cpu::open()?),
        })
    }
}
