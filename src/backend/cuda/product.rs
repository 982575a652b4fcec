//! The table of product kernels, and the choice among them.

use std::sync::Arc;

use anyhow::Result;
use cudarc::driver::sys;
use half::bf16;

use super::arguments::Epilogue;
use super::module::{Kernel, Module, View, int, pointer, view};
use super::queue::{Queue, launch};
use crate::backend::{Direction, Matrix, Product};

const MAX_TERMS: usize = 4;
const BAND_BYTES: usize = 16 << 20;

/// A kernel's name without its direction, the rows and columns of a block's tile, its threads and shared KiB.
struct Instance(&'static str, usize, usize, u32, usize);

const NARROW: Instance = Instance("narrow", 64, 64, 128, 64);
const WIDE: Instance = Instance("wide", 128, 256, 256, 96);
const HOPPER: [Instance; 4] = [
    Instance("hopper_256", 128, 256, 384, 225),
    Instance("hopper_192", 128, 192, 384, 225),
    Instance("hopper_128", 128, 128, 384, 225),
    Instance("hopper_64", 128, 64, 384, 225),
];

/// The width of the boxes that the Hopper kernels load, and the blocks in one of their clusters.
const BOX: usize = 64;
const PAIR: usize = 2;

/// `accumulate_outer` has room for this many tiles of partial sums.
pub const PARTIAL_TILES: usize = 256;
pub const PARTIAL_TILE: usize = NARROW.1 * NARROW.2;

struct Tiled {
    forward: Kernel,
    backward: Kernel,
    rows: usize,
    cols: usize,
}

impl Tiled {
    fn load(module: &Arc<Module>, &Instance(name, rows, cols, threads, shared): &Instance) -> Result<Self> {
        let kernel = |direction| module.kernel(&format!("{name}_{direction}"), threads, shared << 10);
        Ok(Self { forward: kernel("forward")?, backward: kernel("backward")?, rows, cols })
    }

    /// This suits a block to each multiprocessor. Smaller blocks would crowd onto the first ones to fall idle.
    fn starting_early(mut self) -> Self {
        (self.forward.starts_early, self.backward.starts_early) = (true, true);
        self
    }

    fn kernel(&self, direction: Direction) -> &Kernel {
        if direction == Direction::Forward { &self.forward } else { &self.backward }
    }
}

pub struct Products {
    narrow: Tiled,
    wide: Tiled,
    /// Empty on other cards.
    hopper: Vec<Tiled>,
    outer: Kernel,
    multiprocessors: usize,
}

#[repr(C)]
#[derive(Default)]
struct Terms {
    x: [View; MAX_TERMS],
    w: [View; MAX_TERMS],
}

#[repr(C)]
struct MappedTerms {
    x: [sys::CUtensorMap; MAX_TERMS],
    w: [sys::CUtensorMap; MAX_TERMS],
    steps: [i32; MAX_TERMS],
}

impl Products {
    pub fn load(queue: &Arc<Queue>, on_hopper: bool) -> Result<Self> {
        let module = Module::load(queue, "product_sm80")?;
        let mut hopper = Vec::new();
        if on_hopper {
            let module = Module::load(queue, "product_sm90")?;
            hopper = HOPPER
                .iter()
                .map(|instance| Tiled::load(&module, instance).map(Tiled::starting_early))
                .collect::<Result<_>>()?;
        }
        Ok(Self {
            narrow: Tiled::load(&module, &NARROW)?,
            wide: Tiled::load(&module, &WIDE)?,
            hopper,
            outer: module.kernel("accumulate_outer", NARROW.3, NARROW.4 << 10)?,
            multiprocessors: queue
                .context
                .attribute(sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?
                as _,
        })
    }

    pub fn on_hopper(&self) -> bool {
        !self.hopper.is_empty()
    }

    /// Every tile sums along the depth in the same order, so a row's result does not depend on how many there are.
    pub fn multiply(&self, product: &Product) -> Result<()> {
        match product.shape().1 {
            _ if self.on_hopper() => self.multiply_on_hopper(product),
            cols if cols <= self.narrow.cols => self.multiply_on(&self.narrow, product),
            _ => self.multiply_on(&self.wide, product),
        }?;
        self.outer.queue().label(|| describe(product));
        Ok(())
    }

    fn multiply_on(&self, tiled: &Tiled, product: &Product) -> Result<()> {
        let (rows, cols) = product.shape();
        let mut terms = Terms::default();
        for (i, [x, w]) in operands(product).enumerate() {
            (terms.x[i], terms.w[i]) = (view(&x), view(&w));
        }
        let tiles = rows.div_ceil(tiled.rows) * cols.div_ceil(tiled.cols);
        launch!(
            tiled.kernel(product.direction),
            [tiles, 1, 1],
            terms,
            Epilogue::new(product, band(product, tiled.rows))
        )
    }

    fn multiply_on_hopper(&self, product: &Product) -> Result<()> {
        let (rows, cols) = product.shape();
        let clusters = (self.multiprocessors / PAIR).max(1);
        let tiles = |tiled: &Tiled| rows.div_ceil(PAIR * tiled.rows) * cols.div_ceil(tiled.cols);
        // A wave's time grows with its width, plus a constant for reading x, which favours the wider tile.
        let cost = |tiled: &&Tiled| tiles(tiled).div_ceil(clusters) * (tiled.cols + 32);
        let tiled = self.hopper.iter().min_by_key(cost).expect("the Hopper kernels are loaded");
        let unused = [sys::CUtensorMap { opaque: [0; 16] }; MAX_TERMS];
        let mut terms = MappedTerms { x: unused, w: unused, steps: [0; MAX_TERMS] };
        for (i, [x, w]) in operands(product).enumerate() {
            (terms.x[i], terms.w[i]) = (tensor_map(&x, tiled.rows)?, tensor_map(&w, BOX)?);
            terms.steps[i] = int(x.cols().div_ceil(BOX));
        }
        let grid = [PAIR * tiles(tiled).min(clusters), 1, 1];
        launch!(tiled.kernel(product.direction), grid, terms, Epilogue::new(product, band(product, PAIR * tiled.rows)))
    }

    pub fn accumulate_outer(
        &self,
        gradient: &Matrix<f32>,
        [x, y]: [&Matrix<bf16>; 2],
        partials: &Matrix<f32>,
        arrivals: &Matrix<u32>,
    ) -> Result<()> {
        assert_eq!((gradient.shape(), x.rows()), ((x.cols(), y.cols()), y.rows()));
        let (down, across) = (x.cols().div_ceil(self.narrow.rows), y.cols().div_ceil(self.narrow.cols));
        // Enough blocks to fill the card, each with enough tokens to fill its pipeline.
        let shares = (PARTIAL_TILES / (down * across)).min(x.rows() / 256).clamp(1, 16);
        let grid = [across, down, shares];
        launch!(self.outer, grid, view(gradient), view(x), view(y), pointer(partials), pointer(arrivals))
    }
}

/// The rows of tiles in a band: as many as keep their x in L2 while w streams past, in bands of equal height.
fn band(product: &Product, tile_rows: usize) -> usize {
    let bytes = tile_rows * operands(product).map(|[x, _]| 2 * x.cols()).sum::<usize>();
    let (down, most) = (product.out.rows().div_ceil(tile_rows), (BAND_BYTES / bytes).max(8));
    down.div_ceil(down.div_ceil(most))
}

/// Each term's x and w. The kernels move INT8 operands as if each two values were one bf16.
fn operands<'a>(product: &'a Product) -> impl Iterator<Item = [Matrix<bf16>; 2]> + 'a {
    let integer = product.integer.map(|term| [term.x, term.w].map(|of| of.values.cast()));
    integer.into_iter().chain(product.terms.iter().map(|term| [term.x.clone(), term.w.clone()]))
}

