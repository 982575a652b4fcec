//! `eval`, `score` and `search`, run as a user runs them.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use kern_train::data::npy;
use kern_train::hub::Kind;
use parquet::data_type::{ByteArray, ByteArrayType};
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::parser::parse_message_type;
use safetensors::SafeTensors;
use serde_json::{Value, json};

use crate::mock_hub::Fault;
use crate::world::World;

const METRICS: [&str; 6] = ["queries", "ndcg@10", "p@1", "hit@5", "mrr@10", "recall@100"];

impl World {
    /// The corpus holds both queries under their own ids. Apart from itself, each finds its answer first.
    fn write_beir(&self, name: &str) {
        let line = |(id, text): (&str, &str)| format!("{}\n", json!({"_id": id, "text": text}));
        let queries = [("q 1", "red fox"), ("#2", "गंगा नदी")].map(line).concat();
        let documents = [("d 1", "a fox in a den"), ("d2", "गंगा एक लंबी धारा है"), ("d3", "nothing")].map(line).concat();
        self.write(&format!("{name}/corpus.jsonl"), &(documents + &queries));
        self.write(&format!("{name}/queries.jsonl"), &queries);
        self.write(&format!("{name}/qrels/test.tsv"), "query-id\tcorpus-id\tscore\r\nq 1\td 1\t1\r\n#2\td2\t2\r\n");
    }

    /// A set in NanoBEIR's layout, with one query, which finds document `a`.
    fn publish_nano(&self, name: &str, answer: &str) {
        let table = |part: &str, columns: [(&str, &[&str]); 2]| {
            let fields = columns.map(|(name, _)| format!("required binary {name} (STRING);")).concat();
            let schema = Arc::new(parse_message_type(&format!("message schema {{ {fields} }}")).unwrap());
            let file = File::create(self.path(&format!("hub/{name}/{part}/train-00000-of-00001.parquet"))).unwrap();
            let mut writer = SerializedFileWriter::new(file, schema, Default::default()).unwrap();
            let mut group = writer.next_row_group().unwrap();
            for (_, values) in columns {
                let values: Vec<ByteArray> = values.iter().map(|&value| value.into()).collect();
                let mut column = group.next_column().unwrap().unwrap();
                column.typed::<ByteArrayType>().write_batch(&values, None, None).unwrap();
                column.close().unwrap();
            }
            group.close().unwrap();
            writer.close().unwrap();
        };
        table("corpus", [("_id", &["a", "b", "empty"]), ("text", &["गंगा नदी", "हिमालय", ""])]);
        table("queries", [("_id", &["q"]), ("text", &["गंगा"])]);
        table("qrels", [("query-id", &["q"]), ("corpus-id", &[answer])]);
        self.hub.publish(Kind::Dataset, name, &self.path(&format!("hub/{name}")));
    }

    /// Publishes a tiny model as `tiny/FAMILY`, and returns its fixture's folder.
    fn publish_model(&self, family: &str) -> PathBuf {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(family);
        self.hub.publish(Kind::Model, &format!("tiny/{family}"), &folder.join("model"));
        folder
    }
}

fn metrics(line: &Value) -> [f64; 6] {
    METRICS.map(|key| line[key].as_f64().unwrap())
}

#[test]
fn p27_self_exclusion_is_set_per_set_and_recorded() {
    let world = World::new();
    world.write_beir("one");
    world.write_beir("two");
    let line = "eval bm25 --data one --data two --exclude-self two";
    let sets = world.json(line);
    assert_eq!(metrics(&sets[0]), [2.0, 1.0 / 3f64.log2(), 0.0, 1.0, 0.5, 1.0]);
    assert_eq!(metrics(&sets[1]), [2.0, 1.0, 1.0, 1.0, 1.0, 1.0]);
    assert_eq!([&sets[0]["exclude_self"], &sets[1]["exclude_self"]], [false, true]);
    let (table, warnings) = world.succeeds(line);
    assert!(table.contains("two (self excluded)") && !table.contains("one (self"), "{table}");
    assert!(warnings.contains("2 queries of one retrieve themselves") && !warnings.contains("two"), "{warnings}");
    world.fails("eval bm25 --data one --exclude-self three", "no set is called \"three\"");
}

