//! `experiment`, `report` and `--dry-run`, run as a user runs them.

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::process::Stdio;

use serde_json::Value;
use walkdir::WalkDir;

use crate::mock_hub::{Fault, TOKEN};
use crate::paper_hub::{self, AYA, E5};
use crate::world::{World, fixture};

const ROWS: [&str; 7] = ["base", "a1", "a2", "a3", "a4", "a5", "reference"];

/// Base, a1 and the reference, on one of the suites' languages and a set of the user's.
const SMALL: &str = "suites = ['bharat-nanobeir']\nlanguages = ['mr']\ndata = ['hi=own.json']\n\
    [[row]]\nname = 'base'\n[[row]]\nname = 'a1'\nrecipe = 'a1'\n\
    [[row]]\nname = 'reference'\nmodel = 'intfloat/multilingual-e5-base'\n";

/// An empty cache, a token, and a hub with all that the paper needs.
fn world() -> World {
    let world = World::new();
    paper_hub::publish(&world);
    fs::write(world.hub.cache().with_file_name("token"), TOKEN).unwrap();
    world.write("small.toml", SMALL);
    world.write("own.json", &paper_hub::squad("अपना", 0).to_string());
    world
}

/// The inode of each file with this ending. It changes whenever a file is written again.
fn inodes(folder: PathBuf, ending: &str) -> BTreeMap<PathBuf, u64> {
    let all = WalkDir::new(folder).into_iter().flatten().filter(|it| it.path().to_string_lossy().ends_with(ending));
    all.map(|entry| (entry.path().to_owned(), entry.metadata().unwrap().ino())).collect()
}

fn scores(world: &World) -> BTreeMap<PathBuf, u64> {
    inodes(world.path("study").join("scores"), ".json")
}

/// The mean of a metric over `eval`'s sets.
fn eval(world: &World, arguments: &str, metric: &str) -> f64 {
    let sets = world.json(&format!("eval {arguments}"));
    sets.iter().map(|set| set[metric].as_f64().unwrap()).sum::<f64>() / sets.len() as f64
}

/// The words of the table's line that starts with `start`, after it and without the intervals.
fn words<'a>(table: &'a str, start: &str) -> Vec<&'a str> {
    let rest = table.lines().find_map(|line| line.strip_prefix(start)?.strip_prefix(' '));
    rest.unwrap_or_else(|| panic!("no {start} in {table}"))
        .split_whitespace()
        .filter(|word| !word.starts_with('±'))
        .collect()
}

fn number(word: &str) -> f64 {
    word.replace(['~', '≤', ','], "").parse().unwrap()
}

#[test]
fn the_paper_runs_from_an_empty_cache_and_carries_on_after_a_kill() {
    let world = world();
    let mut child = world.command("experiment paper --out study").stderr(Stdio::piped()).spawn().unwrap();
    let mut stderr = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
    let mut wait_for = |start: &str| assert!(stderr.any(|line| line.starts_with(start)), "no {start}");
    wait_for("row 1 of 7");
    assert!(world.hub.requests().iter().any(|request| request.target.ends_with("model.safetensors")));
    wait_for("row 5 of 7");
    wait_for("finished in");
    child.kill().unwrap();
    child.wait().unwrap();
    assert_eq!(world.hub.requests().len(), 0, "the hub is not needed once the first row starts");

    let kept = || (scores(&world), inodes(world.path("study"), ".safetensors"));
    let before = kept();
    let (table, _) = world.succeeds("experiment paper --out study");
    let after = kept();
    for (before, after) in [(&before.0, &after.0), (&before.1, &after.1)] {
        assert!(!before.is_empty() && before.iter().all(|(path, inode)| after[path] == *inode));
    }
    assert_eq!(table, world.succeeds("experiment paper --out undisturbed").0);
    assert_eq!((&table, &after), (&world.succeeds("experiment paper --out study").0, &kept()));

    // A stage that was trained twice would have other times in its log.
    assert_eq!(world.log("study/a1"), world.log("study/a2")[..2]);
    assert_eq!(
        ROWS[1..6].iter().map(|row| world.log(&format!("study/{row}")).len()).collect::<Vec<_>>(),
        [2, 3, 4, 4, 6]
    );

    let names: Vec<_> = table.lines().skip(2).take(7).map(|line| line.split(' ').next().unwrap()).collect();
    assert_eq!(names, ROWS);
    let a5 = [
        format!("*{:.3} (0.366)", eval(&world, "study/a5 --suite bharat-nanobeir", "ndcg@10")),
        format!("{:.1} (70.7)", 100.0 * eval(&world, "study/a5 --suite indic-passages", "p@1")),
        format!("{:.1} (90.3)", 100.0 * eval(&world, "study/a5 --suite indic-passages", "hit@5")),
        format!("{:.3} (0.609) en 40 → en 40 + Indic 60", eval(&world, "study/a5 --suite nanobeir", "ndcg@10")),
    ];
    assert_eq!(words(&table, "a5").join(" "), a5.join(" "));
    let marathi = eval(&world, "study/a2 --suite bharat-nanobeir --languages mr", "ndcg@10");
    assert_eq!(words(&table, "a2")[0], format!("*†{marathi:.3}"));
    assert!(
        table.contains("SciFact (hi)") && !table.contains("SciFact (mr)") && table.contains("in mr only"),
        "{table}"
    );
    let page = world.read("study/report.html");
    assert!(page.contains(&world.read("study/figure-1.svg")) && page.matches("<figcaption").count() == 7);
}

