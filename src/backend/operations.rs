//! The arguments of the fused operations. `T` counts packed tokens throughout.

use half::bf16;

use super::{Arena, Matrix};

/// Gate and up columns alternate in runs of this many.
pub const GATE_RUN: usize = 32;

/// How a product reads its weights.
#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Direction {
    /// `x wᵀ`, for `w` `[N, K]`.
    Forward,
    /// `x w`, for the same weights seen as `[K, N]`.
    Backward,
}

/// One of the products in a sum: a frozen projection, or an adapter's share of one.
#[derive(Clone, Copy)]
pub struct Term<'a> {
    pub x: &'a Matrix<bf16>,
    pub w: &'a Matrix<bf16>,
}

/// Rows are rotated in runs of this many values before they are rounded to INT8.
pub const ROTATED_RUN: usize = 64;

/// Rows as INT8, padded with zeros to whole runs. Each run is multiplied by the orthogonal Hadamard matrix, which
/// spreads an outlier over it and leaves dot products as they were. A row's peak becomes ±127.
#[derive(Clone)]
pub struct Quantised {
    pub values: Matrix<i8>,
    /// `[rows, 1]`; not finite for a row that is not.
    pub scales: Matrix<f32>,
}

impl Quantised {
    pub fn take(arena: &mut Arena, rows: usize, cols: usize) -> Self {
        Self { values: arena.take(rows, cols.next_multiple_of(ROTATED_RUN)), scales: arena.take(rows, 1) }
    }

    pub fn first(&self, rows: usize) -> Self {
        Self { values: self.values.slice(0..rows), scales: self.scales.slice(0..rows) }
    }
}

/// `x wᵀ` in either direction, summed exactly in integers and then scaled.
#[derive(Clone, Copy)]
pub struct IntegerTerm<'a> {
    pub x: &'a Quantised,
    pub w: &'a Quantised,
}

#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Activation {
    /// `silu(gate) · up`, so the output is half as wide as the input.
    SwiGlu,
    Gelu,
}

impl Activation {
    /// How many inputs go into one output.
    pub fn fan_in(self) -> usize {
        if self == Self::SwiGlu { 2 } else { 1 }
    }
}

pub struct ActivationGradient<'a> {
    pub activation: Activation,
    pub input: &'a Matrix<bf16>,
    pub d_output: &'a Matrix<bf16>,
    /// Holds the gradient afterwards if `keep`, and else is scratch.
    pub d_input: &'a Matrix<bf16>,
    pub keep: bool,
}

/// Rotary positions. Partners are neighbours: the loader orders the rows of q and k that way.
#[derive(Clone)]
pub struct Rope {
    /// `[positions, head]`: the cosine and sine of each pair.
    pub table: Matrix<f32>,
    /// `[T, 1]`
    pub positions: Matrix<u32>,
    /// The leading columns that turn: those of q and k.
    pub columns: usize,
}

/// What happens to a product's sum, which is rounded to bf16 before and after.
#[derive(Clone, Copy)]
pub enum Epilogue<'a> {
    Store,
    Scale(f32),
    /// This may be the output itself.
    Add(&'a Matrix<bf16>),
    /// Adds both, and leaves in the second what rounding the output loses, for the next such sum to take up.
    AddCarrying(&'a Matrix<bf16>, &'a Matrix<bf16>),
    /// Forward only.
    Rope(&'a Rope),
    /// Forward only. The activation's input is stored too, if there is a place for it.
    Activate(Activation, Option<&'a Matrix<bf16>>),
    /// Backward only: the gradient of that stored input.
    ActivateBackward(Activation, &'a Matrix<bf16>),
}

/// `out = epilogue(integer + Σ terms + bias)`, for one to four terms in all. All widths are multiples of 8.
pub struct Product<'a> {
    pub out: &'a Matrix<bf16>,
    pub integer: Option<IntegerTerm<'a>>,
    pub terms: &'a [Term<'a>],
    pub direction: Direction,
    /// `[1, N]`
    pub bias: Option<&'a Matrix<f32>>,
    pub epilogue: Epilogue<'a>,
}

impl Product<'_> {
    /// The rows and columns of the sum. Panics if the operands disagree.
    pub(super) fn shape(&self) -> (usize, usize) {
        let forward = self.direction == Direction::Forward;
        let outputs_and_inputs = |w: &Matrix<bf16>| if forward { w.shape() } else { (w.cols(), w.rows()) };
        let rows = self.out.rows();
        let cols = self.integer.map_or_else(|| outputs_and_inputs(self.terms[0].w).0, |term| term.w.values.rows());
        assert!(self.integer.is_none_or(|IntegerTerm { x, w }| x.values.shape() == (rows, w.values.cols())));
        for term in self.terms {
            assert_eq!((term.x.rows(), outputs_and_inputs(term.w)), (rows, (cols, term.x.cols())));
            assert!(cols.is_multiple_of(8) && term.x.cols().is_multiple_of(8), "widths {cols} and {}", term.x.cols());
        }
        let (out_cols, extra) = match self.epilogue {
            Epilogue::Store | Epilogue::Scale(_) | Epilogue::Rope(_) => (cols, None),
            Epilogue::Add(residual) | Epilogue::AddCarrying(residual, _) => (cols, Some((residual, cols))),
            Epilogue::Activate(kind, input) => (cols / kind.fan_in(), input.map(|input| (input, cols))),
            Epilogue::ActivateBackward(kind, input) => (cols * kind.fan_in(), Some((input, cols * kind.fan_in()))),
        };
        assert_eq!(self.out.cols(), out_cols);
        assert!(extra.is_none_or(|(extra, cols)| extra.shape() == (rows, cols)));
        (rows, cols)
    }
}

