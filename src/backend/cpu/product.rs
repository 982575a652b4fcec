//! The products. Threads take tiles of the output; no sum is split between them, so the result does not depend on
//! how many there are.

use std::cell::RefCell;
use std::ops::Range;

use half::bf16;
use rayon::prelude::*;

use super::dense::Dense;
use super::engine::{Engine, Integers};
use super::integer;
use super::numbers::{AHEAD, Number, map, normal_cdf, normal_density, rotate, runs, sigmoid, update, vectorised};
use crate::backend::{Activation, ActivationGradient, Direction, Epilogue, GATE_RUN, IntegerTerm, Matrix, Product};

/// The largest tile. Each tile copies its operands, so large ones copy less. Half of one is whole runs of gate and up.
const TILE_ROWS: usize = 512;
const TILE_COLS: usize = 384;

struct Tile<'a> {
    rows: Range<usize>,
    cols: Range<usize>,
    sums: &'a mut [f32],
}

impl Tile<'_> {
    /// Adds this tile's share of `left · right`.
    fn add<T>(&mut self, left: Dense<T>, right: Dense<T>, multiply: impl Fn(Dense<T>, Dense<T>, &mut [f32])) {
        let depth = left.shape().1;
        multiply(left.part(self.rows.clone(), 0..depth), right.part(0..depth, self.cols.clone()), self.sums);
    }

    fn add_bf16(&mut self, engine: &dyn Engine, left: Dense<bf16>, right: Dense<bf16>) {
        self.add(left, right, |left, right, sums| engine.multiply(left, right, sums));
    }

    fn add_f32(&mut self, left: Dense, right: Dense) {
        self.add(left, right, |left, right, sums| left.multiply_widened(right, sums));
    }
}

/// Lets `add` fill each tile of a sum, then calls `finish(row, first column, values)` on each of its rows.
fn tiled(
    (rows, cols): (usize, usize),
    add: impl Fn(&mut Tile) + Sync,
    finish: impl Fn(usize, usize, &mut [f32]) + Sync,
) {
    thread_local!(static SUMS: RefCell<Vec<f32>> = RefCell::default());
    // Tiles of equal height, as large as may be, in a number that keeps every thread busy.
    let (mut down, threads) = (rows.div_ceil(TILE_ROWS), rayon::current_num_threads());
    let across = runs(cols, if down * (cols / TILE_COLS) >= 2 * threads { TILE_COLS } else { TILE_COLS / 2 });
    while !(down * across.len()).is_multiple_of(threads) && rows / (down + 1) >= TILE_ROWS / 4 {
        down += 1;
    }
    let down = runs(rows, rows.div_ceil(down));
    (0..down.len() * across.len()).into_par_iter().with_max_len(1).for_each(|index| {
        let (rows, cols) = (down[index / across.len()].clone(), across[index % across.len()].clone());
        SUMS.with_borrow_mut(|sums| {
            sums.clear();
            sums.resize(rows.len() * cols.len(), 0.0);
            add(&mut Tile { rows: rows.clone(), cols: cols.clone(), sums });
            rows.zip(sums.chunks_mut(cols.len())).for_each(|(row, values)| finish(row, cols.start, values));
        });
    });
}

pub fn multiply(engine: &dyn Engine, integers: &dyn Integers, product: &Product) {
    let add = |tile: &mut Tile| {
        if let Some(IntegerTerm { x, w }) = product.integer {
            let scales = [&x.scales.view().values[tile.rows.clone()], &w.scales.view().values[tile.cols.clone()]];
            tile.add(x.values.view(), w.values.view().transposed(), |x, w, sums| {
                integer::multiply(integers, x, w, scales, sums)
            });
        }
        for term in product.terms {
            let w = if product.direction == Direction::Forward { term.w.view().transposed() } else { term.w.view() };
            tile.add_bf16(engine, term.x.view(), w);
        }
    };
    let shape = product.shape();
    let bias = product.bias.map_or_else(|| vec![0.0; shape.1], |bias| bias.row(0));
    let extras = match product.epilogue {
        Epilogue::Add(extra) | Epilogue::Activate(_, Some(extra)) | Epilogue::ActivateBackward(_, extra) => vec![extra],
        Epilogue::AddCarrying(residual, carry) => vec![residual, carry],
        _ => vec![],
    };
    // What the epilogue touches, and how many of its columns go with two of the sum's.
    let touched: Vec<_> = extras.into_iter().chain([product.out]).map(|it| (it, 2 * it.cols() / shape.1)).collect();
    tiled(shape, add, |row, col, values| {
        for (matrix, two) in &touched {
            matrix.prefetch(row + AHEAD, col * two / 2..(col + values.len()) * two / 2);
        }
        let by = if let Epilogue::Scale(by) = product.epilogue { by } else { 1.0 };
        update(values, &bias[col..], move |sum, bias| bf16::round(sum).widen() * by + bias);
        finish(product.out, product.epilogue, row, col, values);
    });
}

