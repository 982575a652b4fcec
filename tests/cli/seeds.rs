//! Experiments with several seeds, and several processes.

use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};

use crate::world::{RECIPE, World, fixture};

const STUDY: &str = "seeds = [7, 3]\ndata = { Both = ['en=en.jsonl', 'hi=hi.jsonl'] }\n\
    row = [{ name = 'a', recipe = 'two.toml' }, { name = 'b', recipe = 'slow.toml' }, { name = 'base' }]\n";
const RUNS: [&str; 4] = ["a", "b", "a.seed-3", "b.seed-3"];

fn world() -> World {
    let world = World::with_model("llama");
    world.write("slow.toml", &RECIPE.replace("1e-2", "1e-3"));
    world.write("study.toml", STUDY);
    world
}

/// Starts a process, and returns once it has printed a line that starts with `start`.
fn start_until(world: &World, line: &str, start: &str) -> Child {
    let mut child = world.command(line).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    assert!(BufReader::new(child.stderr.as_mut().unwrap()).lines().any(|line| line.unwrap().starts_with(start)));
    child
}

#[test]
fn a_rows_figure_is_the_mean_of_runs_that_each_equal_a_plain_run_with_its_seed() {
    let world = world();
    world.succeeds("experiment study.toml --seeds 1 --seed 7 --out study");
    let first = world.log("study/a");
    let (table, _) = world.succeeds("experiment study.toml --out study");
    assert_eq!(world.log("study/a"), first, "more seeds do not train the first again");
    world.succeeds("--recipe two.toml --seed 3 --out plain");
    assert_eq!(world.outcome("study/a.seed-3"), world.outcome("plain"));

    let ndcg = |model: &str| {
        let sets = world.json(&format!("eval {model} --data en.jsonl --data hi.jsonl --max-tokens 12"));
        sets.iter().map(|set| set["ndcg@10"].as_f64().unwrap()).sum::<f64>() / 2.0
    };
    let (trained, base) = ((ndcg("study/a") + ndcg("plain")) / 2.0, ndcg("model"));
    assert!(
        table.lines().nth(2).unwrap().contains(&format!(" {trained:.3} ±")) && table.contains("seeds 7, 3"),
        "{table}"
    );
    let comparisons = &world.read_json("study/study.json")["comparisons"];
    let against_base = &comparisons[2];
    assert!(comparisons.as_array().unwrap().len() == 6 && against_base["rows"] == serde_json::json!(["base", "a"]));
    assert!((against_base["mean"].as_f64().unwrap() - (base - trained)).abs() < 1e-9 && against_base["seeds"] == 2);
    assert!(table.contains("base - a") && world.read("study/report.html").contains("base - a"));

    world.succeeds("report study/a.seed-3 --out page.html");
    assert!(world.read("page.html").contains(&format!("{:.3}", ndcg("plain"))));
    world.write("study.toml", &STUDY.replace("3]", "3, 5]"));
    world.write("study/b.seed-5/notes.txt", "mine");
    world.fails("experiment study.toml --out study", "row b.seed-5");
    assert!(!world.path("study/a.seed-5").exists());
}

#[test]
fn processes_share_a_study_and_take_over_from_one_that_is_killed() {
    let world = world();
    let line = "experiment study.toml --out shared";
    // Stopped in its first run, it keeps that run for as long as the others need to do the rest.
    let mut doomed = start_until(&world, line, "stage 1 of 2");
    // SAFETY: the process is our child, and has not been waited for.
    assert_eq!(unsafe { libc::kill(doomed.id() as i32, libc::SIGSTOP) }, 0);
    let refused = world.run(&format!("{line} --lr 0.5"));
    let others = [(); 2].map(|()| world.command(line).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap());
    let mut logs = [String::new(), String::new()];
    let mut others = others.map(|mut child| (BufReader::new(child.stderr.take().unwrap()), child));
    for ((stderr, _), log) in others.iter_mut().zip(&mut logs) {
        while !log.contains("waiting for the job that has a,") && stderr.read_line(log).unwrap() > 0 {}
    }
    let interim = world.read("shared/report.html");
    doomed.kill().unwrap();
    doomed.wait().unwrap();
    assert!(String::from_utf8_lossy(&refused.stderr).contains("with other settings or data"));
    assert!(interim.contains("Unfinished: 1 of 5") && !interim.contains("Comparisons"));

    let (alone, _) = world.succeeds("experiment study.toml --out alone");
    for ((mut stderr, child), log) in others.into_iter().zip(&mut logs) {
        while stderr.read_line(log).unwrap() > 0 {}
        assert_eq!(String::from_utf8(child.wait_with_output().unwrap().stdout).unwrap(), alone, "{log}");
    }
    assert_eq!(logs.concat().lines().filter(|line| line.starts_with("row ")).count(), 5, "each is done once");
    RUNS.iter()
        .for_each(|run| assert_eq!(world.outcome(&format!("shared/{run}")), world.outcome(&format!("alone/{run}"))));
}

