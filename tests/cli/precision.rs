//! `--precision`, as users meet it. The kernel and parity tests have its arithmetic.

use crate::world::{TRAIN, World, distance};

#[test]
fn an_eight_bit_stage_checks_its_gradient_first_and_stops_if_that_is_far_off() {
    let world = World::with_model("llama");
    let train = format!("{TRAIN} --steps 2 --out run --precision");
    let refusal = world.fails(&format!("{train} int8 --set min_cosine=1"), "in int8 has a cosine of 0.9");
    assert!(refusal.contains("--precision int8-backward or bf16") && world.log("run").is_empty());

    // The advice works in the same folder, and the check leaves no trace in the first step.
    assert_eq!(world.succeeds(&format!("{train} int8-backward")).1.matches("has a cosine of 0.99").count(), 2);
    assert!(!world.succeeds(&format!("{TRAIN} --steps 2 --out plain")).1.contains("cosine"));
    let [ours, plain] = ["run", "plain"].map(|run| world.log(run).remove(0));
    let ratio = ours["gradient_norm"].as_f64().unwrap() / plain["gradient_norm"].as_f64().unwrap();
    assert!(ours["loss"] == plain["loss"] && ratio != 1.0 && (ratio - 1.0).abs() < 0.05, "{ratio}");
    world.fails(&format!("{train} bf16"), "precision was \"int8-backward\"");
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
