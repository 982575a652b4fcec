//! Folders that release 0.1.0 wrote.
//!
//! In `fixtures/format-1`, it ran [`train`] on the tiny `mistral`, and got SIGTERM in the second stage: that is
//! `stopped`. `finished` holds the files that changed when it carried on. Only the base's path has been edited.

use kern_train::model::tensors::Tensors;

use crate::world::{TRAIN, World, distance, fixture};

fn train(run: &str) -> String {
    format!("{TRAIN} --steps 8 --set rank=1 --holdout 0.125 --out {run}")
}

fn world() -> World {
    let world = World::with_model("mistral");
    for (from, to) in [("stopped", "stopped"), ("stopped", "finished"), ("finished", "finished")] {
        world.copy(fixture("format-1").join(from), to);
    }
    std::fs::remove_file(world.path("finished/checkpoint.safetensors")).unwrap();
    world
}

#[test]
fn a_finished_run_of_format_1_opens_and_is_not_trained_again() {
    let world = world();
    let before = world.files("finished");
    world.succeeds("export finished --out merged");
    assert!(distance(&world.vectors("merged"), &world.vectors("finished")) < 0.02);
    assert!(world.succeeds("eval finished --device cpu --data en.jsonl").1.contains("training rows"));
    world.succeeds("report finished stopped --out report.html");
    assert!(world.succeeds(&train("finished")).1.contains("already finished"));
    for name in ["stage-1.safetensors", "stage-2.safetensors", "metrics.jsonl"] {
        assert!(world.files("finished")[name] == before[name], "{name}");
    }
}

/// Another build may sum in another order, so the result is close, not equal.
#[test]
fn a_checkpoint_of_format_1_carries_on_as_it_did_in_its_own_release() {
    let world = world();
    let done = world.log("stopped");
    assert!(world.succeeds(&train("stopped")).1.contains(&format!("carrying on from step {}", done.len() - 8)));
    let (log, expected) = (world.log("stopped"), world.log("finished"));
    assert!(log.starts_with(&done) && log.len() == expected.len());
    assert!(log.iter().zip(&expected).all(|(a, b)| a["tokens"] == b["tokens"] && a["lr"] == b["lr"]));
    let [ours, theirs] = ["stopped", "finished"].map(|run| {
        let file = Tensors::open(&world.path(&format!("{run}/stage-2.safetensors"))).unwrap();
        let learned = file.by_name.iter().filter(|(name, _)| name.contains("lora_B"));
        learned.flat_map(|(_, tensor)| tensor.to_vec()).collect::<Vec<_>>()
    });
    assert!(distance(&ours, &theirs) < 0.02, "{}", distance(&ours, &theirs));
}
