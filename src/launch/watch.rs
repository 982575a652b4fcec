//! A thread that calls the roll, and ends the process when the launch has failed.
//!
//! The main thread may then be inside a collective that never returns. Aborting that would hand it half-made sums, so
//! the process ends without it. Files are replaced by renaming, so none is left half-written.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{sleep, spawn};

use anyhow::{Error, Result, anyhow};

use super::children::Children;
use super::roll::{INTERVAL, Roll};
use super::seat::Seat;
use crate::backend::NcclWire;
use crate::{error, output};

/// The calls before rank 0 says whom it is waiting for.
const PROMPT: usize = 40;

pub struct Watched {
    pub seat: Seat,
    pub roll: Roll,
    pub children: Children,
    pub wire: Option<Arc<NcclWire>>,
    /// The folders that this rank writes files in.
    pub outputs: Vec<PathBuf>,
}

/// Holds nothing once the launch has ended well.
#[derive(Clone)]
pub struct Watch(Arc<Mutex<Option<Watched>>>);

impl Watch {
    pub fn start(watched: Watched) -> Self {
        let watch = Self(Arc::new(Mutex::new(Some(watched))));
        let own = watch.clone();
        spawn(move || {
            for call in 1.. {
                sleep(INTERVAL);
                let Some(watched) = &mut *own.lock() else { return };
                watched.check().unwrap_or_else(|error| watched.abandon(error));
                if let (PROMPT, absent @ [_, ..]) = (call, &watched.roll.absent()[..]) {
                    let (Seat { source, size, .. }, folder) = (&watched.seat, watched.roll.folder.display());
                    eprintln!("waiting in {folder} for ranks {absent:?}, since {source} is {size}");
                }
            }
        });
        watch
    }

    fn lock(&self) -> MutexGuard<'_, Option<Watched>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn with<T>(&self, work: impl FnOnce(&mut Watched) -> T) -> T {
        work(self.lock().as_mut().expect("the launch has not ended"))
    }

    /// Waits for NCCL's id from rank 0.
    pub fn id(&self) -> Vec<u8> {
        loop {
            match self.with(|watched| watched.roll.id()) {
                Some(id) => return id,
                None => sleep(INTERVAL / 8),
            }
        }
    }

    pub fn end(self) {
        if let Some(Watched { roll, children, .. }) = self.lock().take() {
            children.wait();
            roll.leave();
        }
    }
}

impl Watched {
    fn check(&mut self) -> Result<()> {
        self.roll.call()?;
        self.children.check()?;
        self.wire.iter().try_for_each(|wire| wire.check())
    }

    /// Rank 0 gives the whole error at once, since a launcher kills all ranks when the first has ended. The others
    /// give theirs only if it has not.
    pub fn abandon(&mut self, error: Error) -> ! {
        let (rank, roll) = (self.seat.rank, &mut self.roll);
        let status = (rank == 0).then(|| error::report(&error));
        roll.announce(&error, !self.seat.is_own());
        let status = status.unwrap_or_else(|| match roll.verdict().and_then(|verdict| verdict.lines().next()) {
            Some(_) if self.seat.is_own() => 1,
            Some(cause) => error::report(&anyhow!("rank {rank} stops with rank 0: {cause}")),
            None => error::report(&error.context(format!("rank {rank}"))),
        });
        roll.leave();
        self.outputs.iter().for_each(|folder| drop(output::clear_own_drafts(folder)));
        // SAFETY: null stands for every stream. NCCL's log waits in C's stdout.
        unsafe { libc::fflush(std::ptr::null_mut()) };
        signal_hook::low_level::exit(status.into())
    }
}
