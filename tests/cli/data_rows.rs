//! Samples, negatives, translations, held-out rows and retrieval tasks.

use std::collections::{BTreeSet, HashSet};

use kern_train::data::{self, Loaded, Options, Source};
use serde_json::{Value, json};

use crate::data_support::{Folder, OPTIONS, corpus, drawing, lines, load, load_with, refused};
use crate::mock_hub::sha256;

fn pairs(rows: std::ops::Range<usize>) -> impl Iterator<Item = Value> {
    rows.map(|n| json!({"query": n.to_string(), "positive": format!("p{n}"), "negative": format!("p{}", n + 1)}))
}

/// Flat SQuAD: 10 articles of 4 paragraphs with 3 questions each. A text is `LANGUAGE ARTICLE.PARAGRAPH FILLER`.
fn squad(language: &str, id: impl Fn(usize) -> String) -> Vec<Value> {
    let row = |n: usize| {
        let name = format!("{language} {}.{}", n / 12, n / 3 % 4);
        let context = format!("{name} {}", sha256(name.as_bytes()));
        json!({"id": id(n), "title": format!("{language} {}", n / 12), "context": context, "question": format!("{name} {n}?")})
    };
    (0..120).map(row).collect()
}

fn squad_id(n: usize) -> String {
    sha256(&n.to_le_bytes())[..24].to_owned()
}

/// `ARTICLE.PARAGRAPH`, of a question or passage from `squad`.
fn paragraph(text: &str) -> &str {
    text.split(' ').nth(1).unwrap()
}

fn held_articles(loaded: &Loaded) -> BTreeSet<String> {
    loaded.held_out.as_ref().unwrap().queries.iter().map(|query| paragraph(&query.text)[..1].to_owned()).collect()
}

#[test]
fn a_sample_depends_on_the_seed_and_the_rows_but_not_on_their_files() {
    let (folder, shards) = (Folder::new(), Folder::new());
    let whole = folder.rows("other.jsonl", pairs(0..100));
    for (shard, rows) in [0..7, 7..60, 60..100].into_iter().enumerate() {
        shards.rows(&format!("train-{shard}-of-3.jsonl"), pairs(rows));
    }
    let sample = load(&drawing(20, &whole));
    assert_eq!((sample.rows.len(), sample.usable), (20, 100));
    assert_eq!(sample.rows, load(&drawing(20, &shards.source())).rows);
    assert_eq!(sample.fingerprint, load(&drawing(20, &shards.source())).fingerprint);
    assert_ne!(
        sample.fingerprint,
        load_with(&drawing(20, &whole), Options { seed: 2, ..OPTIONS }).unwrap().fingerprint
    );
    assert_ne!(
        sample.fingerprint,
        load_with(&drawing(20, &whole), Options { negatives: 0, ..OPTIONS }).unwrap().fingerprint
    );
    assert!(load(&drawing(5, &whole)).rows.iter().all(|row| sample.rows.contains(row)));
    assert_eq!(load(&drawing(500, &whole)).rows.len(), 100);
}

#[test]
fn every_usable_row_is_equally_likely_to_be_drawn() {
    let folder = Folder::new();
    folder.rows("train-0.jsonl", pairs(0..4).chain(vec![json!({"query": "unusable"}); 10]));
    folder.rows("train-1.jsonl", pairs(4..20));
    let mut counts = [0; 20];
    for seed in 0..400 {
        let loaded = load_with(&drawing(5, &folder.source()), Options { seed, ..OPTIONS }).unwrap();
        loaded.rows.iter().for_each(|row| counts[row.query.parse::<usize>().unwrap()] += 1);
    }
    // Each count is binomial, with mean 100 and deviation 8.7.
    assert_eq!(counts.iter().sum::<i32>(), 2000);
    assert!(counts.iter().all(|count| (65..=135).contains(count)), "{counts:?}");
}

#[test]
fn p10_no_known_positive_is_a_negative_even_if_its_row_is_not_drawn() {
    let folder = Folder::new();
    let row = |positives: &[&str]| json!({"query": "q", "pos": positives, "neg": ["a", "b", "c", "n", "n", "m", "l"]});
    let file = folder.rows("a.jsonl", [row(&["a", "b"]), row(&["c"])]);
    let loaded = load_with(&drawing(1, &file), Options { negatives: 2, ..OPTIONS }).unwrap();
    assert!(lines(&loaded)[0].ends_with("|n|m"));
    assert_eq!(loaded.rows[0].answers.len(), 3);
    assert!(loaded.rows[0].answers.contains(&loaded.rows[0].positive.meaning));
}

