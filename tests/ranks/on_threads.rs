//! Whole jobs through the library, with ranks as threads on the CPU.

use anyhow::Result;
use kern_train::backend::{Choice, MESSAGE, Machine};
use kern_train::data::{Corpus, Item};
use kern_train::eval::{Hit, Retriever};
use kern_train::model::{Encoder, Pretrained};
use kern_train::recipe::Recipe;
use kern_train::run::Run;
use kern_train::train::Job;

use crate::threads;
use crate::world::{World, distance};

fn on_ranks<T: Send>(size: usize, work: impl Fn(usize, Machine) -> T + Sync) -> Vec<T> {
    threads::on_ranks(size, || Choice::Cpu.open().unwrap(), work)
}

/// Returns the tables of scores.
fn train(world: &World, machine: &Machine, settings: &str, stage: usize, out: &str) -> Result<String> {
    let (mut recipe, mut tables) = (Recipe::open(&world.path("two.toml").to_string_lossy())?, Vec::new());
    settings.split(' ').try_for_each(|setting| recipe.assign(setting))?;
    Job::prepare(machine, &recipe, Some(stage))?.run(machine, &world.path(out), &[], &mut tables)?;
    Ok(String::from_utf8(tables)?)
}

/// The rate is so low that rounding does not grow from step to step, so every step's batch can be compared.
pub fn a_steered_run_is_that_of_one_rank() {
    let world = World::with_model("mistral");
    let settings = "lr=1e-7 holdout=0.25 mixed.sampling=adaptive mixed.keep_best=true mixed.validate_every=2 \
        mixed.mine=true english.precision=int8";
    let run = |sizes: [usize; 2], out| {
        let stage = |at| on_ranks(sizes[at], |_, machine| train(&world, &machine, settings, at, out).unwrap());
        let tables = [0, 1].map(stage);
        assert!(tables.iter().all(|of_ranks| of_ranks.iter().all(|table| *table == of_ranks[0])));
        let adapter = Run::open(&world.path(out)).unwrap().model().unwrap().adapter;
        (world.log(out), Vec::from_iter(adapter.pairs.into_values().flat_map(|pair| pair.b)))
    };
    let ((expected, alone), (log, together)) = (run([1, 1], "alone"), run([4, 3], "together"));
    assert!(log.len() == expected.len() && log.iter().any(|line| line.get("validation").is_some()));
    for key in ["loss", "gradient_norm", "tokens"] {
        let column = |log: &[serde_json::Value]| Vec::from_iter(log.iter().map(|it| it[key].as_f64().unwrap() as f32));
        assert!(distance(&column(&log), &column(&expected)) < 1e-4, "{key}");
    }
    assert!(distance(&together, &alone) < 1e-3, "all of B is learnt, since it starts at zero");
    assert!(world.outcome("together").keys().eq(world.outcome("alone").keys()));
}

fn search(world: &World, machine: &Machine, queries: &[&str], passages: usize) -> Result<Vec<Vec<Hit>>> {
    let model = Pretrained::open(&world.path("model").to_string_lossy(), None)?;
    let item = |n: usize| Item { id: format!("\"{n}\"\n"), text: "the river ".repeat(1 + n % 7).into() };
    let corpus = Corpus::from(Vec::from_iter((0..passages).map(item)));
    Encoder::load(machine, &model)?.search(queries, &corpus, 10, "")
}

pub fn rankings_are_those_of_one_rank() {
    let (world, queries) = (World::with_model("bert"), ["tea", "where is the river?", "दिल्ली"]);
    for passages in [2, 30] {
        let on = |size| on_ranks(size, |_, machine| search(&world, &machine, &queries, passages).unwrap());
        let alone = on(1).remove(0);
        assert!(alone.len() == 3 && alone[0].len() == passages.min(10));
        assert!((2..=4).flat_map(on).all(|rankings| rankings == alone));
    }
}

pub fn ranks_with_unlike_inputs_are_refused() {
    let (world, other) = (World::with_model("llama"), World::with_model("llama"));
    other.set("model/config.json", "rms_norm_eps", 0.5.into());
    let refused = |cause: &str, work: &(dyn Fn(usize, Machine) -> Result<()> + Sync)| {
        for error in on_ranks(2, work).into_iter().map(Result::unwrap_err) {
            assert!(error.to_string().starts_with(&format!("ranks 0 and 1 differ in their {cause}")), "{error}");
        }
    };
    refused("recipe", &|rank, machine| train(&world, &machine, &format!("seed={rank}"), 0, "run").map(drop));
    refused("model", &|rank, machine| search([&world, &other][rank], &machine, &["tea"], 3).map(drop));
    refused("queries", &|rank, machine| search(&world, &machine, &[["tea", "sea"][rank]], 3).map(drop));
    refused("queries or corpus", &|rank, machine| search(&world, &machine, &["tea"], 3 + rank).map(drop));
    assert!(!world.path("run").exists());
}

pub fn what_exceeds_one_message_arrives_whole() {
    let count = MESSAGE / 4 + 5;
    let values = |rank: usize, count: usize| Vec::from_iter((0..count).map(|at| (at % 1009 + rank) as f32));
    let own = |rank: usize| values(rank, [count / 2, 0, count][rank]);
    on_ranks(3, |rank, Machine { device, team, .. }| {
        assert!(team.gather(own(rank)).unwrap() == [0, 1, 2].map(own).concat());
        let matrix = device.upload(&mut device.allocate(2 * MESSAGE).unwrap(), &values(rank, count), 1).unwrap();
        team.sum(&matrix).unwrap();
        assert!(device.read(&matrix).unwrap().into_iter().eq(values(1, count).into_iter().map(|mean| 3.0 * mean)));
    });
}
