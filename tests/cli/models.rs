//! Model folders: how they read texts, what they need of memory, and what is wrong with the ones that are refused.

use std::fs;

use kern_train::backend::{Arena, Choice, Machine};
use kern_train::hub::Kind;
use kern_train::model::tensors::Tensors;
use kern_train::model::{Adapter, Encoder, GIB, Pretrained, Projection, Role, Tokenizer, Trainable, read_json};
use kern_train::progress::Progress;
use kern_train::recipe::Stage;
use kern_train::train::Trainer;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::json;

use crate::mock_hub::TOKEN;
use crate::world::{TRAIN, World, fixture};

const ENCODE: &str = "encode model texts.txt --device cpu --out vectors.npy";
const QUERY_WEIGHT: &str = "model.layers.0.self_attn.q_proj.weight";

fn open(world: &World, name: &str) -> Pretrained {
    Pretrained::open(world.path(name).to_str().unwrap(), None).unwrap()
}

/// Trains and encodes, and both must fail alike.
#[track_caller]
fn both_fail(world: &World, cause: &str) {
    world.fails(&format!("{TRAIN} --out run"), cause);
    world.fails(ENCODE, cause);
    assert!(!world.files("").keys().any(|name| name.contains("stage-") || name.contains("vectors")));
}

/// Rewrites a file of f32 tensors, with a chance to change each one's name and values.
fn edit_tensors(world: &World, file: &str, edit: impl Fn(&mut String, &mut [f32])) {
    let mut all = Vec::new();
    for (mut name, tensor) in Tensors::open(&world.path(file)).unwrap().by_name {
        let mut values = tensor.to_vec();
        edit(&mut name, &mut values);
        all.push((name, tensor.shape().to_vec(), values));
    }
    let views = all.iter().map(|(name, shape, values)| {
        (name, TensorView::new(Dtype::F32, shape.clone(), bytemuck::cast_slice(values)).unwrap())
    });
    fs::write(world.path(file), safetensors::serialize(views, None).unwrap()).unwrap();
}

#[test]
fn p03_token_ids_equal_the_reference_tokenizers() {
    let tokenizer = Tokenizer::new(&open(&World::with_model("cohere2"), "model"));
    let (tokenizer, cases) = (tokenizer.unwrap(), read_json(&fixture("token_ids.json")).unwrap());
    assert!(cases.as_array().unwrap().len() >= 12);
    for case in cases.as_array().unwrap() {
        assert_eq!(json!(tokenizer.encode(case["text"].as_str().unwrap(), Role::Document).unwrap()), case["ids"]);
    }
}

#[test]
fn p01_truncation_keeps_the_prompt_and_the_eos() {
    let (world, cases) = (World::with_model("llama"), read_json(&fixture("token_ids.json")).unwrap());
    let (text, ids) = (cases[0]["text"].as_str().unwrap(), cases[0]["ids"].as_array().unwrap());
    let (prompt, rest) = text.split_at(text.find(' ').unwrap() + 1);
    let mut model = open(&world, "model");
    (model.reading.query_prompt, model.reading.append_eos) = (prompt.into(), true);
    for limit in ids.len() - 2..ids.len() + 3 {
        model.reading.max_tokens = limit;
        let (tokenizer, expected) = (Tokenizer::new(&model).unwrap(), [&ids[..ids.len().min(limit - 1)], &[json!(3)]]);
        assert_eq!(json!(tokenizer.encode(rest, Role::Query).unwrap()), json!(expected.concat()));
        assert_eq!(json!(tokenizer.encode(text, Role::Document).unwrap()), json!(expected.concat()));
    }
    world.fails(&format!("{ENCODE} --max-tokens 3 --query-prompt Question:"), "leaves none for the text");
    world.fails(&format!("{ENCODE} --max-tokens 513"), "positions for 512 tokens");
}

#[test]
fn e5_models_get_their_prefixes_unasked() {
    let world = World::with_model("xlm-roberta");
    let declared = world.vectors("model");
    // As sentence-transformers saves a model that has no prompts.
    let saved = json!({ "__version__": {}, "prompts": { "query": "", "document": "" } });
    world.write("model/config_sentence_transformers.json", &saved.to_string());
    world.hub.publish(Kind::Model, "intfloat/multilingual-e5-base", &world.path("model"));
    assert_eq!(world.vectors("intfloat/multilingual-e5-base"), declared);
    assert_ne!(world.vectors("model"), declared);
    assert_eq!(
        world.vectors("intfloat/multilingual-e5-base --query-prompt= --document-prompt="),
        world.vectors("model")
    );
}