#[test]
fn a_written_run_scores_as_eval_did() {
    let world = World::new();
    world.write_beir("a/set");
    let evaluated = world.json("eval bm25 --data a/set --trec-run run --trec-qrels qrels");
    for qrels in ["qrels", "a/set/qrels/test.tsv"] {
        assert_eq!(metrics(&world.json(&format!("score {qrels} run"))[0]), metrics(&evaluated[0]));
        assert_eq!(world.json(&format!("score {qrels} run --exclude-self"))[0]["p@1"], 1.0);
    }

    // Sets with the same name and the same query ids stay apart.
    world.write_beir("b/set");
    world.json("eval bm25 --data a/set --data b/set --trec-run run --trec-qrels qrels");
    assert_eq!(world.json("score qrels run")[0]["queries"], 4);
}

#[test]
fn a_question_answer_file_is_retrieval_over_its_own_passages() {
    let world = World::new();
    world.write("qa.csv", "Frage,Text\nred fox,the red fox\nwhose fox,the red fox\nzebra,a blue whale\n");
    let sets = world.json("eval bm25 --data de=qa.csv --columns query=Frage,positive=Text");
    assert_eq!([&sets[0]["set"], &sets[0]["language"]], ["qa", "de"]);
    assert_eq!(metrics(&sets[0])[..3], [3.0, 2.0 / 3.0, 2.0 / 3.0]);
}

#[test]
fn a_judged_query_that_the_run_lacks_counts_as_zero() {
    let world = World::new();
    world.write("qrels", "\u{feff}1 0 a 1\n\n# a comment\n2 0 a 1\n");
    world.write("run", "1 Q0 b 1 0.5 tag\r1 Q0 a 2 0.75 tag\r\n3 Q0 a 1 1 tag");
    assert_eq!(metrics(&world.json("score qrels run")[0]), [2.0, 0.5, 0.5, 0.5, 0.5, 0.5]);
    let (_, warnings) = world.succeeds("score qrels run");
    assert!(warnings.contains("counted as 0: 1") && warnings.contains("left out: 1"), "{warnings}");
}

#[test]
fn a_table_of_judgements_without_a_header_is_told_which_one_to_add() {
    let world = World::new();
    world.write("run", "1 Q0 a 1 0.5 tag");
    world.write("qrels.tsv", "1\ta\t1\n");
    assert!(!world.fails("score qrels.tsv run", "query-id, corpus-id and score").contains("--columns"));
    world.write("qrels.tsv", "query-id\tcorpus-id\tscore\n1\ta\t1\n");
    assert_eq!(world.json("score qrels.tsv run")[0]["p@1"], 1.0);
}

#[test]
fn bad_trec_files_are_refused_by_line() {
    let world = World::new();
    let (qrels, run) = ("1 0 a 1\n", "1 Q0 a 1 0.5 tag\n");
    for (qrels, run, cause) in [
        (qrels, "1 Q0 a 1 NaN tag", "run:1: the score \"NaN\""),
        (qrels, "1 Q0 a 1 0,5 tag", "run:1: the score \"0,5\""),
        (qrels, &run.repeat(2), "run:2: query \"1\" retrieves \"a\" twice"),
        (qrels, qrels, "run:1: a line of a run has 6 fields"),
        (qrels, "2 Q0 a 1 0.5 tag", "no query of run is judged"),
        (qrels, &"x".repeat(17 << 20), "run:1: a row or article is longer than 16 MiB"),
        (run, qrels, "qrels:1: a judgement has 4 fields"),
        ("1 0 a 1\n1 0 7", run, "qrels:2: a judgement has 4 fields"),
        ("1 0 a 1\n1 0 a 2", run, "qrels:2: query \"1\" has two grades"),
        ("1 0 a 0.5", run, "qrels:1: the grade \"0.5\""),
    ] {
        world.write("qrels", qrels);
        world.write("run", run);
        world.fails("score qrels run", cause);
    }
}

