//! A frozen projection and its adapter: `y = x wᵀ + u bᵀ`, where `u = s x aᵀ`.
//!
//! Both directions return the terms of a product and leave it to the layer to sum and finish them.

use anyhow::Result;
use half::bf16;

use super::lora::Lora;
use crate::backend::{Backend, Direction, Epilogue, Matrix, Product, Term};

pub struct Linear {
    pub weight: Matrix<bf16>,
    pub bias: Option<Matrix<f32>>,
}

/// A projection within one pass.
#[derive(Clone, Copy)]
pub struct Applied<'a> {
    pub device: &'a dyn Backend,
    pub linear: &'a Linear,
    pub lora: Option<&'a Lora>,
    pub x: &'a Matrix<bf16>,
    /// `[T, R]`: `u` after the forward pass, and `g` after the backward pass.
    pub narrow: &'a Matrix<bf16>,
}

impl<'a> Applied<'a> {
    pub fn forward(self) -> Result<Vec<Term<'a>>> {
        let mut terms = vec![Term { x: self.x, w: &self.linear.weight }];
        if let Some(lora) = self.lora {
            self.fill_narrow(Term { x: self.x, w: &lora.a }, Direction::Forward, lora.scale)?;
            terms.push(Term { x: self.narrow, w: &lora.b });
        }
        Ok(terms)
    }

    /// Adds to the adapter's gradients, and returns the terms of `d_x = d_y w + g a`, where `g = s d_y b`.
    pub fn backward(self, d_y: &'a Matrix<bf16>) -> Result<Vec<Term<'a>>> {
        let mut terms = vec![Term { x: d_y, w: &self.linear.weight }];
        if let Some(lora) = self.lora {
            self.device.accumulate_outer(&lora.d_b, d_y, self.narrow)?;
            self.fill_narrow(Term { x: d_y, w: &lora.b }, Direction::Backward, lora.scale)?;
            self.device.accumulate_outer(&lora.d_a, self.narrow, self.x)?;
            terms.push(Term { x: self.narrow, w: &lora.a });
        }
        Ok(terms)
    }

    fn fill_narrow(self, term: Term, direction: Direction, scale: f32) -> Result<()> {
        let epilogue = Epilogue::Scale(scale);
        self.device.multiply(&Product { out: self.narrow, terms: &[term], direction, bias: None, epilogue })
    }
}