#[test]
fn a_missing_or_cut_off_file_is_named() {
    let world = World::with_model("cohere2");
    for file in ["config.json", "tokenizer.json", "model-00002-of-00002.safetensors", "model.safetensors.index.json"] {
        let path = world.path(&format!("model/{file}"));
        let whole = fs::read(&path).unwrap();
        for length in [0, 40, whole.len() - 3] {
            fs::write(&path, &whole[..length]).unwrap();
            both_fail(&world, file);
        }
        fs::remove_file(&path).unwrap();
        both_fail(&world, &format!("{}: no such file", file.trim_end_matches(".index.json")));
        fs::write(path, whole).unwrap();
    }
    world.fails(&format!("{TRAIN} --model ./absent"), "./absent: no such folder");
    world.fails(&format!("{TRAIN} --data absent.csv"), "absent.csv");
    world.fails("--recipe absent.toml", "recipe absent.toml");
    world.fails("encode model absent.txt --out vectors.npy", "absent.txt");
}

#[test]
fn a_gated_model_needs_a_token_that_is_never_stored() {
    let world = World::with_model("mistral");
    world.hub.publish(Kind::Model, "tiny/gated", &world.path("model"));
    world.hub.gate("tiny/gated");
    let train = format!("{TRAIN} --model tiny/gated");
    world.fails(&train, "HF_TOKEN");
    let output = world.command(&train).env("HF_TOKEN", TOKEN).output().unwrap();
    assert!(output.status.success());
    let mut written = world.files("runs").into_values().chain([output.stdout, output.stderr]);
    assert!(!written.any(|bytes| String::from_utf8_lossy(&bytes).contains(TOKEN)));
}

#[test]
fn p15_an_unsupported_or_wrong_config_is_refused() {
    let world = World::with_model("mistral");
    let original = world.read("model/config.json");
    for (key, value, cause) in [
        ("model_type", json!("gemma3"), "model_type \"gemma3\" is not supported"),
        ("rope_scaling", json!({ "type": "yarn", "factor": 4.0 }), "type = \"yarn\" is not supported"),
        ("rope_parameters", json!({ "rope_type": "linear" }), "rope_type = \"linear\" is not supported"),
        ("head_dim", json!(80), "a head size of 80 is not supported"),
        ("quantization_config", json!({ "bits": 4 }), "use a model without quantization_config"),
        ("hidden_act", json!("relu"), "hidden_act = \"relu\" is not supported"),
        ("hidden_size", json!("big"), "hidden_size: invalid type"),
        ("num_attention_heads", json!(0), "num_attention_heads is 0"),
        ("vocab_size", json!(null), "vocab_size is missing"),
        ("intermediate_size", json!(64), "mlp.gate_proj.weight has shape [32, 40], not [64, 40]"),
        ("num_hidden_layers", json!(3), "there is no tensor layers.2."),
    ] {
        world.set("model/config.json", key, value);
        both_fail(&world, cause);
        world.write("model/config.json", &original);
    }
}

#[test]
fn a_misspelt_setting_is_refused_with_the_right_one() {
    let world = World::with_model("mistral");
    world.fails(&format!("{TRAIN} --set temprature=0.1"), "did you mean temperature?");
    world.fails(&format!("{TRAIN} --batch 0"), "--batch: 0 is not allowed");
    world.write("two.toml", &(world.read("two.toml") + "warm_up = 0.2"));
    assert!(world.fails(TRAIN, "two.toml:13: warm_up").contains("did you mean warmup?"));
}

#[test]
fn p17_a_weight_that_is_not_finite_reaches_no_output() {
    let world = World::with_model("mistral");
    edit_tensors(&world, "model/model.safetensors", |name, values| {
        if name == QUERY_WEIGHT {
            values[7] = f32::NAN;
        }
    });
    both_fail(&world, "not finite");
    assert!(world.log("run").is_empty() && !world.path("run/checkpoint.safetensors").exists());
}

#[test]
fn p18_too_little_memory_is_refused_with_a_figure_that_is_enough() {
    let world = World::with_model("cohere2");
    let train = format!("{TRAIN} --steps 1 --holdout 0.1 --set mixed.targets=all --set mixed.rank=64 --out run");
    for line in [&train, "encode run texts.txt --device cpu --out vectors.npy"] {
        let refusal = world.fails(&format!("{line} --memory 0.0001"), "GiB of memory");
        let figure: f64 = refusal.split("pass --memory ").nth(1).unwrap().split(' ').next().unwrap().parse().unwrap();
        world.fails(&format!("{line} --memory {}", figure - 0.001), &format!("needs {figure} GiB"));
        assert_eq!(world.path("run").exists(), line != train);
        world.succeeds(&format!("{line} --memory {figure}"));
    }
}

