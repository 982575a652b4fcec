//! `mine`, run as a user runs it.

use serde_json::{Value, json};

use crate::world::World;

fn mined(world: &World, line: &str) -> Vec<Value> {
    world.succeeds(&format!("mine {line} --out mined.jsonl"));
    world.read("mined.jsonl").lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn a_models_negatives_follow_its_search_and_can_be_trained_on() {
    let world = World::with_model("llama");
    let passages = ["green tea", "a wide river", "old stone", "ripe mango", "low cloud", "the tiger"];
    let rows =
        passages.iter().zip(0..).map(|(text, n)| format!("{}\n", json!({"query": format!("q{n}"), "pos": text})));
    world.write("rows.jsonl", &rows.collect::<String>());
    world.write("passages.txt", &passages.join("\n"));
    let (found, _) = world.succeeds("search model passages.txt q0 --top 6 --device cpu");
    let mut ranking = passages.to_vec();
    ranking.sort_by_key(|text| found.find(text).unwrap());
    for (ranks, places) in [("1-50", 0..6), ("3-6", 2..6)] {
        let expected: Vec<_> = ranking[places].iter().filter(|text| **text != passages[0]).take(3).collect();
        let rows = mined(&world, &format!("model rows.jsonl --device cpu --negatives 3 --ranks {ranks}"));
        assert_eq!(
            (rows.len(), &rows[0]),
            (6, &json!({"query": "q0", "positive": passages[0], "negatives": expected}))
        );
    }
    assert_eq!(world.json("data mined.jsonl")[0]["with_negative"], 6);
}

#[test]
fn a_beir_sets_whole_corpus_is_searched_and_no_judged_answer_is_taken() {
    let world = World::new();
    let texts = ["tea grows on hills", "tea tea from assam", "tea with milk and much sugar", "tea pots", "rivers"];
    let corpus = texts.iter().zip(0..).map(|(text, n)| format!("{}\n", json!({"_id": format!("d{n}"), "text": text})));
    world.write("set/corpus.jsonl", &corpus.collect::<String>());
    world.write("set/queries.jsonl", r#"{"_id": "q", "text": "tea"}"#);
    world.write("set/qrels/train.tsv", "query-id\tcorpus-id\tscore\nq\td0\t1\nq\td1\t1\n");
    assert_eq!(mined(&world, "bm25 set")[0]["negatives"], json!([texts[3], texts[2]]));
    assert_eq!(mined(&world, "bm25 set --margin 0")[0]["negatives"], json!([texts[2]]));

    world.fails("mine bm25 set --ranks 4-5 --out x.jsonl", "ranks 4-5 cannot hold 5 negatives");
    world.fails("mine bm25 set --margin 5 --out x.jsonl", "the margin is 5");
    world.fails("mine bm25 set --out set/corpus.jsonl", "is also a source");
}

#[test]
fn mined_files_lose_the_same_articles_in_every_language_as_their_sources() {
    let world = World::new();
    for code in ["en", "hi"] {
        let row = |n: usize| {
            let (id, title) = (format!("56be85543aeaaa14118c{n:04}"), format!("Article {} in {code}", n / 3));
            json!({"id": id, "title": title, "question": format!("{code} {n}"), "context": format!("{n} {code}")})
        };
        world.write(&format!("{code}.json"), &Value::from_iter((0..24).map(row)).to_string());
        world.succeeds(&format!("mine bm25 {code}.json --negatives 1 --out {code}.jsonl"));
    }
    let [source, mined] = ["json", "jsonl"].map(|ending| {
        world.succeeds(&format!("data en.{ending} hi.{ending} --holdout 0.25 --negatives 0 --triplets kept.jsonl"));
        world.read("kept.jsonl")
    });
    assert_eq!((mined.lines().count(), mined), (36, source));
}
