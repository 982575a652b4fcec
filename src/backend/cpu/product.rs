//! The products. Threads take tiles of the output, widen the operands block by block, and call the library's f32
//! product; no sum is split between threads, so the result does not depend on how many there are.

use std::ops::Range;

use half::bf16;
use rayon::prelude::*;

use super::numbers::{Dense, Number, normal_cdf, normal_density, rotate, runs, scale, sigmoid, update};
use crate::backend::{Activation, Direction, Epilogue, GATE_RUN, Matrix, Product};

/// A tile is whole runs of gate and up, and its operands fit in L2.
const TILE_ROWS: usize = 512;
const TILE_COLS: usize = 192;
const DEPTH: usize = 256;

/// The library sums in another order for outputs of this many values or fewer. Padding past it keeps a row's
/// result independent of the rows around it.
const SMALL_OUTPUT: usize = 256;

#[derive(Default)]
struct Tile {
    rows: Range<usize>,
    cols: Range<usize>,
    sums: Vec<f32>,
    x: Vec<f32>,
    w: Vec<f32>,
}

impl Tile {
    fn add<T: Number>(&mut self, x: &Matrix<T>, w: &Matrix<T>, direction: Direction) {
        let height = self.sums.len() / self.cols.len();
        for depths in runs(x.cols(), DEPTH) {
            x.load_block(self.rows.clone(), depths.clone(), &mut self.x);
            self.x.resize(height * depths.len(), 0.0);
            let w = if direction == Direction::Forward {
                w.load_block(self.cols.clone(), depths.clone(), &mut self.w);
                Dense::new(&self.w, depths.len()).transposed()
            } else {
                w.load_block(depths.clone(), self.cols.clone(), &mut self.w);
                Dense::new(&self.w, self.cols.len())
            };
            Dense::new(&self.x, depths.len()).multiply_into(w, &mut self.sums);
        }
    }
}

/// Lets `add` fill each tile of a sum, then calls `finish(row, first column, values)` on each of its rows.
fn tiled(
    (rows, cols): (usize, usize),
    add: impl Fn(&mut Tile) + Sync,
    finish: impl Fn(usize, usize, &mut [f32]) + Sync,
) {
    let across = runs(cols, TILE_COLS);
    // Equal tiles, as tall as may be, in a number that keeps every thread busy.
    let mut down = rows.div_ceil(TILE_ROWS);
    while !(down * across.len()).is_multiple_of(rayon::current_num_threads()) && rows / (down + 1) >= TILE_ROWS / 4 {
        down += 1;
    }
    let down = runs(rows, rows.div_ceil(down));
    (0..down.len() * across.len()).into_par_iter().for_each_init(Tile::default, |tile, index| {
        (tile.rows, tile.cols) = (down[index / across.len()].clone(), across[index % across.len()].clone());
        tile.sums.clear();
        tile.sums.resize(tile.rows.len().max(SMALL_OUTPUT / tile.cols.len() + 1) * tile.cols.len(), 0.0);
        add(tile);
        for (row, values) in tile.rows.clone().zip(tile.sums.chunks_mut(tile.cols.len())) {
            finish(row, tile.cols.start, values);
        }
    });
}

pub fn multiply(product: &Product) {
    let bias = product.bias.map(|bias| bias.row(0));
    let add = |tile: &mut Tile| product.terms.iter().for_each(|term| tile.add(term.x, term.w, product.direction));
    tiled(product.shape(), add, |row, col, values| {
        if let Epilogue::Scale(by) = product.epilogue {
            scale(values, by);
        }
        if let Some(bias) = &bias {
            update(values, &bias[col..], |sum, bias| sum + bias);
        }
        finish(product, row, col, values);
    });
}

fn finish(product: &Product, row: usize, col: usize, values: &mut [f32]) {
    let mut extra = [0.0; 2 * TILE_COLS];
    if let Epilogue::Activate(_, Some(input)) = product.epilogue {
        input.store(row, col, values);
    }
    match product.epilogue {
        Epilogue::Store | Epilogue::Scale(_) => {}
        Epilogue::Add(residual) => {
            residual.load(row, col, &mut extra[..values.len()]);
            update(values, &extra, |sum, residual| sum + residual);
        }
        Epilogue::Rope(rope) => rotate(values, rope, row, col, 1.0),
        Epilogue::Activate(Activation::Gelu, _) => values.iter_mut().for_each(|x| *x *= normal_cdf(*x)),
        Epilogue::ActivateBackward(Activation::Gelu, input) => {
            input.load(row, col, &mut extra[..values.len()]);
            update(values, &extra, |d_y, x| d_y * (normal_cdf(x) + x * normal_density(x)));
        }
        Epilogue::Activate(Activation::SwiGlu, _) => {
            for (pair, y) in values.chunks(2 * GATE_RUN).zip(extra.chunks_mut(GATE_RUN)) {
                y.copy_from_slice(&pair[..GATE_RUN]);
                update(y, &pair[GATE_RUN..], |gate, up| gate * sigmoid(gate) * up);
            }
            return product.out.store(row, col / 2, &extra[..values.len() / 2]);
        }
        Epilogue::ActivateBackward(Activation::SwiGlu, input) => {
            let pairs = &mut extra[..2 * values.len()];
            input.load(row, 2 * col, pairs);
            for (pair, d_y) in pairs.chunks_mut(2 * GATE_RUN).zip(values.chunks(GATE_RUN)) {
                let (gates, ups) = pair.split_at_mut(GATE_RUN);
                for ((gate, up), d_y) in gates.iter_mut().zip(ups).zip(d_y) {
                    let s = sigmoid(*gate);
                    (*gate, *up) = (d_y * *up * s * (1.0 + *gate * (1.0 - s)), d_y * *gate * s);
                }
            }
            return product.out.store(row, 2 * col, pairs);
        }
    }
    product.out.store(row, col, values);
}

pub fn accumulate_outer(gradient: &Matrix<f32>, x: &Matrix<bf16>, y: &Matrix<bf16>) {
    let add = |tile: &mut Tile| {
        tile.sums.truncate(tile.rows.len() * tile.cols.len());
        for tokens in runs(x.rows(), DEPTH) {
            x.load_block(tokens.clone(), tile.rows.clone(), &mut tile.x);
            y.load_block(tokens, tile.cols.clone(), &mut tile.w);
            let y = Dense::new(&tile.w, tile.cols.len());
            Dense::new(&tile.x, tile.rows.len()).transposed().multiply_into(y, &mut tile.sums);
        }
    };
    tiled(gradient.shape(), add, |row, col, values| store_sum(gradient, gradient, row, col, values));
}

pub fn merge(merged: &Matrix<bf16>, weight: &Matrix<f32>, b: &Matrix<f32>, a: &Matrix<f32>) {
    let add = |tile: &mut Tile| tile.add(b, a, Direction::Backward);
    tiled(merged.shape(), add, |row, col, values| store_sum(merged, weight, row, col, values));
}

pub fn similarities(scores: &Matrix<f32>, queries: &Matrix<f32>, documents: &Matrix<f32>) {
    let add = |tile: &mut Tile| tile.add(queries, documents, Direction::Forward);
    tiled(scores.shape(), add, |row, col, values| scores.store(row, col, values));
}

/// `out = base + values`, on part of a row.
fn store_sum<T: Number>(out: &Matrix<T>, base: &Matrix<f32>, row: usize, col: usize, values: &mut [f32]) {
    update(values, &base.block(row..row + 1, col..col + values.len()), |change, base| base + change);
    out.store(row, col, values);
}
