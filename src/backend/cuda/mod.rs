//! The CUDA backend: each operation enqueues a kernel or two from `kernels/`, and only reading waits.

mod arguments;
mod memory;
mod module;
mod nccl;
mod product;
mod queue;

use std::sync::Arc;

use anyhow::Result;
use cudarc::driver::result;
use half::bf16;

use super::{
    ActivationGradient, Arena, Attention, Backend, Loss, Matrix, Norm, Parameters, Pool, Product, Quantised, Rope,
    SPAN, Timed, Update, runs,
};
use crate::error::problem;
use module::{Kernel, Module, int, pointer, view};
pub use module::{cards, has_card, versions};
pub use nccl::{Nccl, NcclWire};
use product::{PARTIAL_TILE, PARTIAL_TILES, Products};
use queue::{Queue, launch};

/// The rows that a block of the norm kernels takes, and the side of a tile of the f32 products.
const NORM_ROWS: usize = 4;
const EXACT_SIDE: usize = 64;
/// A warp quantises a row of up to this many values, and a block a longer one.
const SHORT_ROW: usize = 4096;
/// `quantise_gradient` holds a row of up to this many bytes in shared memory.
const SHARED_ROW: usize = 96 << 10;

struct AttentionKernels {
    head: usize,
    forward: Kernel,
    queries: Kernel,
    keys: Kernel,
}

impl AttentionKernels {
    fn load(module: &Arc<Module>, head: usize) -> Result<Self> {
        let kernel = |name, tiles: usize| module.kernel(&format!("{name}_{head}"), 128, tiles * SPAN * head * 2);
        let (queries, keys) = (kernel("attention_queries", 4)?, kernel("attention_keys", 6)?);
        Ok(Self { head, forward: kernel("attention", 3)?, queries, keys })
    }
}

pub struct Cuda {
    queue: Arc<Queue>,
    free: usize,
    /// Scratch for sums that span blocks.
    partials: Matrix<f32>,
    arrivals: Matrix<u32>,
    products: Products,
    attention: Vec<AttentionKernels>,
    gather: Kernel,
    scatter: Kernel,
    quantise_short: Kernel,
    quantise_long: Kernel,
    quantise_gradient: Kernel,
    transpose: Kernel,
    pool: [Kernel; 2],
    normalise: [Kernel; 2],
    normalise_heads: [Kernel; 2],
    loss_rows: [Kernel; 2],
    loss: [Kernel; 2],
    gradient_squares: Kernel,
    adamw: Kernel,
    merge: Kernel,
    similarities: Kernel,
}

impl Cuda {
    /// `KERN_ARCH=80` makes an sm_90 card use the sm_80 kernels.
    pub fn open(ordinal: usize) -> Result<Self> {
        let context = module::open_context(ordinal)?;
        let on_hopper = match std::env::var("KERN_ARCH").as_deref() {
            Ok("80") => false,
            Ok("" | "90") | Err(_) => context.compute_capability()? == (9, 0),
            Ok(other) => return Err(problem(format!("KERN_ARCH is {other:?}"), "set it to 80, or unset it")),
        };
        let queue = Queue::new(context.clone());
        let load = |name| Module::load(&queue, name);
        let (rows, norm, attention) = (load("rows")?, load("norm")?, load("attention_sm80")?);
        let wide_heads = if on_hopper { load("attention_sm90")? } else { attention.clone() };
        let (loss, adamw, exact, quantise) = (load("loss")?, load("adamw")?, load("exact")?, load("quantise")?);
        let with_backward = |module: &Arc<Module>, name: &str, threads| -> Result<[Kernel; 2]> {
            Ok([module.kernel(name, threads, 0)?, module.kernel(&format!("{name}_backward"), threads, 0)?])
        };
        let scratch = |arena: &mut Arena| (arena.take(PARTIAL_TILES, PARTIAL_TILE), arena.take(PARTIAL_TILES, 1));
        let (partials, arrivals) = scratch(&mut memory::allocate(&context, Arena::measure(scratch))?);
        let cuda = Self {
            partials,
            arrivals,
            products: Products::load(&queue, on_hopper)?,
            attention: [(&attention, 32), (&wide_heads, 64), (&wide_heads, 128)]
                .into_iter()
                .map(|(module, head)| AttentionKernels::load(module, head))
                .collect::<Result<_>>()?,
            gather: rows.kernel("gather", 128, 0)?,
            scatter: rows.kernel("scatter", 128, 0)?,
            quantise_short: quantise.kernel("quantise_short", 256, 0)?,
            quantise_long: quantise.kernel("quantise_long", 256, 0)?,
            quantise_gradient: quantise.kernel("quantise_gradient", 256, SHARED_ROW)?,
            transpose: quantise.kernel("transpose", 256, 0)?,
            pool: with_backward(&rows, "pool", 128)?,
            normalise: with_backward(&norm, "normalise", 128)?,
            normalise_heads: with_backward(&norm, "normalise_heads", 128)?,
            loss_rows: [loss.kernel("contrastive_loss_begin", 256, 0)?, loss.kernel("contrastive_loss_end", 256, 0)?],
            loss: with_backward(&loss, "contrastive_loss", 256)?,
            gradient_squares: adamw.kernel("gradient_squares", 256, 0)?,
            adamw: adamw.kernel("adamw", 256, 0)?,
            merge: exact.kernel("merge", 256, 0)?,
            similarities: exact.kernel("similarities", 256, 0)?,
            free: result::mem_get_info()?.0,
            queue,
        };
        cuda.zero_bytes(&cuda.arrivals.as_bytes())?;
        Ok(cuda)
    }

