//! The check-up, in `data` and before training.

use serde_json::json;

use crate::world::World;

const ID: &str = "56be85543aeaaa14008c9063";

/// A tokenizer that makes a token of each word and adds none, and five rows on three passages.
fn world() -> World {
    let world = World::with_model("llama");
    let model = json!({"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "a"});
    world.write("model/tokenizer.json", &json!({"model": model, "pre_tokenizer": {"type": "Whitespace"}}).to_string());
    let (long, short) = ("एक दो तीन चार पाँच छह", "छोटा,सा");
    let rows =
        [(ID, "q1", long, "चार"), ("2", "q2", long, "चार पाँच"), ("3", "q3", short, "सा"), ("4", "q3", short, "सा")];
    let row = |(id, question, context, answer)| json!({"id": id, "question": question, "context": context, "answers": [answer]});
    world.write(
        "rows.json",
        &json!([&rows[..], &[("5", "q5", "w x y z", "elsewhere")]].concat().into_iter().map(row).collect::<Vec<_>>())
            .to_string(),
    );
    world
        .write("test.json", &json!([row((ID, "translated", "other", "o")), row(("2", "q5", short, "सा"))]).to_string());
    world
}

#[test]
fn cuts_duplicates_and_overlaps_are_counted() {
    let world = world();
    let line = "data hi=rows.json --model model --max-tokens 4 --eval test.json";
    let found = &world.json(line)[0];
    let expected = json!({
        "used": 5, "duplicates": 1, "overlapping": 4, "overlaps": [{"set": "test", "questions": 2, "passages": 2}],
        "passages_cut": 0.4, "with_answer": 4, "answers_cut": 0.25,
    });
    expected.as_object().unwrap().iter().for_each(|(key, value)| assert_eq!(found[key], *value, "{key}"));
    // 13 tokens in 11 words.
    let (table, _) = world.succeeds(line);
    assert!(
        table.split_whitespace().collect::<Vec<_>>().ends_with(&["1", "4", "1.18", "40.0%", "25.0%", "hi"]),
        "{table}"
    );
    assert!(!world.succeeds("data hi=rows.json").0.contains("cut"));

    // An answer that ends just where the text is cut is whole.
    world.write("edge.json", &json!([{"question": "q", "context": "a b,c", "answers": ["b"]}]).to_string());
    let cut = |limit: usize| world.json(&format!("data edge.json --model model --max-tokens {limit}")).remove(0);
    assert_eq!([&cut(1)["answers_cut"], &cut(2)["answers_cut"]], [1.0, 0.0]);

    // A prompt takes room from the passage, and is not counted among its tokens.
    let prompted = &world.json(&format!("{line} --document-prompt p\t"))[0];
    assert_eq!([&prompted["passages_cut"], &prompted["answers_cut"]], [0.6, 0.5]);
    assert_eq!(prompted["tokens_per_word"], found["tokens_per_word"]);
}

#[test]
fn training_names_what_matters_before_its_first_step_and_else_nothing() {
    let world = world();
    let (_, stderr) = world.succeeds("--model model --data hi=rows.json --max-tokens 4 --set eval=test.json --out run");
    let before = stderr.split("stage 1 of 1").next().unwrap();
    for finding in ["cuts off the answer in 25%", "1 of the 5 rows repeat", "2 share their question with test"] {
        assert!(before.lines().any(|line| line.starts_with("warning: hi: ") && line.contains(finding)), "{stderr}");
    }
    assert!(!world.succeeds("--model model --data en.jsonl --steps 1 --out clean").1.contains("warning"));
}

#[test]
fn no_overlap_hides_another_and_the_report_names_each() {
    let world = world();
    let row = |id, question, context| json!({"id": id, "question": question, "context": context});
    world.write("test1.json", &json!([row(ID, "translated", "other")]).to_string());
    world.write("test2.json", &json!([row("1", "new", "छोटा,सा")]).to_string());
    world.write("few.json", &json!([row("1", "unrelated", "छोटा,सा")]).to_string());
    world.write("recipe.toml", "model = 'model'\nsteps = 1\ndata = ['hi=few.json', 'hi=rows.json']");
    let sets = "data = ['test1.json', 'en.jsonl', 'test2.json']";
    world.write("study.toml", &format!("{sets}\nrow = [{{ name = 'a', recipe = 'recipe.toml' }}]"));
    let (table, stderr) = world.succeeds("experiment study.toml --device cpu --out study");
    for finding in ["1 share their question with test1,", "with test2, and 2 their passage"] {
        assert!(stderr.contains(finding), "{stderr}");
    }
    assert!(table.contains("Row a trains on") && table.contains("passages of test1, test2, which"), "{table}");
}

#[test]
fn a_finding_that_rows_of_a_study_share_is_given_once() {
    let world = world();
    world.write("recipe.toml", "model = 'model'\nsteps = 1\ndata = 'hi=rows.json'");
    let rows = "row = [{ name = 'a', recipe = 'recipe.toml' }, { name = 'b', recipe = 'recipe.toml' }]";
    world.write("study.toml", &format!("data = ['en.jsonl']\n{rows}"));
    let (_, stderr) = world.succeeds("experiment study.toml --device cpu --out study");
    let found = Vec::from_iter(stderr.lines().filter(|line| line.contains("repeat")));
    assert_eq!(found, ["warning: rows a, b: hi: 1 of the 5 rows repeat an earlier one"]);
}

#[test]
fn a_few_rows_with_answers_do_not_speak_for_the_rest() {
    let world = world();
    let row = |answer| json!({"question": answer, "context": "a b c d e f", "answers": [answer]});
    for (first, expected) in [("a", "cuts the passage in 100%"), ("f", "answer in 100% of the rows that hold one")] {
        world.write("rows.json", &json!([first, "x", "y"].map(row)).to_string());
        let (_, stderr) = world.succeeds("data rows.json --model model --max-tokens 4");
        assert!(stderr.contains(expected), "{stderr}");
    }
}
