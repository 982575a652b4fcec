//! Turns a language model into a multilingual dense retriever.
//!
//! Each module calls only those below it:
//! `cli`, `study`, `train`, `eval`, `run`, `recipe`, `model`, `data`, `hub`, `backend`.

pub mod backend;
pub mod cli;
pub mod data;
pub mod error;
pub mod eval;
pub mod hub;
pub mod model;
pub mod output;
pub mod progress;
pub mod recipe;
pub mod run;
pub mod study;
pub mod train;
