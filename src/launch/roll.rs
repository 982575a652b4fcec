//! The roll call, by which ranks pass NCCL's id and learn of each other's end.
//!
//! Each rank rewrites a note in a shared folder at every call. Rank 0 reads all the others', and they read only its.
//! A note counts only if it echoes its reader's random number, so whatever an earlier launch left is never believed.

use std::fs;
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};

use crate::error::problem;

const CALLS_A_SECOND: u32 = 4;
pub const INTERVAL: Duration = Duration::from_millis(1000 / CALLS_A_SECOND as u64);
/// The seconds that a rank may take to appear, and then stay silent. They are counted in calls and not by the clock,
/// so a pause of the whole job accuses nobody.
const ARRIVAL: u32 = 300;
const SILENCE: u32 = 20;
/// The calls that a failing rank makes once all its peers are there.
const FAREWELL: u32 = 6;

#[derive(Default, Serialize, Deserialize)]
struct Note {
    random: u64,
    calls: u64,
    /// The numbers in the notes that this rank reads.
    echoes: Vec<u64>,
    id: Option<Vec<u8>>,
    failure: Option<String>,
}

struct Peer {
    rank: usize,
    /// Its latest note of this launch.
    note: Option<Note>,
    /// The calls since that changed.
    silent: u32,
}

pub struct Roll {
    pub folder: PathBuf,
    rank: usize,
    own: Note,
    peers: Vec<Peer>,
}

impl Roll {
    pub fn open(folder: &Path, rank: usize, size: usize) -> Result<Self> {
        let ranks = if rank == 0 { 1..size } else { 0..1 };
        let own = Note { random: rand::random(), echoes: vec![0; ranks.len()], ..Note::default() };
        let peers = ranks.map(|rank| Peer { rank, note: None, silent: 0 }).collect();
        let mut roll = Self { folder: folder.to_owned(), rank, own, peers };
        let fix = "the folder that holds the output, or without one the working folder, must be one that every rank can write in";
        roll.post().map_err(|error| problem(format!("cannot write in {}: {error}", folder.display()), fix))?;
        Ok(roll)
    }

    /// In place, since NFS shows a file's new content at once and a new name only later. A torn note is not read.
    fn post(&mut self) -> Result<()> {
        self.own.calls += 1;
        // A rank that leaves takes the folder with it.
        fs::create_dir_all(&self.folder)?;
        Ok(fs::write(self.folder.join(self.rank.to_string()), serde_json::to_vec(&self.own)?)?)
    }

    /// Fails if a peer has, or has gone.
    pub fn call(&mut self) -> Result<()> {
        for (peer, echo) in self.peers.iter_mut().zip(&mut self.own.echoes) {
            peer.silent += 1;
            let bytes = fs::read(self.folder.join(peer.rank.to_string())).unwrap_or_default();
            let Ok(note) = serde_json::from_slice::<Note>(&bytes) else { continue };
            // Once met, a peer is never exchanged for its successor in a later launch.
            if peer.note.is_none() {
                *echo = note.random;
            }
            let is_new = peer.note.as_ref().is_none_or(|last| last.calls != note.calls);
            if is_new && note.random == *echo && note.echoes.contains(&self.own.random) {
                (peer.note, peer.silent) = (Some(note), 0);
            }
        }
        // If this goes on failing, the others find this rank silent.
        drop(self.post());
        self.peers.iter().try_for_each(|peer| peer.check(&self.folder))
    }

    pub fn absent(&self) -> Vec<usize> {
        self.peers.iter().filter(|peer| peer.note.is_none()).map(|peer| peer.rank).collect()
    }

    pub fn give_id(&mut self, id: Vec<u8>) {
        self.own.id = Some(id);
    }

    /// Rank 0's, once it has given one.
    pub fn id(&self) -> Option<Vec<u8>> {
        self.own.id.clone().or_else(|| self.peers[0].note.as_ref()?.id.clone())
    }

    fn fail(&mut self, error: &anyhow::Error) {
        self.own.failure = Some(format!("{error:#}"));
    }

