//! Training from the command line, and what a run folder lets a rerun do.

use std::fs;

use kern_train::hub::Kind;
use serde_json::{Value, json};

use crate::world::{RECIPE, TRAIN, World, distance, fixture};

fn numbers(log: &[Value], key: &str) -> Vec<f64> {
    log.iter().map(|line| line[key].as_f64().unwrap()).collect()
}

#[test]
fn two_stages_log_every_step_and_learn() {
    let world = World::with_model("llama");
    assert_eq!(world.succeeds(TRAIN).0, "");
    let files = "\
        .kern-train-run.lock metrics.jsonl run.json stage-1.queries stage-1.safetensors stage-2.queries stage-2.safetensors \
        tensorboard";
    assert!(world.outcome("runs/two").keys().eq(files.split(' ')));

    let log = world.log("runs/two");
    let steps = (1..=8).map(|step| json!(["english", step])).chain((1..=12).map(|step| json!(["mixed", step])));
    assert!(log.iter().map(|line| json!([line["stage"], line["step"]])).eq(steps));
    assert!(["seconds", "gradient_norm"].iter().flat_map(|key| numbers(&log, key)).all(|value| value > 0.0));
    // 12 texts of 2 to 12 tokens.
    assert!(numbers(&log, "tokens").iter().all(|tokens| (24.0..=144.0).contains(tokens)));
    // transformers' linear schedule over 8 steps, with one of warm-up.
    let rates = [0, 7, 6, 5, 4, 3, 2, 1].map(|sevenths| 1e-2 * f64::from(sevenths) / 7.0);
    assert!(numbers(&log, "lr").iter().zip(rates).all(|(ours, expected)| (ours - expected).abs() < 1e-12));
    assert_eq!(log[0]["languages"], json!({ "en": log[0]["loss"] }));
    assert!(log[8..].iter().all(|line| line["languages"]["en"].is_f64() && line["languages"]["hi"].is_f64()));
    let epoch = |steps: std::ops::Range<usize>| numbers(&log[steps], "loss").iter().sum::<f64>();
    assert!(epoch(4..8) < epoch(0..4) && epoch(14..20) < epoch(8..14), "{:?}", numbers(&log, "loss"));
}

#[test]
fn the_seed_alone_decides_the_bytes() {
    let world = World::with_model("cohere2");
    let [one, three, other] = [("one", 1, 42), ("three", 3, 42), ("other", 1, 43)].map(|(out, threads, seed)| {
        let mut command = world.command(&format!("{TRAIN} --steps 3 --batch 12 --seed {seed} --out {out}"));
        assert!(command.env("RAYON_NUM_THREADS", threads.to_string()).output().unwrap().status.success());
        world.outcome(out)
    });
    assert!(one == three);
    assert!(["stage-1.safetensors", "metrics.jsonl"].iter().all(|&file| one[file] != other[file]));
}

#[test]
fn p20_stage_by_stage_equals_the_whole() {
    let world = World::with_model("mistral");
    world.succeeds(&format!("{TRAIN} --out whole"));
    world.fails(&format!("{TRAIN} --out parts --stage 2"), "builds on stage english, which is not finished");
    world.fails(&format!("{TRAIN} --out parts --stage 3"), "use english (1) or mixed (2)");
    assert!(!world.path("parts").exists());

    // A stage that has not begun may still change.
    world.succeeds(&format!("{TRAIN} --out parts --stage 1 --set mixed.lr=0.5"));
    assert!(world.succeeds("export parts --out early").1.contains("only 1 of the 2 stages"));
    for stage in ["mixed", "english", "2"] {
        world.succeeds(&format!("{TRAIN} --out parts --stage {stage}"));
        assert!(world.outcome("parts") == world.outcome("whole"), "{stage}");
    }
}

