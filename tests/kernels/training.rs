//! The loss and the optimiser, against their twins and against the formulas in f64.

use half::bf16;
use kern_train::backend::{Device, Loss, Parameters, Update};
use libtest_mimic::Trial;
use rand::RngExt;

use super::{Bench, EXACT, ROUNDED, common, twin};

fn loss(bench: &mut Bench, batch: usize, count: usize, width: usize) -> Loss {
    let size = (3.0 / width as f32).sqrt();
    let targets: Vec<u32> = (0..batch).map(|_| bench.rng.random_range(0..count as u32)).collect();
    let log_counts: Vec<f32> = (0..count).map(|_| f32::from(bench.rng.random_range(1..4u8)).ln()).collect();
    let excluded: Vec<u32> =
        (0..batch * count.div_ceil(32)).map(|_| bench.rng.random::<u32>() & bench.rng.random::<u32>()).collect();
    let loss = Loss {
        queries: bench.random(batch, width, size),
        documents: bench.random(count, width, size),
        targets: bench.upload(&targets, 1),
        log_counts: bench.upload(&log_counts, 1),
        excluded: bench.upload(&excluded, count.div_ceil(32)),
        temperature: 0.05,
        cuts: if width > 20 { vec![20, 3] } else { Vec::new() },
        of_rows: bench.blank(2, batch + count),
        losses: bench.blank(batch, 1),
        scores: bench.blank(batch * 2 / 3 + 1, count),
        d_queries: bench.blank(batch, width),
        d_documents: bench.blank(count, width),
    };
    bench.device.contrastive_loss(&loss).unwrap();
    loss
}

fn loss_matches_its_formula(device: Device) {
    let (batch, count, width) = (70, 67, 24);
    let loss = loss(&mut Bench::new(device.clone()), batch, count, width);
    let [queries, documents, log_counts] =
        [&loss.queries, &loss.documents, &loss.log_counts].map(|m| device.read(m).unwrap());
    let [targets, excluded] = [&loss.targets, &loss.excluded].map(|matrix| device.read(matrix).unwrap());
    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>();
    let of_query = |i: usize, query: &[f32]| {
        let term = |j: usize| {
            let document = &documents[j * width..][..query.len()];
            (dot(query, document) / (dot(query, query) * dot(document, document)).sqrt() / 0.05).exp()
        };
        let target = targets[i] as usize;
        let negatives = (0..count).filter(|&j| j != target && excluded[i * 3 + j / 32] >> (j % 32) & 1 == 0);
        (1.0 + negatives.map(|j| f64::from(log_counts[j]).exp() * term(j)).sum::<f64>() / term(target)).ln() as f32
    };
    let mean = |(i, query): (usize, &[f32])| [width, 20, 3].map(|cut| of_query(i, &query[..cut]) / 3.0).iter().sum();
    let expected: Vec<f32> = queries.chunks(width).enumerate().map(mean).collect();
    assert!(common::error(&device.read(&loss.losses).unwrap(), &expected) < 1e-6);
}

fn parameters(bench: &mut Bench, count: usize) -> Parameters {
    let live: Vec<u8> = (0..count).map(|i| u8::from(i % 7 != 3)).collect();
    let [means, squares] = [(); 2].map(|()| bench.upload(&vec![0.0; count], count));
    let (values, gradients) = (bench.random(1, count, 1.0), bench.blank(1, count));
    let rounded: Vec<bf16> = bench.device.read(&values).unwrap().into_iter().map(bf16::from_f32).collect();
    let rounded = bench.upload(&rounded, count);
    Parameters { values, rounded, gradients, means, squares, live: bench.upload(&live, count) }
}