#[test]
fn p09_a_row_short_of_negatives_is_not_filled_up() {
    let folder = Folder::new();
    let file = folder.write("a.csv", "anchor,positive,negative_1,negative_2\nq,p,,\nr,p,,n\ns,p,p,\n");
    assert_eq!(lines(&load(&file)), ["q|p", "r|p|n", "s|p"]);
}

#[test]
fn the_hard_negative_is_another_paragraph_of_the_article_and_no_near_copy() {
    let ganga = "गंगा नदी हिमालय के गंगोत्री हिमनद से निकलती है और उत्तर भारत के मैदानों से होकर बंगाल की खाड़ी में गिरती है।";
    let kaveri = "कावेरी दक्षिण भारत की नदी है, जो कर्नाटक और तमिलनाडु के खेतों को पानी देती है।";
    let question = |text: &str, answers: Value| json!([{"question": text, "answers": answers}]);
    let articles = json!({"data": [
        {"paragraphs": [
            {"context": ganga, "qas": question("q", json!([{"text": "गंगा"}]))},
            {"context": ganga.replace("गिरती", "मिलती"), "qas": question("unanswerable", json!([]))},
            {"context": kaveri, "qas": [{"question": "impossible", "is_impossible": true, "answers": [{"text": "x"}]}]},
        ], "title": "नदियाँ"},
        {"title": "पक्षी", "paragraphs": [{"context": "मोर", "qas": question("r", json!([{"text": "मोर"}]))}]},
    ]});
    let folder = Folder::new();
    let loaded = load(&folder.write("a.json", articles.to_string()));
    assert_eq!(lines(&loaded), [format!("q|{ganga}|{kaveri}"), "r|मोर".to_owned()]);
    assert_eq!((loaded.dropped.0[0].reason.as_str(), loaded.dropped.total()), ("the question has no answer", 2));
}

#[test]
fn translations_share_a_meaning_but_files_that_number_their_rows_do_not() {
    let folder = Folder::new();
    let ids: [fn(usize) -> String; 3] = [squad_id, |n| n.to_string(), |n| format!("question-{n:020}")];
    for (id, are_translations) in ids.into_iter().zip([true, false, false]) {
        let sources = ["en", "hi"].map(|name| drawing(30, &folder.rows(&format!("{name}.jsonl"), squad(name, id))));
        let loaded = data::load(&sources, &OPTIONS).unwrap();
        let passages = |at: usize| loaded[at].rows.iter().flat_map(|row| row.negatives.iter().chain([&row.positive]));
        for (en, hi) in passages(0).flat_map(|en| passages(1).map(move |hi| (en, hi))) {
            assert_eq!(en.meaning == hi.meaning, are_translations && paragraph(&en.text) == paragraph(&hi.text));
        }
        let drawn = |at: usize| loaded[at].rows.iter().map(|row| &row.query[3..]).collect::<Vec<_>>();
        assert_ne!(drawn(0), drawn(1));
    }
}

#[test]
fn the_same_articles_are_held_out_in_every_language_and_stage() {
    let folder = Folder::new();
    let en = folder.rows("en.jsonl", squad("en", squad_id));
    let hi = folder.rows("hi.jsonl", squad("hi", squad_id).into_iter().rev());
    let mut choices = HashSet::new();
    for seed in 0..5 {
        let options = Options { seed, holdout: 0.3, ..OPTIONS };
        let held = held_articles(&load_with(&drawing(3, &en), options).unwrap());
        for loaded in data::load(&[hi.clone(), en.clone()], &options).unwrap() {
            assert_eq!((held_articles(&loaded), loaded.held, loaded.rows.len()), (held.clone(), 36, 84));
            assert!(loaded.rows.iter().all(|row| !held.contains(&paragraph(&row.query)[..1])));
        }
        choices.insert(held);
    }
    assert!(choices.len() > 1);
}