    /// Goes on calling until the others have had time to hear of `error`, and waits a while for `latecomers`.
    pub fn announce(&mut self, error: &anyhow::Error, latecomers: bool) {
        self.fail(error);
        let (mut waiting, mut left) = (if latecomers { SILENCE * CALLS_A_SECOND } else { 0 }, FAREWELL);
        while left > 0 {
            drop(self.call());
            if waiting > 0 && !self.absent().is_empty() {
                waiting -= 1;
            } else {
                left -= 1;
            }
            sleep(INTERVAL);
        }
    }

    /// What this rank's first peer has failed with. For all ranks but 0, that is the launch's last word.
    pub fn verdict(&self) -> Option<&str> {
        self.peers[0].note.as_ref()?.failure.as_deref()
    }

    pub fn leave(&self) {
        drop(fs::remove_dir_all(&self.folder));
    }
}

impl Peer {
    fn check(&self, folder: &Path) -> Result<()> {
        let (rank, seconds) = (self.rank, self.silent / CALLS_A_SECOND);
        let Some(note) = &self.note else {
            let cause = format!("rank {rank} has not appeared in {} within {ARRIVAL} s", folder.display());
            let fix =
                "start every rank, where all see that folder; or pass --gpus 1 if this process is meant to be alone";
            ensure!(seconds < ARRIVAL, problem(cause, fix));
            return Ok(());
        };
        if let Some(failure) = &note.failure {
            bail!("rank {rank}: {failure}");
        }
        ensure!(seconds < SILENCE, died(rank, format!("it has been silent for {SILENCE} s")));
        Ok(())
    }
}

pub fn died(rank: usize, sign: String) -> anyhow::Error {
    let fix = "look in its machine's log for the cause, such as a lack of memory; then rerun the command on any number \
        of GPUs, and training carries on from its last checkpoint";
    problem(format!("rank {rank} has died: {sign}"), fix)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn launch<const N: usize>(folder: &Path) -> [Roll; N] {
        std::array::from_fn(|rank| Roll::open(folder, rank, N).unwrap())
    }

    fn call(rolls: &mut [Roll], times: u32) -> Result<()> {
        (0..times).try_for_each(|_| rolls.iter_mut().try_for_each(Roll::call))
    }

    #[test]
    fn no_id_or_failure_of_an_earlier_launch_is_read() {
        let folder = tempfile::tempdir().unwrap();
        let mut earlier = launch::<3>(folder.path());
        earlier[0].give_id(vec![1]);
        call(&mut earlier, 2).unwrap();
        assert_eq!(earlier[2].id(), Some(vec![1]));

        // The earlier rank 0 is still alive, and then leaves a failure behind.
        let mut early = Roll::open(folder.path(), 1, 3).unwrap();
        for _ in 0..3 {
            earlier[0].call().and_then(|()| early.call()).unwrap();
            earlier[0].fail(&anyhow::anyhow!("old"));
        }
        assert_eq!((early.id(), early.absent()), (None, vec![0]));

        let mut rolls = [Roll::open(folder.path(), 0, 3).unwrap(), early];
        rolls[0].give_id(vec![2]);
        call(&mut rolls, 2).unwrap();
        assert_eq!((rolls[1].id(), rolls[0].absent()), (Some(vec![2]), vec![2]));
    }

    #[test]
    fn a_silent_rank_is_dead_after_20_seconds_and_the_rest_hear_of_it() {
        let folder = tempfile::tempdir().unwrap();
        let mut rolls = launch::<3>(folder.path());
        call(&mut rolls, 200).unwrap();
        call(&mut rolls[..2], 80).unwrap();
        let error = rolls[0].call().unwrap_err();
        assert!(error.to_string().starts_with("rank 2 has died: it has been silent for 20 s"));
        rolls[0].fail(&error);
        assert!(rolls[0].call().is_err() && rolls[1].call().is_err());
        assert!(rolls[1].verdict().unwrap().starts_with("rank 2 has died"));
    }

    #[test]
    fn a_rank_that_never_comes_is_named() {
        let folder = tempfile::tempdir().unwrap();
        let mut rolls = [0, 2].map(|rank| Roll::open(folder.path(), rank, 3).unwrap());
        call(&mut rolls, 1199).unwrap();
        assert!(rolls[0].call().unwrap_err().to_string().starts_with("rank 1 has not appeared"));
    }
}
