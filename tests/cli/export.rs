//! Both exports, loaded back by this program and by sentence-transformers and PEFT.

use std::process::Command;

use kern_train::hub::Kind;
use kern_train::model::{Role, Tokenizer};
use kern_train::run::open_model;
use serde_json::{Value, json};

use crate::world::{TRAIN, World, distance, fixture};

/// Each is a family and the flags of its two-stage run.
const CASES: [(&str, &str); 8] = [
    ("cohere2", "--set mixed.targets=o,up,down --set mixed.rank=3 --set mixed.alpha=5"),
    ("llama", "--query-prompt Q: --document-prompt D: --set append_eos=true"),
    ("mistral", "--set targets=all"),
    ("qwen2", "--set append_eos=true"),
    ("qwen3", "--set english.targets=k,gate"),
    ("bert", "--set english.targets=down --set mixed.targets=q,v,up"),
    ("xlm-roberta", "--set targets=all --max-tokens 24"),
    // The base's own prompts must not come back.
    ("xlm-roberta", "--query-prompt= --document-prompt="),
];

/// How far an f32 library may be from our bf16 vectors: 1.5 times the most that the fixtures allow PyTorch's bf16.
const TOLERANCE: f32 = 1.5 * 0.015;

/// For each case a finished `run`, what it was `before` its last stage, and its exports `merged`, `adapter`
/// and `cut`.
/// One more carries on from the run of another.
fn worlds() -> impl Iterator<Item = (String, World)> {
    let cases = CASES.map(|case| (case, false)).into_iter().chain([(CASES[1], true)]);
    cases.map(|((family, flags), carries_on)| {
        let world = World::with_model(family);
        if family == "qwen2" {
            use_qwens_splitting(&world);
        }
        let train = format!("{TRAIN} {flags} --steps 4 --lr 0.05");
        if carries_on {
            world.succeeds(&format!("{train} --out before"));
            world.succeeds("--device cpu --model before --data ml=hi.jsonl --steps 4 --lr 0.05 --out run");
        } else {
            world.succeeds(&format!("{train} --out run --stage 1"));
            world.copy("run", "before");
            world.succeeds(&format!("{train} --out run"));
        }
        world.succeeds("export run --out merged");
        world.succeeds("export run --out adapter --adapter");
        world.succeeds("export run --out cut --dim 21");
        (format!("{family} {flags}{}", if carries_on { ", carried on" } else { "" }), world)
    })
}

/// transformers rebuilds every qwen2 tokenizer with these steps, which are the ones in Qwen's own files.
fn use_qwens_splitting(world: &World) {
    let words = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
    let split = json!({ "type": "Split", "pattern": { "Regex": words }, "behavior": "Isolated", "invert": false });
    let bytes = json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false });
    let file = "model/tokenizer.json";
    world.set(file, "normalizer", json!({ "type": "NFC" }));
    world.set(file, "pre_tokenizer", json!({ "type": "Sequence", "pretokenizers": [split, bytes] }));
    world.set(file, "post_processor", bytes);
}

#[test]
fn p22_p23_both_exports_load_back_with_the_runs_vectors() {
    for (case, world) in worlds() {
        let vectors = world.vectors("run");
        assert_ne!(world.vectors("before"), vectors, "{case}");
        assert_eq!(world.vectors("adapter"), vectors, "{case}");
        std::fs::remove_dir_all(world.path("model")).unwrap();
        assert_eq!(world.vectors("merged"), vectors, "{case}");
    }
}

#[test]
#[ignore = "needs KERN_TEST_PYTHON"]
fn p04_p05_p24_sentence_transformers_and_peft_give_our_ids_and_vectors() {
    let worlds: Vec<_> = worlds().collect();
    let mut python = Command::new(std::env::var_os("KERN_TEST_PYTHON").unwrap());
    python.arg(fixture("../load_exports.py")).args(worlds.iter().map(|(_, world)| world.folder.path()));
    let output = python.env("HF_HUB_OFFLINE", "1").env("OMP_NUM_THREADS", "1").output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));

    for (case, world) in worlds {
        let tokenizer = Tokenizer::new(&open_model(world.path("run").to_str().unwrap(), None).unwrap()).unwrap();
        let texts = world.read("texts.txt");
        let texts: Vec<&str> = texts.lines().collect();
        let ids = [Role::Query, Role::Document].map(|role| tokenizer.encode_all(&texts, role).unwrap()).concat();
        let (ours, loaded) = (world.vectors("run"), world.read_json("loaded.json"));
        let floats = |list: &Value| serde_json::from_value::<Vec<f32>>(list.clone()).unwrap();
        // An export that lacked the last stage, or all of them, would be this far off.
        let least = distance(&world.vectors("before"), &ours).min(distance(&floats(&loaded["base"]["vectors"]), &ours));
        for form in ["merged", "adapter", "peft"] {
            assert_eq!(loaded[form]["ids"], json!(ids), "{case}: {form}");
            let error = distance(&floats(&loaded[form]["vectors"]), &ours);
            println!("{case}: {form} is off by {error:.4}, and by {least:.2} without a stage");
            assert!(error < TOLERANCE && 10.0 * error < least, "{case}: {form}");
        }
        // Against the library's own cut of the whole vectors, and then against ours.
        let cut = floats(&loaded["cut"]["vectors"]);
        assert!(distance(&cut, &floats(&loaded["truncated"])) < 1e-5, "{case}");
        assert!(distance(&cut, &world.vectors("run --dim 21")) < TOLERANCE, "{case}");
    }
}