#[test]
fn a_set_that_the_hub_lacks_is_named_and_its_means_are_partial() {
    let world = World::new();
    world.publish_nano("carlfeynman/Bharat_NanoNQ_hi", "a");
    world.publish_nano("carlfeynman/Bharat_NanoSciFact_hi", "b");
    world.publish_nano("carlfeynman/Bharat_NanoNQ_ta", "a");
    world.publish_nano("zeta-alpha-ai/NanoTouche2020", "a");
    let (table, warnings) = world.succeeds("eval bm25 --suite bharat-nanobeir --suite nanobeir --languages hi");
    let lines: Vec<String> = table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    let starts = ["NQ hi 1 1.0000", "SciFact hi 1 0.0000", "mean (partial) 0.5000", "not on the hub: ArguAna (hi), "];
    assert!(lines[1..].iter().zip(starts).all(|(line, start)| line.starts_with(start)), "{table}");
    assert!(lines[7].starts_with("Touche2020 en 1 1.0000") && !table.contains("(ta)"), "{table}");
    assert_eq!(warnings.matches("the hub lacks").count(), 11 + 12);

    world.fails("eval bm25 --suite bharat-nanobeir --languages te", "the hub has none of these sets");
    world.fails("eval bm25 --suite bharat-nanobeir --languages hindi", "no language \"hindi\"");
    // A refusal is not an absence, and nothing is scored before every set is there.
    world.hub.fail("NanoNQ_ta", 100, Fault::Status(403));
    world.fails("eval bm25 --suite nanobeir --suite bharat-nanobeir --languages ta", "Bharat_NanoNQ_ta");
}

#[test]
fn indic_passages_scores_the_answerable_test_questions_of_each_language() {
    let world = World::new();
    let row = |id: &str, question: &str, context: &str, answers: &[&str]| {
        let answers = json!({"text": answers, "answer_start": vec![5; answers.len()]});
        json!({"id": id, "title": "t", "context": context, "question": question, "answers": answers})
    };
    for (folder, question) in [("Hindi", "गंगा"), ("Oriya", "ଗଙ୍ଗା")] {
        let rows = json!([row("1", question, "गंगा नदी", &["नदी"]), row("2", "क्यों", "हिमालय", &[])]);
        world.write(&format!("squad/{folder}/test.json"), &rows.to_string());
        world.write(&format!("squad/{folder}/train.json"), "not read");
    }
    world.hub.publish(Kind::Dataset, "l3cube-pune/indic-squad", &world.path("squad"));
    let sets = world.json("eval bm25 --suite indic-passages");
    let found: Vec<Value> = sets.iter().map(|set| json!([set["language"], set["queries"], set["p@1"]])).collect();
    assert_eq!(found, [json!(["hi", 1, 1.0]), json!(["or", 1, 0.0])]);
}

#[test]
fn search_prints_the_best_passages_with_their_line_numbers() {
    let world = World::new();
    world.write("passages.txt", "a fox in a den\n\nगंगा नदी\nfox \x1b[2J\nthe fox is in a long sentence\n");
    let hits = world.json("search bm25 passages.txt fox गंगा --top 2");
    let found: Vec<Value> = hits.iter().map(|hit| json!([hit["query"], hit["rank"], hit["id"]])).collect();
    assert_eq!(found, [json!(["fox", 1, "4"]), json!(["fox", 2, "1"]), json!(["गंगा", 1, "3"])]);
    let (text, _) = world.succeeds("search bm25 passages.txt fox zebra");
    assert!(text.contains("[1]  a fox in a den\n") && text.contains("zebra\nno passage") && !text.contains('\x1b'));
}

/// The expected values are from bm25s and trec_eval, on words cut by the Python `regex` package's Unicode rules.
#[test]
#[ignore = "needs KERN_TEST_DATA"]
fn bm25_on_scifact_equals_an_independent_library() {
    let world = World::new();
    let scifact = fs::canonicalize(std::env::var("KERN_TEST_DATA").unwrap()).unwrap().join("scifact");
    let [queries, ndcg, .., recall] = metrics(&world.json(&format!("eval bm25 --data {}", scifact.display()))[0]);
    assert!(queries == 300.0 && (ndcg - 0.66219).abs() < 1e-4 && (recall - 0.88256).abs() < 1e-4, "{ndcg} {recall}");
}

