//! Attention. A thread takes one key-value head of one text, and goes through its queries a span at a time.

use std::ops::Range;

use half::bf16;
use rayon::prelude::*;

use super::numbers::{Dense, Number, dot, rotate, runs, scale, softmax, update};
use crate::backend::{Attention, Matrix, Rope, SPAN};

/// One key-value head of one text.
struct Group<'a> {
    attention: &'a Attention<'a>,
    tokens: Range<usize>,
    kv: usize,
    keys: Vec<f32>,
    values: Vec<f32>,
}

/// One span of one query head.
struct Weights {
    head: usize,
    tokens: Range<usize>,
    queries: Vec<f32>,
    /// The part of `keys` and `values` that these queries see.
    seen: Range<usize>,
    /// `[queries, seen keys]`
    weights: Vec<f32>,
    log_sums: Vec<f32>,
}

fn for_each_group(attention: &Attention, work: impl Fn(&Group) + Sync) {
    let (spans, kv_heads) = (attention.spans, attention.kv_heads());
    (0..spans.rows() * kv_heads).into_par_iter().for_each(|index| {
        let [start, length, top] = [0, 1, 2].map(|col| spans.get(index / kv_heads, col) as usize);
        if top == 0 {
            let (tokens, kv) = (start..start + length, index % kv_heads);
            let mut group = Group { attention, tokens, kv, keys: Vec::new(), values: Vec::new() };
            [group.keys, group.values] = group.own_heads().map(|head| group.read(attention.qkv, &group.tokens, head));
            work(&group);
        }
    });
}

impl Group<'_> {
    /// Where the keys and the values are among the heads of `qkv`.
    fn own_heads(&self) -> [usize; 2] {
        [0, self.attention.kv_heads()].map(|skipped| self.attention.heads() + skipped + self.kv)
    }

    fn read(&self, from: &Matrix<bf16>, tokens: &Range<usize>, head: usize) -> Vec<f32> {
        from.block(tokens.clone(), head * self.attention.head..(head + 1) * self.attention.head)
    }

    /// Stores one head of `tokens`, turning it back where `rope` turned it.
    fn write(&self, to: &Matrix<bf16>, tokens: &Range<usize>, head: usize, values: &mut [f32], rope: Option<&Rope>) {
        let col = head * self.attention.head;
        for (token, values) in tokens.clone().zip(values.chunks_mut(self.attention.head)) {
            if let Some(rope) = rope {
                rotate(values, rope, token, col, -1.0);
            }
            to.store(token, col, values);
        }
    }

    fn dense<'v>(&self, values: &'v [f32]) -> Dense<'v> {
        Dense::new(values, self.attention.head)
    }

    fn spans(&self) -> impl Iterator<Item = Weights> {
        let size = self.attention.heads() / self.attention.kv_heads();
        (self.kv * size..(self.kv + 1) * size)
            .flat_map(move |head| runs(self.tokens.len(), SPAN).into_iter().map(move |span| self.weigh(head, span)))
    }

    fn weigh(&self, head: usize, span: Range<usize>) -> Weights {
        let (behind, ahead) = self.attention.reach();
        let keys_of = |query: usize| query.saturating_sub(behind)..self.tokens.len().min(query + ahead + 1);
        let keys = keys_of(span.start).start..keys_of(span.end - 1).end;
        let seen = keys.start * self.attention.head..keys.end * self.attention.head;
        let tokens = self.tokens.start + span.start..self.tokens.start + span.end;
        let queries = self.read(self.attention.qkv, &tokens, head);
        let mut weights = self.dense(&queries).multiply(self.dense(&self.keys[seen.clone()]).transposed());
        scale(&mut weights, self.attention.scale());
        let masked_softmax = |(query, row): (usize, &mut [f32])| {
            let own = keys_of(query).start - keys.start..keys_of(query).end - keys.start;
            row[..own.start].fill(0.0);
            row[own.end..].fill(0.0);
            softmax(&mut row[own])
        };
        let log_sums = span.zip(weights.chunks_mut(keys.len())).map(masked_softmax).collect();
        Weights { head, tokens, queries, seen, weights, log_sums }
    }
}

pub fn forward(attention: &Attention) {
    for_each_group(attention, |group| {
        for Weights { head, tokens, seen, weights, log_sums, .. } in group.spans() {
            let mut out = Dense::new(&weights, seen.len() / attention.head).multiply(group.dense(&group.values[seen]));
            group.write(attention.out, &tokens, head, &mut out, None);
            attention.log_sums.store(head, tokens.start, &log_sums);
        }
    });
}

/// Like the kernels, it takes each softmax's shift from the stored output, and rounds what they put on tensor cores.
pub fn backward(attention: &Attention, d_qkv: &Matrix<bf16>, d_out: &Matrix<bf16>, rope: Option<&Rope>) {
    let round = |value: f32| bf16::round(value).widen();
    for_each_group(attention, |group| {
        let (mut d_keys, mut d_values) = (vec![0.0; group.keys.len()], vec![0.0; group.keys.len()]);
        for Weights { head, tokens, queries, seen, mut weights, .. } in group.spans() {
            let [out, d_out] = [attention.out, d_out].map(|matrix| group.read(matrix, &tokens, head));
            let deltas =
                out.chunks(attention.head).zip(d_out.chunks(attention.head)).map(|(out, d_out)| dot(out, d_out));
            let (width, scale) = (seen.len() / attention.head, attention.scale());
            let mut d_scores = group.dense(&d_out).multiply(group.dense(&group.values[seen.clone()]).transposed());
            for ((d_weights, weights), delta) in d_scores.chunks_mut(width).zip(weights.chunks(width)).zip(deltas) {
                update(d_weights, weights, |d_weight, weight| round(weight * (d_weight - delta) * scale));
            }
            weights.iter_mut().for_each(|weight| *weight = round(*weight));
            Dense::new(&weights, width).transposed().multiply_into(group.dense(&d_out), &mut d_values[seen.clone()]);
            let d_scores = Dense::new(&d_scores, width);
            d_scores.transposed().multiply_into(group.dense(&queries), &mut d_keys[seen.clone()]);
            group.write(d_qkv, &tokens, head, &mut d_scores.multiply(group.dense(&group.keys[seen])), rope);
        }
        for (head, mut gradient) in group.own_heads().into_iter().zip([d_keys, d_values]) {
            group.write(d_qkv, &group.tokens, head, &mut gradient, rope);
        }
    });
}