/// The epilogue by itself, on one row.
pub fn activate_backward(of: &ActivationGradient, row: usize) {
    let epilogue = Epilogue::ActivateBackward(of.activation, of.input);
    for (index, values) in of.d_output.row(row).chunks_mut(TILE_COLS).enumerate() {
        finish(of.d_input, epilogue, row, index * TILE_COLS, values);
    }
}

fn finish(out: &Matrix<bf16>, epilogue: Epilogue, row: usize, col: usize, values: &mut [f32]) {
    if let Epilogue::Activate(_, Some(input)) = epilogue {
        input.store(row, col, values);
    }
    match epilogue {
        Epilogue::Store | Epilogue::Scale(_) => {}
        Epilogue::Add(residual) => update(values, &residual.view().line(row)[col..], |sum, residual| sum + residual),
        Epilogue::AddCarrying(residual, carry) => {
            for added in [residual, carry] {
                update(values, &added.view().line(row)[col..], |sum, added| sum + added);
            }
            carry.store_with(row, col, values, |sum| bf16::round(sum - bf16::round(sum).widen()));
        }
        Epilogue::Rope(rope) => rotate(values, rope, row, col, 1.0),
        Epilogue::Activate(Activation::Gelu, _) => map(values, |x| x * normal_cdf(x)),
        Epilogue::ActivateBackward(Activation::Gelu, input) => {
            update(values, &input.view().line(row)[col..], |d_y, x| d_y * (normal_cdf(x) + x * normal_density(x)));
        }
        Epilogue::Activate(Activation::SwiGlu, _) => {
            let mut y = [0.0; TILE_COLS / 2];
            swiglu(&mut y, values);
            return out.store(row, col / 2, &y[..values.len() / 2]);
        }
        Epilogue::ActivateBackward(Activation::SwiGlu, input) => {
            let pairs = &mut [0.0; 2 * TILE_COLS][..2 * values.len()];
            input.load(row, 2 * col, pairs);
            swiglu_backward(pairs, values);
            return out.store(row, 2 * col, pairs);
        }
    }
    out.store(row, col, values);
}

fn swiglu(y: &mut [f32], pairs: &[f32]) {
    vectorised(
        #[inline(always)]
        || {
            for (y, pair) in y.as_chunks_mut::<GATE_RUN>().0.iter_mut().zip(pairs.chunks_exact(2 * GATE_RUN)) {
                let (gates, ups) = pair.split_at(GATE_RUN);
                for ((y, &gate), up) in y.iter_mut().zip(gates).zip(ups) {
                    *y = gate * sigmoid(gate) * up;
                }
            }
        },
    );
}

/// Replaces runs of gate and up by their gradients.
fn swiglu_backward(pairs: &mut [f32], d_y: &[f32]) {
    vectorised(
        #[inline(always)]
        || {
            for (pair, d_y) in pairs.chunks_exact_mut(2 * GATE_RUN).zip(d_y.as_chunks::<GATE_RUN>().0) {
                let (gates, ups) = pair.split_at_mut(GATE_RUN);
                for ((gate, up), d_y) in gates.iter_mut().zip(ups).zip(*d_y) {
                    let s = sigmoid(*gate);
                    (*gate, *up) = (d_y * *up * s * (1.0 + *gate * (1.0 - s)), d_y * *gate * s);
                }
            }
        },
    );
}

pub fn accumulate_outer(engine: &dyn Engine, gradient: &Matrix<f32>, x: &Matrix<bf16>, y: &Matrix<bf16>) {
    let add = |tile: &mut Tile| tile.add_bf16(engine, x.view().transposed(), y.view());
    tiled(gradient.shape(), add, |row, col, values| store_sum(gradient, gradient, row, col, values));
}

pub fn merge(merged: &Matrix<bf16>, weight: &Matrix<f32>, b: &Matrix<f32>, a: &Matrix<f32>) {
    let add = |tile: &mut Tile| tile.add_f32(b.view(), a.view());
    tiled(merged.shape(), add, |row, col, values| store_sum(merged, weight, row, col, values));
}

pub fn similarities(scores: &Matrix<f32>, queries: &Matrix<f32>, documents: &Matrix<f32>) {
    let add = |tile: &mut Tile| tile.add_f32(queries.view(), documents.view().transposed());
    tiled(scores.shape(), add, |row, col, values| scores.store(row, col, values));
}

/// `out = base + values`, on part of a row.
fn store_sum<T: Number>(out: &Matrix<T>, base: &Matrix<f32>, row: usize, col: usize, values: &mut [f32]) {
    update(values, &base.block(row..row + 1, col..col + values.len()), |change, base| base + change);
    out.store(row, col, values);
}
