//! Each operation of a training step by itself, at a real model's shape, beside its floor: the longer of its
//! arithmetic at the card's rate for large products, and its traffic at the card's rate for large copies.
//!
//! Bytes count each input and output once. Operands stay in place between calls, so small ones may come from the cache.

mod common;

use std::time::Instant;

use anyhow::Result;
use clap::Parser;
use common::{Shape, config, defaults};
use half::bf16;
use kern_train::backend::{
    ActivationGradient, Arena, Attention, Choice, Device, Direction, Epilogue, IntegerTerm, Loss, Matrix, Norm, Number,
    Parameters, Product, Quantised, Rope, Term, Update, spans,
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

    /// The depths are those of frozen weights, and `LORA`. An INT8 product has only the first of the frozen ones.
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

    fn layer(&self, config: &Config, lengths: &[usize]) -> Result<()> {
        use Direction::{Backward, Forward};
        let (device, tokens) = (&self.device, lengths.iter().sum());
        let (hidden, inner, query, key) = (config.hidden, config.inner, config.query_width(), config.key_width());
        let fanned = inner * config.activation.fan_in();
        let rows = |cols| self.random::<bf16>(tokens, cols);
        let (x, y, d_y, narrow) = (rows(hidden)?, rows(hidden)?, rows(hidden)?, rows(LORA)?);
        let (qkv, d_qkv, attended, d_attended) =
            (rows(query + 2 * key)?, rows(query + 2 * key)?, rows(query)?, rows(query)?);
        let (activated, gate_up, d_gate_up, wide) = (rows(inner)?, rows(fanned)?, rows(fanned)?, qkv.cols());
        let positions: Vec<u32> = lengths.iter().flat_map(|&length| 0..length as u32).collect();
        let rope = Rope {
            table: self.random(256, config.head)?,
            positions: self.upload(&positions, 1)?,
            columns: query + key,
        };

        let activate = Epilogue::Activate(config.activation, Some(&gate_up));
        let activate_backward = Epilogue::ActivateBackward(config.activation, &gate_up);
        self.product("qkv + LoRA, RoPE", Forward, &qkv, wide, &[hidden, LORA], Epilogue::Rope(&rope))?;
        self.product("gate and up, activation", Forward, &activated, fanned, &[hidden], activate)?;
        self.product("down + out, residual", Forward, &y, hidden, &[inner, query], Epilogue::AddCarrying(&x, &d_y))?;
        if self.args.int8 {
            self.product("backward down", Backward, &activated, inner, &[hidden], Epilogue::Store)?;
        } else {
            self.product("backward down, activation", Backward, &d_gate_up, inner, &[hidden], activate_backward)?;
        }
        self.product("backward out", Backward, &d_attended, query, &[hidden], Epilogue::Store)?;
        self.product("backward gate, up, qkv + LoRA", Backward, &y, hidden, &[fanned, wide, LORA], Epilogue::Store)?;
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
        let copy = self.args.int8.then(|| self.quantised(&y)).transpose()?;
        let (copy, copied) = (copy.as_ref(), usize::from(self.args.int8));
        self.time("norm", 0, (4 + copied) * x.count(), || device.normalise(&y, copy, &x, &norm))?;
        let backward = || device.normalise_backward(&y, copy, &d_y, &x, Some(&residual), &norm);
        self.time("backward norm", 0, (8 + copied) * x.count(), backward)?;
        if !self.args.int8 {
            return Ok(());
        }
        for x in [&attended, &activated] {
            let to = self.quantised(x)?;
            self.time(&format!("quantise {}", x.cols()), 0, 3 * x.count(), || device.quantise(&to, x))?;
        }
        let (to, activation) = (self.quantised(&d_gate_up)?, config.activation);
        let of =
            ActivationGradient { activation, input: &gate_up, d_output: &activated, d_input: &d_gate_up, keep: false };
        let bytes = 2 * activated.count() + 3 * gate_up.count();
        self.time("backward activation, quantise", 0, bytes, || device.quantise_gradient(&to, &of))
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
            cuts: Vec::new(),
            of_rows: self.random(2, 3 * batch)?,
            losses: self.random(batch, 1)?,
            scores: self.random(batch.min(512), 2 * batch)?,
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
    let (shape, batch) = defaults();
    let (shape, batch) = (args.shape.unwrap_or(shape), args.batch.unwrap_or(batch));
    let (config, lengths) =
        (Config::parse(&config(shape))?, LENGTHS.into_iter().cycle().take(3 * batch).collect::<Vec<_>>());
    println!("{shape:?} on {}, {} tokens", device.name(), lengths.iter().sum::<usize>());
    println!("{:56}{:>10}{:>10}{:>9}{:>10}", "operation", "µs", "TFLOP/s", "GB/s", "floor µs");
    let bench = Bench { fence: device.allocate(256)?.take(1, 1), device, args };
    bench.layer(&config, &lengths)?;
    bench.loss_and_optimiser(&config, batch)
}