#[test]
fn impossible_seeds_and_comparisons_are_refused() {
    let world = world();
    for (from, to, cause) in [
        ("[7, 3]", "[7, 7]", "a seed is listed twice"),
        ("[7, 3]", "0", "0 seeds"),
        ("[7, 3]", "[-1]", "bad.toml:1: seeds must be a count or a list"),
        ("seeds", "compare = [['a', 'c']]\nseeds", "no row is called \"c\""),
        ("seeds", "compare = [['a', 'a']]\nseeds", "compared with itself"),
        ("seeds", "set = ['rnak=2']\nseeds", "did you mean rank?"),
        ("Both", "nanobeir", "a group called \"nanobeir\""),
    ] {
        world.write("bad.toml", &STUDY.replace(from, to));
        world.fails("experiment bad.toml --out study", cause);
    }
    assert!(!world.path("study").exists());
}

#[test]
fn the_quickstarts_two_recipes_have_the_same_rows_and_steps() {
    let line = format!("experiment quickstart --model {} --dry-run", fixture("llama/model").display());
    let (plan, _) = World::new().succeeds(&line);
    let steps = |run: &str| {
        let stages = plan.lines().filter(|line| line.starts_with(&format!("{run}: ")));
        stages.map(|line| line.split_whitespace().nth(3).unwrap().parse::<usize>().unwrap()).collect::<Vec<_>>()
    };
    assert_eq!([steps("staged"), steps("joint"), steps("joint.seed-44")], [vec![16, 16], vec![32], vec![32]]);
}

#[test]
fn a_later_seed_that_holds_out_too_little_is_refused_before_any_training() {
    let world = world();
    // One of the two articles is held out, and only the second has passages to tell apart.
    world.write("rows.csv", "title,question,context\nshort,q1,tea\nlong,q2,river\nlong,q3,stone\n");
    world.write("best.toml", "model = 'model'\ndata = 'rows.csv'\nholdout = 0.5\nkeep_best = true");
    let held = |seed: &u64| world.json(&format!("data rows.csv --holdout 0.5 --seed {seed}"))[0]["held_out"].clone();
    let [good, bad] = [2, 1].map(|rows| (0..20).find(|seed| held(seed) == rows).unwrap());
    let rest = "data = ['en.jsonl']\nrow = [{ name = 'a', recipe = 'best.toml' }]";
    world.write("study.toml", &format!("seeds = [{good}, {bad}]\n{rest}"));
    let stderr = world.fails("experiment study.toml --out study", "no language has 2 held-out passages");
    assert!(stderr.contains(&format!("row a.seed-{bad}")) && !stderr.contains("stage 1 of 1"), "{stderr}");
}

#[test]
fn a_later_seed_that_is_sure_to_hold_out_enough_reads_its_rows_once() {
    let world = world();
    world.write("rows.jsonl", &format!("{}\n{{\"query\": \"\"}}", world.read("en.jsonl")));
    world.write("best.toml", "model = 'model'\ndata = 'rows.jsonl'\nholdout = 0.5\nkeep_best = true\nmax_tokens = 12");
    world.write("study.toml", "seeds = 2\ndata = ['hi.jsonl']\nrow = [{ name = 'a', recipe = 'best.toml' }]");
    let (_, stderr) = world.succeeds("experiment study.toml --out study");
    assert_eq!(stderr.matches("rows dropped").count(), 2, "{stderr}");
}
