//! Each engine against f64: the library, `pairs` on emulated instructions, and on the real ones where there are such.
//! This harness cannot skip at run time, so it is the parity tests' `cpu_bf16` that shows whether there were.

use std::array::from_fn;

use bytemuck::cast;
use half::bf16;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::dense::{Dense, STRIP};
use super::engine::{Engine, Integers, Library, choose, integers, native};
use super::pairs::{Bytes, Lanes, Pair, Pairs};
use super::{Cpu, Number};
use crate::backend::{Attention, Backend, Direction, Epilogue, Matrix, Product, Term, spans};

#[derive(Clone, Copy)]
struct Emulated<const BYTES: bool>;

impl<const BYTES: bool> Lanes for Emulated<BYTES> {
    type Vector = [Pair; STRIP];

    fn enter(self, work: impl FnOnce()) {
        work();
    }

    fn load(self, from: &[Pair]) -> Self::Vector {
        from_fn(|i| from.get(i).copied().unwrap_or_default())
    }

    fn store(self, to: &mut [Pair], vector: Self::Vector) {
        to.iter_mut().zip(vector).for_each(|(to, lane)| *to = lane);
    }

    fn pair_up(self, first: &[bf16], second: &[bf16]) -> Self::Vector {
        from_fn(|i| [first, second].map(|from| from.get(i).copied().unwrap_or_default()))
    }

    fn splat(self, pair: Pair) -> Self::Vector {
        [pair; STRIP]
    }

    fn zip(self, a: Self::Vector, b: Self::Vector) -> [Self::Vector; 2] {
        [0, STRIP / 2].map(|first| from_fn(|i| [a, b][i % 2][first + i / 2]))
    }

    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        if BYTES {
            return from_fn(|i| cast(cast::<_, i32>(a[i]).wrapping_add(cast(b[i]))));
        }
        from_fn(|i| cast(cast::<_, f32>(a[i]) + cast::<_, f32>(b[i])))
    }

    /// `VDPBF16PS`: the odd halves and then the even ones, each rounded to nearest even, with subnormals as zero.
    fn dot(self, sums: Self::Vector, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        if BYTES {
            let four = |[a, b]: [[i8; 4]; 2]| (0..4).map(|k| i32::from(a[k]) * (i32::from(b[k]) + 128)).sum::<i32>();
            return self.add(sums, from_fn(|i| cast(four(cast([a[i], b[i]])))));
        }
        let flush = |x: f32| if x.is_subnormal() { 0.0 } else { x };
        let add = |sum: f32, a: bf16, b: bf16| flush(flush(sum) + flush(a.widen()) * flush(b.widen()));
        from_fn(|i| cast(add(add(cast(sums[i]), a[i][1], b[i][1]), a[i][0], b[i][0])))
    }
}

struct Bench {
    cpu: Box<dyn Backend>,
    rng: ChaCha8Rng,
}

fn on_each_engine(test: impl Fn(&mut Bench)) {
    let everywhere: [Box<dyn Engine>; 2] = [Box::new(Library), Box::new(Pairs(Emulated::<false>))];
    for engine in everywhere.into_iter().chain(native().map(|(engine, _)| engine)) {
        test(&mut Bench { cpu: Box::new(Cpu { engine, integers: integers("") }), rng: ChaCha8Rng::seed_from_u64(1) });
    }
}

impl Bench {
    fn upload<T: bytemuck::Pod>(&self, values: &[T], cols: usize) -> Matrix<T> {
        let mut arena = self.cpu.allocate(size_of_val(values) + 256).unwrap();
        self.cpu.upload(&mut arena, values, cols).unwrap()
    }

    fn random<T: Number>(&mut self, rows: usize, cols: usize) -> Matrix<T> {
        let values: Vec<T> = (0..rows * cols).map(|_| T::round(self.rng.random_range(-1.0..1.0))).collect();
        self.upload(&values, cols)
    }

    fn product(&mut self, x: &Matrix<bf16>, w: &Matrix<bf16>, direction: Direction) -> Matrix<bf16> {
        let out = self.random(x.rows(), if direction == Direction::Forward { w.rows() } else { w.cols() });
        let product = Product {
            out: &out,
            integer: None,
            terms: &[Term { x, w }],
            direction,
            bias: None,
            epilogue: Epilogue::Store,
        };
        self.cpu.multiply(&product).unwrap();
        out
    }

