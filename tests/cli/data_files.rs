//! Containers, layouts, files as people save them, limits, folders and hub data sets.

use std::fs;
use std::io::{Cursor, Write};
use std::path::Path;
use std::process::Command;

use flate2::write::GzEncoder;
use kern_train::data::{self, Columns, Options, Purpose, Source};
use kern_train::hub::Kind;
use parquet::basic::Encoding;
use parquet::file::properties::{WriterProperties, WriterVersion};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

use crate::data_support::{Folder, OPTIONS, drawing, fixture, lines, load, load_with, refused};
use crate::mock_hub::MockHub;

const PAIR: &str = "query,positive\nq,p\n";

fn read(name: &str, bytes: impl AsRef<[u8]>) -> anyhow::Result<Vec<String>> {
    load_with(&Folder::new().write(name, bytes), OPTIONS).map(|loaded| lines(&loaded))
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut packed = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    packed.write_all(bytes).unwrap();
    packed.finish().unwrap()
}

fn zip(members: &[(&str, &[u8])]) -> Vec<u8> {
    let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for (name, bytes) in members {
        archive.start_file(*name, zip::write::SimpleFileOptions::default()).unwrap();
        archive.write_all(bytes).unwrap();
    }
    archive.finish().unwrap().into_inner()
}

#[test]
fn every_layout_gives_the_same_triplet() {
    for row in [
        json!({"query": "q", "positive": "p", "negatives": ["a", "b"]}),
        json!({"query": "q", "pos": ["p", "p2"], "neg": ["a", "b"], "pos_scores": [1], "neg_scores": [0, 0]}),
        json!({"negative_10": "b", "negative_2": "a", "positive": "p", "anchor": "q"}),
        json!({"query": "q", "positive_passages": [{"text": "p", "title": ""}], "negative_passage_ids": ["x"],
               "negative_passages": [{"docid": 1, "text": "a"}, {"text": "b"}], "answers": []}),
        json!({"Question": " q\n", "Answer": "short", "Context": "p", "Hard Negatives": ["a", "b"]}),
    ] {
        assert_eq!(read("a.jsonl", row.to_string()).unwrap(), ["q|p|a|b"], "{row}");
        assert_eq!(read("a.json", format!("{row}\n{row}")).unwrap(), ["q|p|a|b"; 2]);
        assert_eq!(read("a.json", format!("{:#}", json!({"data": [row], "version": 1}))).unwrap(), ["q|p|a|b"]);
    }
}

