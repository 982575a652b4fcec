//! The ranks that `--gpus` starts: this same command once more for each further card.

use std::os::unix::process::parent_id;
use std::path::Path;
use std::process::{self, Child, Command, Stdio};
use std::time::Duration;
use std::{env, thread};

use anyhow::{Context, Result};
use signal_hook::consts::SIGTERM;
use signal_hook::low_level::{exit, raise};

use super::roll::{INTERVAL, died};
use super::seat::{FOLDER, OWN};

const PARENT: &str = "KERN_PARENT";
/// Long enough to save a checkpoint.
const GRACE: Duration = Duration::from_secs(5);

/// Ranks 1 and up.
#[derive(Default)]
pub struct Children(Vec<Child>);

impl Children {
    pub fn start(size: usize, folder: &Path) -> Result<Self> {
        let start = |rank: usize| {
            let mut command = Command::new(env::current_exe()?);
            command.args(env::args_os().skip(1)).stdin(Stdio::null()).env(PARENT, process::id().to_string());
            command.env(OWN.size, size.to_string()).env(OWN.rank, rank.to_string()).env(FOLDER, folder);
            command.spawn().with_context(|| format!("starting rank {rank}"))
        };
        (1..size).map(start).collect::<Result<_>>().map(Self)
    }

    /// Fails if one has.
    pub fn check(&mut self) -> Result<()> {
        self.0.iter_mut().zip(1..).try_for_each(|(child, rank)| match child.try_wait()? {
            Some(status) if !status.success() => Err(died(rank, status.to_string())),
            _ => Ok(()),
        })
    }

    pub fn wait(self) {
        self.0.into_iter().for_each(|mut child| drop(child.wait()));
    }
}

/// In a child: gives the card back soon after the parent has ended, however it did.
pub fn end_with_parent() {
    let parent = env::var(PARENT).ok().and_then(|id| id.parse().ok());
    thread::spawn(move || {
        while Some(parent_id()) == parent {
            thread::sleep(INTERVAL);
        }
        drop(raise(SIGTERM));
        thread::sleep(GRACE);
        exit(1)
    });
}