#[test]
fn p06_a_rerun_that_differs_is_refused_with_the_difference() {
    let world = World::with_model("mistral");
    let train = format!("{TRAIN} --out run");
    world.succeeds(&train);
    let before = world.files("run");
    world.copy(fixture("qwen2/model"), "other");
    for (flags, difference) in [
        ("--lr 0.5", "stage 1's lr was 0.01 and is now 0.5"),
        ("--set mixed.rank=8", "stage 2's rank was 4 and is now 8"),
        ("--steps 3", "stage 1's steps was unset and is now 3"),
        ("--seed 1", "seed was 42 and is now 1"),
        ("--max-tokens 13", "max_tokens was 12 and is now 13"),
        ("--query-prompt Q", "query_prompt was \"\" and is now \"Q\""),
        ("--samples 5", "stage 1's rows of data was [\"16 with"),
        ("--model other", "the model's files was"),
    ] {
        world.fails(&format!("{train} {flags}"), difference);
    }
    for (file, changed, difference) in [
        ("hi.jsonl", world.read("hi.jsonl").replacen("\"query\": \"", "\"query\": \"x", 1), "stage 2's rows of data"),
        (
            "two.toml",
            RECIPE.rsplit_once("[[stage]]").unwrap().0.into(),
            "it has begun 2 stages, and the recipe now has 1",
        ),
        ("model/config.json", world.read("model/config.json").replace("10000.0", "500.0"), "the model's files"),
        ("model/tokenizer.json", world.read("model/tokenizer.json").replace("{1,3}", "{1,2}"), "the model's files"),
    ] {
        let original = world.read(file);
        world.write(file, &changed);
        world.fails(&train, difference);
        world.write(file, &original);
    }
    assert!(world.succeeds(&format!("{train} --memory 0.5")).1.contains("mixed: already finished"));
    assert!(world.files("run") == before);
}

#[test]
fn a_run_follows_a_model_and_data_that_have_moved() {
    let world = World::with_model("mistral");
    world.succeeds(&format!("{TRAIN} --out run"));
    let vectors = world.vectors("run");
    for name in ["model", "en.jsonl", "hi.jsonl", "two.toml"] {
        fs::rename(world.path(name), world.path(&format!("moved/{name}"))).unwrap();
    }
    world.fails("export run --out merged", "the base model of run");
    world.succeeds("--device cpu --recipe moved/two.toml --out run");
    assert_eq!(world.vectors("run"), vectors);
}

#[test]
fn a_stage_that_has_lost_the_one_before_it_is_neither_used_nor_deleted() {
    let world = World::with_model("mistral");
    let train = format!("{TRAIN} --out run");
    world.succeeds(&train);
    let whole = world.outcome("run");
    fs::remove_file(world.path("run/stage-1.safetensors")).unwrap();
    world.fails(&train, "run/stage-2.safetensors was trained on it");
    fs::remove_file(world.path("run/stage-2.safetensors")).unwrap();
    world.succeeds(&train);
    assert!(world.outcome("run") == whole);
}

#[test]
fn no_command_takes_over_a_folder_that_it_did_not_make() {
    let world = World::with_model("mistral");
    world.write("notes/metrics.jsonl", "mine");
    world.write("tool/run.json", "{\"format\": 99}");
    world.succeeds(&format!("{TRAIN} --out run"));
    let before = world.files("");
    world.fails(&format!("{TRAIN} --out notes"), "notes has files in it, and is not a run");
    world.fails(&format!("{TRAIN} --out model"), "model has files in it");
    world.fails(&format!("{TRAIN} --out tool"), "has format 99, and this release reads format 1");
    world.fails(&format!("{TRAIN} --out en.jsonl"), "cannot write in en.jsonl");
    for out in ["notes", "run", "model", "en.jsonl"] {
        world.fails(&format!("export run --out {out}"), "already exists");
    }
    world.fails("export model --out merged", "model is not a run");
    assert!(world.files("") == before);
}

#[test]
fn held_out_rows_are_scored_before_and_after_and_not_trained_on() {
    let world = World::with_model("mistral");
    let (tables, progress) = world.succeeds(&format!("{TRAIN} --holdout 0.25 --out run"));
    let (before, after) = tables.split_once("\n\n").unwrap();
    assert!(before.starts_with("before training") && after.starts_with("after mixed"), "{tables}");
    assert!([before, after].iter().all(|table| table.matches("(held out)").count() == 2), "{tables}");
    assert!(progress.contains("10 steps on 12 en + 6 hi rows"), "{progress}");
    assert_eq!(world.read("run/scores.txt"), after);
    assert_eq!(world.succeeds(&format!("{TRAIN} --holdout 0.25 --out run")).0, tables);
}

