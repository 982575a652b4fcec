//! Each operation by itself, at a real model's shape, beside its floor: the longer of its
//! arithmetic at the card's rate for large products, and its traffic at the card's rate for large copies.
//!
//! Bytes count each input and output once. Operands stay in place between calls, so small ones may come from the cache.

#[path = "../common/mod.rs"]
mod common;
mod operations;

use std::time::Instant;

use anyhow::Result;
use clap::Parser;
use common::{Shape, config, defaults};
use half::bf16;
use kern_train::backend::{
    Arena, Choice, Device, Direction, Epilogue, IntegerTerm, Matrix, Number, Product, Quantised, Term,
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
    /// Run the frozen products in INT8, whose floor is half as long
    #[arg(long)]
    int8: bool,
    /// The card's ceilings. The defaults are an H100's; benches/compare.py measures them
    #[arg(long, default_value_t = 670.0)]
    tflops: f64,
    #[arg(long, default_value_t = 3000.0)]
    gbs: f64,
    /// Time each operation for at least this long
    #[arg(long, default_value_t = 0.5)]
    seconds: f64,
    /// cargo passes this
    #[arg(long, hide = true)]
    bench: bool,
}

struct Bench {
    args: Args,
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
        self.upload(&period.repeat((rows * cols).div_ceil(period.len()))[..rows * cols], cols)
    }

    fn quantised(&self, x: &Matrix<bf16>) -> Result<Quantised> {
        let take = |arena: &mut Arena| Quantised::take(arena, x.rows(), x.cols());
        let quantised = take(&mut self.device.allocate(Arena::measure(take))?);
        self.device.quantise(&quantised, x).map(|()| quantised)
    }

    fn time(&self, name: &str, flop: usize, bytes: usize, call: impl Fn() -> Result<()>) -> Result<()> {
        self.time_at(self.args.tflops, name, flop, bytes, call)
    }

    /// Doubles the number of calls until they fill the time, which also warms the device up.
    fn time_at(&self, tflops: f64, name: &str, flop: usize, bytes: usize, call: impl Fn() -> Result<()>) -> Result<()> {
        let (mut calls, mut seconds) = (0, 0.0);
        while seconds < self.args.seconds {
            calls = (2 * calls).max(1);
            let start = Instant::now();
            (0..calls).try_for_each(|_| call())?;
            self.device.read(&self.fence)?;
            seconds = start.elapsed().as_secs_f64();
        }
        let (micros, megaflop, kilobytes) = (1e6 * seconds / f64::from(calls), flop as f64 / 1e6, bytes as f64 / 1e3);
        let floor = f64::max(megaflop / tflops, kilobytes / self.args.gbs);
        println!("{name:56}{micros:10.1}{:10.3}{:9.1}{floor:10.1}", megaflop / micros, kilobytes / micros);
        Ok(())
    }

    /// The depths are those of frozen weights, and `LORA`. An INT8 product has one frozen term.
    fn product(
        &self,
        name: &str,
        direction: Direction,
        out: &Matrix<bf16>,
        cols: usize,
        depths: &[usize],
        epilogue: Epilogue,
    ) -> Result<()> {
        let int8 = (self.args.int8 && cols > LORA).then_some(depths[0]);
        let depths: Vec<usize> = depths.iter().copied().filter(|&depth| int8.is_none() || depth == LORA).collect();
        let pair = |depth, direction| -> Result<_> {
            let w = if direction == Direction::Forward { self.random(cols, depth) } else { self.random(depth, cols) };
            Ok([self.random(out.rows(), depth)?, w?])
        };
        let mut operands = depths.iter().map(|&depth| pair(depth, direction)).collect::<Result<Vec<_>>>()?;
        operands.iter_mut().filter(|[_, w]| w.rows().min(w.cols()) > LORA).for_each(|[_, w]| self.device.pack(w));
        let terms: Vec<Term> = operands.iter().map(|[x, w]| Term { x, w }).collect();
        let integers = int8.map(|depth| pair(depth, Direction::Forward)).transpose()?;
        let integers = integers.iter().flatten().map(|of| self.quantised(of)).collect::<Result<Vec<_>>>()?;
        let integer = integers.first_chunk().map(|[x, w]| IntegerTerm { x, w });
        let extra = match epilogue {
            Epilogue::Add(extra) | Epilogue::Activate(_, Some(extra)) | Epilogue::ActivateBackward(_, extra) => {
                extra.count()
            }
            Epilogue::AddCarrying(..) => 3 * out.count(),
            _ => 0,
        };
        let (wide, narrow) = (depths.iter().sum::<usize>(), int8.unwrap_or(0));
        let (depth, bytes) = (wide + narrow, (out.rows() + cols) * (2 * wide + narrow) + 2 * (out.count() + extra));
        let name = format!("{name} {}x{cols}x{depth}", out.rows());
        let tflops = self.args.tflops * if int8.is_some() { 2.0 } else { 1.0 };
        self.time_at(tflops, &name, 2 * out.rows() * cols * depth, bytes, || {
            self.device.multiply(&Product { out, integer, terms: &terms, direction, bias: None, epilogue })
        })
    }
}

fn main() -> Result<()> {
    let (args, device) = (Args::parse(), Choice::Auto.open()?);
    let (shape, batch) = defaults();
    let (shape, batch) = (args.shape.unwrap_or(shape), args.batch.unwrap_or(batch));
    let (config, lengths) =
        (Config::parse(&config(shape))?, LENGTHS.into_iter().cycle().take(3 * batch).collect::<Vec<_>>());
    println!("{shape:?} on {}, {} tokens", device.name(), lengths.iter().sum::<usize>());
    println!("{:56}{:>10}{:>10}{:>9}{:>10}", "operation", "µs", "TFLOP/s", "GB/s", "floor µs");
    let bench = Bench { fence: device.allocate(256)?.take(1, 1), device, args };
    bench.layer(&config, &lengths)?;
    bench.ends(&config, &lengths)?;
    bench.outside_steps(&config)?;
    bench.loss_and_optimiser(&config, batch)
}
