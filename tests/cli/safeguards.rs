//! Scores that would flatter a model, and outputs that would destroy or misalign the user's files.

use kern_train::data::npy;

use crate::world::{RECIPE, TRAIN, World};

const OVERLAP: &str = "were among the run's training rows";

#[test]
fn rows_held_out_in_one_stage_are_trained_on_in_none() {
    let world = World::with_model("mistral");
    let rows = world.read("en.jsonl");
    world.write("some.jsonl", &rows.lines().take(8).collect::<Vec<_>>().join("\n"));
    world.write("two.toml", &RECIPE.replace("['en=en.jsonl', 'hi=hi.jsonl']", "'some.jsonl'"));
    for seed in 0..4 {
        let train = format!("{TRAIN} --epochs 1 --holdout 0.25 --seed {seed} --out run{seed}");
        world.succeeds(&format!("{train} --stage 1"));
        let tables = world.succeeds(&train).0;
        assert!(tables.contains("some (held out)") && !tables.contains(OVERLAP), "{tables}");
    }
}

#[test]
fn scores_on_questions_that_were_trained_on_say_so_everywhere() {
    let world = World::with_model("mistral");
    assert!(world.succeeds(&format!("{TRAIN} --set eval=hi.jsonl --out run")).0.contains("8 of the 8 questions"));
    assert!(world.succeeds("--device cpu --model run --data hi.jsonl --holdout 0.25 --out more").0.contains(OVERLAP));
    world.succeeds("export more --out merged");
    let card = world.read("merged/README.md");
    assert!([OVERLAP, "stage english", "stage mixed", "stage train"].iter().all(|part| card.contains(part)), "{card}");

    world.write("e.toml", "data = ['en.jsonl']\nrow = [{ name = 'staged', recipe = 'two.toml' }]");
    let table = world.succeeds("experiment e.toml --device cpu --out study").0;
    assert!([table, world.read("study/report.html")].iter().all(|text| text.contains("In row staged, 16 of the 16")));
}

#[test]
fn no_output_replaces_an_input() {
    let world = World::with_model("mistral");
    world.succeeds(&format!("{TRAIN} --out run"));
    let before = world.files("");
    for line in [
        "encode model texts.txt --out ./texts.txt",
        "encode model texts.txt --out model/model.safetensors",
        "eval bm25 --data en.jsonl --trec-run en.jsonl",
        "eval bm25 --data en.jsonl --trec-run same --trec-qrels ./same",
        "report run --out run/metrics.jsonl",
    ] {
        world.fails(line, "is also a source or another output");
    }
    assert!(world.files("") == before);
    (0..2).for_each(|_| drop(world.succeeds("report run --out run/report.html")));
}

#[test]
fn an_empty_cell_in_a_table_of_one_column_keeps_its_row() {
    let world = World::with_model("mistral");
    world.write("cells.csv", "text\nhello\n\"\"\n\ntea\n");
    assert!(world.succeeds("encode model cells.csv --device cpu --out v.npy").1.contains("cells.csv:3"));
    assert_eq!(npy::Reader::open(&world.path("v.npy")).unwrap().rows, 3);
}

#[test]
fn stored_vectors_are_refused_after_an_edit_to_any_passage() {
    let world = World::with_model("mistral");
    world.succeeds("encode model texts.txt --device cpu --out v.npy");
    let (search, texts) = ("search model texts.txt tea --device cpu --vectors v.npy", world.read("texts.txt"));
    world.write("texts.txt", &texts.replace('\n', " \r\n"));
    assert!(!world.succeeds(search).1.contains("warning"));
    world.write("texts.txt", &texts.replace("river", "tea"));
    world.fails(search, "passage 2 is new or has changed since v.npy was made");
    std::fs::remove_file(world.path("v.npy.hashes")).unwrap();
    assert!(world.succeeds(search).1.contains("warning: without v.npy.hashes"));
}

#[test]
fn judgements_score_the_same_however_they_were_saved() {
    let world = World::new();
    world.write("run", "1 Q0 b 1 0.9 tag\n1 Q0 a%20x 2 0.5 tag\n");
    for (name, text) in [
        ("qrels", "query-id\tcorpus-id\tscore\n1\ta x\t2\n1\tb\t0"),
        ("trec.tsv", "# no header\n1\t0\ta%20x\t2\n1\t0\tb\t0"),
        ("sheet.csv", "\u{feff}My grades\r\nScore;Notes;Corpus ID;Query ID\r\n2.0;;\"a x\";1\r\n;;;\r\n0;bad;b;1"),
        ("rows.jsonl", r#"{"query-id": 1, "corpus-id": "a x", "score": 2}"#),
    ] {
        world.write(name, text);
        let ndcg = world.json(&format!("score {name} run"))[0]["ndcg@10"].as_f64().unwrap();
        assert!((ndcg - 1.0 / 3f64.log2()).abs() < 1e-6, "{name}");
    }
}

#[test]
fn a_score_among_a_handful_of_held_out_passages_has_a_warning() {
    let world = World::with_model("mistral");
    let train = "--device cpu --model model --data en.jsonl --max-tokens 8 --steps 1 --holdout 0.1";
    assert!(world.succeeds(train).1.contains("en is scored among very few held-out passages"));
}
