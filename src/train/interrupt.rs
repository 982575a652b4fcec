//! While steps run, Ctrl-C or SIGTERM asks for a checkpoint. At any other time, or again, it ends the process.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::Result;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use signal_hook::low_level::emulate_default_handler;

/// `timeout` and job schedulers signal a process and then its group. A repeat this soon is the same request.
const ECHO: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq)]
enum State {
    NoHandler,
    Idle,
    Catching,
    Caught(Instant),
}

static STATE: Mutex<State> = Mutex::new(State::NoHandler);

fn state() -> std::sync::MutexGuard<'static, State> {
    STATE.lock().expect("nothing panics while it holds the lock")
}

pub struct Interrupt;

impl Interrupt {
    pub fn catch() -> Result<Self> {
        if std::mem::replace(&mut *state(), State::Catching) == State::NoHandler {
            let mut signals = Signals::new([SIGINT, SIGTERM])?;
            std::thread::spawn(move || signals.forever().for_each(handle));
        }
        Ok(Self)
    }

    pub fn happened(&self) -> bool {
        matches!(*state(), State::Caught(_))
    }
}

fn handle(signal: i32) {
    let mut state = state();
    match *state {
        State::Catching => *state = State::Caught(Instant::now()),
        State::Caught(first) if first.elapsed() < ECHO => {}
        _ => drop(emulate_default_handler(signal)),
    }
}

impl Drop for Interrupt {
    fn drop(&mut self) {
        let mut state = state();
        if *state == State::Catching {
            *state = State::Idle;
        }
    }
}