#[test]
fn p11_a_held_out_passage_is_not_trained_on_in_another_source_and_every_row_is_counted() {
    let folder = Folder::new();
    let mut untitled = squad("hi", squad_id);
    untitled.iter_mut().for_each(|row| row["title"] = Value::Null);
    let sources = [folder.rows("en.jsonl", squad("en", squad_id)), folder.rows("hi.jsonl", untitled)];
    let loaded = data::load(&sources, &Options { holdout: 0.2, ..OPTIONS }).unwrap();
    let held: Vec<_> = loaded.iter().flat_map(|loaded| corpus(loaded.held_out.as_ref().unwrap())).collect();
    for loaded in &loaded {
        assert_eq!((loaded.held, loaded.rows.len() + loaded.dropped.total()), (24, 96));
        for passage in loaded.rows.iter().flat_map(|row| row.negatives.iter().chain([&row.positive])) {
            assert!(held.iter().all(|item| paragraph(&item.text) != paragraph(&passage.text)));
        }
    }
}

#[test]
fn a_held_out_passage_is_no_listed_negative_and_some_rows_must_remain() {
    let folder = Folder::new();
    let options = Options { holdout: 0.5, ..OPTIONS };
    let loaded = load_with(&folder.rows("a.jsonl", pairs(0..40)), options).unwrap();
    let held: HashSet<_> = corpus(loaded.held_out.as_ref().unwrap()).into_iter().map(|item| item.text).collect();
    assert_eq!(held.len(), 20);
    for row in &loaded.rows {
        let listed = format!("p{}", row.query.parse::<usize>().unwrap() + 1);
        assert_eq!(row.negatives.is_empty(), held.contains(&*listed));
    }
    refused(load_with(&folder.rows("a.jsonl", pairs(0..1)), options), &["a.jsonl", "leaves no rows"]);
}

#[test]
fn a_question_file_is_a_task_over_its_own_passages_whatever_its_order() {
    let folder = Folder::new();
    let rows = squad("en", |n| if n < 60 { format!("id {n}") } else { (n / 2).to_string() });
    let file = folder.rows("a.jsonl", rows.clone());
    let [task, reversed] =
        [&file, &folder.rows("b.jsonl", rows.into_iter().rev())].map(|file| data::task(file).unwrap());
    let passages = corpus(&task);
    assert_eq!((task.queries.len(), passages.len()), (120, 40));
    assert_eq!(
        (&task.queries, &task.judgements, &passages),
        (&reversed.queries, &reversed.judgements, &corpus(&reversed))
    );
    for query in &task.queries {
        let judged = passages.iter().filter(|item| task.judgements[&query.id].contains_key(&item.id));
        assert_eq!(judged.map(|item| paragraph(&item.text)).collect::<Vec<_>>(), [paragraph(&query.text)]);
        assert!(!query.id.contains(' '));
    }
    let drawn = data::task(&drawing(7, &file)).unwrap();
    assert_eq!((drawn.queries.len(), drawn.judgements.len(), drawn.corpus.len()), (7, 7, 40));
}

fn beir(corpus: &str, queries: &str, judgements: &str) -> Folder {
    let folder = Folder::new();
    let documents = [(1, "T", "a"), (2, "", "b"), (3, "", ""), (2, "", "b"), (4, "", "d")];
    folder.rows(corpus, documents.map(|(id, title, text)| json!({"_id": id, "title": title, "text": text})));
    folder.rows(queries, ["x", "y", "z"].map(|id| json!({"_id": id, "text": id.to_uppercase()})));
    folder.write(judgements, "query-id\tcorpus-id\tscore\r\nx\t1\t1\r\nx\t2\t2.0\r\nx\t4\t0\r\nz\t9\t1\r\nw\t1\t1\r\n");
    folder
}

#[test]
fn a_beir_set_gives_its_judged_queries_and_streams_its_corpus() {
    for folder in [
        beir("corpus.jsonl", "queries.jsonl", "qrels/test.tsv"),
        beir("corpus/train/0000.jsonl", "queries/train/0000.jsonl", "qrels/train/0000.tsv"),
        beir("corpus-0-of-1.jsonl", "queries-0-of-1.jsonl", "test-0-of-1.tsv"),
    ] {
        let task = data::task(&folder.source()).unwrap();
        assert_eq!(task.queries.iter().map(|query| &*query.text).collect::<Vec<_>>(), ["X", "Z"]);
        assert_eq!(json!(task.judgements), json!({"x": {"1": 1, "2": 2, "4": 0}, "z": {"9": 1}}));
        let mut blocks: Vec<Vec<String>> = Vec::new();
        let read = task.corpus.blocks(3, |block| {
            blocks.push(block.iter().map(|item| format!("{}:{}", item.id, item.text)).collect());
            Ok(())
        });
        read.unwrap();
        assert_eq!((json!(blocks), task.corpus.len()), (json!([["1:T a", "2:b", "3:"], ["4:d"]]), 4));
    }
}

