//! Each operation of a training step by itself, at a real model's shape, with its rates of arithmetic and traffic.
//!
//! Bytes count each input and output once. Operands stay in place between calls, so small ones may come from the cache.

mod common;

use std::time::Instant;

use anyhow::Result;
use clap::Parser;
use common::{Shape, config};
use half::bf16;
use kern_train::backend::{
    Activation, Arena, Attention, Choice, Device, Direction, Epilogue, Loss, Matrix, Norm, Number, Parameters, Product,
    Rope, Term, Update, has_card, spans,
};
use kern_train::model::Config;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

/// The lengths of a triplet in English and of one in an Indic language.
const LENGTHS: [usize; 6] = [10, 88, 90, 19, 196, 199];
/// The width of a fused adapter of rank 16 on q and v.
const LORA: usize = 32;

/// Without flags: the paper's shape at batch 32 on a card, and SmolLM2's at batch 8 on a CPU.
#[derive(Parser)]
struct Args {
    #[arg(long)]
    shape: Option<Shape>,
    #[arg(long)]
    batch: Option<usize>,
    /// cargo passes this
    #[arg(long, hide = true)]
    bench: bool,
}

struct Bench {
    device: Device,
    /// Reading this waits for the device.
    fence: Matrix<f32>,
}

impl Bench {
    fn upload<T: bytemuck::Pod>(&self, values: &[T], cols: usize) -> Result<Matrix<T>> {
        let mut arena = self.device.allocate(Arena::measure(|arena| arena.take::<T>(1, values.len())))?;
        self.device.upload(&mut arena, values, cols)
    }

    /// Not zeros, on which a card draws less power and runs faster.
    fn random<T: Number>(&self, rows: usize, cols: usize) -> Result<Matrix<T>> {
        let mut rng = ChaCha8Rng::seed_from_u64(0);
        let period: Vec<T> = (0..100_003).map(|_| T::round(rng.random_range(-0.1..0.1))).collect();
        self.upload(&period.into_iter().cycle().take(rows * cols).collect::<Vec<_>>(), cols)
    }

    /// Doubles the number of calls until they fill half a second, which also warms the device up.
    fn time(&self, name: &str, flop: usize, bytes: usize, call: impl Fn() -> Result<()>) -> Result<()> {
        let (mut calls, mut seconds) = (0, 0.0);
        while seconds < 0.5 {
            calls = (2 * calls).max(1);
            let start = Instant::now();
            (0..calls).try_for_each(|_| call())?;
            self.device.read(&self.fence)?;
            seconds = start.elapsed().as_secs_f64();
        }
        let rate = |amount: usize| amount as f64 * f64::from(calls) / seconds;
        println!("{name:34}{:12.1}{:10.3}{:9.1}", 1e6 / rate(1), rate(flop) / 1e12, rate(bytes) / 1e9);
        Ok(())
    }

    fn product(
        &self,
        name: &str,
        direction: Direction,
        out: &Matrix<bf16>,
        cols: usize,
        depths: &[usize],
        epilogue: Epilogue,
    ) -> Result<()> {
        let weight =
            |depth| if direction == Direction::Forward { self.random(cols, depth) } else { self.random(depth, cols) };
        let operands = depths
            .iter()
            .map(|&depth| Ok((self.random(out.rows(), depth)?, weight(depth)?)))
            .collect::<Result<Vec<_>>>()?;
        let terms: Vec<Term> = operands.iter().map(|(x, w)| Term { x, w }).collect();
        let extra = match epilogue {
            Epilogue::Add(extra) | Epilogue::Activate(_, Some(extra)) | Epilogue::ActivateBackward(_, extra) => {
                extra.count()
            }
            _ => 0,
        };
        let depth: usize = depths.iter().sum();
        let (flop, bytes) = (2 * out.rows() * cols * depth, 2 * ((out.rows() + cols) * depth + out.count() + extra));
        self.time(name, flop, bytes, || {
            self.device.multiply(&Product { out, terms: &terms, direction, bias: None, epilogue })
        })
    }

