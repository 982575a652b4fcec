//! The number format of the frozen products. Everything else is the same in each.

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, PartialEq, Debug, Default, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Precision {
    #[default]
    Bf16,
    Int8Backward,
    Int8,
}

/// Which of a job's passes are INT8.
#[derive(Clone, Copy, Default)]
pub struct Int8 {
    pub forward: bool,
    pub backward: bool,
}

impl Precision {
    pub fn in_training(self) -> Int8 {
        Int8 { forward: self == Self::Int8, backward: self != Self::Bf16 }
    }

    pub fn in_encoding(self) -> Int8 {
        Int8 { backward: false, ..self.in_training() }
    }
}

impl std::fmt::Display for Precision {
    fn fmt(&self, to: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.serialize(to)
    }
}
