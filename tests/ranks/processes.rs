//! The program itself as several ranks, all on the first card.

use std::os::unix::fs::symlink;
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs};

use kern_train::model::tensors::Tensors;
use libc::{SIGKILL, SIGTERM};

use crate::world::{Background, World, distance};

const TRAIN: &str = "--recipe two.toml --memory 1";

#[derive(Clone, Copy)]
pub enum Library {
    /// `stand_in.cpp`
    StandIn,
    /// Over loopback. It takes ranks with other host names for other machines, and so lets them share a card.
    Real,
}

/// The library path, with the stand-in first.
static WITH_STAND_IN: LazyLock<String> = LazyLock::new(|| {
    let (folder, path) =
        (concat!(env!("CARGO_TARGET_TMPDIR"), "/stand-in"), env::var("LD_LIBRARY_PATH").unwrap_or_default());
    fs::remove_dir_all(folder).ok();
    fs::create_dir_all(folder).unwrap();
    let flags = "-std=c++17 -O1 -shared -fPIC tests/ranks/stand_in.cpp -l:libcuda.so.1 -o".split(' ');
    let built =
        Command::new("c++").args(flags).arg(format!("{folder}/libnccl.so.2")).env("LIBRARY_PATH", &path).status();
    assert!(built.unwrap().success());
    symlink("libnccl.so.2", format!("{folder}/libcuda.so")).unwrap();
    format!("{folder}:{path}")
});

impl Library {
    fn command(self, world: &World, line: &str) -> Command {
        let mut command = world.command(line);
        fs::create_dir_all(world.path("nccl")).unwrap();
        match self {
            Self::StandIn => command.env("LD_LIBRARY_PATH", &*WITH_STAND_IN),
            Self::Real => command.env("NCCL_SOCKET_IFNAME", "lo").env("NCCL_IB_DISABLE", "1"),
        };
        command
    }

    /// As torchrun would, with the same variables every time.
    fn launch<const N: usize>(self, world: &World, line: &str) -> [Background; N] {
        std::array::from_fn(|rank| {
            let place = if let Self::Real = self { 0 } else { rank };
            let variables = [("WORLD_SIZE", N), ("RANK", rank), ("LOCAL_RANK", place), ("NCCL_HOSTID", rank)];
            Background::start(self.command(world, line).envs(variables.map(|(name, n)| (name, n.to_string()))))
        })
    }

    /// Rank 0's stdout. The others must print nothing.
    fn succeeds<const N: usize>(self, world: &World, line: &str) -> String {
        let ends = self.launch::<N>(world, line).map(Background::end);
        assert!(ends.iter().all(|end| end.code == Some(0)), "{ends:?}");
        assert!(ends[1..].iter().all(|end| end.stdout.is_empty() && end.stderr.is_empty()), "{ends:?}");
        ends[0].stdout.clone()
    }
}

#[track_caller]
fn assert_fails(rank: Background, cause: &str) {
    let end = rank.end();
    assert!(end.code == Some(1) && end.stderr.contains(cause), "no {cause:?} in {end:?}");
}

#[track_caller]
fn assert_tidy(world: &World) {
    let names = fs::read_dir(world.folder.path()).unwrap().map(|entry| entry.unwrap().file_name());
    assert_eq!(names.filter(|name| name.to_string_lossy().starts_with('.')).count(), 0);
}

pub fn two_ranks_give_the_loss_and_gradient_of_one(library: Library) {
    let (world, train) = (World::with_model("cohere2"), format!("{TRAIN} --steps 1 --stage 1 --out"));
    library.succeeds::<1>(&world, &format!("{train} alone"));
    library.succeeds::<2>(&world, &format!("{train} together"));
    let [alone, together] = ["alone", "together"].map(|run| world.log(run).remove(0));
    let norm = |line: &serde_json::Value| [line["gradient_norm"].as_f64().unwrap() as f32];
    assert!(together["loss"] == alone["loss"] && distance(&norm(&together), &norm(&alone)) < 1e-5);
    // AdamW's first step is the gradient's sign, so every value shows it.
    let [alone, together] = ["alone", "together"].map(|run| {
        let file = Tensors::open(&world.path(&format!("{run}/stage-1.safetensors"))).unwrap();
        Vec::from_iter(file.by_name.iter().filter(|it| it.0.contains("lora_B")).flat_map(|it| it.1.to_vec()))
    });
    assert!(distance(&together, &alone) < 1e-3);
    assert_tidy(&world);
}

pub fn encode_eval_and_mine_write_what_one_rank_does(library: Library) {
    let world = World::with_model("bert");
    for line in [
        "encode model texts.txt --max-tokens 12 --out",
        "eval model --data hi.jsonl --max-tokens 12 --trec-run",
        "mine model hi.jsonl --max-tokens 12 --out",
    ] {
        let alone = library.succeeds::<1>(&world, &format!("{line} alone"));
        assert_eq!(library.succeeds::<2>(&world, &format!("{line} together")), alone);
        assert_eq!(fs::read(world.path("together")).unwrap(), fs::read(world.path("alone")).unwrap(), "{line}");
    }
    assert_tidy(&world);
}

