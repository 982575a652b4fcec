//! Attention. A thread takes one key-value head of one text, and goes through its queries a span at a time.

use std::ops::Range;

use half::bf16;
use rayon::prelude::*;

use super::dense::Dense;
use super::engine::Engine;
use super::numbers::{LANES, Number, converted, dot, exp, exponentiate, map, rotate, runs, scale, update};
use crate::backend::{Attention, Matrix, Rope, SPAN};

/// One key-value head of one text.
struct Group<'a> {
    engine: &'a dyn Engine,
    attention: &'a Attention<'a>,
    tokens: Range<usize>,
    kv: usize,
    /// Padded with zeros to a multiple of `LANES` tokens, like `values`, so that rows of scores are whole vectors.
    keys: Vec<bf16>,
    values: Vec<bf16>,
}

/// One span of one query head.
struct Span {
    head: usize,
    tokens: Range<usize>,
    /// The part of `keys` and `values` that these queries see, and how many tokens that is.
    seen: Range<usize>,
    width: usize,
    /// `[queries, width]`, not yet scaled, and minus infinity where a query does not see a key.
    scores: Vec<f32>,
}

fn for_each_group(engine: &dyn Engine, attention: &Attention, work: impl Fn(&Group) + Sync) {
    let (spans, kv_heads) = (attention.spans, attention.kv_heads());
    // Texts differ in length, so threads take them one at a time.
    (0..spans.rows() * kv_heads).into_par_iter().with_max_len(1).for_each(|index| {
        let [start, length, top] = [0, 1, 2].map(|col| spans.get(index / kv_heads, col) as usize);
        if top == 0 {
            let (tokens, kv) = (start..start + length, index % kv_heads);
            let mut group = Group { engine, attention, tokens, kv, keys: Vec::new(), values: Vec::new() };
            [group.keys, group.values] = group.own_heads().map(|head| group.padded(head));
            work(&group);
        }
    });
}

impl Group<'_> {
    /// Where the keys and the values are among the heads of `qkv`.
    fn own_heads(&self) -> [usize; 2] {
        [0, self.attention.kv_heads()].map(|skipped| self.attention.heads() + skipped + self.kv)
    }

    fn read<'m>(&self, from: &'m Matrix<bf16>, tokens: &Range<usize>, head: usize) -> Dense<'m, bf16> {
        let part = from.view().part(tokens.clone(), head * self.attention.head..(head + 1) * self.attention.head);
        part.prefetch(0..part.lines);
        part
    }

    fn padded(&self, head: usize) -> Vec<bf16> {
        let from = self.read(self.attention.qkv, &self.tokens, head);
        let mut padded = vec![bf16::ZERO; from.lines.next_multiple_of(LANES) * from.length];
        for (token, to) in padded.chunks_mut(from.length).take(from.lines).enumerate() {
            to.copy_from_slice(from.line(token));
        }
        padded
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

    fn keys_and_values(&self, seen: &Range<usize>) -> [Dense<'_, bf16>; 2] {
        [&self.keys, &self.values].map(|all| Dense::new(&all[seen.clone()], self.attention.head))
    }

    fn product(&self, left: Dense<bf16>, right: Dense<bf16>) -> Vec<f32> {
        let mut out = vec![0.0; left.shape().0 * right.shape().1];
        self.engine.multiply(left, right, &mut out);
        out
    }

    fn spans(&self) -> impl Iterator<Item = Span> {
        let size = self.attention.heads() / self.attention.kv_heads();
        // Long spans share the work on keys and values among more queries, but score more keys that a mask then hides.
        let span = if self.attention.causal { SPAN } else { 4 * SPAN };
        (self.kv * size..(self.kv + 1) * size)
            .flat_map(move |head| runs(self.tokens.len(), span).into_iter().map(move |span| self.score(head, span)))
    }

    fn score(&self, head: usize, span: Range<usize>) -> Span {
        let (behind, ahead) = self.attention.reach();
        let keys_of = |query: usize| query.saturating_sub(behind)..self.tokens.len().min(query + ahead + 1);
        let keys = keys_of(span.start).start / LANES * LANES..keys_of(span.end - 1).end.next_multiple_of(LANES);
        let seen = keys.start * self.attention.head..keys.end * self.attention.head;
        let tokens = self.tokens.start + span.start..self.tokens.start + span.end;
        let queries = self.read(self.attention.qkv, &tokens, head);
        let mut scores = self.product(queries, self.keys_and_values(&seen)[0].transposed());
        for (own, row) in span.map(keys_of).zip(scores.chunks_mut(keys.len())) {
            row[..own.start - keys.start].fill(f32::NEG_INFINITY);
            row[own.end - keys.start..].fill(f32::NEG_INFINITY);
        }
        Span { head, tokens, seen, width: keys.len(), scores }
    }
}

pub fn forward(engine: &dyn Engine, attention: &Attention) {
    for_each_group(engine, attention, |group| {
        for Span { head, tokens, seen, width, scores: mut weights } in group.spans() {
            let (factors, log_sums): (Vec<f32>, Vec<f32>) =
                weights.chunks_mut(width).map(|row| exponentiate(row, attention.scale())).unzip();
            let mut out = vec![0.0; tokens.len() * attention.head];
            engine.multiply_precise(&weights, group.keys_and_values(&seen)[1], &mut out);
            out.chunks_mut(attention.head).zip(factors).for_each(|(row, factor)| scale(row, factor));
            group.write(attention.out, &tokens, head, &mut out, None);
            attention.log_sums.store(head, tokens.start, &log_sums);
        }
    });
}

/// Like the kernels, it takes each softmax's shift from the stored output, and rounds what they put on tensor cores.
pub fn backward(
    engine: &dyn Engine,
    attention: &Attention,
    d_qkv: &Matrix<bf16>,
    d_out: &Matrix<bf16>,
    rope: Option<&Rope>,
) {
    let scale = attention.scale();
    for_each_group(engine, attention, |group| {
        let (mut d_keys, mut d_values) = (vec![0.0; group.keys.len()], vec![0.0; group.keys.len()]);
        for Span { head, tokens, seen, width, scores: mut weights } in group.spans() {
            let [queries, out, d_out] = [attention.qkv, attention.out, d_out].map(|all| group.read(all, &tokens, head));
            let [keys, values] = group.keys_and_values(&seen);
            let mut d_scores = group.product(d_out, values.transposed());
            for (query, (d_weights, weights)) in d_scores.chunks_mut(width).zip(weights.chunks_mut(width)).enumerate() {
                let log_sum = attention.log_sums.get(head, tokens.start + query);
                let delta = dot(out.line(query), d_out.line(query));
                // Not fused: `log_sum` holds the peak's rounded product, and the two must cancel.
                map(weights, move |score| exp(score * scale - log_sum));
                update(d_weights, weights, move |d_weight, weight| weight * (d_weight - delta) * scale);
            }
            let rounded = [weights, d_scores].map(|values| converted(&values, bf16::round));
            let [weights, d_scores] = rounded.each_ref().map(|values| Dense::new(values, width));
            engine.multiply(weights.transposed(), d_out, &mut d_values[seen.clone()]);
            engine.multiply(d_scores.transposed(), queries, &mut d_keys[seen]);
            group.write(d_qkv, &tokens, head, &mut group.product(d_scores, keys), rope);
        }
        for (head, mut gradient) in group.own_heads().into_iter().zip([d_keys, d_values]) {
            group.write(d_qkv, &group.tokens, head, &mut gradient, rope);
        }
    });
}
