//! Validation while training, and what it steers: the languages' weights and the checkpoint that is kept.

use serde_json::{Value, json};

use crate::world::{TRAIN, World};

/// Each validation's step and scores.
fn validations(world: &World, run: &str, stage: &str) -> Vec<(u64, Value)> {
    let lines = world.log(run).into_iter().filter(|line| line["stage"] == stage);
    lines.filter_map(|line| Some((line["step"].as_u64()?, line.get("validation")?.clone()))).collect()
}

/// The loss and P@1 of the English rows that a run did not train on, from the vectors that `encode` gives.
fn held_out_score(world: &World, run: &str) -> (f64, f64) {
    let trained = std::fs::read(world.path(&format!("{run}/stage-1.queries"))).unwrap();
    let is_trained = |row: &Value| {
        trained.as_chunks().0.contains(&kern_train::data::hash(row["query"].as_str().unwrap()).to_le_bytes())
    };
    let rows = world.read("en.jsonl");
    let rows = rows.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()).filter(|row| !is_trained(row));
    let rows: Vec<Value> = rows.collect();
    let texts = ["query", "positive"].map(|column| rows.iter().map(move |row| row[column].as_str().unwrap()));
    world.write("texts.txt", &texts.into_iter().flatten().collect::<Vec<_>>().join("\n"));
    let (vectors, count) = (world.vectors(run), rows.len());
    let vectors: Vec<&[f32]> = vectors.chunks(vectors.len() / (4 * count)).collect();
    let (mut loss, mut hits) = (0.0, 0.0);
    for (target, query) in vectors[..count].iter().enumerate() {
        let cosine = |passage: &&[f32]| query.iter().zip(*passage).map(|(a, b)| f64::from(a * b)).sum::<f64>();
        let terms: Vec<f64> = vectors[3 * count..].iter().map(|passage| cosine(passage).exp()).collect();
        loss += (terms.iter().sum::<f64>() / terms[target]).ln();
        hits += f64::from(terms.iter().all(|&term| term <= terms[target]));
    }
    (loss / count as f64, hits / count as f64)
}

#[test]
fn the_best_checkpoint_is_kept_and_its_logged_scores_are_those_of_its_vectors() {
    let world = World::with_model("mistral");
    // A temperature of 1 keeps bf16's rounding of the merged weights from being magnified.
    let train = "--device cpu --model model --max-tokens 24 --data en=en.jsonl --holdout 0.4 --batch 5 --steps 12 \
                 --lr 0.05 --set temperature=1 --set validate_every=2";
    let stderr = world.succeeds(&format!("{train} --set keep_best=true --out best")).1;
    world.succeeds(&format!("{train} --out last"));
    let all = validations(&world, "best", "train");
    assert_eq!(all, validations(&world, "last", "train"));
    assert!(all.iter().map(|(step, _)| *step).eq([2, 4, 6, 8, 10, 12]));

    let loss = |(_, scores): &(u64, Value)| scores["en"]["loss"].as_f64().unwrap();
    let best = all.iter().min_by(|a, b| loss(a).total_cmp(&loss(b))).unwrap();
    assert!(loss(&all[5]) - loss(best) > 0.02, "the run must overfit: {all:?}");
    assert!(stderr.contains(&format!("kept the adapter of step {},", best.0)), "{stderr}");
    for (run, logged) in [("best", best), ("last", &all[5])] {
        let (expected, hits) = held_out_score(&world, run);
        assert!((loss(logged) - expected).abs() < 0.004, "{run}: {logged:?}, not {expected}");
        assert!((logged.1["en"]["p@1"].as_f64().unwrap() - hits).abs() < 1e-6, "{run}: {logged:?}, not {hits}");
    }
}

