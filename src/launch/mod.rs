//! One process for each GPU: how they are started, find each other and end together.

mod children;
mod roll;
mod seat;
mod watch;

use std::env;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, ensure};

use crate::backend::{self, Choice, Machine, Nccl, Team};
use crate::error::problem;
use crate::{data, output, progress};
use children::Children;
use roll::Roll;
use seat::{FOLDER, OWN, Seat};
use watch::{Watch, Watched};

/// What the flags ask for.
pub struct Launch {
    pub device: Choice,
    pub gpus: Option<usize>,
    pub memory: Option<usize>,
}

impl Launch {
    /// Nothing, if this process is alone.
    fn seat(&self) -> Result<Option<Seat>> {
        if self.gpus == Some(1) {
            return Ok(None);
        }
        if let Some(seat) = Seat::find(|name| env::var_os(name).map(|value| value.to_string_lossy().into()))? {
            return seat.check_gpus(self.gpus).map(|()| Some(seat));
        }
        let Some(size) = self.gpus else { return Ok(None) };
        let fix = "leave out --device; CUDA_VISIBLE_DEVICES chooses among the cards";
        ensure!(matches!(self.device, Choice::Auto | Choice::AnyCard), problem("--gpus and --device clash", fix));
        let cause = format!("--gpus is {size}, and the cards that can be used here number {}", backend::cards());
        ensure!(size <= backend::cards(), problem(cause, "lower it, or check nvidia-smi and CUDA_VISIBLE_DEVICES"));
        Ok(Some(Seat { size, rank: 0, place: 0, launch: 0, source: OWN.size }))
    }

    /// Whether this process is alone, or rank 0.
    pub fn leads(&self) -> Result<bool> {
        Ok(self.gpus.is_some() || self.seat()?.is_none_or(|seat| seat.rank == 0))
    }

    fn open(&self, place: usize, team: Team) -> Result<Machine> {
        let device = self.device.card(place).map_or(Choice::Cpu, Choice::Cuda).open()?;
        let others = if team.size() > 1 { format!(", as one of {} ranks", team.size()) } else { String::new() };
        eprintln!("running on {}{others}", device.name());
        Ok(Machine { device, memory: self.memory, team })
    }

    /// Runs `work` on every rank, as one team. They meet beside the first of `outputs`, or in the working folder.
    /// If any of several ranks fails, the process ends here.
    pub fn together(&self, outputs: &[&Path], work: impl FnOnce(&Machine) -> Result<()>) -> Result<()> {
        let Some(seat) = self.seat()? else { return work(&self.open(0, Team::default())?) };
        let Seat { rank, size, place, source, .. } = seat;
        if rank > 0 {
            progress::be_quiet();
        }
        let outputs = outputs.iter().map(|path| output::resolve(path)).collect::<Result<Vec<_>, _>>()?;
        let folder = meeting_place(&seat, outputs.first());
        let outputs = outputs.iter().filter_map(|path| path.parent()).map(Path::to_owned).collect();
        let (roll, children) = (Roll::open(&folder, rank, size)?, family(&seat, &folder)?);
        let watch = Watch::start(Watched { seat, roll, children, wire: None, outputs });

        let joined = || {
            let cause = format!("{source} says that this is one of {size} ranks, and it has no card");
            let fix = "give each rank a card; or pass --gpus 1, so that each process works alone";
            let card = self.device.card(place).ok_or_else(|| problem(cause, fix))?;
            let nccl = Nccl::load()?;
            if rank == 0 {
                let id = nccl.new_id()?;
                watch.with(|watched| watched.roll.give_id(id));
            }
            let wire = Arc::new(nccl.join(card, &watch.id(), rank, size)?);
            watch.with(|watched| watched.wire = Some(wire.clone()));
            let machine = self.open(place, Team::new(rank, size, wire.clone()))?;
            machine.team.agree("their release", || Ok(data::hash(env!("CARGO_PKG_VERSION"))))?;
            work(&machine)?;
            // No rank reports success before the outputs are written.
            machine.team.meet()?;
            wire.close()
        };
        joined().unwrap_or_else(|error| watch.with(|watched| watched.abandon(error)));
        watch.end();
        Ok(())
    }

    /// Runs `work` on every rank's card, each by itself. Of those that `--gpus` starts, only the first is heard.
    pub fn apart(&self, work: impl FnOnce(&Machine) -> Result<()>) -> Result<()> {
        let Some(seat) = self.seat()? else { return work(&self.open(0, Team::default())?) };
        let children = family(&seat, Path::new(""))?;
        work(&self.open(seat.place, Team::default())?)?;
        children.wait();
        Ok(())
    }
}

/// Not every launcher tells its launches apart, so the name also has that of the output, or else the arguments.
/// The ranks of `--gpus` share a machine, and need no folder of the user's.
fn meeting_place(seat: &Seat, output: Option<&PathBuf>) -> PathBuf {
    let named = |launch: u64| format!(".kern-train-launch-{launch:016x}");
    if seat.is_own() {
        return env::var_os(FOLDER).map_or_else(|| env::temp_dir().join(named(rand::random())), PathBuf::from);
    }
    let job = output
        .and_then(|path| path.file_name())
        .map_or_else(|| env::args_os().skip(1).collect(), |name| vec![name.to_owned()]);
    let beside = output.and_then(|path| path.parent()).unwrap_or(Path::new("."));
    beside.join(named(data::hash(&format!("{} {job:?}", seat.launch))))
}

/// Under `--gpus`, rank 0 starts the others, and they stay quiet and do not outlive it.
fn family(seat: &Seat, folder: &Path) -> Result<Children> {
    if seat.is_own() && seat.rank == 0 {
        return Children::start(seat.size, folder);
    } else if seat.is_own() {
        progress::be_quiet();
        children::end_with_parent();
    }
    Ok(Children::default())
}