#[test]
fn the_papers_model_fits_in_ten_gib() {
    let world = World::with_model("cohere2");
    let config = json!({
        "model_type": "cohere2", "hidden_size": 2048, "intermediate_size": 11008, "num_hidden_layers": 36,
        "num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 128, "vocab_size": 262144,
        "max_position_embeddings": 8192, "rope_theta": 50000, "sliding_window": 4096, "sliding_window_pattern": 4,
    });
    world.write("model/config.json", &config.to_string());
    let (model, paper) = (open(&world, "model"), Stage::default());
    assert_eq!(model.reading.max_tokens, 256);
    for targets in [paper.targets.clone(), Projection::ALL.into()] {
        for batch in [32, 1024] {
            let stage = Stage { batch, targets: targets.clone(), ..paper.clone() };
            // As a second stage, which also merges the first.
            let needs = Trainer::needs(&model, 16, &stage);
            assert!(needs.fixed > 2 * 3_349_227_520 && needs.working_bytes((10.0 * GIB) as usize).is_ok(), "{needs:?}");
        }
    }
    world.fails(&format!("{TRAIN} --memory 6"), "GiB of memory");

    // The fused adapters have padding, which must not train.
    let lay_out = |arena: &mut Arena| Trainable::lay_out(&model.config, &paper.targets, paper.rank, 32.0, arena);
    let cpu = Choice::Cpu.open().unwrap();
    let trainable = lay_out(&mut cpu.allocate(Arena::measure(lay_out)).unwrap());
    trainable.start(&*cpu, &Adapter::default()).unwrap();
    assert_eq!(cpu.read(&trainable.parameters.live).unwrap().iter().filter(|&&live| live != 0).count(), 3_833_856);
}

#[test]
fn p23_a_run_or_adapter_is_refused_on_a_changed_base() {
    let world = World::with_model("mistral");
    world.succeeds(&format!("{TRAIN} --out run"));
    world.succeeds("export run --out adapter --adapter");
    world.copy("model", "original");
    let changes: [&dyn Fn(); 2] = [
        &|| {
            edit_tensors(&world, "model/model.safetensors", |name, values| values[0] += f32::from(name == QUERY_WEIGHT))
        },
        &|| world.set("model/config.json", "rope_theta", json!(500.0)),
    ];
    for change in changes {
        change();
        for line in [
            "encode run texts.txt --device cpu --out vectors.npy",
            "encode adapter texts.txt --device cpu --out vectors.npy",
            "--device cpu --model adapter --data hi.jsonl",
            "export run --out again",
            "export run --out again --adapter",
        ] {
            world.fails(line, "no longer holds the model that these adapters were trained on");
        }
        world.copy("original", "model");
    }
    assert_eq!(world.vectors("adapter"), world.vectors("run"));
}

#[test]
fn p24_an_adapter_is_used_whole_or_refused() {
    let world = World::with_model("llama");
    let (file, encode) = ("adapter/adapter_model.safetensors", ENCODE.replace("model", "adapter"));
    let restore = || {
        world.copy(fixture("llama/adapter"), "adapter");
        world.set("adapter/adapter_config.json", "base_model_name_or_path", json!("model"));
    };
    restore();
    let vectors = world.vectors("adapter");
    assert_ne!(vectors, world.vectors("model"));
    // As PEFT names them on a model with a head.
    edit_tensors(&world, file, |name, _| *name = name.replace(".layers.", ".model.layers."));
    assert_eq!(world.vectors("adapter"), vectors);

    for (from, to) in [
        ("layers.1.", "layers.2."),
        ("q_proj.lora_B", "q_proj.lora_C"),
        ("base_model.model.layers.1.", "layers.1."),
        ("base_model.model.", "encoder."),
    ] {
        restore();
        edit_tensors(&world, file, |name, _| *name = name.replace(from, to));
        world.fails(&encode, "belongs to no projection");
    }
    for (key, value, cause) in [("use_dora", json!(true), "use_dora = true"), ("r", json!(4), "has shape [5, 88]")] {
        restore();
        world.set("adapter/adapter_config.json", key, value);
        world.fails(&encode, cause);
    }
}

#[test]
fn p02_random_texts_packed_in_any_memory_embed_as_they_do_alone() {
    let (world, mut rng) = (World::with_model("mistral"), ChaCha8Rng::seed_from_u64(0));
    let (model, device) = (open(&world, "model"), Choice::Cpu.open().unwrap());
    let needs = Encoder::needs(&device, &model, 0);
    let encode = |texts: &[&str], spare: usize| {
        let machine = Machine::alone(device.clone(), Some(needs.fixed + needs.least + spare));
        Encoder::load(&machine, &model).unwrap().encode(texts, Role::Document, &mut Progress::new("", 0)).unwrap()
    };
    let texts: Vec<String> = (0..24).map(|n| format!("{n} tea ").repeat(rng.random_range(0..40))).collect();
    let alone: Vec<Vec<f32>> = texts.iter().map(|text| encode(&[text], 0)).collect();
    for _ in 0..12 {
        let picks: Vec<usize> = (0..rng.random_range(2..30)).map(|_| rng.random_range(0..texts.len())).collect();
        let packed = encode(&picks.iter().map(|&n| &*texts[n]).collect::<Vec<_>>(), 1 << rng.random_range(14..24));
        assert!(packed.iter().eq(picks.iter().flat_map(|&n| &alone[n])), "{picks:?}");
    }
}
