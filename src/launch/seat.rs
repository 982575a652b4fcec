//! Which rank of which launch this process is, from the variables that its launcher set.

use anyhow::{Result, ensure};

use crate::data;
use crate::error::problem;

/// The names of a launcher's variables.
pub struct Launcher {
    pub size: &'static str,
    pub rank: &'static str,
    /// Among the ranks on the same machine.
    pub place: &'static str,
    /// What is the same in all ranks of a launch, and differs between launches that run at the same time.
    pub launch: &'static [&'static str],
}

/// `--gpus`, which names its folder outright.
pub const OWN: Launcher = Launcher { size: "KERN_RANKS", rank: "KERN_RANK", place: "KERN_RANK", launch: &[] };
pub const FOLDER: &str = "KERN_LAUNCH";

/// Each may have been started by one after it, whose variables it then passes on.
const LAUNCHERS: [Launcher; 5] = [
    OWN,
    // torchrun. Its MASTER_ADDR and its count of restarts can differ between machines.
    Launcher { size: "WORLD_SIZE", rank: "RANK", place: "LOCAL_RANK", launch: &["TORCHELASTIC_RUN_ID", "MASTER_PORT"] },
    Launcher {
        size: "OMPI_COMM_WORLD_SIZE",
        rank: "OMPI_COMM_WORLD_RANK",
        place: "OMPI_COMM_WORLD_LOCAL_RANK",
        launch: &["PMIX_NAMESPACE"],
    },
    // MPICH and Intel MPI, which give a launch no name.
    Launcher { size: "PMI_SIZE", rank: "PMI_RANK", place: "MPI_LOCALRANKID", launch: &["SLURM_JOB_ID", "PBS_JOBID"] },
    // srun. SLURM_NTASKS is also set in a batch script, which is one process.
    Launcher {
        size: "SLURM_STEP_NUM_TASKS",
        rank: "SLURM_PROCID",
        place: "SLURM_LOCALID",
        launch: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
    },
];

/// Far more than a global batch can keep busy.
const MOST_RANKS: usize = 1024;

#[derive(Debug, PartialEq)]
pub struct Seat {
    pub size: usize,
    pub rank: usize,
    pub place: usize,
    pub launch: u64,
    /// The variable that gave `size`.
    pub source: &'static str,
}

impl Seat {
    /// Nothing, if no launcher started this process among others.
    pub fn find(variable: impl Fn(&str) -> Option<String>) -> Result<Option<Self>> {
        let is_used = |it: &&Launcher| [it.size, it.rank, it.place].into_iter().all(|name| variable(name).is_some());
        let Some(launcher) = LAUNCHERS.iter().find(is_used) else { return Ok(None) };
        let number = |name: &str, range: std::ops::Range<usize>| {
            let text = variable(name).unwrap_or_default();
            let cause = format!("{name} is {text:?}, and not a number from {} to {}", range.start, range.end - 1);
            let number = text.trim().parse().ok().filter(|number| range.contains(number));
            number.ok_or_else(|| problem(cause, "correct or unset it, or pass --gpus 1 to run alone"))
        };
        let size = number(launcher.size, 1..MOST_RANKS + 1)?;
        let (rank, place) = (number(launcher.rank, 0..size)?, number(launcher.place, 0..MOST_RANKS)?);
        let launch = data::hash(&format!("{:?}", Vec::from_iter(launcher.launch.iter().map(|name| variable(name)))));
        Ok((size > 1).then_some(Self { size, rank, place, launch, source: launcher.size }))
    }

    pub fn is_own(&self) -> bool {
        self.source == OWN.size
    }

    /// Refuses `--gpus` in a process that is itself one of several.
    pub fn check_gpus(&self, gpus: Option<usize>) -> Result<()> {
        let cause = format!("{} says that a launcher has already started {} ranks", self.source, self.size);
        let fix = format!("leave out --gpus; or, if this process is alone, unset {}", self.source);
        ensure!(self.is_own() || gpus.is_none(), problem(cause, fix));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn find(variables: &str) -> Result<Option<Seat>> {
        let value = |pair: &str, name: &str| Some(pair.strip_prefix(name)?.strip_prefix('=')?.to_owned());
        Seat::find(|name| variables.split(' ').find_map(|pair| value(pair, name)))
    }

    const SRUN: &str = "SLURM_NTASKS=2 SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=1 SLURM_LOCALID=0 SLURM_JOB_ID=7";

    #[test]
    fn the_innermost_launcher_gives_the_seat() {
        for (variables, expected) in [
            ("", Some((2, 1, 0))),
            ("WORLD_SIZE=16 RANK=11 LOCAL_RANK=3", Some((16, 11, 3))),
            ("WORLD_SIZE=1 RANK=0 LOCAL_RANK=0", None),
            ("OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_LOCAL_RANK=1", Some((4, 3, 1))),
            ("PMI_SIZE=6 PMI_RANK=5 MPI_LOCALRANKID=2", Some((6, 5, 2))),
            // As under `srun --mpi=pmi2`.
            ("PMI_SIZE=2 PMI_RANK=1", Some((2, 1, 0))),
        ] {
            let seat = find(&format!("{variables} {SRUN}")).unwrap();
            assert_eq!(seat.map(|seat| (seat.size, seat.rank, seat.place)), expected, "{variables}");
        }
    }

    #[test]
    fn a_batch_script_is_alone() {
        assert_eq!(find("SLURM_NTASKS=8 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_JOB_ID=7").unwrap(), None);
    }

    #[test]
    fn ranks_share_a_launch_and_steps_do_not() {
        let launch = |variables: &str| find(&format!("{variables} {SRUN}")).unwrap().unwrap().launch;
        assert_eq!(launch("SLURM_STEP_ID=0"), launch("SLURM_STEP_ID=0 SLURM_PROCID=0"));
        assert_ne!(launch("SLURM_STEP_ID=0"), launch("SLURM_STEP_ID=1"));
    }

    #[test]
    fn a_bad_variable_is_named() {
        for (variables, cause) in [
            ("WORLD_SIZE=2 RANK=2 LOCAL_RANK=0", "RANK is \"2\", and not a number from 0 to 1"),
            ("WORLD_SIZE=two RANK=0 LOCAL_RANK=0", "WORLD_SIZE is \"two\""),
            ("WORLD_SIZE=0 RANK=0 LOCAL_RANK=0", "WORLD_SIZE is \"0\""),
        ] {
            assert!(find(variables).unwrap_err().to_string().starts_with(cause), "{variables}");
        }
    }
}
