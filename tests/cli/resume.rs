//! Runs that are stopped, killed or out of disk space.
#![cfg(unix)]

use std::fs;
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use libc::{SIGINT, SIGKILL, SIGTERM};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::world::{Background, PROGRAM, TRAIN, World};

const STEERED: &str = "--holdout 0.25 --set mixed.sampling=adaptive --set mixed.keep_best=true --set mixed.validate_every=2 \
     --set mixed.mine=true";

/// A run that is stopped in its first stage, and would take days to finish.
fn stopped_run(world: &World) -> String {
    let train = format!("{TRAIN} --steps 1000000000 --out run");
    assert!(world.start(&train).after(world, 1).stop(SIGTERM).contains("which is saved"));
    train
}

#[test]
fn p19_p20_a_run_stopped_in_either_stage_ends_as_one_left_alone() {
    let world = World::with_model("mistral");
    // An epoch has 3 steps in the first stage.
    let train = format!("{TRAIN} --steps 41 {STEERED} --out");
    world.succeeds(&format!("{train} whole"));
    let train = format!("{train} run");
    let stops_in = |(signal, steps, stage)| {
        let stderr = world.start(&train).after(&world, steps).stop(signal);
        stderr.contains(&format!("of stage {stage}, which is saved"))
    };
    // On a busy machine a signal may come too late for its stage.
    let is_stopped_in_time = (0..20).any(|_| {
        fs::remove_dir_all(world.path("run")).ok();
        [(SIGTERM, 5, "english"), (SIGINT, 41, "mixed"), (SIGTERM, 41 + 14, "mixed")].into_iter().all(stops_in)
    });
    assert!(is_stopped_in_time);

    let done = world.log("run");
    world.fails(&format!("{train} --set mixed.lr=0.5"), "stage 2's lr was 0.01");
    assert!(world.succeeds(&train).1.contains(&format!("carrying on from step {}", done.len() - 41)));
    assert!(world.log("run").starts_with(&done) && world.outcome("run") == world.outcome("whole"));
}

/// Half of the kills follow a request for a checkpoint, so that some fall while it is being written. The first stage is
/// plain. The second mines, and validation decides the batches and the adapter that is kept.
#[test]
fn p21_a_run_killed_at_any_moment_ends_as_one_left_alone() {
    let (world, mut rng) = (World::with_model("mistral"), ChaCha8Rng::seed_from_u64(0));
    let train = format!("{TRAIN} --steps 7 {STEERED} --out");
    let start = Instant::now();
    world.succeeds(&format!("{train} whole"));
    let (whole, train, mut kills) = (start.elapsed(), format!("{train} run"), 0);
    while kills < 50 {
        for _ in 0..5 {
            let mut job = world.start(&train);
            let deadline = Instant::now() + whole.mul_f64(rng.random::<f64>().powi(2));
            while job.is_running() && Instant::now() < deadline {
                sleep(Duration::from_micros(200));
            }
            kills += usize::from(job.is_running());
            if rng.random() {
                job.send(SIGTERM);
                sleep(whole.mul_f64(rng.random::<f64>() / 7.0));
            }
            job.stop(SIGKILL);
        }
        world.succeeds(&train);
        assert!(world.outcome("run") == world.outcome("whole"), "after {kills} kills");
        fs::remove_dir_all(world.path("run")).unwrap();
    }
}

#[test]
fn two_jobs_cannot_share_a_run_folder() {
    let world = World::with_model("mistral");
    let train = format!("{TRAIN} --steps 1000000000 --out run");
    let first = world.start(&train).after(&world, 0);
    world.fails(&train, "another job is working in run");
    assert!(first.stop(SIGINT).contains("which is saved"));
    assert!(world.log("run").iter().zip(1..).all(|(line, step)| line["step"] == step));
}

#[test]
fn a_stopped_run_may_carry_on_in_less_memory() {
    let world = World::with_model("mistral");
    let train = stopped_run(&world);
    let done = world.log("run").len();
    let stderr = world.start(&format!("{train} --memory 0.001")).after(&world, done).stop(SIGTERM);
    assert!(stderr.contains(&format!("carrying on from step {done}")) && stderr.contains("which is saved"), "{stderr}");
    world.fails("export run --out merged", "run has no finished stage");
}

/// A limit on the size of files stands in for the full disk.
#[test]
fn p21_a_full_disk_leaves_the_last_checkpoint_whole() {
    let world = World::with_model("mistral");
    let train = stopped_run(&world);
    let (before, done) = (world.files("run"), world.log("run").len());
    let blocks = before["checkpoint.safetensors"].len() / 1024 - 1;
    let mut command = Command::new("bash");
    let script = format!("trap '' XFSZ; ulimit -f {blocks}; exec \"$0\" {train}");
    command.args(["-c", &script, PROGRAM]).current_dir(&world.folder);
    let stderr = Background::start(&mut command).after(&world, done).stop(SIGTERM);
    assert!(stderr.contains("fix: make room") && !stderr.contains("which is saved"), "{stderr}");
    let (after, is_kept) = (world.files("run"), |name: &&String| !name.contains("tfevents"));
    assert!(
        after.keys().filter(is_kept).eq(before.keys().filter(is_kept))
            && after["checkpoint.safetensors"] == before["checkpoint.safetensors"]
    );
}

#[test]
fn a_damaged_checkpoint_is_named() {
    let world = World::with_model("mistral");
    let (train, path) = (stopped_run(&world), world.path("run/checkpoint.safetensors"));
    let whole = fs::read(&path).unwrap();
    let zeroed = [&whole[..whole.len() - 64], &[0; 64]].concat();
    for bytes in [&[], &whole[..100], &whole[..whole.len() - 1], &zeroed] {
        fs::write(&path, bytes).unwrap();
        let stderr = world.start(&train).after(&world, world.log("run").len() + 9).stop(SIGKILL);
        assert!(stderr.contains("run/checkpoint.safetensors") && stderr.contains("fix: "), "{stderr}");
    }
}

#[test]
fn a_checkpoint_that_outlives_its_stage_is_cleared() {
    let world = World::with_model("mistral");
    stopped_run(&world);
    let (train, path) = (format!("{TRAIN} --out done"), world.path("done/checkpoint.safetensors"));
    world.succeeds(&train);
    fs::copy(world.path("run/checkpoint.safetensors"), &path).unwrap();
    assert!(world.succeeds(&train).1.contains("already finished") && !path.exists());
}

#[test]
fn a_signal_that_comes_twice_at_once_still_saves() {
    let world = World::with_model("mistral");
    let mut job = world.start(&format!("{TRAIN} --steps 1000000000 --out run")).after(&world, 1);
    job.send(SIGINT);
    assert!(job.stop(SIGTERM).contains("which is saved"));
}