    fn attention_for(&self, attention: &Attention) -> &AttentionKernels {
        self.attention.iter().find(|kernels| kernels.head == attention.head).expect("the head size is 32, 64 or 128")
    }
}

fn norm_grid(x: &Matrix<bf16>) -> [usize; 3] {
    [x.rows().div_ceil(NORM_ROWS), 1, 1]
}

/// Columns come first: documents can be more than the 65,535 blocks that a later axis has.
fn exact_grid((rows, cols): (usize, usize)) -> [usize; 3] {
    [cols.div_ceil(EXACT_SIDE), rows.div_ceil(EXACT_SIDE), 1]
}

impl Backend for Cuda {
    fn name(&self) -> String {
        let kernels = if self.products.on_hopper() { "sm_90a" } else { "sm_80" };
        format!("{} with the {kernels} kernels", self.queue.context.name().unwrap_or_else(|_| "a CUDA card".into()))
    }

    /// What is free, rounded down so that the same card gives the same figure, and so the same split, every time.
    fn budget(&self, limit: Option<usize>) -> usize {
        limit.unwrap_or(self.free - self.free % (128 << 20)).min(self.free)
    }

    fn pass_tokens(&self) -> usize {
        32768
    }

    fn time(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<Vec<Timed>> {
        self.queue.time(work)
    }

    fn allocate(&self, bytes: usize) -> Result<Arena> {
        memory::allocate(&self.queue.context, bytes)
    }

    fn write_bytes(&self, to: &Matrix<u8>, bytes: &[u8]) -> Result<()> {
        memory::write(&self.queue.context, to, bytes)
    }

    fn read_bytes(&self, from: &Matrix<u8>, bytes: &mut [u8]) -> Result<()> {
        memory::read(&self.queue.context, from, bytes)
    }

    fn zero_bytes(&self, bytes: &Matrix<u8>) -> Result<()> {
        memory::zero(&self.queue.context, bytes)
    }

    fn gather(&self, out: &Matrix<bf16>, table: &Matrix<bf16>, index: &Matrix<u32>, accumulate: bool) -> Result<()> {
        launch!(self.gather, [out.rows(), 1, 1], view(out), view(table), pointer(index), i32::from(accumulate))
    }

    fn scatter(&self, out: &Matrix<bf16>, rows: &Matrix<bf16>, index: &Matrix<u32>) -> Result<()> {
        launch!(self.scatter, [rows.rows(), 1, 1], view(out), view(rows), pointer(index))
    }

    fn quantise(&self, to: &Quantised, x: &Matrix<bf16>) -> Result<()> {
        let (kernel, rows) = if x.cols() <= SHORT_ROW { (&self.quantise_short, 8) } else { (&self.quantise_long, 1) };
        launch!(kernel, [x.rows().div_ceil(rows), 1, 1], arguments::Quantised::from(Some(to)), view(x))
    }

    fn quantise_gradient(&self, to: &Quantised, of: &ActivationGradient) -> Result<()> {
        let (bytes, to) = (2 * to.values.cols(), arguments::Quantised::from(Some(to)));
        let (d_input, shared) =
            if of.keep || bytes > SHARED_ROW { (view(of.d_input), 0) } else { (Default::default(), bytes) };
        let kernel = Kernel { shared: shared as u32, ..self.quantise_gradient.clone() };
        launch!(kernel, [of.input.rows(), 1, 1], to, d_input, view(of.input), view(of.d_output))
    }

    fn transpose(&self, out: &Matrix<bf16>, x: &Matrix<bf16>) -> Result<()> {
        launch!(self.transpose, [x.rows().div_ceil(32), x.cols().div_ceil(32), 1], view(out), view(x))
    }

    fn normalise(&self, y: &Matrix<bf16>, copy: Option<&Quantised>, x: &Matrix<bf16>, norm: &Norm) -> Result<()> {
        let (norm, copy) = (arguments::Norm::from(norm), arguments::Quantised::from(copy));
        launch!(self.normalise[0], norm_grid(x), view(y), view(x), norm, copy)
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
        let (residual, norm) = (residual.map(view).unwrap_or_default(), arguments::Norm::from(norm));
        let copy = arguments::Quantised::from(copy);
        launch!(self.normalise[1], norm_grid(x), view(d_x), view(d_y), view(x), residual, norm, copy)
    }

    fn normalise_heads(&self, y: &Matrix<bf16>, x: &Matrix<bf16>, norm: &Norm, rope: &Rope) -> Result<()> {
        let (norm, rope) = (arguments::Norm::from(norm), arguments::Rope::from(rope));
        launch!(self.normalise_heads[0], norm_grid(x), view(y), view(x), norm, rope)
    }

    fn normalise_heads_backward(&self, d: &Matrix<bf16>, x: &Matrix<bf16>, norm: &Norm, rope: &Rope) -> Result<()> {
        let (norm, rope) = (arguments::Norm::from(norm), arguments::Rope::from(rope));
        launch!(self.normalise_heads[1], norm_grid(x), view(d), view(x), norm, rope)
    }

    fn multiply(&self, product: &Product) -> Result<()> {
        self.products.multiply(product)
    }

    fn accumulate_outer(&self, gradient: &Matrix<f32>, x: &Matrix<bf16>, y: &Matrix<bf16>) -> Result<()> {
        self.products.accumulate_outer(gradient, [x, y], &self.partials, &self.arrivals)
    }

    fn attend(&self, attention: &Attention) -> Result<()> {
        let grid = [attention.spans.rows() * attention.heads(), 1, 1];
        launch!(self.attention_for(attention).forward, grid, arguments::Attention::from(attention), view(attention.out))
    }

    fn attend_backward(
        &self,
        attention: &Attention,
        d_qkv: &Matrix<bf16>,
        d_out: &Matrix<bf16>,
        deltas: &Matrix<f32>,
        rope: Option<&Rope>,
    ) -> Result<()> {
        let (kernels, spans) = (self.attention_for(attention), attention.spans.rows());
        let shared = arguments::Attention::from(attention);
        let gradients = arguments::Gradients {
            d_qkv: view(d_qkv),
            out: view(attention.out),
            d_out: view(d_out),
            deltas: view(deltas),
            rope: rope.map(Into::into).unwrap_or_default(),
        };
        launch!(kernels.queries, [spans * attention.heads(), 1, 1], shared, gradients)?;
        launch!(kernels.keys, [spans * attention.kv_heads(), 1, 1], shared, gradients)
    }

    fn pool(&self, Pool { vectors, scales, starts }: &Pool, x: &Matrix<bf16>) -> Result<()> {
        launch!(self.pool[0], [vectors.rows(), 1, 1], view(vectors), pointer(scales), view(x), pointer(starts))
    }

    fn pool_backward(&self, pool: &Pool, d_x: &Matrix<bf16>, d_vectors: &Matrix<f32>) -> Result<()> {
        let (grid, scales, starts) = ([pool.vectors.rows(), 1, 1], pointer(pool.scales), pointer(pool.starts));
        launch!(self.pool[1], grid, view(d_x), view(d_vectors), view(pool.vectors), scales, starts)
    }

    fn contrastive_loss(&self, loss: &Loss) -> Result<()> {
        for sums in [&loss.losses, &loss.d_queries, &loss.d_documents] {
            self.zero_bytes(&sums.as_bytes())?;
        }
        let by_warps = |rows: usize| [rows.div_ceil(8), 1, 1];
        loss.widths().try_for_each(|(width, share)| {
            let (arguments, documents) = (arguments::Loss::new(loss, width, share), view(&loss.documents).cut(width));
            launch!(self.loss_rows[0], by_warps(loss.of_rows.cols()), arguments)?;
            for run in runs(loss.queries.rows(), loss.scores.rows()) {
                let (first, scores) = (int(run.start), loss.scores.slice(0..run.len()));
                let (tiles, queries) = (exact_grid(scores.shape()), view(&loss.queries.slice(run)).cut(width));
                launch!(self.similarities, tiles, view(&scores), queries, documents)?;
                launch!(self.loss[0], by_warps(scores.rows()), arguments, view(&scores), first)?;
                let grid = [tiles[0] + tiles[1], width.div_ceil(EXACT_SIDE), 1];
                launch!(self.loss[1], grid, arguments, view(&scores), first)?;
            }
            launch!(self.loss_rows[1], by_warps(loss.of_rows.cols()), arguments)
        })
    }

    fn adamw(&self, parameters: &Parameters, update: Update, norm: &Matrix<f32>) -> Result<()> {
        let grid = [parameters.values.count().div_ceil(1024).min(1024), 1, 1];
        let adamw = arguments::AdamW::new(parameters, update, &self.partials, norm);
        launch!(self.gradient_squares, grid, adamw)?;
        launch!(self.adamw, grid, adamw)
    }

    fn merge(&self, merged: &Matrix<bf16>, weight: &Matrix<f32>, b: &Matrix<f32>, a: &Matrix<f32>) -> Result<()> {
        launch!(self.merge, exact_grid(merged.shape()), view(merged), view(weight), view(b), view(a))
    }

    fn similarities(&self, scores: &Matrix<f32>, queries: &Matrix<f32>, documents: &Matrix<f32>) -> Result<()> {
        launch!(self.similarities, exact_grid(scores.shape()), view(scores), view(queries), view(documents))
    }
}
