//! Turns a language model into a multilingual dense retriever.
//!
//! Each module calls only those below it:
//! `cli`, `launch`, `study`, `train`, `eval`, `run`, `recipe`, `model`, `data`, `hub`, `backend`.

/// These two wrap the standard ones, which tests can capture but which panic. A closed or full log must not end a run.
macro_rules! eprint {
    ($($message:tt)*) => {{
        let message = format!($($message)*);
        if !$crate::progress::is_quiet() {
            drop(std::panic::catch_unwind(|| std::eprint!("{message}")));
        }
    }};
}

macro_rules! eprintln {
    ($($message:tt)*) => { eprint!("{}\n", format_args!($($message)*)) };
}

pub mod backend;
pub mod cli;
pub mod data;
pub mod error;
pub mod eval;
pub mod hub;
pub mod launch;
pub mod model;
pub mod output;
pub mod progress;
pub mod recipe;
pub mod run;
pub mod study;
mod text;
pub mod train;