#[test]
fn saved_scores_are_used_only_for_the_same_model_and_set() {
    let world = world();
    let mut count = 0;
    let mut newly_scored = |flags: &str| {
        let (table, _) = world.succeeds(format!("experiment small.toml --out study {flags}").trim());
        let before = std::mem::replace(&mut count, scores(&world).len());
        (count - before, table)
    };
    assert_eq!(newly_scored("").0, 3 * 3);
    paper_hub::nano(&world, "carlfeynman/Bharat_NanoNQ_mr", "मराठी", 1);
    world.write("own.json", &world.read("own.json").replace("tea tea", "tea"));
    assert_eq!(newly_scored("").0, 3 * 2);
    assert_eq!(newly_scored("--reference bm25").0, 3);
    world.fails("experiment small.toml --out study --lr 0.01", "lr was 0.0002 and is now 0.01");
    fs::remove_dir_all(world.path("study/a1")).unwrap();
    assert_eq!(newly_scored("--lr 0.01").0, 3);

    // The prompt and the limit reach the base and the recipe, and not the reference.
    fs::remove_dir_all(world.path("study/a1")).unwrap();
    let (scored, table) = newly_scored("--query-prompt Q:\n --max-tokens 12");
    assert!(scored == 2 * 3 && world.read("study/a1/run.json").contains(r#""query_prompt": "Q:\n""#));
    let with_prefixes = format!("{} --data own.json", fixture("xlm-roberta/model").display());
    assert_eq!(words(&table, "reference")[1], format!("{:.3}", eval(&world, &with_prefixes, "ndcg@10")));
}

#[test]
fn what_would_stop_a_later_row_is_found_before_the_first_step() {
    let world = world();
    let refused = |flags: &str, cause: &str| {
        world.fails(&format!("experiment paper --out study {flags}"), cause);
        assert!(scores(&world).is_empty() && inodes(world.path("study"), ".safetensors").is_empty());
    };
    refused("--set marathi.data=mr=train.json.zip", "row a2: train.json.zip: no such file");
    refused("--set marati.lr=0.1", "use english, marathi, mixed");
    refused("--reference nobody/nothing", "row reference");
    world.hub.fail("NanoTouche2020", 1, Fault::Status(403));
    refused("--seed 1", "NanoTouche2020");
    world.write("study/a5/notes.txt", "mine");
    refused("--seed 1", "is not a run");
    world.fails("experiment paper --out served", "served has files in it, and is not a study");
}

#[test]
fn a_mistake_in_an_experiments_file_is_named() {
    let world = world();
    for (from, to, cause) in [
        ("recipe =", "recipes =", "bad.toml:8: unknown field `recipes`"),
        ("bharat-nanobeir", "bharat", "bad.toml:1: unknown variant `bharat`"),
        ("['mr']", "['marathi']", "no language \"marathi\""),
        ("'reference'", "'A1'", "a row cannot be called \"A1\""),
        ("name = 'a1'", "name = '../a1'", "a row cannot be called \"../a1\""),
        ("recipe = 'a1'", "", "no row has a recipe"),
        ("recipe = 'a1'", "recipe = 'a1'\nmodel = 'x'", "has a recipe and a model"),
    ] {
        world.write("bad.toml", &SMALL.replace(from, to));
        world.fails("experiment bad.toml --out study", cause);
    }
    assert!(!world.path("study").exists());
}

#[test]
fn a_dry_run_of_the_paper_fetches_no_weights_or_data() {
    let world = world();
    let line = "experiment paper --dry-run --device cuda:9 --out study --set marathi.data=mr=own.json";
    let (plan, _) = world.succeeds(line);
    assert!(!world.path("study").exists());
    for ending in [".safetensors", ".parquet", "train.json", "test.json"] {
        assert!(inodes(world.hub.cache(), ending).is_empty(), "{ending}");
    }
    // 200,000 rows of three texts of 256 tokens, 32 to a step.
    assert_eq!(words(&plan, "a5: english")[..3], ["≤200,000", "≤6,250", "≤153,600,000"]);
    assert_eq!(words(&plan, "a2: marathi")[..2], ["6", "1"]);
    assert_eq!(words(&plan, "a2: english,"), ["copied", "from", "a1:", "english"]);
    assert_eq!((words(&plan, "a2")[0], words(&plan, "a3")[0]), ("16", "34"));
    // The two shards have 956,064 and 887,840 bytes, and e5's one file 179,256.
    assert_eq!([words(&plan, AYA), words(&plan, E5)], [["1.76", "MiB"], ["175.05", "KiB"]]);
    assert!(plan.contains("SciFact (hi)") && !plan.contains("SciFact (mr)"), "{plan}");
}

#[test]
fn a_dry_run_on_data_that_is_here_foretells_the_steps_tokens_and_memory() {
    let world = world();
    let line = "--recipe a2 --batch 4 --samples 10 --set marathi.steps=5 --out run";
    world.succeeds(line);
    let (plan, _) = world.succeeds(&format!("{line} --dry-run"));
    for (stage, rows) in [("english", "10"), ("marathi", "6")] {
        let steps: Vec<Value> = world.log("run").into_iter().filter(|step| step["stage"] == stage).collect();
        let tokens: f64 = steps.iter().map(|step| step["tokens"].as_f64().unwrap()).sum();
        let planned = words(&plan, &format!("a2: {stage}"));
        assert!(planned[0] == rows && number(planned[1]) == steps.len() as f64, "{plan}");
        assert!(planned[2].starts_with('~') && (number(planned[2]) / tokens - 1.0).abs() < 0.05, "{tokens} {plan}");
    }
    assert!(plan.contains("nothing to download"), "{plan}");
    world.succeeds(&format!("{line}2 --memory {}", words(&plan, "a2: marathi")[3]));
}

#[test]
fn a_report_has_any_runs_curves_and_only_its_own_scores() {
    let world = world();
    world.succeeds("experiment small.toml --out study");
    world.succeeds("--model study/a1 --data hi=own.json --data en=rlhn/rlhn-680K --out further");
    world.write("further/metrics.jsonl", &(world.read("further/metrics.jsonl") + "{\"stage\": \"tr"));
    let page = |folders: &str| {
        world.succeeds(&format!("report {folders} --out page.html"));
        world.read("page.html")
    };
    assert_eq!(page("study"), world.read("study/report.html"));
    let both = page("study/a1 further");
    // One line for a1; for the other run, one for all rows and one for each language.
    assert!(
        both.contains("Bharat-NanoBEIR") && both.contains("hi 6 + en 40") && both.matches("<polyline").count() == 4
    );

    fs::remove_dir_all(world.path("study/a1")).unwrap();
    world.succeeds("--recipe a1 --lr 0.01 --out study/a1");
    assert!(page("study/a1").contains("<polyline") && !page("study/a1").contains("Bharat-NanoBEIR"));
    world.fails("report served --out page.html", "served is not a run");
}