    fn packed(&self, w: &Matrix<bf16>) -> Matrix<bf16> {
        let mut copy = self.upload(w.view().values, w.cols());
        self.cpu.pack(&mut copy);
        copy
    }

    /// Each value may be off by its own rounding, if it is bf16, and by `slack`.
    fn expect<T: Number>(&self, matrix: &Matrix<T>, slack: f64, expected: impl Fn(usize, usize) -> f64) {
        let rounding = if size_of::<T>() == 2 { 1.0 / 256.0 } else { 0.0 };
        for (row, col) in (0..matrix.count()).map(|i| (i / matrix.cols(), i % matrix.cols())) {
            let (ours, theirs) = (at(matrix, row, col), expected(row, col));
            let close = (ours - theirs).abs() <= rounding * theirs.abs() + slack;
            assert!(close, "{row},{col} of {:?} on {}: {ours}, not {theirs}", matrix.shape(), self.cpu.name());
        }
    }
}

fn at<T: Number>(matrix: &Matrix<T>, row: usize, col: usize) -> f64 {
    matrix.get(row, col).widen().into()
}

fn sum(count: usize, term: impl Fn(usize) -> f64) -> f64 {
    (0..count).map(term).sum()
}

#[test]
fn the_setting_chooses_an_engine_or_is_refused() {
    let name = |setting| choose(setting).map(|engine| engine.name()).ok();
    assert_eq!(name("f32"), Some("f32 products"));
    assert_eq!(name("bf16"), native().map(|_| "bf16 products"));
    assert_eq!(name("fast"), None);
}

#[test]
fn products_match_f64_in_both_directions_packed_or_not() {
    // Edges of bands, strips, tiles and blocks of depth, on either side of the weight.
    let shapes = [(1, 8, 8), (7, 16, 24), (13, 40, 72), (6, 112, 40), (5, 400, 392), (3, 800, 56), (8, 48, 808)];
    on_each_engine(|bench| {
        for (rows, outputs, inputs) in shapes {
            let (x, d_y, w) = (bench.random(rows, inputs), bench.random(rows, outputs), bench.random(outputs, inputs));
            for weight in [&w, &bench.packed(&w)] {
                let y = bench.product(&x, weight, Direction::Forward);
                bench.expect(&y, 1e-4, |row, col| sum(inputs, |i| at(&x, row, i) * at(&w, col, i)));
                let d_x = bench.product(&d_y, weight, Direction::Backward);
                bench.expect(&d_x, 1e-4, |row, col| sum(outputs, |i| at(&d_y, row, i) * at(&w, i, col)));
            }
        }
    });
}

#[test]
fn products_of_bytes_are_exact() {
    let all: [Box<dyn Integers>; 3] = [Box::new(Library), Box::new(Bytes(Emulated::<true>)), integers("")];
    let mut rng = ChaCha8Rng::seed_from_u64(1);
    // The last has sums that nearly fill an i32.
    for (rows, cols, depth, least) in [(1, 8, 4, -127), (13, 40, 1600, -127), (7, 120, 68, -127), (2, 8, 131_072, 126)]
    {
        // Words, for the alignment that a matrix has.
        let [x, w] = [rows, cols].map(|lines| {
            let word = |_| cast::<[i8; 4], u32>(from_fn(|_| rng.random_range(least..=127)));
            (0..lines * depth / 4).map(word).collect::<Vec<_>>()
        });
        let [x, w] = [&x, &w].map(|words| Dense::<i8>::new(bytemuck::cast_slice(words), depth));
        let dot = |i: usize| x.line(i / cols).iter().zip(w.line(i % cols)).map(|(&a, &b)| i64::from(a) * i64::from(b));
        let expected: Vec<i64> = (0..rows * cols).map(|i| dot(i).sum()).collect();
        for (index, integers) in all.iter().enumerate() {
            let mut out = vec![7; rows * cols];
            integers.multiply_bytes(x, w.transposed(), &mut out);
            assert!(out.into_iter().map(i64::from).eq(expected.clone()), "engine {index} at a depth of {depth}");
        }
    }
}

