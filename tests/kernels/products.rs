//! The products and attention.

use half::bf16;
use kern_train::backend::{
    Activation, Attention, Device, Direction, Epilogue, IntegerTerm, Matrix, Product, Quantised, Term, spans,
};
use libtest_mimic::Trial;

use super::{Bench, EXACT, ROUNDED, common, twin};

const FORWARD: [&str; 8] = ["store", "scale", "add", "carry", "rope", "swiglu", "swiglu_unsaved", "gelu"];
const BACKWARD: [&str; 5] = ["store", "scale", "add", "swiglu_backward", "gelu_backward"];

/// Operands and scales have so few bits that sums are exact in any order, and so round alike before the epilogue.
/// `depths[0]` is that of the INT8 term, or 0.
fn product(bench: &mut Bench, direction: Direction, kind: &str, rows: usize, cols: usize, depths: &[usize]) {
    let size = (3.0 / (depths.iter().sum::<usize>() as f32).sqrt()).log2().round().exp2();
    let mut quantised = |rows, size: f32| {
        let (values, scales) = (bench.bytes(rows * depths[0]), bench.bytes(rows));
        let scales: Vec<f32> = scales.iter().map(|byte| size / if byte % 2 == 0 { 128.0 } else { 256.0 }).collect();
        Quantised { values: bench.upload(&values, depths[0]), scales: bench.upload(&scales, 1) }
    };
    let integers = (depths[0] > 0).then(|| [quantised(rows, 1.0), quantised(cols, size)]);
    let mut coarse = |rows, cols, size: f32| {
        let value = |byte: i8| bf16::from_f32(f32::from(byte / 4) * size / 32.0);
        let values: Vec<bf16> = bench.bytes(rows * cols).into_iter().map(value).collect();
        bench.upload(&values, cols)
    };
    let operands = |&depth: &usize| {
        let (w_rows, w_cols) = if direction == Direction::Forward { (cols, depth) } else { (depth, cols) };
        (coarse(rows, depth, 1.0), coarse(w_rows, w_cols, size))
    };
    let operands: Vec<(Matrix<bf16>, Matrix<bf16>)> = depths[1..].iter().map(operands).collect();
    let integer = integers.as_ref().map(|[x, w]| IntegerTerm { x, w });
    let terms: Vec<Term> = operands.iter().map(|(x, w)| Term { x, w }).collect();
    let bias = (direction == Direction::Forward && kind != "store").then(|| bench.random(1, cols, 1.0));
    let extra = bench.random(rows, if kind == "swiglu_backward" { 2 * cols } else { cols }, 3.0);
    let carry = bench.random(rows, cols, 0.01);
    let rope = bench.rope(rows, 32, (cols / 32).saturating_sub(1) * 32);
    let (epilogue, out_cols) = match kind {
        "store" => (Epilogue::Store, cols),
        "scale" => (Epilogue::Scale(1.5), cols),
        "add" => (Epilogue::Add(&extra), cols),
        "carry" => (Epilogue::AddCarrying(&extra, &carry), cols),
        "rope" => (Epilogue::Rope(&rope), cols),
        "swiglu" => (Epilogue::Activate(Activation::SwiGlu, Some(&extra)), cols / 2),
        "swiglu_unsaved" => (Epilogue::Activate(Activation::SwiGlu, None), cols / 2),
        "gelu" => (Epilogue::Activate(Activation::Gelu, Some(&extra)), cols),
        "swiglu_backward" => (Epilogue::ActivateBackward(Activation::SwiGlu, &extra), 2 * cols),
        _ => (Epilogue::ActivateBackward(Activation::Gelu, &extra), cols),
    };
    let [out, whole] = bench.guarded(rows, out_cols);
    bench
        .device
        .multiply(&Product { out: &out, integer, terms: &terms, direction, bias: bias.as_ref(), epilogue })
        .unwrap();
    bench.expect("out", &whole, ROUNDED);
    bench.expect("extra", &extra, ROUNDED);
    bench.expect("carry", &carry, ROUNDED);
}

/// Without the carry, each 2^-10 would be rounded away from 1.
fn a_carry_keeps_what_rounding_would_lose(device: Device) {
    let mut bench = Bench::new(device.clone());
    let [x, w, out, carry] = [1.0 / 8192.0, 1.0, 1.0, 0.0].map(|value| bench.upload(&[bf16::from_f32(value); 64], 8));
    let (terms, epilogue) = (&[Term { x: &x, w: &w }], Epilogue::AddCarrying(&out, &carry));
    let product = Product { out: &out, integer: None, terms, direction: Direction::Forward, bias: None, epilogue };
    (0..32).for_each(|_| device.multiply(&product).unwrap());
    assert_eq!(device.read(&out).unwrap(), [bf16::from_f32(1.0 + 1.0 / 32.0); 64]);
}