/// As in "Forward product, 2048 + 32 to 3072".
fn describe(product: &Product) -> String {
    let integer = product.integer.map(|term| format!("{} INT8", term.x.values.cols()));
    let depths: Vec<_> =
        integer.into_iter().chain(product.terms.iter().map(|term| term.x.cols().to_string())).collect();
    format!("{:?} product, {} to {}", product.direction, depths.join(" + "), product.shape().1)
}

/// Describes `matrix` to TMA: swizzled boxes of `rows` x 64, with zeros outside.
fn tensor_map(matrix: &Matrix<bf16>, rows: usize) -> Result<sys::CUtensorMap> {
    let mut map = sys::CUtensorMap { opaque: [0; 16] };
    let (sides, row_bytes) = ([matrix.cols() as u64, matrix.rows() as u64], [2 * matrix.cols() as u64]);
    // SAFETY: each array has the length that two dimensions call for.
    unsafe {
        sys::cuTensorMapEncodeTiled(
            &mut map,
            sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
            2,
            pointer(matrix) as _,
            sides.as_ptr(),
            row_bytes.as_ptr(),
            [BOX as u32, rows as u32].as_ptr(),
            [1; 2].as_ptr(),
            sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
            sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
            sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    }
    .result()?;
    Ok(map)
}