/// RMSNorm or, `centred`, LayerNorm.
#[derive(Clone)]
pub struct Norm {
    /// `[1, width]`, like the bias.
    pub weight: Matrix<f32>,
    pub bias: Option<Matrix<f32>>,
    pub epsilon: f32,
    pub centred: bool,
}

/// Attention works on spans of up to this many tokens of one text.
pub const SPAN: usize = 64;

/// The rows of `Attention::spans` for texts of these lengths, packed in this order. The longest texts' come first, so
/// that the last blocks to start are short ones.
pub fn spans(lengths: impl IntoIterator<Item = usize>) -> Vec<u32> {
    let (mut spans, mut start) = (Vec::new(), 0);
    for length in lengths {
        spans.extend((0..length).step_by(SPAN).map(|top| [start, length, top].map(|n| n as u32)));
        start += length;
    }
    spans.sort_by_key(|&[_, length, _]| std::cmp::Reverse(length));
    spans.into_flattened()
}

pub struct Attention<'a> {
    /// `[T, (heads + 2 kv_heads) head]`: q, then k, then v.
    pub qkv: &'a Matrix<bf16>,
    /// `[T, heads · head]`; forward writes it and backward reads it, like `log_sums`.
    pub out: &'a Matrix<bf16>,
    /// `[heads, T]`: the log of each softmax's denominator.
    pub log_sums: &'a Matrix<f32>,
    /// A row per span: its text's first token and length, and its own first token within the text.
    pub spans: &'a Matrix<u32>,
    /// 32, 64 or 128.
    pub head: usize,
    pub causal: bool,
    /// A query sees this many keys, ending with its own.
    pub window: Option<usize>,
}

impl Attention<'_> {
    pub(super) fn heads(&self) -> usize {
        self.out.cols() / self.head
    }

    pub(super) fn kv_heads(&self) -> usize {
        (self.qkv.cols() - self.out.cols()) / self.head / 2
    }

    pub(super) fn scale(&self) -> f32 {
        (self.head as f32).sqrt().recip()
    }

    /// How far behind and ahead of itself a query sees.
    pub(super) fn reach(&self) -> (usize, usize) {
        let everything = self.qkv.rows();
        (self.window.map_or(everything, |keys| everything.min(keys - 1)), if self.causal { 0 } else { everything })
    }
}

/// `vectors[i]` is the sum of rows `starts[i]..starts[i + 1]`, times the `scales[i]` that gives it unit length.
pub struct Pool<'a> {
    pub vectors: &'a Matrix<f32>,
    pub scales: &'a Matrix<f32>,
    pub starts: &'a Matrix<u32>,
}

/// Softmax cross-entropy over cosines, for B queries and C distinct documents.
pub struct Loss {
    pub queries: Matrix<f32>,
    pub documents: Matrix<f32>,
    /// `[B, 1]`: each query's positive.
    pub targets: Matrix<u32>,
    /// `[C, 1]`: a negative weighs as often as the batch holds it.
    pub log_counts: Matrix<f32>,
    /// `[B, ⌈C/32⌉]` bits: the documents that are not this query's negatives.
    pub excluded: Matrix<u32>,
    pub temperature: f32,
    /// The loss is the mean of those on the vectors cut to each of these widths, and of that on whole vectors.
    pub cuts: Vec<usize>,
    /// `[B, 1]`, overwritten, like the rest.
    pub losses: Matrix<f32>,
    /// `[2, B + C]`, scratch.
    pub of_rows: Matrix<f32>,
    /// `[n, C]`, scratch: queries are scored `n` at a time.
    pub scores: Matrix<f32>,
    /// Gradients of the mean loss.
    pub d_queries: Matrix<f32>,
    pub d_documents: Matrix<f32>,
}

impl Loss {
    /// Each width, and its share of the loss.
    pub(super) fn widths(&self) -> impl Iterator<Item = (usize, f32)> {
        let share = (1.0 + self.cuts.len() as f32).recip();
        [self.queries.cols()].into_iter().chain(self.cuts.clone()).map(move |width| (width, share))
    }
}

/// All trained values as flat arrays of one shape.
pub struct Parameters {
    pub values: Matrix<f32>,
    /// The copy of `values` that products read.
    pub rounded: Matrix<bf16>,
    pub gradients: Matrix<f32>,
    pub means: Matrix<f32>,
    pub squares: Matrix<f32>,
    /// Zero marks padding: its gradient is ignored and its value stays.
    pub live: Matrix<u8>,
}

/// One step of AdamW, with PyTorch's default betas and epsilon.
#[derive(Clone, Copy)]
pub struct Update {
    pub rate: f32,
    pub weight_decay: f32,
    /// Gradients shrink to at most this norm.
    pub clip: f32,
    /// Counts from 1.
    pub step: usize,
}

impl Update {
    pub(super) const EPSILON: f32 = 1e-8;
    const BETAS: [f64; 2] = [0.9, 0.999];

    /// `1 - β`, for the mean and the square.
    pub(super) fn rates(&self) -> [f32; 2] {
        Self::BETAS.map(|beta| (1.0 - beta) as f32)
    }

    /// `1 / (1 - β^step)`, likewise.
    pub(super) fn corrections(&self) -> [f32; 2] {
        Self::BETAS.map(|beta| (1.0 - beta.powf(self.step as f64)).recip() as f32)
    }
}