fn attention(bench: &mut Bench, head: usize, [heads, kv_heads]: [usize; 2], causal: bool, window: Option<usize>) {
    let lengths = [1, 63, 150, 2, 64, 17, 65];
    let (tokens, width) = (lengths.iter().sum(), (heads + 2 * kv_heads) * head);
    let (qkv, d_out) = (bench.random(tokens, width, 2.0), bench.random(tokens, heads * head, 1.0));
    let (log_sums, deltas, spans) =
        (bench.blank(heads, tokens), bench.blank(heads, tokens), bench.upload(&spans(lengths), 3));
    let ([out, whole_out], [d_qkv, whole_d_qkv]) = (bench.guarded(tokens, heads * head), bench.guarded(tokens, width));
    let rope = causal.then(|| bench.rope(tokens, head, (heads + kv_heads) * head));
    let attention = Attention { qkv: &qkv, out: &out, log_sums: &log_sums, spans: &spans, head, causal, window };
    bench.device.attend(&attention).unwrap();
    bench.expect("log_sums", &log_sums, EXACT);
    // The kernel also rounds the softmax, against a running maximum that the twin does not have.
    bench.expect("out", &whole_out, 2.0 * ROUNDED);

    // So that this difference stays out of the backward pass, both get the same output.
    let out = &bench.random(tokens, heads * head, 0.5);
    bench.device.attend_backward(&Attention { out, ..attention }, &d_qkv, &d_out, &deltas, rope.as_ref()).unwrap();
    bench.expect("d_qkv", &whole_d_qkv, 2.0 * ROUNDED);
}

pub fn trials() -> Vec<Trial> {
    let mut trials = on_both![a_carry_keeps_what_rounding_would_lose];
    for (direction, kinds) in [(Direction::Forward, &FORWARD[..]), (Direction::Backward, &BACKWARD)] {
        let mut add = |kind: &'static str, rows, cols, depths: &'static [usize]| {
            let name = format!("product::{direction:?}::{kind}_{rows}x{cols}_{depths:?}").to_lowercase();
            trials.push(twin(name, move |bench| product(bench, direction, kind, rows, cols, depths)));
        };
        // These widths reach the narrow kernel and, with 4 multiprocessors, each of the wide ones.
        for (&kind, cols) in kinds.iter().flat_map(|kind| [64, 128, 320, 448].map(|cols| (kind, cols))) {
            add(kind, 139, cols, &[0, 136, 24]);
        }
        // Each block has several tiles, so the one before is finished while the next is multiplied.
        kinds.iter().for_each(|kind| add(kind, 530, 512, &[192, 24]));
        add("add", 1, 8, &[0, 8]);
        add("add", 333, 40, &[0, 520]);
        add("add", 77, 264, &[0, 72, 8, 200, 48]);
        add("add", 77, 264, &[64, 8, 200, 48]);
        add("add", 77, 56, &[320, 8]);
        // More tiles than an H100 has blocks, in several bands.
        add("add", 2400, 2056, &[0, 40]);
    }
    for (tokens, left, right) in [(1, 8, 8), (77, 200, 24), (1500, 40, 136), (5000, 8, 72)] {
        trials.push(twin(format!("accumulate_outer::{tokens}x{left}x{right}"), move |bench| {
            let (gradient, x, y) =
                (bench.random(left, right, 1.0), bench.random(tokens, left, 1.0), bench.random(tokens, right, 1.0));
            (0..2).for_each(|_| bench.device.accumulate_outer(&gradient, &x, &y).unwrap());
            bench.expect("gradient", &gradient, EXACT);
        }));
    }
    for (rows, cols, depth) in [(1, 8, 8), (70, 136, 40)] {
        trials.push(twin(format!("merge_and_similarities::{rows}x{cols}x{depth}"), move |bench| {
            let (weight, b, a) =
                (bench.random(rows, cols, 1.0), bench.random(rows, depth, 0.3), bench.random(depth, cols, 0.3));
            let ([merged, whole], scores) = (bench.guarded(rows, cols), bench.blank(rows, depth));
            bench.device.merge(&merged, &weight, &b, &a).unwrap();
            bench.device.similarities(&scores, &weight, &a).unwrap();
            bench.expect("merged", &whole, ROUNDED);
            bench.expect("scores", &scores, EXACT);
        }));
    }
    for head in [32, 64, 128] {
        for (mask, heads, causal, window) in [
            ("causal_grouped", [6, 2], true, None),
            ("window_of_2", [1, 1], true, Some(2)),
            ("window_of_70", [2, 1], true, Some(70)),
            ("bidirectional", [2, 2], false, None),
        ] {
            trials.push(twin(format!("attention::{mask}_{head}"), move |bench| {
                attention(bench, head, heads, causal, window)
            }));
        }
    }
    trials
}
