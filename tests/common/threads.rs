//! Ranks as threads, on a wire that passes through the host's memory.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};

use anyhow::Result;
use kern_train::backend::{Device, MESSAGE, Machine, Matrix, Team, Wire};

/// A channel to and from each rank, so a rank that ends fails the others and does not hang them.
struct Channels {
    device: Device,
    to: Vec<Sender<Vec<u8>>>,
    from: Mutex<Vec<Receiver<Vec<u8>>>>,
}

impl Wire for Channels {
    fn sum(&self, values: &Matrix<f32>) -> Result<()> {
        assert!(4 * values.count() <= MESSAGE);
        let all: Vec<f32> =
            bytemuck::pod_collect_to_vec(&self.exchange(bytemuck::cast_slice(&self.device.read(values)?))?);
        let sums = (0..values.count()).map(|at| all[at..].iter().step_by(values.count()).sum());
        self.device.write(values, &Vec::from_iter(sums))
    }

    fn gather(&self, bytes: &[u8]) -> Result<Vec<u8>> {
        assert!(self.to.len() * bytes.len() <= MESSAGE);
        self.exchange(bytes)
    }
}

impl Channels {
    fn exchange(&self, bytes: &[u8]) -> Result<Vec<u8>> {
        self.to.iter().try_for_each(|to| to.send(bytes.to_vec()))?;
        let all = self.from.lock().unwrap().iter().map(Receiver::recv).collect::<Result<Vec<_>, _>>()?;
        assert!(!bytes.is_empty() && all.iter().all(|other| other.len() == bytes.len()), "the ranks are out of step");
        Ok(all.concat())
    }
}

/// What `work` gives on each of `size` ranks, which it gets the number of. `device` opens one for each.
pub fn on_ranks<T: Send>(
    size: usize,
    device: impl Fn() -> Device,
    work: impl Fn(usize, Machine) -> T + Sync,
) -> Vec<T> {
    let mut to = vec![Vec::new(); size];
    let mut inbox = || {
        Vec::from_iter(to.iter_mut().map(|to| (channel(), to)).map(|((sender, from), to)| {
            to.push(sender);
            from
        }))
    };
    let from = Vec::from_iter((0..size).map(|_| inbox()));
    std::thread::scope(|scope| {
        let threads = Vec::from_iter(to.into_iter().zip(from).enumerate().map(|(rank, (to, from))| {
            let (device, work) = (device(), &work);
            let team = Team::new(rank, size, Arc::new(Channels { device: device.clone(), to, from: from.into() }));
            scope.spawn(move || work(rank, Machine { device, memory: None, team }))
        }));
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}