#[test]
fn validation_is_on_by_default_in_the_least_memory_and_changes_no_weight() {
    let world = World::with_model("mistral");
    let train = format!("{TRAIN} --holdout 0.25 --steps 60 --stage 1");
    let stderr = world.fails(&format!("{train} --memory 0.00001"), "GiB of memory");
    let least = stderr.split_once("--memory ").unwrap().1.split(' ').next().unwrap();
    world.succeeds(&format!("{train} --memory {least} --out on"));
    world.succeeds(&format!("{train} --memory {least} --set validate_every=0 --out off"));
    assert!(world.files("on")["stage-1.safetensors"] == world.files("off")["stage-1.safetensors"]);
    assert!(validations(&world, "off", "english").is_empty());
    // A step has 12 texts and a validation 8, of much the same lengths, and validation gets 8% of the tokens.
    let steps: Vec<u64> = validations(&world, "on", "english").iter().map(|(step, _)| *step).collect();
    assert!((5..=8).contains(&steps.len()) && steps.last() == Some(&60), "{steps:?}");
    assert!(world.log("on").iter().all(|line| line.get("weights").is_none()));
}

#[test]
fn adaptive_weights_follow_each_validation_and_fixed_ones_decide_the_batches() {
    let world = World::with_model("mistral");
    let train = "--device cpu --model model --max-tokens 12 --data en=en.jsonl --data hi=hi.jsonl --batch 1";
    let flags = "--holdout 0.25 --steps 24 --set sampling=adaptive --set floor=0.2 --set validate_every=5";
    world.succeeds(&format!("{train} {flags} --out adaptive"));
    let (mut share, mut owed) = (0.1 + 0.8 * 12.0 / 18.0, 0.0);
    for line in world.log("adaptive") {
        assert!((line["weights"]["en"].as_f64().unwrap() - share).abs() < 1e-9, "{line}");
        owed += share - f64::from(line["languages"].get("en").is_some());
        assert!(f64::abs(owed) <= 0.5, "{line}");
        if let Some(scores) = line.get("validation") {
            let [en, hi] = ["en", "hi"].map(|language| scores[language]["loss"].as_f64().unwrap());
            share = 0.1 + 0.8 * en / (en + hi);
        }
    }
    assert_eq!(validations(&world, "adaptive", "train").len(), 5);

    world.succeeds(&format!("{train} --steps 8 --set sampling={{weights={{en=1,hi=3}}}} --out fixed"));
    let log = world.log("fixed");
    assert_eq!(log[0]["weights"], json!({ "en": 0.25, "hi": 0.75 }));
    assert_eq!(log.iter().filter(|line| line["languages"].get("hi").is_some()).count(), 6);
}

#[test]
fn an_impossible_request_is_refused_before_anything_is_written() {
    let world = World::with_model("mistral");
    for (flags, cause) in [
        ("--set mixed.sampling=adaptive", "stage mixed: adaptive sampling needs held-out rows"),
        ("--set keep_best=true --dry-run", "keep_best needs held-out rows"),
        ("--set keep_best=true --holdout 0.25 --set validate_every=0", "validate_every is 0"),
        ("--set mixed.sampling=adaptive --holdout 0.125", "hi has under 2 held-out passages"),
        ("--set mixed.keep_best=true --holdout 0.01", "no language has 2 held-out passages"),
        ("--set mixed.keep_best=true --holdout 0.01 --dry-run", "no language has 2 held-out passages"),
        ("--set validate_every=2 --holdout 0.01", "validate_every, and no language has 2"),
        ("--set keep_best=true --holdout 0.25 --set validate_every=6", "has 6 steps and validates only after the last"),
        ("--set mine=true --set negatives=0", "mine: no negatives are asked for"),
        ("--set mixed.mine={margin=1}", "stage mixed: mine: the margin is 1"),
        ("--set matryoshka=[8,4096]", "a matryoshka width of 4096"),
        ("--set matryoshka=4096 --dry-run", "a matryoshka width of 4096"),
        ("--holdout 0.99", "the holdout leaves no rows to train on"),
        ("--set sampling={weights={en=1,hi=1,hin=2}}", "\"hin\", which is no source's language"),
        ("--set sampling={weights={en=1}}", "stage mixed: sampling has no weight for \"hi\""),
    ] {
        world.fails(&format!("{TRAIN} {flags} --out run"), cause);
    }
    assert!(!world.path("run").exists());
}

