//! Norms, look-ups and pooling.

use half::bf16;
use kern_train::backend::{Norm, Pool};
use libtest_mimic::Trial;

use super::{Bench, EXACT, ROUNDED, common, twin};

fn norm(bench: &mut Bench, cols: usize, centred: bool) {
    let shifted: Vec<bf16> = bench.values(13 * cols, 1.0).iter().map(|x| bf16::from_f32(x + 0.7)).collect();
    let (x, d_y, residual) = (bench.upload(&shifted, cols), bench.random(13, cols, 1.0), bench.random(13, cols, 1.0));
    let bias = centred.then(|| bench.random(1, cols, 1.0));
    let norm = Norm { weight: bench.random(1, cols, 2.0), bias, epsilon: 0.05, centred };
    let ([y, whole_y], [d_x, whole_d_x]) = (bench.guarded(13, cols), bench.guarded(13, cols));
    bench.device.normalise(&y, None, &x, &norm).unwrap();
    bench.expect("y", &whole_y, ROUNDED);
    for residual in [None, Some(&residual)] {
        bench.device.normalise_backward(&d_x, None, &d_y, &x, residual, &norm).unwrap();
        bench.expect("d_x", &whole_d_x, ROUNDED);
    }
}

fn head_norm(bench: &mut Bench, head: usize) {
    let (x, gradient, rope) =
        (bench.random(7, 11 * head, 2.0), bench.random(7, 11 * head, 1.0), bench.rope(7, head, 9 * head));
    let norm = Norm { weight: bench.random(1, 9 * head, 2.0), bias: None, epsilon: 0.05, centred: false };
    let [y, whole] = bench.guarded(7, 11 * head);
    bench.device.normalise_heads(&y, &x, &norm, &rope).unwrap();
    bench.device.normalise_heads_backward(&gradient, &x, &norm, &rope).unwrap();
    bench.expect("y", &whole, ROUNDED);
    bench.expect("gradient", &gradient, ROUNDED);
}

fn gather_and_scatter(bench: &mut Bench, cols: usize) {
    let (table, index, [out, whole]) =
        (bench.random(9, cols, 1.0), bench.upload(&[8, 0, 3], 1), bench.guarded(3, cols));
    for accumulate in [false, true] {
        bench.device.gather(&out, &table, &index, accumulate).unwrap();
        bench.expect("gathered", &whole, 0.0);
    }
    bench.device.zero(&table.slice(0..5)).unwrap();
    bench.device.scatter(&table, &out, &index).unwrap();
    bench.expect("scattered", &table, 0.0);
}

fn pool(bench: &mut Bench, cols: usize) {
    let (x, d_vectors, starts) =
        (bench.random(12, cols, 1.0), bench.random(3, cols, 1.0), bench.upload(&[0, 1, 10, 12], 1));
    let (vectors, scales, [d_x, whole]) = (bench.blank(3, cols), bench.blank(3, 1), bench.guarded(12, cols));
    let pool = Pool { vectors: &vectors, scales: &scales, starts: &starts };
    bench.device.pool(&pool, &x).unwrap();
    bench.device.pool_backward(&pool, &d_x, &d_vectors).unwrap();
    bench.expect("vectors", &vectors, EXACT);
    bench.expect("d_x", &whole, ROUNDED);
}

pub fn trials() -> Vec<Trial> {
    let mut trials = Vec::new();
    for cols in [8, 88, 1304] {
        trials.push(twin(format!("rms_norm::{cols}"), move |bench| norm(bench, cols, false)));
        trials.push(twin(format!("layer_norm::{cols}"), move |bench| norm(bench, cols, true)));
        trials.push(twin(format!("gather_and_scatter::{cols}"), move |bench| gather_and_scatter(bench, cols)));
        trials.push(twin(format!("pool::{cols}"), move |bench| pool(bench, cols)));
    }
    trials.extend([32, 64, 128].map(|head| twin(format!("head_norm::{head}"), move |bench| head_norm(bench, head))));
    trials.push(common::on_card("p16_rows_beyond_2_to_the_31_values_are_reached".into(), |card| {
        let (rows, cols) = ((1 << 21) + 3, 1024);
        let table = card.allocate(2 * rows * cols).unwrap().take(rows, cols);
        let mut bench = Bench::new(card.clone());
        let (row, index, out) =
            (bench.random::<bf16>(1, cols, 1.0), bench.upload(&[rows as u32 - 1], 1), bench.blank(1, cols));
        card.scatter(&table, &row, &index).unwrap();
        card.gather(&out, &table, &index, false).unwrap();
        let [row, last, out] = [row, table.slice(rows - 1..rows), out].map(|matrix| card.read(&matrix).unwrap());
        assert!(row == last && row == out);
    }));
    trials
}
