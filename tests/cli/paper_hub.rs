//! Tiny repositories under the names, and in the layouts, that `experiment paper` downloads. The texts are made up.

use std::fs;
use std::path::Path;

use kern_train::data::LANGUAGES;
use kern_train::hub::Kind;
use serde_json::{Value, json};

use crate::parquet;
use crate::world::{World, fixture};

pub const AYA: &str = "CohereLabs/tiny-aya-global";
pub const E5: &str = "intfloat/multilingual-e5-base";
const WORDS: [&str; 8] = ["tea", "river", "stone", "mango", "cloud", "tiger", "lamp", "wheat"];

/// RLHN has 40 rows, and each language of IndicSQuAD 6 answerable ones in a file.
/// NanoBEIR is whole; Bharat-NanoBEIR has only NQ, and SciFact in Marathi.
pub fn publish(world: &World) {
    let hub = &world.hub;
    hub.publish(Kind::Model, AYA, &fixture("cohere2/model"));
    hub.gate(AYA);
    // The real e5 declares no prompts.
    world.copy(fixture("xlm-roberta/model"), "served/e5");
    fs::remove_file(world.path("served/e5/config_sentence_transformers.json")).unwrap();
    hub.publish(Kind::Model, E5, &world.path("served/e5"));

    for shard in 0..2 {
        rlhn_shard(&world.path(&format!("served/rlhn/data/train-0000{shard}-of-00002.parquet")), shard * 20);
    }
    hub.publish(Kind::Dataset, "rlhn/rlhn-680K", &world.path("served/rlhn"));
    for language in LANGUAGES {
        for (split, first) in [("train", 0), ("val", 8), ("test", 16)] {
            let path = world.path(&format!("served/squad/{}/{split}.json", language.folder));
            fs::write(path, squad(language.native, first).to_string()).unwrap();
        }
        nano(world, &format!("carlfeynman/Bharat_NanoNQ_{}", language.code), language.native, 0);
    }
    hub.publish(Kind::Dataset, "l3cube-pune/indic-squad", &world.path("served/squad"));
    nano(world, "carlfeynman/Bharat_NanoSciFact_mr", "विज्ञान", 0);
    let tasks = "ArguAna ClimateFEVER DBPedia FEVER FiQA2018 HotpotQA MSMARCO NFCorpus NQ QuoraRetrieval SCIDOCS SciFact Touche2020";
    tasks.split(' ').for_each(|task| nano(world, &format!("zeta-alpha-ai/Nano{task}"), &task[..2], 0));
}

/// Eight questions in two articles, of which two have no answer. Ids are the same in every language.
pub fn squad(word: &str, first: usize) -> Value {
    let row = |n: usize| {
        let (thing, answers) = (WORDS[n % 8], if n % 4 == 3 { vec![] } else { vec![WORDS[n % 8]] });
        json!({
            "id": format!("56be85543aeaaa14008c9{n:03}"),
            "title": format!("{word} {}", n / 4),
            "context": format!("{n} {thing} {thing} {word} {}", WORDS[n * 3 % 8]),
            "question": format!("{n} {word} {thing}"),
            "answers": {"text": answers, "answer_start": vec![0; answers.len()]},
        })
    };
    (first..first + 8).map(row).collect()
}

/// Three queries and six documents. The query `n` is answered by document `n + shift`.
pub fn nano(world: &World, name: &str, word: &str, shift: usize) {
    let folder = format!("served/{name}-{shift}");
    let table = |part: &str, [left, right]: [&str; 2], rows: usize, row: &dyn Fn(usize) -> [String; 2]| {
        let schema = [left, right].map(parquet::text_field).concat();
        let path = world.path(&format!("{folder}/{part}/train-00000-of-00001.parquet"));
        parquet::write(&path, &schema, 0..rows, |path, n| vec![row(n)[usize::from(path[0] == right)].as_str().into()]);
    };
    table("corpus", ["_id", "text"], 6, &|n| [format!("d{n}"), format!("{word} a {}", WORDS[n])]);
    table("queries", ["_id", "text"], 3, &|n| [format!("q{n}"), format!("{} {word}", WORDS[n])]);
    table("qrels", ["query-id", "corpus-id"], 3, &|n| [format!("q{n}"), format!("d{}", n + shift)]);
    world.hub.publish(Kind::Dataset, name, &world.path(&folder));
}

fn rlhn_shard(path: &Path, first: usize) {
    parquet::write(path, &parquet::rlhn_fields(), first..first + 20, |path, n| {
        let (count, shift) = if path[0] == "negative_passages" { (3, 1) } else { (1, 0) };
        let value = |k: usize| match path[path.len() - 1].as_str() {
            "query" => format!("{n} which {}", WORDS[n % 8]),
            "text" => format!("{n} is the {}", WORDS[(n + shift + k) % 8]),
            "title" => String::new(),
            "subset" => "nq".into(),
            _ => format!("{n}-{shift}-{k}"),
        };
        (0..count).map(|k| value(k).as_str().into()).collect()
    });
}
