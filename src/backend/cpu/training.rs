//! The loss and the optimiser.

use rayon::prelude::*;

use super::dense::Dense;
use super::numbers::{dot, runs, scale, softmax};
use crate::backend::{Loss, Matrix, Parameters, Update};

/// Scores are held for this many queries at a time.
const QUERIES: usize = 64;
/// A thread takes this many parameters at a time.
const PARAMETERS: usize = 1 << 14;

pub fn contrastive_loss(loss: &Loss) {
    let ((batch, width), count) = (loss.queries.shape(), loss.documents.rows());
    let (documents, log_counts) = (loss.documents.block(0..count, 0..width), loss.log_counts.block(0..count, 0..1));
    let documents = Dense::new(&documents, width);
    let mut d_documents = vec![0.0; count * width];
    for rows in runs(batch, QUERIES) {
        let queries = loss.queries.block(rows.clone(), 0..width);
        let mut scores = Dense::new(&queries, width).multiply(documents.transposed());
        for (query, logits) in rows.clone().zip(scores.chunks_mut(count)) {
            let target = loss.targets.get(query, 0) as usize;
            scale(logits, loss.temperature.recip());
            for (document, logit) in logits.iter_mut().enumerate().filter(|&(document, _)| document != target) {
                let excluded = loss.excluded.get(query, document / 32) >> (document % 32) & 1 == 1;
                *logit = if excluded { f32::NEG_INFINITY } else { *logit + log_counts[document] };
            }
            let positive = logits[target];
            let log_sum = softmax(logits);
            loss.log_sums.store(query, 0, &[log_sum]);
            loss.losses.store(query, 0, &[log_sum - positive]);
            logits[target] -= 1.0;
            scale(logits, (loss.temperature * batch as f32).recip());
        }
        let d_scores = Dense::new(&scores, count);
        let (d_queries, ()) = rayon::join(
            || d_scores.multiply(documents),
            || d_scores.transposed().multiply_into(Dense::new(&queries, width), &mut d_documents),
        );
        loss.d_queries.reshape(rows.start * width, 1, d_queries.len()).store(0, 0, &d_queries);
    }
    loss.d_documents.reshape(0, 1, d_documents.len()).store(0, 0, &d_documents);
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
