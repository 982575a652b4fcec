//! Adapters on the device. Each fused weight `[N, K]` has one fused adapter: `a` `[R, K]` stacks its parts' `a`, and
//! `b` `[N, R]` holds each row's `b` in its part's columns, with zeros elsewhere. `R` is padded to a multiple of 8.

use std::ops::Range;

use anyhow::Result;
use half::bf16;

use super::adapter::{Adapter, Pair};
use super::config::Config;
use super::projection::{Fused, Projection};
use crate::backend::{ALIGNMENT, Arena, Backend, Matrix, Number, Parameters};

/// The layout of one fused adapter, as a flat array: `a`, then `b`.
#[derive(Clone, Copy)]
pub struct Layout<'a> {
    pub config: &'a Config,
    pub fused: Fused,
    pub targets: &'a [Projection],
    pub rank: usize,
}

impl Layout<'_> {
    fn adapted(&self) -> impl Iterator<Item = (usize, Projection)> {
        self.fused.parts(self.config).iter().copied().enumerate().filter(|(_, part)| self.targets.contains(part))
    }

    /// `R`, which is 0 if no part is adapted.
    pub fn width(&self) -> usize {
        (self.adapted().count() * self.rank).next_multiple_of(8)
    }

    /// Where `b` starts, and where it ends. Both are aligned.
    pub fn bounds(&self) -> (usize, usize) {
        let (outputs, inputs) = self.fused.shape(self.config);
        let b = (self.width() * inputs).next_multiple_of(ALIGNMENT);
        (b, b + (outputs * self.width()).next_multiple_of(ALIGNMENT))
    }

    /// Calls `visit` with each run of a pair's values and its place in the flat array.
    fn for_each_run(&self, mut visit: impl FnMut(Projection, Run, Range<usize>)) {
        let ((outputs, inputs), width, b) = (self.fused.shape(self.config), self.width(), self.bounds().0);
        for (block, (index, part)) in self.adapted().enumerate() {
            let first = block * self.rank;
            visit(part, Run::A, first * inputs..(first + self.rank) * inputs);
            for row in 0..outputs {
                let (origin, own_row) = self.fused.origin(self.config, row);
                if origin == index {
                    let start = b + row * width + first;
                    visit(part, Run::RowOfB(own_row * self.rank..(own_row + 1) * self.rank), start..start + self.rank);
                }
            }
        }
    }

    /// Writes one layer's pairs to `flat`, which starts as zeros.
    pub fn pack(&self, adapter: &Adapter, layer: usize, flat: &mut [f32]) {
        self.for_each_run(|part, run, place| match (adapter.pairs.get(&(layer, part)), run) {
            (Some(pair), Run::A) => flat[place].copy_from_slice(&pair.a),
            (Some(pair), Run::RowOfB(row)) => flat[place].copy_from_slice(&pair.b[row]),
            (None, _) => {}
        });
    }

    fn unpack(&self, flat: &[f32], layer: usize, adapter: &mut Adapter) {
        self.for_each_run(|part, run, place| {
            let empty = || Pair { a: Vec::new(), b: vec![0.0; part.shape(self.config).0 * self.rank] };
            let pair = adapter.pairs.entry((layer, part)).or_insert_with(empty);
            match run {
                Run::A => pair.a = flat[place].to_vec(),
                Run::RowOfB(row) => pair.b[row].copy_from_slice(&flat[place]),
            }
        });
    }
}

enum Run {
    A,
    RowOfB(Range<usize>),
}

/// One fused adapter: the bf16 copy that products read, and its f32 gradient.
pub struct Lora {
    pub a: Matrix<bf16>,
    pub b: Matrix<bf16>,
    pub d_a: Matrix<f32>,
    pub d_b: Matrix<f32>,
    pub scale: f32,
}