#[test]
fn the_encoder_recipe_trains_with_its_prompts_and_keeps_the_best() {
    let world = World::with_model("bert");
    let flags = "--model model --data en=en.jsonl --data hi=hi.jsonl --holdout 0.25 --max-tokens 16 --batch 9";
    let (scores, stderr) = world.succeeds(&format!("--device cpu --recipe e5 {flags} --out run"));
    assert!(stderr.matches("kept the adapter").count() == 2 && scores.contains("not a clean test"), "{stderr}");
    let reading = &world.read_json("run/run.json")["reading"];
    assert!(reading["query_prompt"] == "query: " && reading["document_prompt"] == "passage: ");
}

#[test]
fn a_stage_that_goes_by_language_is_another_stage_under_other_languages() {
    let world = World::with_model("mistral");
    let train = |first: &str, second: &str, flags: &str| {
        format!("--device cpu --model model --max-tokens 12 --data {first}=en.jsonl --data {second}=hi.jsonl {flags}")
    };
    let weighted = "--steps 1 --set sampling={weights={en=1,hi=3}} --out weighted";
    world.succeeds(&train("en", "hi", weighted));
    world.fails(&train("hi", "en", weighted), "stage 1's list of languages was");
    world.succeeds(&train("en", "hi", "--steps 1 --out plain"));
    assert!(world.succeeds(&train("hi", "en", "--steps 1 --out plain")).1.contains("already finished"));
}

#[test]
fn a_file_that_is_listed_twice_is_validated_on_as_if_once() {
    let world = World::with_model("mistral");
    let row = |n: usize| json!({ "query": format!("{n} bees"), "positive": format!("{} hives", n / 3) });
    world.write("rows.json", &Value::from_iter((0..24).map(row)).to_string());
    let train = "--device cpu --model model --data en=rows.json --holdout 0.5 --steps 1 --lr 0";
    world.succeeds(&format!("{train} --out once"));
    world.succeeds(&format!("{train} --data en=rows.json --out twice"));
    assert_eq!(validations(&world, "twice", "train"), validations(&world, "once", "train"));
}

#[test]
fn held_out_rows_that_steer_a_stage_may_not_change_unless_its_run_is_from_before_they_were_recorded() {
    let world = World::with_model("mistral");
    let train = |flags| format!("--device cpu --model model --max-tokens 12 --holdout 0.25 --steps 2 {flags}");
    let (plain, best) =
        (train("--data en=rows.json --out plain"), train("--data en=rows.json --set keep_best=true --out best"));
    let mut rows =
        Vec::from_iter((0..8).map(|n| json!({ "query": format!("{n} bees"), "positive": format!("{n} hives") })));
    world.write("rows.json", &json!(rows).to_string());
    [&plain, &best].iter().for_each(|line| drop(world.succeeds(line)));
    world.write("moved.json", &world.read("rows.json"));
    world.succeeds(&best.replace("rows.json", "moved.json"));

    world.succeeds("data rows.json --holdout 0.25 --triplets trained.jsonl");
    let held = (0..8).find(|n| !world.read("trained.jsonl").contains(&format!("{n} bees"))).unwrap();
    rows[held]["query"] = json!("another question");
    world.write("rows.json", &json!(rows).to_string());
    world.succeeds(&plain);
    world.fails(&best, "stage 1's fingerprint of held-out rows was");

    let mut older = world.read_json("best/run.json");
    older["stages"][0]["drawn"][0].as_object_mut().unwrap().remove("held_out").unwrap();
    world.write("best/run.json", &older.to_string());
    assert!(world.succeeds(&best).1.contains("already finished"));
}