pub fn a_killed_rank_stops_the_others_and_the_run_resumes_on_fewer(library: Library) {
    let (world, train) = (World::with_model("llama"), format!("{TRAIN} --steps 1000000000 --out run"));
    // A signal to any one rank saves the run.
    let [leader, second, mut third] = library.launch(&world, &train);
    let leader = leader.after(&world, 0);
    third.send(SIGTERM);
    [leader, second, third].into_iter().for_each(|rank| assert_fails(rank, "which is saved"));
    let (saved, checkpoint) = (world.log("run").len(), fs::read(world.path("run/checkpoint.safetensors")).unwrap());

    let [leader, mut second] = library.launch(&world, &train);
    let leader = leader.after(&world, saved);
    second.send(SIGKILL);
    // Over a network, NCCL may notice first.
    assert_fails(leader, if let Library::Real = library { "fix: " } else { "rank 1 has died" });
    assert_eq!(fs::read(world.path("run/checkpoint.safetensors")).unwrap(), checkpoint);
    assert_tidy(&world);

    let (lost, [alone]) = (world.log("run"), library.launch(&world, &train));
    assert!(alone.after(&world, lost.len()).stop(SIGTERM).contains(&format!("carrying on from step {saved}\n")));
    assert_eq!(world.log("run")[saved]["loss"], lost[saved]["loss"]);
}

pub fn gpus_starts_the_ranks_and_speaks_once() {
    let world = World::with_model("llama");
    let start = |line: &str| Background::start(&mut Library::StandIn.command(&world, line));
    let end = start(&format!("{TRAIN} --steps 1 --gpus 3 --out run")).end();
    assert!(end.code == Some(0) && end.stderr.matches("running on").count() == 1, "{end:?}");
    assert!(end.stderr.contains("as one of 3 ranks") && world.log("run").len() == 2);

    let end = start("encode model absent.txt --gpus 2 --out vectors.npy").end();
    assert!(end.code == Some(1) && end.stderr.matches("error: ").count() == 1, "{end:?}");
    assert_fails(start(&format!("{TRAIN} --gpus 5")), "cards that can be used here number 4");

    // The other rank shares its stderr, so reading that to its end shows that both are gone.
    fs::remove_dir_all(world.path("run")).unwrap();
    let stderr = start(&format!("{TRAIN} --steps 1000000000 --gpus 2 --out run")).after(&world, 0).stop(SIGKILL);
    assert!(!stderr.contains("has died"), "{stderr}");
}

pub fn a_broken_network_or_a_shared_card_stops_every_rank() {
    let (world, train) = (World::with_model("llama"), format!("{TRAIN} --steps 1000000000 --out run"));
    let ranks = Library::StandIn.launch::<2>(&world, &format!("{train} --device cuda:0"));
    ranks.into_iter().for_each(|rank| assert_fails(rank, "NCCL failed: invalid usage"));
    let [leader, second] = Library::StandIn.launch(&world, &train);
    let leader = leader.after(&world, 0);
    world.write("nccl/broken", "");
    [leader, second].into_iter().for_each(|rank| assert_fails(rank, "NCCL failed: remote error"));
}

pub fn launches_that_have_the_same_variables_keep_apart() {
    let world = World::with_model("llama");
    let start =
        |role| Library::StandIn.launch::<2>(&world, &format!("encode model texts.txt --prompt {role} --out {role}"));
    let ends = Vec::from_iter(["query", "document"].map(start).into_iter().flatten().map(Background::end));
    assert!(ends.iter().all(|end| end.code == Some(0)), "{ends:?}");
}

pub fn the_cards_of_an_experiment_share_its_runs() {
    let world = World::with_model("llama");
    world.write("study.toml", "seeds = 2\ndata = ['hi.jsonl']\nrow = [{ name = 'two', recipe = 'two.toml' }]");
    let line = "experiment study.toml --steps 1 --gpus 2 --out study";
    let end = Background::start(&mut Library::StandIn.command(&world, line)).end();
    assert!(end.code == Some(0) && end.stderr.matches("row 1 of 1").count() == 1, "{end:?}");
    assert_eq!(["study/two", "study/two.seed-43"].map(|run| world.log(run).len()), [2, 2]);
}

pub fn what_cannot_start_names_its_fix() {
    let world = World::with_model("llama");
    world.write("lib/libnccl.so.2", "");
    let start = |rank: usize, line: &str| {
        let variables = [("SLURM_STEP_NUM_TASKS", 2), ("SLURM_PROCID", rank), ("SLURM_LOCALID", rank)];
        let mut command = world.command(line);
        command.envs(variables.map(|(name, n)| (name, n.to_string()))).env("LD_LIBRARY_PATH", world.path("lib"));
        Background::start(&mut command)
    };
    let [leader, second] = [0, 1].map(|rank| start(rank, &format!("{TRAIN} --device cuda --out run")));
    assert_fails(leader, "\n  fix: run `pip install --no-deps --target DIR nvidia-nccl-cu12`");
    assert_fails(second, "several GPUs need NCCL");
    let [leader, second] = [0, 1].map(|rank| start(rank, &format!("{TRAIN} --device cpu --out run")));
    assert_fails(leader, "fix: give each rank a card; or pass --gpus 1");
    assert_fails(second, "it has no card");
    assert_fails(start(1, &format!("{TRAIN} --gpus 2")), "fix: leave out --gpus");
    world.fails(&format!("{TRAIN} --gpus 2 --device cuda:1"), "CUDA_VISIBLE_DEVICES");
    assert_eq!(start(1, &format!("{TRAIN} --device cpu --gpus 1 --steps 1 --out own")).end().code, Some(0));
    let printed =
        [0, 1].map(|rank| start(rank, "eval bm25 --data hi.jsonl").end()).map(|it| (it.code, it.stdout.is_empty()));
    assert_eq!(printed, [(Some(0), false), (Some(0), true)]);
    assert_tidy(&world);
}
