//! Models: their files on the host, and their forward and backward passes on any backend.
//!
//! `Pretrained` is a model as files. `Network` is one on a device, to which a `Trainable` adapter can be applied;
//! `Encoder` wraps it for inference.

mod adapter;
mod config;
pub mod cut;
mod encoder;
mod json;
mod layer;
mod linear;
mod load;
mod lora;
mod network;
mod precision;
mod pretrained;
mod projection;
pub mod random;
mod reading;
pub mod tensors;
mod tokenizer;
mod workspace;

use std::sync::mpsc;

use anyhow::Result;

pub use adapter::{Adapter, PEFT_PREFIX, Pair};
pub use config::{Block, Config};
pub use encoder::Encoder;
pub use json::read_json;
pub use lora::Trainable;
pub use network::{GIB, Needs, Network};
pub use precision::Precision;
pub use pretrained::{Base, Pretrained};
pub use projection::Projection;
pub use reading::{DEFAULT_MAX_TOKENS, Overrides, Pooling, Reading, Role};
pub use tokenizer::{Tokenizer, Tokens};
pub use workspace::Workspace;

/// Calls `consume` on each item while another thread makes the next, so that the device never waits for tokens.
pub fn ahead<T: Send>(items: impl Iterator<Item = T> + Send, consume: impl FnMut(T) -> Result<()>) -> Result<()> {
    std::thread::scope(|scope| {
        let (sender, receiver) = mpsc::sync_channel(1);
        // Sending fails once the consumer has stopped, and then there is nothing left to do.
        scope.spawn(move || items.into_iter().try_for_each(|item| sender.send(item)).is_ok());
        receiver.into_iter().try_for_each(consume)
    })
}