/// The reference holds sentence-transformers' vectors of the 24 queries, then of their positives, with prompts.
#[test]
fn p04_search_gives_the_reference_cosines_with_or_without_stored_vectors() {
    let world = World::new();
    let fixture = world.publish_model("xlm-roberta");
    fs::copy(fixture.join("../triplets.jsonl"), world.path("rows.jsonl")).unwrap();
    let bytes = fs::read(fixture.join("reference.safetensors")).unwrap();
    let vectors: Vec<f32> =
        bytemuck::pod_collect_to_vec(SafeTensors::deserialize(&bytes).unwrap().tensor("vectors").unwrap().data());
    let vectors: Vec<&[f32]> = vectors.chunks(64).collect();
    let (tea, positives) = (vectors[0], &vectors[24..48]);
    let reference: Value = serde_json::from_reader(File::open(fixture.join("reference.json")).unwrap()).unwrap();
    // Each of the two vectors may be off by 1.5 times PyTorch's bf16 error.
    let tolerance = 3.0 * reference["bf16_error"]["vectors"].as_f64().unwrap();

    let search = "search tiny/xlm-roberta rows.jsonl tea --columns text=positive --top 30";
    let assert_cosines = |line: &str, documents: &[&[f32]]| {
        let hits = world.json(line);
        assert!(hits.len() == 24 && hits.is_sorted_by_key(|hit| -hit["score"].as_f64().unwrap()));
        for hit in hits {
            let row = hit["id"].as_str().unwrap().parse::<usize>().unwrap() - 1;
            let cosine: f32 = tea.iter().zip(documents[row]).map(|(a, b)| a * b).sum();
            assert!((hit["score"].as_f64().unwrap() - f64::from(cosine)).abs() < tolerance, "{hit} {cosine}");
        }
    };
    assert_cosines(search, positives);

    let store = |rows, width, values| npy::write(&world.path("v.npy"), rows, width, [Ok(values)].into_iter()).unwrap();
    let search = format!("{search} --vectors v.npy");
    let mut shuffled: Vec<&[f32]> = positives.iter().rev().copied().collect();
    store(24, 64, shuffled.concat());
    world.fails(&search, "v.npy does not hold this model's vectors of these texts");
    // With only the middle reversed, to show that the file's vectors are the ones used.
    shuffled.swap(0, 23);
    store(24, 64, shuffled.concat());
    assert_cosines(&search, &shuffled);
    for (rows, width, value, cause) in [
        (23, 64, 0.0, "v.npy has 23 vectors, but the corpus has 24 texts"),
        (24, 32, 0.0, "v.npy has vectors of 32 numbers, but the model's have 64"),
        (24, 64, f32::NAN, "is NaN"),
    ] {
        store(rows, width, vec![value; rows * width]);
        world.fails(&search, cause);
    }
    world.fails("search bm25 rows.jsonl tea --columns text=positive --vectors v.npy", "bm25 uses no vectors");
}

#[test]
fn p25_dense_search_finds_each_querys_copy_across_blocks_of_queries_and_documents() {
    let world = World::new();
    world.publish_model("mistral");
    let line =
        |prefix: &str, n: usize| format!("{}\n", json!({"_id": format!("{prefix}{n}"), "text": format!("n{n}")}));
    let asked = || (0..4200).step_by(4);
    world.write("set/corpus.jsonl", &(0..4200).map(|n| line("d", n)).collect::<String>());
    world.write("set/queries.jsonl", &asked().map(|n| line("q", n)).collect::<String>());
    let qrels: String = asked().map(|n| format!("q{n}\td{n}\t1\n")).collect();
    world.write("set/qrels/test.tsv", &format!("query-id\tcorpus-id\tscore\n{qrels}"));
    let sets = world.json("eval tiny/mistral --data set --trec-run run");
    assert_eq!(metrics(&sets[0]), [1050.0, 1.0, 1.0, 1.0, 1.0, 1.0]);
    assert_eq!(fs::read_to_string(world.path("run")).unwrap().lines().count(), 1050 * 100);
}

#[test]
fn eval_says_when_a_run_trained_on_its_questions() {
    let world = World::new();
    world.publish_model("mistral");
    world.write("train.csv", "question,answer\nred,fox\nblue,whale\n");
    world.write("mixed.csv", "question,answer\nred,fox\ngreen,frog\ngrey,wolf\n");
    world.write("fresh.csv", "question,answer\ngreen,frog\ngrey,wolf\n");
    world.succeeds("--model tiny/mistral --data train.csv --out run");
    let (_, warnings) = world.succeeds("eval run --data mixed.csv --data fresh.csv");
    assert!(warnings.contains("1 of the 3 questions of mixed were") && !warnings.contains("fresh were"), "{warnings}");
}
