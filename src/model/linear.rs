//! A frozen projection and its adapter: `y = x wᵀ + u bᵀ`, where `u = s x aᵀ`.
//!
//! Both directions return the terms of a product and leave it to the layer to sum and finish them.

use std::ops::Deref;

use anyhow::Result;
use half::bf16;

use super::lora::Lora;
use crate::backend::{Backend, Direction, Epilogue, IntegerTerm, Matrix, Product, Quantised, Term};

pub struct Linear {
    /// Absent if every pass is INT8.
    pub weight: Option<Matrix<bf16>>,
    /// By `Direction`, for the passes that are INT8. Backward's is transposed.
    pub quantised: [Option<Quantised>; 2],
    pub bias: Option<Matrix<f32>>,
}

/// What a frozen projection reads: activations or their gradient and, in an INT8 pass, a copy of them.
#[derive(Clone)]
pub struct Operand {
    pub values: Matrix<bf16>,
    pub copy: Option<Quantised>,
}

impl Deref for Operand {
    type Target = Matrix<bf16>;

    fn deref(&self) -> &Self::Target {
        &self.values
    }
}

impl Operand {
    pub fn first(&self, rows: usize) -> Self {
        Self { values: self.slice(0..rows), copy: self.copy.as_ref().map(|copy| copy.first(rows)) }
    }

    /// Brings the copy up to date. The norms do that themselves.
    pub fn quantise(&self, device: &dyn Backend) -> Result<()> {
        self.copy.iter().try_for_each(|copy| device.quantise(copy, self))
    }
}

/// A sum of products, yet to be worked out.
#[derive(Default)]
pub struct Sum<'a> {
    integers: Vec<IntegerTerm<'a>>,
    terms: Vec<Term<'a>>,
}

impl Sum<'_> {
    pub fn plus(self, other: Self) -> Self {
        Self { integers: [self.integers, other.integers].concat(), terms: [self.terms, other.terms].concat() }
    }

    /// Each INT8 term has scales of its own, so a second one takes a second product. Only linear epilogues meet one.
    pub fn write(
        &self,
        device: &dyn Backend,
        out: &Matrix<bf16>,
        direction: Direction,
        bias: Option<&Matrix<f32>>,
        epilogue: Epilogue,
    ) -> Result<()> {
        let mut integers = self.integers.iter().copied();
        device.multiply(&Product { out, integer: integers.next(), terms: &self.terms, direction, bias, epilogue })?;
        let epilogue = match epilogue {
            Epilogue::AddCarrying(_, carry) => Epilogue::AddCarrying(out, carry),
            _ => Epilogue::Add(out),
        };
        integers.try_for_each(|term| {
            device.multiply(&Product { out, integer: Some(term), terms: &[], direction, bias: None, epilogue })
        })
    }
}

/// A projection within one pass.
#[derive(Clone, Copy)]
pub struct Applied<'a> {
    pub device: &'a dyn Backend,
    pub linear: &'a Linear,
    pub lora: Option<&'a Lora>,
    pub x: &'a Operand,
    /// `[T, R]`: `u` after the forward pass, and `g` after the backward pass.
    pub narrow: &'a Matrix<bf16>,
}

impl<'a> Applied<'a> {
    pub fn forward(self) -> Result<Sum<'a>> {
        let mut sum = self.frozen(self.x, Direction::Forward);
        if let Some(lora) = self.lora {
            self.fill_narrow(Term { x: self.x, w: &lora.a }, Direction::Forward, lora.scale)?;
            sum.terms.push(Term { x: self.narrow, w: &lora.b });
        }
        Ok(sum)
    }

    /// Adds to the adapter's gradients, and returns the terms of `d_x = d_y w + g a`, where `g = s d_y b`.
    pub fn backward(self, d_y: &'a Operand) -> Result<Sum<'a>> {
        let mut sum = self.frozen(d_y, Direction::Backward);
        if let Some(lora) = self.lora {
            self.device.accumulate_outer(&lora.d_b, d_y, self.narrow)?;
            self.fill_narrow(Term { x: d_y, w: &lora.b }, Direction::Backward, lora.scale)?;
            self.device.accumulate_outer(&lora.d_a, self.narrow, self.x)?;
            sum.terms.push(Term { x: self.narrow, w: &lora.a });
        }
        Ok(sum)
    }

    fn frozen(self, x: &'a Operand, direction: Direction) -> Sum<'a> {
        match (&x.copy, &self.linear.quantised[direction as usize], &self.linear.weight) {
            (Some(x), Some(w), _) => Sum { integers: vec![IntegerTerm { x, w }], terms: Vec::new() },
            (None, None, Some(w)) => Sum { integers: Vec::new(), terms: vec![Term { x, w }] },
            _ => unreachable!("the weights and the workspace are laid out for the same precision"),
        }
    }

    fn fill_narrow(self, term: Term, direction: Direction, scale: f32) -> Result<()> {
        let sum = Sum { integers: Vec::new(), terms: vec![term] };
        sum.write(self.device, self.narrow, direction, None, Epilogue::Scale(scale))
    }
}
