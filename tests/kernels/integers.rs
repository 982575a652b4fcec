//! INT8 on each backend, against the definitions worked out here in integers and in f64.

use half::bf16;
use kern_train::backend::{
    Activation, ActivationGradient, Device, Direction, Epilogue, IntegerTerm, Norm, Product, Quantised,
};
use libtest_mimic::Trial;

use super::{Bench, ROUNDED, common, twin};

fn read(device: &Device, of: &Quantised) -> (Vec<i8>, Vec<f32>) {
    (device.read(&of.values).unwrap(), device.read(&of.scales).unwrap())
}

fn quantise_matches_its_definition(device: Device) {
    for (rows, cols) in [(1, 8), (11, 200), (9, 2624), (3, 4104), (2, 22_016)] {
        let mut bench = Bench::new(device.clone());
        let mut values = bench.values(rows * cols, 2.0);
        values[5] = 300.0;
        let values: Vec<bf16> = values.into_iter().map(bf16::from_f32).collect();
        let (x, to) = (bench.upload(&values, cols), Quantised::take(&mut bench.arena, rows, cols));
        device.quantise(&to, &x).unwrap();
        let (bytes, scales) = (device.read(&to.values).unwrap(), device.read(&to.scales).unwrap());
        for ((row, bytes), scale) in values.chunks(cols).zip(bytes.chunks(to.values.cols())).zip(scales) {
            let rotated = |col: usize| {
                let sign = |k: usize| if (k & (col % 64)).count_ones().is_multiple_of(2) { 0.125 } else { -0.125 };
                row[col / 64 * 64..].iter().take(64).enumerate().map(|(k, x)| sign(k) * x.to_f64()).sum::<f64>()
            };
            assert_eq!(bytes.iter().map(|byte| byte.unsigned_abs()).max(), Some(127));
            for (col, &byte) in bytes.iter().enumerate() {
                let exact = rotated(col) / f64::from(scale);
                assert!((f64::from(byte) - exact).abs() < 0.5001, "{byte} for {exact}, in column {col} of {cols}");
            }
        }
    }
}

fn a_row_that_is_zero_or_not_finite_stays_so(device: Device) {
    for cols in [72, 4200] {
        let (mut bench, mut values) = (Bench::new(device.clone()), vec![bf16::ZERO; 3 * cols]);
        (values[2 * cols - 1], values[2 * cols + 40]) = (bf16::NAN, bf16::INFINITY);
        let (x, to) = (bench.upload(&values, cols), Quantised::take(&mut bench.arena, 3, cols));
        device.quantise(&to, &x).unwrap();
        let scales = device.read(&to.scales).unwrap();
        assert!(scales[0] == 0.0 && !scales[1].is_finite() && !scales[2].is_finite(), "{scales:?}");
    }
}

fn norms_quantise_what_they_store(device: Device) {
    let (mut bench, rows, cols) = (Bench::new(device.clone()), 13, 1304);
    let (x, d_y, out) = (bench.random(rows, cols, 1.0), bench.random(rows, cols, 1.0), bench.blank(rows, cols));
    let norm = Norm { weight: bench.random(1, cols, 2.0), bias: None, epsilon: 0.05, centred: true };
    let [fused, apart] = [(); 2].map(|()| Quantised::take(&mut bench.arena, rows, cols));
    device.normalise(&out, Some(&fused), &x, &norm).unwrap();
    device.quantise(&apart, &out).unwrap();
    assert!(read(&device, &fused) == read(&device, &apart));
    device.normalise_backward(&out, Some(&fused), &d_y, &x, None, &norm).unwrap();
    device.quantise(&apart, &out).unwrap();
    assert!(read(&device, &fused) == read(&device, &apart));
}

/// The widest row does not fit in shared memory.
fn gradient(bench: &mut Bench, activation: Activation, cols: usize) {
    let (device, wide) = (bench.device.clone(), cols * activation.fan_in());
    let (input, d_output, d_input) = (&bench.random(5, wide, 3.0), &bench.random(5, cols, 1.0), &bench.blank(5, wide));
    let [unkept, kept, apart] = [(); 3].map(|()| Quantised::take(&mut bench.arena, 5, wide));
    for (to, keep) in [(&unkept, false), (&kept, true)] {
        device.quantise_gradient(to, &ActivationGradient { activation, input, d_output, d_input, keep }).unwrap();
    }
    bench.expect("d_input", d_input, ROUNDED);
    device.quantise(&apart, d_input).unwrap();
    assert!(read(&device, &unkept) == read(&device, &apart) && read(&device, &kept) == read(&device, &apart));
}

/// bf16 would hide the low bits of a long sum, so every other row of x cancels itself but for its last values.
fn products_equal_an_exact_integer_reference(device: Device) {
    let shapes = [(1, 8, 64), (70, 64, 320), (139, 136, 192), (130, 384, 4160), (600, 1000, 64)];
    for ((rows, cols, depth), direction) in shapes.into_iter().zip([Direction::Forward, Direction::Backward].repeat(3))
    {
        let (mut bench, half) = (Bench::new(device.clone()), depth / 2);
        let ([mut x, mut w], [of_rows, of_cols]) =
            ([rows, cols].map(|count| bench.bytes(count * depth)), [rows, cols].map(|count| bench.values(count, 1.0)));
        w.chunks_mut(depth).for_each(|row| row.copy_within(..half, half));
        for row in x.chunks_mut(depth).step_by(2) {
            (0..half).for_each(|k| row[half + k] = -row[k]);
            (row[half - 1], row[depth - 1]) = (0, 1);
        }
        let [on_x, on_w] = [(&x, &of_rows), (&w, &of_cols)]
            .map(|(values, scales)| Quantised { values: bench.upload(values, depth), scales: bench.upload(scales, 1) });
        let (out, integer) = (&bench.blank(rows, cols), Some(IntegerTerm { x: &on_x, w: &on_w }));
        let product = Product { out, integer, terms: &[], direction, bias: None, epilogue: Epilogue::Store };
        device.multiply(&product).unwrap();
        for (i, actual) in device.read(out).unwrap().into_iter().enumerate() {
            let (row, col) = (i / cols, i % cols);
            let terms = x[row * depth..][..depth].iter().zip(&w[col * depth..]);
            let sum: i32 = terms.map(|(&a, &b)| i32::from(a) * i32::from(b)).sum();
            assert_eq!(actual, bf16::from_f32(sum as f32 * of_rows[row] * of_cols[col]), "{row}, {col} of {depth}");
        }
    }
}

fn transpose_swaps_rows_and_columns(device: Device) {
    let mut bench = Bench::new(device.clone());
    let (x, out) = (bench.random(40, 136, 1.0), bench.blank(136, 40));
    device.transpose(&out, &x).unwrap();
    let x = device.read(&x).unwrap();
    assert_eq!(device.read(&out).unwrap(), (0..x.len()).map(|i| x[i % 40 * 136 + i / 40]).collect::<Vec<_>>());
}

pub fn trials() -> Vec<Trial> {
    let mut trials = on_both![
        quantise_matches_its_definition,
        a_row_that_is_zero_or_not_finite_stays_so,
        norms_quantise_what_they_store,
        products_equal_an_exact_integer_reference,
        transpose_swaps_rows_and_columns
    ];
    for (activation, cols) in [(Activation::SwiGlu, 96), (Activation::Gelu, 6200), (Activation::SwiGlu, 24_608)] {
        let name = format!("quantise_gradient::{activation:?}_{cols}").to_lowercase();
        trials.push(twin(name, move |bench| gradient(bench, activation, cols)));
    }
    trials
}