#[test]
fn dim_cuts_vectors_in_every_command_and_in_exports() {
    let world = World::with_model("mistral");
    world.succeeds(&format!("{TRAIN} --steps 2 --set matryoshka=5 --out run"));
    let (whole, cut) = (world.vectors("run"), world.vectors("run --dim 5"));
    let width = whole.len() / 8;
    let unit = |row: &[f32]| {
        let length = row[..5].iter().map(|value| value * value).sum::<f32>().sqrt();
        Vec::from_iter(row[..5].iter().map(|value| value / length))
    };
    assert!(distance(&cut, &Vec::from_iter(whole.chunks(width).flat_map(unit))) < 1e-6);
    let search = "search run texts.txt tea --device cpu --vectors vectors.npy";
    let hits = world.json(&format!("{search} --dim 5"));
    let score = |row: &[f32]| row.iter().zip(&cut[..5]).map(|(a, b)| f64::from(a * b)).sum::<f64>();
    let worst = cut[20..].chunks(5).map(score).fold(1.0, f64::min);
    assert!((hits[3]["score"].as_f64().unwrap() - worst).abs() < 1e-5);
    world.fails(search, "has vectors of 5 numbers");

    let eval = |model: &str| world.json(&format!("eval {model} --device cpu --data en.jsonl"));
    for (out, flag) in [("merged", ""), ("adapter", " --adapter")] {
        world.succeeds(&format!("export run --dim 5 --out {out}{flag}"));
        assert!(world.vectors(out) == cut && world.read(&format!("{out}/README.md")).contains("vectors: 5 values"));
    }
    assert!(eval("merged") == eval("run --dim 5") && eval("merged") != eval("run"));
    assert_eq!(world.vectors(&format!("run --dim {width}")), whole);
    let stderr = world.succeeds("--device cpu --model merged --data hi.jsonl --steps 1 --lr 0 --out again").1;
    assert!(stderr.contains("cuts its vectors to 5") && world.vectors("again") == whole);

    world.fails(&format!("export run --dim {} --out wide", width + 1), &format!("vectors have {width} values"));
    world.fails("encode merged texts.txt --dim 6 --out v.npy", "--dim is 6, and the model's vectors have 5 values");
    world.fails("eval run --data en.jsonl --dim 0", "--dim is 0");
    world.fails("eval bm25 --data en.jsonl --dim 5", "bm25 has no vectors");
    let mut trained = world.files("merged").remove("2_Cut/model.safetensors").unwrap();
    *trained.last_mut().unwrap() = 0x3f;
    std::fs::write(world.path("merged/2_Cut/model.safetensors"), trained).unwrap();
    world.fails("encode merged texts.txt --out v.npy", "does more than cut vectors");
}

#[test]
fn the_card_has_the_base_licence_recipe_and_scores_and_no_path() {
    let world = World::with_model("mistral");
    world.write("model/README.md", "---\r\nlanguage: [hi]\r\nlicense: cc-by-nc-4.0\r\n---\r\nlicense: other\r\n");
    world.set("model/config.json", "_name_or_path", json!(world.path("model")));
    let commit = world.hub.publish(Kind::Model, "tiny/base", &world.path("model"));
    let here = world.folder.path().file_name().unwrap().to_str().unwrap();
    for (model, is_local) in [("tiny/base", false), ("model", true)] {
        let (recipe, run) = (world.path("two.toml"), format!("runs/{model}"));
        let train = format!("--device cpu --recipe {} --model {model} --holdout 0.25 --out {run}", recipe.display());
        let scores = world.succeeds(&train).0;
        for (out, flag) in [("merged", ""), ("adapter", " --adapter")] {
            let out = format!("{out}/{model}");
            world.succeeds(&format!("export {run} --out {out}{flag}"));
            let card = world.read(&format!("{out}/README.md"));
            let base = if is_local { "base model: model\n".into() } else { format!("tiny/base at {commit}") };
            let facts =
                [&base, "\nlicense: \"cc-by-nc-4.0\"\n", "recipe \"two\", seed 42", "stage mixed: 10 steps of 4"];
            let rows = scores.split_once("\n\n").unwrap().1.lines();
            assert!(facts.into_iter().chain(["6 rows of hi"]).chain(rows).all(|fact| card.contains(fact)), "{card}");
            assert_eq!(card.contains("\nbase_model: \"tiny/base\"\n"), !is_local);
            // PEFT has to be told where a local base is.
            for (file, bytes) in world.files(&out) {
                let has_path = String::from_utf8_lossy(&bytes).contains(here);
                assert_eq!(has_path, is_local && file == "adapter_config.json", "{out}/{file}");
            }
        }
    }
}