#[test]
fn outer_products_add_to_the_gradient() {
    on_each_engine(|bench| {
        for (tokens, left, right) in [(1, 8, 8), (77, 200, 24), (771, 8, 40), (10, 24, 200)] {
            let (x, y, old) = (bench.random(tokens, left), bench.random(tokens, right), bench.random(left, right));
            let gradient = bench.upload(old.view().values, right);
            bench.cpu.accumulate_outer(&gradient, &x, &y).unwrap();
            bench.expect(&gradient, 1e-4, |i, j| at(&old, i, j) + sum(tokens, |t| at(&x, t, i) * at(&y, t, j)));
        }
    });
}

#[test]
fn sums_do_not_depend_on_other_rows_or_on_threads() {
    on_each_engine(|bench| {
        let (x, w) = (bench.random(300, 272), bench.random(272, 272));
        let w = bench.packed(&w);
        let [one, five] = [1, 5].map(|threads| rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap());
        for direction in [Direction::Forward, Direction::Backward] {
            let all = one.install(|| bench.product(&x, &w, direction));
            for rows in [0..300, 7..8, 100..103, 31..90] {
                let some = five.install(|| bench.product(&x.slice(rows.clone()), &w, direction));
                assert!(some.view().values == all.slice(rows).view().values, "{}", bench.cpu.name());
            }
        }
    });
}

#[test]
fn a_document_scores_the_same_wherever_it_stands() {
    on_each_engine(|bench| {
        let (queries, document) = (bench.random(5, 200), bench.random::<f32>(1, 200));
        let scores = [2, 1, 193, 385].map(|copies| {
            let scores = bench.random(5, copies);
            bench.cpu.similarities(&scores, &queries, &bench.upload(&document.row(0).repeat(copies), 200)).unwrap();
            scores
        });
        for of_copies in &scores {
            bench.expect(of_copies, 0.0, |query, _| at(&scores[0], query, 0));
        }
    });
}

#[test]
fn attention_and_its_gradient_match_f64() {
    const HEAD: usize = 32;
    let (texts, tokens) = ([0..1, 1..84, 84..101], 101);
    on_each_engine(|bench| {
        for (causal, window) in [(true, None), (true, Some(20)), (false, None)] {
            // Two query heads share a key-value head.
            let [qkv, d_qkv, out, d_out] = [4, 4, 2, 2].map(|heads| bench.random(tokens, heads * HEAD));
            let (log_sums, spans) =
                (&bench.random(2, tokens), &bench.upload(&spans(texts.clone().map(|t| t.len())), 3));
            let attention = Attention { qkv: &qkv, out: &out, log_sums, spans, head: HEAD, causal, window };
            bench.cpu.attend(&attention).unwrap();
            bench.cpu.attend_backward(&attention, &d_qkv, &d_out, log_sums, None).unwrap();

            let (mut y, mut d) = (vec![[0.0; 2 * HEAD]; tokens], vec![[0.0; 4 * HEAD]; tokens]);
            let (k, v, scale) = (2 * HEAD, 3 * HEAD, (HEAD as f64).sqrt().recip());
            for (query, q) in (0..tokens).flat_map(|query| [(query, 0), (query, HEAD)]) {
                let text = texts.iter().find(|text| text.contains(&query)).unwrap().clone();
                let keys = text.filter(|&key| !causal || key <= query && query - key < window.unwrap_or(tokens));
                let dot = |left, key, col| sum(HEAD, |i| at(left, query, q + i) * at(&qkv, key, col + i));
                let powers: Vec<_> = keys.map(|key| (key, (scale * dot(&qkv, key, k)).exp())).collect();
                let total: f64 = powers.iter().map(|(_, power)| power).sum();
                let mean: f64 = powers.iter().map(|&(key, power)| power / total * dot(&d_out, key, v)).sum();
                for (key, weight) in powers.into_iter().map(|(key, power)| (key, power / total)) {
                    let d_score = weight * (dot(&d_out, key, v) - mean) * scale;
                    for i in 0..HEAD {
                        y[query][q + i] += weight * at(&qkv, key, v + i);
                        d[query][q + i] += d_score * at(&qkv, key, k + i);
                        d[key][k + i] += d_score * at(&qkv, query, q + i);
                        d[key][v + i] += weight * at(&d_out, query, q + i);
                    }
                }
            }
            // Forward rounds only its result; backward also rounds weights of up to 1, and reads the rounded result.
            bench.expect(&out, 1e-5, |row, col| y[row][col]);
            bench.expect(&d_qkv, 1.0 / 256.0, |row, col| d[row][col]);
        }
    });
}
