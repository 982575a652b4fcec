//! Tests of the whole program, in one binary to keep linking quick.

mod checkup;
mod data_files;
mod data_rows;
mod data_support;
mod doctor;
mod eval;
mod export;
mod hub;
mod mine;
mod mock_hub;
mod models;
mod paper_hub;
#[path = "../common/parquet.rs"]
mod parquet;
mod precision;
mod released;
mod resume;
mod safeguards;
mod seeds;
mod shell;
mod study;
mod train;
mod validation;
mod world;
