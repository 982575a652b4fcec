//! Tests of the whole program, in one binary to keep linking quick.

mod eval;
mod hub;
mod mock_hub;