    fn layer(&self, config: &Config, lengths: &[usize]) -> Result<()> {
        use Direction::{Backward, Forward};
        let (device, tokens) = (&self.device, lengths.iter().sum());
        let (hidden, inner, query, key) = (config.hidden, config.inner, config.query_width(), config.key_width());
        let rows = |cols| self.random::<bf16>(tokens, cols);
        let (x, y, d_y, narrow) = (rows(hidden)?, rows(hidden)?, rows(hidden)?, rows(LORA)?);
        let (qkv, d_qkv, attended, d_attended) =
            (rows(query + 2 * key)?, rows(query + 2 * key)?, rows(query)?, rows(query)?);
        let (activated, gate_up, d_gate_up, wide) = (rows(inner)?, rows(2 * inner)?, rows(2 * inner)?, qkv.cols());
        let positions: Vec<u32> = lengths.iter().flat_map(|&length| 0..length as u32).collect();
        let rope = Rope {
            table: self.random(256, config.head)?,
            positions: self.upload(&positions, 1)?,
            columns: query + key,
        };

        let swiglu = Epilogue::Activate(Activation::SwiGlu, Some(&gate_up));
        let swiglu_backward = Epilogue::ActivateBackward(Activation::SwiGlu, &gate_up);
        self.product("qkv + LoRA, RoPE", Forward, &qkv, wide, &[hidden, LORA], Epilogue::Rope(&rope))?;
        self.product("gate and up, SwiGLU", Forward, &activated, 2 * inner, &[hidden], swiglu)?;
        self.product("out + down, residual", Forward, &y, hidden, &[query, inner], Epilogue::Add(&x))?;
        self.product("backward down, SwiGLU", Backward, &d_gate_up, inner, &[hidden], swiglu_backward)?;
        self.product("backward out", Backward, &d_attended, query, &[hidden], Epilogue::Store)?;
        self.product("backward gate, up, qkv + LoRA", Backward, &y, hidden, &[2 * inner, wide, LORA], Epilogue::Store)?;
        self.product("LoRA's a", Forward, &narrow, LORA, &[hidden], Epilogue::Scale(2.0))?;
        self.product("backward LoRA's b", Backward, &narrow, LORA, &[wide], Epilogue::Scale(2.0))?;
        for (name, left, right) in [("gradient of a", &narrow, &x), ("gradient of b", &qkv, &narrow)] {
            let (gradient, bytes) = (self.random(left.cols(), right.cols())?, 2 * (left.count() + right.count()));
            self.time(name, 2 * tokens * gradient.count(), bytes, || device.accumulate_outer(&gradient, left, right))?;
        }

        let (log_sums, deltas) = (&self.random(config.heads, tokens)?, self.random(config.heads, tokens)?);
        let spans = &self.upload(&spans(lengths.iter().copied()), 3)?;
        let attention =
            Attention { qkv: &qkv, out: &attended, log_sums, spans, head: config.head, causal: true, window: None };
        let (flop, bytes) =
            (2 * query * lengths.iter().map(|n| n * (n + 1)).sum::<usize>(), 2 * tokens * (wide + query));
        self.time("attention", flop, bytes, || device.attend(&attention))?;
        let backward = || device.attend_backward(&attention, &d_qkv, &d_attended, &deltas, Some(&rope));
        self.time("backward attention", flop * 5 / 2, 2 * bytes, backward)?;

        let norm = Norm { weight: self.random(1, hidden)?, bias: None, epsilon: 1e-5, centred: config.centred_norm };
        let residual = rows(hidden)?;
        self.time("norm", 0, 4 * x.count(), || device.normalise(&y, &x, &norm))?;
        self.time("backward norm", 0, 8 * x.count(), || device.normalise_backward(&y, &d_y, &x, Some(&residual), &norm))
    }

    fn loss_and_optimiser(&self, config: &Config, batch: usize) -> Result<()> {
        let (hidden, words) = (config.hidden, (2 * batch).div_ceil(32));
        let loss = Loss {
            queries: self.random(batch, hidden)?,
            documents: self.random(2 * batch, hidden)?,
            targets: self.upload(&(0..batch as u32).collect::<Vec<_>>(), 1)?,
            log_counts: self.random(2 * batch, 1)?,
            excluded: self.upload(&vec![0; batch * words], words)?,
            temperature: 0.05,
            losses: self.random(batch, 1)?,
            log_sums: self.random(batch, 1)?,
            d_queries: self.random(batch, hidden)?,
            d_documents: self.random(2 * batch, hidden)?,
        };
        self.time("loss and its gradient", 12 * batch * batch * hidden, 24 * batch * hidden, || {
            self.device.contrastive_loss(&loss)
        })?;

        let count = config.layers.len() * LORA * (hidden + config.query_width() + 2 * config.key_width());
        let [values, gradients, means] = [self.random(1, count)?, self.random(1, count)?, self.random(1, count)?];
        let (squares, live) = (self.upload(&vec![1.0; count], count)?, self.upload(&vec![1; count], count)?);
        let parameters = Parameters { values, rounded: self.random(1, count)?, gradients, means, squares, live };
        let update = Update { rate: 1e-4, weight_decay: 0.0, clip: 1.0, step: 1 };
        self.time("clipping and AdamW", 0, 35 * count, || self.device.adamw(&parameters, update, &self.fence))
    }
}

fn main() -> Result<()> {
    let (args, device) = (Args::parse(), Choice::Auto.open()?);
    let (shape, batch) = if has_card() { (Shape::Aya, 32) } else { (Shape::Smol, 8) };
    let (shape, batch) = (args.shape.unwrap_or(shape), args.batch.unwrap_or(batch));
    let (config, lengths) =
        (Config::parse(&config(shape))?, LENGTHS.into_iter().cycle().take(3 * batch).collect::<Vec<_>>());
    println!("{shape:?} on {}, {} tokens", device.name(), lengths.iter().sum::<usize>());
    println!("{:34}{:>12}{:>10}{:>9}", "operation", "µs", "TFLOP/s", "GB/s");
    let bench = Bench { fence: device.allocate(256)?.take(1, 1), device };
    bench.layer(&config, &lengths)?;
    bench.loss_and_optimiser(&config, batch)
}
