//! Each kernel against its CPU twin, on sizes that end in the middle of a tile. The parity tests tie the twins to PyTorch.

/// Each of these functions of a device, as a test on the CPU and as one on the card.
macro_rules! on_both {
    ($($test:ident),+) => {
        vec![$(
            common::on_cpu(format!("cpu::{}", stringify!($test)), $test),
            common::on_card(format!("cuda::{}", stringify!($test)), $test),
        )+]
    };
}

#[path = "../common/mod.rs"]
mod common;
mod integers;
mod products;
mod rows;
mod training;

use half::bf16;
use kern_train::backend::{Arena, Choice, Device, Matrix, Number, Rope};
use libtest_mimic::Trial;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

/// Two results that are each rounded to bf16 once may differ by a unit in the last place.
const ROUNDED: f32 = 1.0 / 128.0;
/// Sums in f32, in another order.
const EXACT: f32 = 2e-5;

/// Gives a test the same inputs on each backend, and collects its outputs.
struct Bench {
    device: Device,
    arena: Arena,
    rng: ChaCha8Rng,
    outputs: Vec<(&'static str, f32, usize, Vec<f32>)>,
}

impl Bench {
    fn new(device: Device) -> Self {
        Self {
            arena: device.allocate(96 << 20).unwrap(),
            device,
            rng: ChaCha8Rng::seed_from_u64(1),
            outputs: Vec::new(),
        }
    }

    fn upload<T: bytemuck::Pod>(&mut self, values: &[T], cols: usize) -> Matrix<T> {
        self.device.upload(&mut self.arena, values, cols).unwrap()
    }

    fn values(&mut self, count: usize, size: f32) -> Vec<f32> {
        (0..count).map(|_| self.rng.random_range(-size..size)).collect()
    }

    fn bytes(&mut self, count: usize) -> Vec<i8> {
        (0..count).map(|_| self.rng.random_range(-127..=127)).collect()
    }

    fn random<T: Number>(&mut self, rows: usize, cols: usize, size: f32) -> Matrix<T> {
        let values: Vec<T> = self.values(rows * cols, size).into_iter().map(T::round).collect();
        self.upload(&values, cols)
    }

    /// Full of NaN, so that a value that nothing writes fails.
    fn blank<T: Number>(&mut self, rows: usize, cols: usize) -> Matrix<T> {
        self.upload(&vec![T::round(f32::NAN); rows * cols], cols)
    }

    /// A blank output with a spare row after it, which `expect` on the second matrix shows to be untouched.
    fn guarded(&mut self, rows: usize, cols: usize) -> [Matrix<bf16>; 2] {
        let mut values = vec![bf16::NAN; rows * cols];
        values.extend(vec![bf16::ONE; cols]);
        let whole = self.upload(&values, cols);
        [whole.slice(0..rows), whole]
    }

    fn rope(&mut self, tokens: usize, head: usize, columns: usize) -> Rope {
        let angles: Vec<f32> =
            self.values(50 * head / 2, 3.0).iter().flat_map(|angle| [angle.cos(), angle.sin()]).collect();
        let positions: Vec<u32> = (0..tokens).map(|_| self.rng.random_range(0..50)).collect();
        Rope { table: self.upload(&angles, head), positions: self.upload(&positions, 1), columns }
    }

    fn expect<T: Number>(&mut self, name: &'static str, matrix: &Matrix<T>, tolerance: f32) {
        let values = self.device.read(matrix).unwrap().into_iter().map(T::widen).collect();
        self.outputs.push((name, tolerance, matrix.cols(), values));
    }
}

/// Every single value must agree, to within the tolerance of itself or of its matrix's typical size.
fn twin(name: String, test: impl Fn(&mut Bench) + Send + 'static) -> Trial {
    common::on_card(name, move |card| {
        let [ours, theirs] = [card, Choice::Cpu.open().unwrap()].map(|device| {
            let mut bench = Bench::new(device);
            test(&mut bench);
            bench.outputs
        });
        assert!(!ours.is_empty());
        for ((name, tolerance, cols, ours), (.., theirs)) in ours.into_iter().zip(theirs) {
            let typical = (theirs.iter().map(|x| x * x).sum::<f32>() / theirs.len() as f32).sqrt();
            for (i, (a, b)) in ours.iter().zip(&theirs).enumerate() {
                assert!(
                    (a - b).abs() <= tolerance * b.abs().max(typical),
                    "{name}[{}, {}]: {a}, not {b}",
                    i / cols,
                    i % cols
                );
            }
            assert!(common::error(&ours, &theirs) <= f64::from(tolerance) / 2.0, "{name} as a whole");
        }
    })
}

fn main() {
    common::run(
        [products::trials(), integers::trials(), rows::trials(), training::trials()].into_iter().flatten().collect(),
    )
}