#[test]
fn settings_at_their_limits_train() {
    let world = World::with_model("qwen3");
    let base = world.vectors("model --max-tokens 12");
    for (out, flags, learns) in [
        ("a", "--set rank=1 --set targets=all", true),
        ("b", "--set rank=256 --set targets=all", true),
        ("c", "--batch 1", true),
        ("d", "--batch 16384", true),
        ("e", "--set negatives=0", true),
        ("f", "--warmup 1 --steps 1", true),
        ("short", "--max-tokens 2 --set eval=hi.jsonl", true),
        // A query whose only candidate is its positive has no loss.
        ("g", "--batch 1 --set negatives=0", false),
    ] {
        let steps = if flags.contains("--steps") { "" } else { " --steps 2" };
        world.succeeds(&format!("{TRAIN} {flags}{steps} --out {out}"));
        assert_eq!(distance(&world.vectors(out), &base) > 0.02, learns, "{flags}");
    }
}

#[test]
fn p23_training_carries_on_from_a_run_and_from_both_exports() {
    let world = World::with_model("llama");
    world.succeeds(&format!("{TRAIN} --out run --query-prompt Q: --set append_eos=true"));
    world.succeeds("export run --out merged");
    world.succeeds("export run --out adapter --adapter");
    let (parent, mut children) = (world.vectors("run"), Vec::new());
    for model in ["run", "merged", "adapter"] {
        let train = format!("--device cpu --model {model} --data ml=hi.jsonl --steps 3");
        world.succeeds(&format!("{train} --lr 0 --out still-{model}"));
        assert_eq!(world.vectors(&format!("still-{model}")), parent, "{model}");
        world.succeeds(&format!("{train} --lr 0.01 --out from-{model}"));
        children.push(world.vectors(&format!("from-{model}")));
    }
    assert!(distance(&children[0], &parent) > 0.2 && children[0] == children[2]);
    // On merged weights the sum is rounded twice.
    assert!(distance(&children[1], &children[0]) < 0.02);

    world.fails("--device cpu --model run --data hi.jsonl --out run", "holds a run with other settings");
    ["run", "adapter"].iter().for_each(|parent| fs::remove_dir_all(world.path(parent)).unwrap());
    assert!(["from-run", "from-adapter"].iter().all(|child| world.vectors(child) == children[0]));
}

#[test]
fn a_model_from_the_hub_stays_at_its_commit() {
    let world = World::with_model("cohere2");
    let commit = world.hub.publish(Kind::Model, "tiny/aya", &fixture("cohere2/model"));
    let train = "--device cpu --data hi.jsonl --max-tokens 8 --model";
    world.succeeds(&format!("{train} tiny/aya"));
    world.succeeds(&format!("{train} model"));
    assert!(world.files("runs/aya")["stage-1.safetensors"] == world.files("runs/model")["stage-1.safetensors"]);

    world.hub.publish(Kind::Model, "tiny/aya", &fixture("llama/model"));
    assert_eq!(world.vectors("runs/aya"), world.vectors("runs/model"));
    world.fails(&format!("{train} tiny/aya"), &format!("--set revision={commit}"));
    world.succeeds(&format!("{train} tiny/aya --set revision={commit}"));
}

#[test]
fn a_stage_that_mines_equals_one_on_what_the_model_so_far_mines() {
    let world = World::with_model("mistral");
    let train = |flags: &str, out: &str| {
        world.succeeds(&format!("{TRAIN} --steps 4 --lr 0.05 --set mixed.negatives=2 {flags} --out {out}"));
        world.files(out).remove("stage-2.safetensors")
    };
    train("--stage 1", "first");
    let on_what_it_mines = |model: &str| {
        world.succeeds(&format!(
            "mine {model} hi.jsonl --device cpu --max-tokens 12 --negatives 2 --ranks 2-9 --out m.jsonl"
        ));
        train("--set mixed.data=m.jsonl", &format!("by-{model}"))
    };
    let mined = train("--set mixed.data=hi.jsonl --set mixed.mine={ranks='2-9'}", "mined");
    assert!(mined == on_what_it_mines("first") && mined != on_what_it_mines("model"));
    // Nothing scores 99% below its positive within two ranks, and then a row keeps its own negative.
    let none = train("--set mixed.data=hi.jsonl --set mixed.mine={ranks='1-2',margin=0.99}", "none");
    assert!(none == train("--set mixed.data=hi.jsonl", "own"));
}
