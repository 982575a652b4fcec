//! `--precision`, as users meet it. The kernel and parity tests have its arithmetic.

use std::process::Command;

use kern_train::backend::{Choice, Machine};
use kern_train::data::npy;
use kern_train::model::tensors::Tensors;
use kern_train::model::{Adapter, PEFT_PREFIX, Precision, Pretrained};
use kern_train::recipe::Stage;
use kern_train::train::{Batch, Trainer, cosine};

use crate::world::{TRAIN, World, distance, fixture};

#[test]
fn an_eight_bit_stage_checks_its_gradient_first_and_stops_if_that_is_far_off() {
    let world = World::with_model("llama");
    let train = format!("{TRAIN} --steps 2 --out run --precision");
    let refusal = world.fails(&format!("{train} int8 --set min_cosine=1"), "in int8 has a cosine of 0.9");
    assert!(refusal.contains("--set english.precision=int8-backward") && world.log("run").is_empty());

    // The advice works in the same folder, and the check leaves no trace in the first step.
    assert_eq!(world.succeeds(&format!("{train} int8-backward")).1.matches("has a cosine of 0.99").count(), 2);
    assert!(!world.succeeds(&format!("{TRAIN} --steps 2 --out plain")).1.contains("cosine"));
    let [ours, plain] = ["run", "plain"].map(|run| world.log(run).remove(0));
    let ratio = ours["gradient_norm"].as_f64().unwrap() / plain["gradient_norm"].as_f64().unwrap();
    assert!(ours["loss"] == plain["loss"] && ratio != 1.0 && (ratio - 1.0).abs() < 0.05, "{ratio}");
    world.fails(&format!("{train} bf16"), "precision was \"int8-backward\"");
}

#[test]
fn either_advice_works_when_a_later_stage_fails_its_check() {
    let world = World::with_model("llama");
    let train = format!("{TRAIN} --steps 1 --precision int8 --set mixed.min_cosine=1 --out");
    let refusal = world.fails(&format!("{train} run"), "stage 2 of 2");
    world.copy("run", "copy");
    for (run, advice) in [("run", "--set mixed.precision=bf16"), ("copy", "--set min_cosine=-1")] {
        assert!(refusal.contains(advice.trim_end_matches("bf16")), "{refusal}");
        assert!(world.succeeds(&format!("{train} {run} {advice}")).1.contains("english: already finished"));
    }
}

#[test]
fn the_model_card_and_an_experiments_table_say_which_stages_had_eight_bits() {
    let world = World::with_model("llama");
    world.write("one.toml", "data = ['en.jsonl']\nrow = [{ name = 'two', recipe = 'two.toml' }]");
    let experiment = "experiment one.toml --device cpu --steps 1 --set mixed.precision=int8-backward --out study";
    let table = world.succeeds(experiment).0;
    world.succeeds("export study/two --out retriever");
    for page in [table, world.read("retriever/README.md")] {
        assert!(page.contains("int8-backward products") && !page.contains("bf16 products"), "{page}");
    }
}

#[test]
fn a_search_in_int8_allows_for_its_error_in_stored_vectors_but_not_for_other_vectors() {
    let world = World::with_model("llama");
    let exact = world.vectors("model");
    let (documents, dim) = (&exact[exact.len() / 2..], exact.len() / 8);
    // Real models give such cosines, the lowest for a text of one token. The tiny ones stay above 0.999.
    let store = |cosines: [f32; 4]| {
        let rows = documents.chunks(dim).zip(cosines).map(|(row, by)| Ok(row.iter().map(|x| x * by).collect()));
        npy::write(&world.path("vectors.npy"), 4, dim, rows).unwrap();
    };
    let search = "search model texts.txt tea --device cpu --vectors vectors.npy";
    store([0.8, 1.0, 1.0, 0.995]);
    world.fails(search, "--precision");
    world.succeeds(&format!("{search} --precision int8"));
    store([0.8, 1.0, 1.0, 0.95]);
    world.fails(&format!("{search} --precision int8"), "does not hold this model's vectors");
}

#[test]
fn exports_start_from_the_original_weights() {
    let world = World::with_model("llama");
    for precision in ["bf16", "int8"] {
        world.succeeds(&format!("{TRAIN} --steps 1 --lr 0 --precision {precision} --out run-{precision}"));
        world.succeeds(&format!("export run-{precision} --out {precision}"));
    }
    assert!(world.files("int8")["model.safetensors"] == world.files("bf16")["model.safetensors"]);
}

#[test]
fn only_int8_changes_vectors_and_only_a_little() {
    let world = World::with_model("xlm-roberta");
    let exact = world.vectors("model");
    assert_eq!(world.vectors("model --precision int8-backward"), exact);
    let gap = distance(&world.vectors("model --precision int8"), &exact);
    assert!(gap > 0.0 && gap < 0.05, "{gap}");
}

/// Only a deep model shows what the residual stream's carry is for: without it, bf16 falls below 0.996.
/// bf16's own error moves with the order of its sums, so `int8-backward`, whose forward pass is bf16's, is held to that.
#[test]
#[ignore = "needs KERN_TEST_DATA, KERN_TEST_PYTHON and huggingface.co"]
fn a_real_models_gradient_stays_close_to_f32() {
    let (world, name) = (World::new(), "HuggingFaceTB/SmolLM2-135M");
    let squad = std::env::var("KERN_TEST_DATA").unwrap() + "/xquad/xquad.en.json.gz";
    let mut python = Command::new(std::env::var_os("KERN_TEST_PYTHON").unwrap());
    let output =
        python.arg(fixture("../real_gradient.py")).args([name, &squad]).arg(world.folder.path()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));

    let mut model = Pretrained::open(world.path("adapter").to_str().unwrap(), None).unwrap();
    let (start, reference) =
        (std::mem::take(&mut model.adapter), Tensors::open(&world.path("gradient.safetensors")).unwrap());
    let expected = Adapter::read(&reference, &model.config, PEFT_PREFIX, start.rank, start.alpha).unwrap().values();
    let texts = serde_json::from_value(world.read_json("ids.json")).unwrap();
    let batch = Batch { texts, targets: (0..8).collect(), log_counts: vec![0.0; 16], excluded: vec![0; 8] };
    let machine = Machine::alone(Choice::Auto.open().unwrap(), None);
    model.reading.max_tokens = 48;
    let [bf16, backward, int8] = [Precision::Bf16, Precision::Int8Backward, Precision::Int8].map(|precision| {
        let stage = Stage { batch: 8, precision, ..Stage::default() };
        let gradient = Trainer::new(&machine, &model, &stage, &start).unwrap().gradient(&batch).unwrap().1.values();
        println!("{precision}: {:.4}", cosine(&gradient, &expected));
        gradient
    });
    println!("int8-backward with bf16: {:.4}", cosine(&backward, &bf16));
    assert!(cosine(&bf16, &expected) >= 0.997 && cosine(&backward, &bf16) >= 0.998 && cosine(&int8, &expected) >= 0.98);
}