fn p14_a_thousand_tiny_steps_track_f64(device: Device) {
    let mut bench = Bench::new(device.clone());
    let (parameters, norm) = (parameters(&mut bench, 3), bench.blank(1, 1));
    let start = device.read(&parameters.values).unwrap();
    let mut state: Vec<[f64; 3]> = start.iter().map(|&value| [value.into(), 0.0, 0.0]).collect();
    for step in 1..=1000 {
        let gradients: Vec<f32> = bench.values(3, 1.0).iter().map(|noise| noise + 0.3).collect();
        device.write(&parameters.gradients, &gradients).unwrap();
        device.adamw(&parameters, Update { rate: 1e-4, weight_decay: 0.1, clip: 1.0, step }, &norm).unwrap();
        let length = gradients.iter().map(|&g| f64::from(g).powi(2)).sum::<f64>().sqrt();
        for ([value, mean, square], gradient) in state.iter_mut().zip(gradients) {
            let gradient = f64::from(gradient) / (length + 1e-6).max(1.0);
            (*mean, *square) = (0.9 * *mean + 0.1 * gradient, 0.999 * *square + 0.001 * gradient * gradient);
            let unbiased = |moment: f64, beta: f64| moment / (1.0 - beta.powi(step as i32));
            *value =
                *value * (1.0 - 1e-4 * 0.1) - 1e-4 * unbiased(*mean, 0.9) / (unbiased(*square, 0.999).sqrt() + 1e-8);
        }
    }
    let change = |end: Vec<f32>| end.iter().zip(&start).map(|(end, start)| end - start).collect::<Vec<_>>();
    let expected = change(state.iter().map(|[value, ..]| *value as f32).collect());
    assert!(common::error(&change(device.read(&parameters.values).unwrap()), &expected) < 1e-4);
}

fn p17_a_gradient_that_is_not_finite_moves_nothing(device: Device) {
    let mut bench = Bench::new(device.clone());
    let (parameters, norm) = (parameters(&mut bench, 5000), bench.blank(1, 1));
    let state = || {
        let moments =
            [&parameters.values, &parameters.means, &parameters.squares].map(|matrix| device.read(matrix).unwrap());
        (moments, device.read::<bf16>(&parameters.rounded).unwrap())
    };
    let before = state();
    for bad in [f32::NAN, f32::INFINITY] {
        let mut gradients = bench.values(5000, 1.0);
        gradients[4999] = bad;
        device.write(&parameters.gradients, &gradients).unwrap();
        device.adamw(&parameters, Update { rate: 0.1, weight_decay: 0.1, clip: 1.0, step: 1 }, &norm).unwrap();
        assert!(!device.read(&norm).unwrap()[0].is_finite() && state() == before);
    }
}

pub fn trials() -> Vec<Trial> {
    let mut trials = Vec::new();
    for (batch, count, width) in [(1, 1, 8), (1, 2, 40), (33, 66, 136), (130, 257, 72), (16_384, 70, 8), (3, 32_768, 8)]
    {
        trials.push(twin(format!("loss::{batch}x{count}x{width}"), move |bench| {
            let loss = loss(bench, batch, count, width);
            // The temperature multiplies a cosine's rounding error twentyfold.
            for (name, matrix) in
                [("losses", &loss.losses), ("d_queries", &loss.d_queries), ("d_documents", &loss.d_documents)]
            {
                bench.expect(name, matrix, 20.0 * EXACT);
            }
        }));
    }
    for count in [5, 300_001] {
        trials.push(twin(format!("adamw::{count}"), move |bench| {
            let (parameters, norm) = (parameters(bench, count), bench.blank(1, 1));
            // The first gradient is clipped, and the second is not.
            for (step, size) in [(1, 3.0), (2, 1e-3)] {
                let gradients = bench.values(count, size);
                bench.device.write(&parameters.gradients, &gradients).unwrap();
                bench
                    .device
                    .adamw(&parameters, Update { rate: 0.1, weight_decay: 0.1, clip: 1.0, step }, &norm)
                    .unwrap();
                bench.expect("norm", &norm, EXACT);
            }
            let Parameters { values, rounded, gradients, means, squares, .. } = &parameters;
            for (name, matrix) in [("values", values), ("gradients", gradients), ("means", means), ("squares", squares)]
            {
                bench.expect(name, matrix, EXACT);
            }
            bench.expect("rounded", rounded, ROUNDED);
        }));
    }
    trials.extend(on_both![
        loss_matches_its_formula,
        p14_a_thousand_tiny_steps_track_f64,
        p17_a_gradient_that_is_not_finite_moves_nothing
    ]);
    trials
}