#[test]
fn a_beir_set_trains_on_its_train_split_and_any_split_can_be_named() {
    let folder = beir("corpus.jsonl", "queries.jsonl", "qrels/train.tsv");
    folder.write("qrels/test.tsv", "query-id\tcorpus-id\ny\t4\n");
    let dev = folder.write("qrels/dev.tsv", "query-id\tcorpus-id\nz\t4\n");
    assert_eq!(lines(&load(&folder.source())), ["X|b|d"]);
    let judgements = |source: &Source| data::task(source).map(|task| json!(task.judgements));
    assert_eq!(judgements(&folder.source()).unwrap(), json!({"y": {"4": 1}}));
    assert_eq!(judgements(&dev).unwrap(), json!({"z": {"4": 1}}));

    folder.write("qrels/dev.tsv", "query-id\tcorpus-id\tscore\nz\t4\t0.5\n");
    refused(judgements(&dev), &["dev.tsv:2", "\"0.5\""]);
    folder.rows("corpus.jsonl", ["a", "b"].map(|text| json!({"_id": 4, "text": text})));
    refused(judgements(&folder.source()), &["corpus.jsonl:2", "another text"]);
}

fn real(path: &str) -> Source {
    crate::data_support::source(format!("{}/{path}", std::env::var("KERN_TEST_DATA").unwrap()))
}

#[test]
#[ignore = "needs KERN_TEST_DATA"]
fn published_files_give_their_published_counts() {
    // The path, its usable and dropped rows, and its distinct passages.
    for (path, usable, dropped, passages) in [
        ("xquad/xquad.en.json.gz", 1190, 0, 240),
        ("xquad/xquad.hi.json.gz", 1190, 0, 240),
        ("squad/train-part.json.gz", 11_877, 0, 2429),
        ("mahasquad/test_gold.json.gz", 250, 250, 461),
        ("tydiqa/bengali_tydiqa_dev.json", 113, 0, 105),
        ("indicquest/Hindi.csv", 200, 0, 200),
        ("indicquest/Malayalam.csv", 200, 0, 200),
        ("indicquest/Odia.csv", 200, 0, 200),
        ("indicquest/Tamil.csv", 200, 0, 200),
        ("scifact", 300, 0, 5183),
        ("parquet/cosqa", 500, 0, 20_604),
    ] {
        let (loaded, task) =
            (load_with(&real(path), Options { negatives: 1, ..OPTIONS }).unwrap(), data::task(&real(path)).unwrap());
        let counts = (loaded.rows.len(), loaded.dropped.total(), task.queries.len(), corpus(&task).len());
        assert_eq!(counts, (usable, dropped, usable, passages), "{path}");
    }
    assert_eq!(data::task(&real("scifact")).unwrap().judgements.values().flatten().count(), 339);
    // Of the 979 negatives in `nq`, 2 repeat another passage of their row.
    for (path, counts) in [("parquet/rlhn", (25, 74, 375)), ("flagembedding/nq.jsonl.gz", (10, 10, 977))] {
        let rows = load_with(&real(path), Options { negatives: 1000, ..OPTIONS }).unwrap().rows;
        let sum = |count: fn(&data::Triplet) -> usize| rows.iter().map(count).sum();
        assert_eq!((rows.len(), sum(|row| row.answers.len()), sum(|row| row.negatives.len())), counts, "{path}");
    }
}

#[test]
#[ignore = "needs KERN_TEST_DATA"]
fn xquad_in_hindi_is_found_to_translate_xquad_in_english() {
    let loaded = data::load(&["en", "hi"].map(|name| real(&format!("xquad/xquad.{name}.json.gz"))), &OPTIONS).unwrap();
    let meanings = |at: usize| loaded[at].rows.iter().map(|row| row.positive.meaning).collect::<Vec<_>>();
    assert_eq!(meanings(0), meanings(1));
    assert_eq!(meanings(0).into_iter().collect::<HashSet<_>>().len(), 240);
}