/// The adapter that is being trained, with its optimiser state.
pub struct Trainable {
    pub parameters: Parameters,
    /// By layer and `Fused`.
    pub(super) layers: Vec<[Option<Lora>; 4]>,
    config: Config,
    targets: Vec<Projection>,
    rank: usize,
    alpha: f32,
}

impl Trainable {
    pub fn lay_out(config: &Config, targets: &[Projection], rank: usize, alpha: f32, arena: &mut Arena) -> Self {
        let layouts = Fused::ALL.map(|fused| Layout { config, fused, targets, rank });
        let rows = config.layers.len() * layouts.iter().map(|layout| layout.bounds().1).sum::<usize>() / ALIGNMENT;
        let [values, gradients, means, squares] = [(); 4].map(|()| arena.take(rows, ALIGNMENT));
        let (rounded, live) = (arena.take(rows, ALIGNMENT), arena.take(rows, ALIGNMENT));
        let mut end = 0;
        let mut lora = |layout: Layout| {
            let ((outputs, inputs), width) = (layout.fused.shape(config), layout.width());
            let (a, b) = (end, end + layout.bounds().0);
            end += layout.bounds().1;
            (width > 0).then(|| Lora {
                a: rounded.reshape(a, width, inputs),
                b: rounded.reshape(b, outputs, width),
                d_a: gradients.reshape(a, width, inputs),
                d_b: gradients.reshape(b, outputs, width),
                scale: alpha / rank as f32,
            })
        };
        let layers = config.layers.iter().map(|_| layouts.map(&mut lora)).collect();
        let parameters = Parameters { values, rounded, gradients, means, squares, live };
        Self { parameters, layers, config: config.clone(), targets: targets.to_vec(), rank, alpha }
    }

    /// `R` for each `Fused`.
    pub fn widths(&self) -> [usize; 4] {
        self.layers[0].each_ref().map(|lora| lora.as_ref().map_or(0, |lora| lora.a.rows()))
    }

    fn for_each_layout(&self, mut visit: impl FnMut(Layout, usize, Range<usize>)) {
        let mut start = 0;
        for layer in 0..self.layers.len() {
            for fused in Fused::ALL {
                let layout = Layout { config: &self.config, fused, targets: &self.targets, rank: self.rank };
                visit(layout, layer, start..start + layout.bounds().1);
                start += layout.bounds().1;
            }
        }
    }

    /// Starts from `adapter`, with no gradient and a fresh optimiser.
    pub fn start(&self, device: &dyn Backend, adapter: &Adapter) -> Result<()> {
        let Parameters { values, rounded, gradients, means, squares, live } = &self.parameters;
        let mut flags = vec![0; live.count()];
        self.for_each_layout(|layout, _, own| layout.for_each_run(|_, _, place| flags[own.start..][place].fill(1)));
        device.write(live, &flags)?;
        let flat = self.write(device, values, adapter)?;
        device.write(rounded, &flat.into_iter().map(bf16::round).collect::<Vec<_>>())?;
        [gradients, means, squares].into_iter().try_for_each(|matrix| device.zero(matrix))
    }

    /// Fills one of the flat f32 arrays in `parameters`, and returns what it wrote.
    pub fn write(&self, device: &dyn Backend, to: &Matrix<f32>, adapter: &Adapter) -> Result<Vec<f32>> {
        let mut flat = vec![0.0; to.count()];
        self.for_each_layout(|layout, layer, own| layout.pack(adapter, layer, &mut flat[own]));
        device.write(to, &flat)?;
        Ok(flat)
    }

    /// One of the flat f32 arrays in `parameters`, in the shape of an adapter.
    pub fn read(&self, device: &dyn Backend, from: &Matrix<f32>) -> Result<Adapter> {
        let (flat, mut adapter) =
            (device.read(from)?, Adapter { rank: self.rank, alpha: self.alpha, ..Adapter::default() });
        self.for_each_layout(|layout, layer, own| layout.unpack(&flat[own], layer, &mut adapter));
        Ok(adapter)
    }
}
