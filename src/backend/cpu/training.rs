//! The loss and the optimiser.

use rayon::prelude::*;

use super::dense::Dense;
use super::numbers::{dot, runs, scale, softmax, to_unit_length};
use crate::backend::{Loss, Matrix, Parameters, Update};

/// Scores are held for this many queries at a time.
const QUERIES: usize = 64;
/// A thread takes this many parameters at a time.
const PARAMETERS: usize = 1 << 14;

pub fn contrastive_loss(loss: &Loss) {
    let sides = [(&loss.queries, &loss.d_queries), (&loss.documents, &loss.d_documents)];
    let (mut losses, whole) = (vec![0.0; loss.queries.rows()], loss.queries.cols());
    let mut totals = sides.map(|(vectors, _)| vec![0.0; vectors.count()]);
    for (width, share) in loss.widths() {
        let cuts = sides.map(|(vectors, _)| Cut::new(vectors, width));
        let gradients = add_losses(loss, cuts.each_ref().map(|cut| Dense::new(&cut.rows, width)), share, &mut losses);
        for ((cut, gradients), totals) in cuts.iter().zip(gradients).zip(&mut totals) {
            let rows = cut.rows.chunks(width).zip(&cut.factors).zip(gradients.chunks(width));
            for (((unit, factor), gradient), total) in rows.zip(totals.chunks_mut(whole)) {
                let along = dot(unit, gradient);
                total.iter_mut().zip(gradient).zip(unit).for_each(|((sum, d), x)| *sum += factor * (d - x * along));
            }
        }
    }
    let outputs = [&loss.losses, sides[0].1, sides[1].1].into_iter().zip([&losses, &totals[0], &totals[1]]);
    outputs.for_each(|(to, values)| to.reshape(0, 1, values.len()).store(0, 0, values));
}

/// The leading columns of some vectors, and the factors that have brought them to unit length.
struct Cut {
    rows: Vec<f32>,
    factors: Vec<f32>,
}

impl Cut {
    fn new(vectors: &Matrix<f32>, width: usize) -> Self {
        let mut rows = vectors.block(0..vectors.rows(), 0..width);
        Self { factors: rows.chunks_mut(width).map(to_unit_length).collect(), rows }
    }
}

/// Adds `share` of each query's loss on these unit rows, and returns their gradients.
fn add_losses(loss: &Loss, [queries, documents]: [Dense; 2], share: f32, losses: &mut [f32]) -> [Vec<f32>; 2] {
    let ((batch, width), count) = (queries.shape(), documents.shape().0);
    let (log_counts, mut d_queries, mut d_documents) =
        (loss.log_counts.view().values, Vec::new(), vec![0.0; count * width]);
    for rows in runs(batch, QUERIES) {
        let queries = queries.part(rows.clone(), 0..width);
        let mut scores = queries.multiply(documents.transposed());
        for (query, logits) in rows.zip(scores.chunks_mut(count)) {
            let target = loss.targets.get(query, 0) as usize;
            scale(logits, loss.temperature.recip());
            for (document, logit) in logits.iter_mut().enumerate().filter(|&(document, _)| document != target) {
                let excluded = loss.excluded.get(query, document / 32) >> (document % 32) & 1 == 1;
                *logit = if excluded { f32::NEG_INFINITY } else { *logit + log_counts[document] };
            }
            let positive = logits[target];
            losses[query] += share * (softmax(logits) - positive);
            logits[target] -= 1.0;
            scale(logits, share / (loss.temperature * batch as f32));
        }
        let d_scores = Dense::new(&scores, count);
        let (d_rows, ()) = rayon::join(
            || d_scores.multiply(documents),
            || d_scores.transposed().multiply_into(queries, &mut d_documents),
        );
        d_queries.extend(d_rows);
    }
    [d_queries, d_documents]
}

pub fn adamw(parameters: &Parameters, update: Update, norm_out: &Matrix<f32>) {
    let parts = runs(parameters.values.count(), PARAMETERS);
    let flat = |matrix: &Matrix<f32>, part: &std::ops::Range<usize>| matrix.reshape(part.start, 1, part.len());
    let live_gradients = |part: &std::ops::Range<usize>| {
        let mut live = vec![false; part.len()];
        parameters.live.reshape(part.start, 1, part.len()).load_with(0, 0, &mut live, |flag| flag != 0);
        let mut gradients = flat(&parameters.gradients, part).row(0);
        gradients.iter_mut().zip(&live).for_each(|(gradient, &live)| *gradient = if live { *gradient } else { 0.0 });
        (live, gradients)
    };
    let squares: Vec<f32> = parts.par_iter().map(live_gradients).map(|(_, part)| dot(&part, &part)).collect();
    let norm = squares.iter().sum::<f32>().sqrt();
    norm_out.store(0, 0, &[norm]);
    let shrink = (update.clip / (norm + 1e-6)).min(1.0);
    let (rates, corrections) = (update.rates(), update.corrections());

    parts.par_iter().for_each(|part| {
        let (live, gradients) = live_gradients(part);
        flat(&parameters.gradients, part).store(0, 0, &vec![0.0; part.len()]);
        if !norm.is_finite() {
            return;
        }
        let state = [&parameters.values, &parameters.means, &parameters.squares].map(|matrix| flat(matrix, part));
        let [mut values, mut means, mut squares] = state.each_ref().map(|matrix| matrix.row(0));
        for i in (0..part.len()).filter(|&i| live[i]) {
            let gradient = gradients[i] * shrink;
            means[i] += rates[0] * (gradient - means[i]);
            squares[i] += rates[1] * (gradient * gradient - squares[i]);
            let step = means[i] * corrections[0] / ((squares[i] * corrections[1]).sqrt() + Update::EPSILON);
            values[i] -= update.rate * (step + update.weight_decay * values[i]);
        }
        parameters.rounded.reshape(part.start, 1, part.len()).store(0, 0, &values);
        state.iter().zip([values, means, squares]).for_each(|(matrix, new)| matrix.store(0, 0, &new));
    });
}
