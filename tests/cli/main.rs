//! Tests of the whole program, in one binary to keep linking quick.

mod hub;
mod mock_hub;