#[test]
fn tables_read_the_same_however_they_were_saved() {
    let utf16 = "\u{feff}query\tpositive\r\nq\ta, b\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    let files: [(&str, Vec<u8>); 8] = [
        ("a.csv", "\u{feff} Query ,POSITIVE\r\n\r\nq,\"a, b\"\r\n,\r\n".into()),
        ("a.CSV", "sep=;\nMy questions, 2024\n\nid;positive;notes;query\n1;a, b;;q;\n".into()),
        ("a.csv", "query|positive\rq|a, b".into()),
        ("a.tsv", "query,positive,negatives\nq,\"[\"\"a, b\"\"]\",[]\n".into()),
        ("a.txt", utf16),
        ("a.tsv.gz", gzip(b"query\tpositive\nq\ta, b\n")),
        ("a.zip", zip(&[("README", b""), ("__MACOSX/._a.csv", b""), ("in/a.csv", b"query;positive\nq;a, b")])),
        ("train.json.zip", zip(&[("train.json", br#"[{"query": "q", "positive": "a, b"}]"#)])),
    ];
    for (name, bytes) in files {
        assert_eq!(read(name, bytes).unwrap(), ["q|a, b"], "{name}");
    }
}

#[test]
fn p03_any_text_survives_every_text_format_unchanged() {
    let pieces =
        ["क्\u{200d}ष", "\u{200c}", "क\u{93c}", "\u{958}", "ൻ", "e\u{301}", "\"", ",", ";", "\t", "\n", " ", "\\"];
    let mut random = ChaCha8Rng::seed_from_u64(3);
    let mut text = || (0..6).map(|_| pieces[random.random_range(0..pieces.len())]).collect::<String>() + "\u{200d}";
    let rows: Vec<[String; 2]> = (0..300).map(|_| [text(), text()]).collect();
    let expected: Vec<String> = rows.iter().map(|[query, text]| format!("{}|{}", query.trim(), text.trim())).collect();
    for separator in *b",;\t" {
        let mut table = csv::WriterBuilder::new().delimiter(separator).from_writer(Vec::new());
        table.write_record(["query", "positive"]).unwrap();
        rows.iter().for_each(|row| table.write_record(row).unwrap());
        assert_eq!(read("a.csv", table.into_inner().unwrap()).unwrap(), expected);
    }
    let objects: Value = rows.iter().map(|[query, text]| json!({"query": query, "positive": text})).collect();
    assert_eq!(read("a.json", objects.to_string()).unwrap(), expected);
}

#[test]
fn stray_quotes_lose_no_text_and_no_row() {
    let tsv = "query\tpositive\n\"Jaws\" cast\ta\nq\t\"open\nr\tb\ns\tclose\" here\n";
    assert_eq!(read("a.tsv", tsv).unwrap(), ["\"Jaws\" cast|a", "q|\"open", "r|b", "s|close\" here"]);
    refused(read("a.csv", "query,positive\r\n\r\nq,\"two\r\nlines\"\r\nr,\"open\r\ns,b\r\n"), &["a.csv:5", "quote"]);
    refused(read("a.csv", "query,positive\rq,a\rr,a, b\r"), &["a.csv:3", "more cells"]);
    refused(read("a.csv", "query,pos\nq,\"['a', 'b']\"\n"), &["a.csv:2", "Python"]);
}

#[test]
fn excels_plain_csv_is_refused() {
    refused(read("a.csv", "query,positive\nq,p\n???? ?? ????,??? ?????\n"), &["a.csv:3", "CSV UTF-8"]);
    refused(read("a.csv", b"query,positive\nq,caf\xe9\n"), &["a.csv:2", "CSV UTF-8"]);
    assert_eq!(read("a.csv", "query,positive\n???? ??,p\nWhat?????? Really,गंगा\n").unwrap(), ["What?????? Really|गंगा"]);
}

#[test]
fn p07_columns_go_by_name_and_a_missing_name_is_an_error() {
    let folder = Folder::new();
    let file = folder.write("a.csv", "hard,उत्तर,easy,title,query\nh,p,e,q,other\n");
    let with = |columns: &str| load_with(&Source { columns: columns.parse()?, ..file.clone() }, OPTIONS);
    assert_eq!(lines(&with("query=Title,positive=उत्तर,negative=hard+easy").unwrap()), ["q|p|h|e"]);
    refused(with("positive=उत्तर,negative=hard+absent"), &["a.csv", "no column \"hard+absent\"", "\"easy\""]);
    refused(with("query=title"), &["a.csv", "no positive column", "--columns positive="]);
    refused(read("a.csv", "a;b\nq;p\n"), &["no query column", "[\"a\", \"b\"]"]);
    refused(read("a.jsonl", r#"{"q": "q", "positive": "p"}"#), &["a.jsonl", "no query column"]);
    refused(read("a.csv", "query,Query,positive\nq,r,p\n"), &["several columns could be the query"]);
    let late = "{\"question\": \"q\", \"answer\": \"a\"}\n{\"question\": \"r\", \"answer\": \"a\", \"context\": \"c\"}";
    refused(read("a.jsonl", late), &["a.jsonl:2", "has a context"]);
    assert!("quary=q".parse::<Columns>().unwrap_err().to_string().contains("`query`"));
}

#[test]
fn p08_a_string_is_one_passage_and_bad_fields_are_reported_by_row() {
    let folder = Folder::new();
    let loaded = load(&folder.rows(
        "a.jsonl",
        [
            json!({"query": "q", "pos": "whole", "neg": "string"}),
            json!({"query": " ", "pos": "p"}),
            json!({"query": null, "pos": "p"}),
            json!({"query": ["a", "b"], "pos": "p"}),
            json!({"query": "q4", "pos": []}),
            json!({"query": "q5", "pos": 42}),
            json!({"query": "q6", "pos": "p", "label": 0}),
            json!({"query": "r", "pos": "p", "neg": [null, {"a": 1}, "n"]}),
        ],
    ));
    assert_eq!(lines(&loaded), ["q|whole|string", "r|p|n"]);
    let cases = loaded.dropped.0.iter().chain(&loaded.skipped.0);
    let report: Vec<String> = cases
        .map(|case| format!("{} {} {}", case.first.rsplit('/').next().unwrap(), case.count, case.reason))
        .collect();
    let expected = [
        "a.jsonl:2 2 the query is empty or missing",
        "a.jsonl:4 1 the query is a list, not text",
        "a.jsonl:5 1 the positive is empty or missing",
        "a.jsonl:6 1 the positive is a number or a boolean, not text",
        "a.jsonl:7 1 the label says that the passage is not relevant",
        "a.jsonl:8 1 the negative is empty or missing",
        "a.jsonl:8 1 the negative is an object without \"text\", not text",
    ];
    assert_eq!(report, expected);
    refused(read("a.csv", "query,positive\nq,\n"), &["no row can be used", "a.csv:2: the positive is empty"]);
}

#[test]
fn parquet_reads_like_the_same_rows_in_json_lines() {
    let all = load(&fixture("tevatron.parquet"));
    assert_eq!(lines(&all)[2..5], ["q2|p2|n2.0|T n2.1", "q3|p3|n3.0|T n3.1|n3.2", "q5|p5|n5.0"]);
    assert_eq!((all.usable, all.dropped.total(), all.skipped.total()), (18, 2, 2));
    assert!(all.dropped.0[1].first.ends_with("tevatron.parquet: row 9"));
    for samples in [1, 2, 5, 11, 18] {
        let [parquet, json] =
            ["tevatron.parquet", "tevatron.jsonl"].map(|name| load(&drawing(samples, &fixture(name))));
        assert_eq!(parquet.rows, json.rows);
    }
    let packed = gzip(&fs::read(fixture("squad.parquet").path).unwrap());
    let rows = read("a.parquet.gz", packed).unwrap();
    assert_eq!(rows, lines(&load(&fixture("squad.jsonl"))));
    assert_eq!(rows.iter().map(|row| &row[..2]).collect::<Vec<_>>(), ["q0", "q2"]);
}

#[test]
fn a_workbook_is_read_from_the_sheet_with_the_header() {
    let loaded = load(&fixture("book.xlsx"));
    assert_eq!(lines(&loaded), ["भारत कब आज़ाद हुआ?|1947", "Where?|In Delhi"]);
    assert!(loaded.dropped.to_string().ends_with("book.xlsx:6: the answer is a date, not text (rows: 1)"));
}

#[test]
fn a_cut_off_file_is_named() {
    let files = ["tevatron.parquet", "book.xlsx"].map(|name| (name, fs::read(fixture(name).path).unwrap()));
    let packed = [("a.csv.gz", gzip(PAIR.as_bytes())), ("a.zip", zip(&[("a.csv", PAIR.as_bytes())]))];
    let text = ["a.json", "a.jsonl"].map(|name| (name, br#"{"query": "q", "positive": "passage"}"#.to_vec()));
    for (name, bytes) in files.into_iter().chain(packed).chain(text) {
        refused(read(name, &bytes[..bytes.len() - 9]), &[name]);
    }
}

#[test]
fn damaged_bytes_give_rows_or_an_error_that_names_the_file() {
    let mut random = ChaCha8Rng::seed_from_u64(5);
    let table = b"query,positive,neg\n\"q \"\"r\"\"\",\"a\nb\",\"[\"\"n\"\"]\"\r\nq,p,n\n".to_vec();
    let files =
        ["tevatron.parquet", "squad.parquet", "squad.jsonl"].map(|name| (name, fs::read(fixture(name).path).unwrap()));
    for (name, whole) in files.into_iter().chain([("a.csv", table.clone()), ("a.tsv", table)]) {
        for _ in 0..200 {
            let mut bytes = whole.clone();
            bytes[random.random_range(0..whole.len())] = random.random();
            if let Err(error) = read(name, bytes) {
                assert!(format!("{error:#}").contains(name), "{error:#}");
            }
        }
    }
}

#[test]
fn input_past_a_limit_is_refused() {
    let endless = "x".repeat(17 << 20);
    for (name, start) in
        [("a.jsonl", "{\"query\": \""), ("a.json", "[{\"query\": \""), ("a.csv", "query,positive\nq,\"")]
    {
        refused(read(name, format!("{start}{endless}")), &[name, "longer than 16 MiB"]);
    }
    refused(read("a.csv", format!("query,positive\nq,{}", &endless[..5 << 20])), &["a.csv:2", "longer than 4 MiB"]);
    refused(read("a.json", "[".repeat(100_000)), &["a.json:1", "recursion limit"]);
}

/// The file's first page is a dictionary. Its header is rewritten as `parquet.thrift` lays it out.
#[test]
fn a_parquet_page_that_asks_for_gigabytes_is_refused() {
    let whole = fs::read(fixture("squad.parquet").path).unwrap();
    let (small, huge) = (&[0x10][..], &[0xfe, 0xff, 0xff, 0xff, 0x0f][..]);
    for (size, values, cause) in
        [(huge, small, "a page unpacks to over 512 MiB"), (small, huge, "more values than bytes")]
    {
        let header = [&[0x15, 4, 0x15], size, &[0x15, 0x10, 0x4c, 0x15], values, &[0x15, 0, 0, 0]].concat();
        let bytes = [&whole[..4], &header, &whole[4 + header.len()..]].concat();
        refused(read("a.parquet", bytes), &["a.parquet", cause]);
    }
}

#[test]
fn delta_encoded_parquet_text_is_read_and_a_count_of_trillions_in_it_is_refused() {
    let (folder, fields) = (tempfile::tempdir().unwrap(), crate::parquet::rlhn_fields());
    let (path, rows) = (folder.path().join("a.parquet"), 0..200);
    let text = |leaf: &[String], row: usize| vec![format!("{} {}", leaf.concat(), row.pow(3)).as_str().into()];
    crate::parquet::write(&path, &fields, rows.clone(), text);
    let plain = read("a.parquet", fs::read(&path).unwrap()).unwrap();
    for (encoding, lists) in [(Encoding::DELTA_LENGTH_BYTE_ARRAY, 1), (Encoding::DELTA_BYTE_ARRAY, 2)] {
        for version in [WriterVersion::PARQUET_1_0, WriterVersion::PARQUET_2_0] {
            let how = WriterProperties::builder().set_writer_version(version).set_dictionary_enabled(false);
            crate::parquet::write_with(how.set_encoding(encoding), &path, &fields, rows.clone(), text);
            let whole = fs::read(&path).unwrap();
            assert_eq!(read("a.parquet", &whole).unwrap(), plain);
            // Each list starts with its blocks' size of 128, their 4 parts, and its count of 200.
            let starts = Vec::from_iter((0..whole.len()).filter(|&at| whole[at..].starts_with(&[128, 1, 4, 200, 1])));
            // The second leaf is the query, and the fourth is the text of the positives.
            for &at in [1, 3].iter().flat_map(|leaf| &starts[leaf * lists..][..lists]) {
                let bytes = [&whole[..at + 3], &[255, 255, 255, 255, 255, 127], &whole[at + 9..]].concat();
                refused(read("a.parquet", bytes), &["a.parquet", "wrong count"]);
            }
        }
    }
}

/// pyarrow wrote four rows, and then a fuzzer changed four bytes.
#[test]
fn a_parquet_list_with_too_few_levels_is_refused_whichever_rows_are_drawn() {
    for seed in 0..8 {
        refused(load_with(&drawing(1, &fixture("corrupt.parquet")), Options { seed, ..OPTIONS }), &["corrupt.parquet"]);
    }
}

#[test]
fn a_folder_gives_the_split_that_suits_or_is_refused() {
    let folder = Folder::new();
    for name in ["data/train-10.csv", "data/train-9.csv", "data/test.csv", "data/dev.csv"] {
        folder.write(name, format!("query,positive\n{name},p\n"));
    }
    folder.write("data/dataset_info.json", "{}");
    assert_eq!(lines(&load(&folder.source())), ["data/train-9.csv|p", "data/train-10.csv|p"]);
    assert_eq!(&*data::task(&folder.source()).unwrap().queries[0].text, "data/test.csv");
    folder.write("more/train-1.csv", PAIR);
    refused(load_with(&folder.source(), OPTIONS), &["data/train-9.csv", "more/train-1.csv"]);
    for path in ["data.csv", "absent/data.csv", "./absent/data", "src/absent"] {
        refused(load_with(&path.parse().unwrap(), OPTIONS), &[path, "no such file or folder"]);
    }
}

fn run(hub: &MockHub, arguments: &[&str]) -> (String, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_kern-train"));
    let output = command.arg("data").args(arguments).envs(hub.variables()).output().unwrap();
    (String::from_utf8(output.stdout).unwrap(), String::from_utf8(output.stderr).unwrap())
}

#[test]
fn the_command_downloads_one_hub_file_and_writes_its_triplets() {
    let (hub, set, out) = (MockHub::start(), Folder::new(), Folder::new());
    set.write("Hindi/train.json", r#"[{"query": "q", "positive": "p", "neg": ["a", "b"]}, {"query": "r"}]"#);
    set.write("Hindi/test.json", "[]");
    set.write("Tamil/train.json", "[]");
    hub.publish(Kind::Dataset, "owner/set", set.0.path());
    let triplets = out.write("t.jsonl", "old").path;
    for path in ["hi=owner/set/Hindi/train.json", "hi=owner/set/Hindi"] {
        let (stdout, stderr) = run(&hub, &[path, "--json", "--samples", "5", "--triplets", &triplets]);
        let line: Value = serde_json::from_str(&stdout).expect(&stderr);
        assert_eq!((&line["source"], &line["used"], &line["dropped"]), (&json!("hi"), &json!(1), &json!(1)));
        assert!(stderr.contains("owner/set/Hindi/train.json: row 2: the positive is empty"), "{stderr}");
        assert!(stderr.contains("5 samples were asked for, but it has 1"), "{stderr}");
    }
    assert!(hub.requests().iter().all(|request| !request.target.contains("Tamil") && !request.target.contains("test")));
    assert!(run(&hub, &["owner/set"]).1.contains("more than one set of rows"));
    assert!(run(&hub, &[&triplets, "--triplets", &triplets]).1.contains("is also a source"));
    assert_eq!(fs::read_to_string(&triplets).unwrap(), "{\"query\":\"q\",\"positive\":\"p\",\"negatives\":[\"a\"]}\n");
}

#[test]
fn a_hub_set_without_readable_files_comes_from_its_parquet_copy() {
    let (hub, main, copy) = (MockHub::start(), Folder::new(), Folder::new());
    main.write("data.arrow", "");
    copy.write("default/train/0000.parquet", fs::read(fixture("tevatron.parquet").path).unwrap());
    hub.publish(Kind::Dataset, "owner/set", main.0.path());
    assert!(run(&hub, &["owner/set"]).1.contains("no data file"));
    hub.publish_on("refs/convert/parquet", Kind::Dataset, "owner/set", copy.0.path());
    let (stdout, stderr) = run(&hub, &["owner/set", "--json"]);
    assert!(stdout.contains("\"used\":18"), "{stderr}");
}

/// The hub's address comes from the environment, so the test runs itself again with the mock's.
#[test]
fn the_download_size_is_that_of_the_chosen_split_and_downloads_nothing() {
    if std::env::var("KERN_TEST_CHILD").is_ok() {
        let size = |path: &str, purpose| data::download_size(&path.parse().unwrap(), purpose).unwrap();
        assert_eq!((size("owner/set", Purpose::Training), size("owner/set", Purpose::Scoring)), (111, 1011));
        return assert_eq!(size(&fixture("squad.jsonl").path, Purpose::Training), 0);
    }
    let (hub, main, copy) = (MockHub::start(), Folder::new(), Folder::new());
    main.write("documents.json", "[]");
    main.write("questions.json", "[]");
    for (name, size) in [("corpus/train", 1), ("queries/train", 10), ("qrels/train", 100), ("qrels/test", 1000)] {
        copy.write(&format!("{name}/0000.parquet"), vec![0; size]);
    }
    hub.publish(Kind::Dataset, "owner/set", main.0.path());
    hub.publish_on("refs/convert/parquet", Kind::Dataset, "owner/set", copy.0.path());
    let mut child = Command::new(std::env::current_exe().unwrap());
    let output = child.arg("the_download_size_is").env("KERN_TEST_CHILD", "1").envs(hub.variables()).output().unwrap();
    let stdout = String::from_utf8(output.stdout).unwrap();
    assert!(stdout.contains(" 1 passed"), "{stdout}");
    assert!(hub.requests().iter().all(|request| !request.target.ends_with(".parquet")));
}

#[test]
fn texts_stay_aligned_with_their_rows() {
    let folder = Folder::new();
    let texts = |name, text| data::texts(Path::new(&folder.write(name, text).path), &Columns::default());
    assert_eq!(texts("a.txt", "\u{feff}text\r\n \r\n\"b\", c \r\n\r\n").unwrap(), ["text", "", "\"b\", c"]);
    assert_eq!(texts("a.csv", "title,Text\nt,a\nt,\n\nt,7\n").unwrap(), ["a", "", "7"]);
    assert_eq!(texts("a.json", r#"["a", "b"]"#).unwrap(), ["a", "b"]);
    refused(texts("a.csv", "text\na, b\n"), &["a.csv:2", "more cells"]);
    refused(texts("a.txt", "\n\n"), &["no texts"]);

    let corpus = folder.rows("c.jsonl", [json!({"_id": 7, "title": "T", "text": "a"}), json!({"text": "b"})]);
    let items = data::passages(Path::new(&corpus.path), &"title=title".parse().unwrap()).unwrap();
    assert_eq!(items.iter().map(|item| (&*item.id, &*item.text)).collect::<Vec<_>>(), [("7", "T a"), ("2", "b")]);
}
