//! While steps run, the first Ctrl-C or SIGTERM asks for a checkpoint. At any other time, or again, it ends the process.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use anyhow::Result;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

/// Whether a signal ends the process. Every signal sets it.
static IS_FATAL: OnceLock<Arc<AtomicBool>> = OnceLock::new();

pub struct Interrupt(&'static AtomicBool);

impl Interrupt {
    pub fn catch() -> Result<Self> {
        let is_new = IS_FATAL.get().is_none();
        let is_fatal = IS_FATAL.get_or_init(Arc::default);
        is_fatal.store(false, Ordering::SeqCst);
        for signal in [SIGINT, SIGTERM].into_iter().filter(|_| is_new) {
            flag::register_conditional_default(signal, is_fatal.clone())?;
            flag::register(signal, is_fatal.clone())?;
        }
        Ok(Self(is_fatal))
    }

    pub fn happened(&self) -> bool {
        self.0.load(Ordering::SeqCst)
    }
}

impl Drop for Interrupt {
    fn drop(&mut self) {
        self.0.store(true, Ordering::SeqCst);
    }
}
