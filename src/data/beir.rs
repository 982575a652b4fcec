//! BEIR sets: a corpus, queries, and judgements that tie the two together by id.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};

use super::columns::{Columns, Field, Layout};
use super::example::Example;
use super::read::{self, DataFile, Origin, Record, Request};
use super::task::Judgements;
use super::{Item, Tally, hash, texts};
use crate::error::problem;

const CORPUS: Layout = Layout {
    names: &[(Field::Id, "id docid corpusid"), (Field::Title, "title"), (Field::Text, "text contents passage")],
    needs: &[&[Field::Id], &[Field::Text]],
};
const QUERIES: Layout = Layout {
    names: &[(Field::Id, "id queryid qid"), (Field::Text, "text query question")],
    needs: &[&[Field::Id], &[Field::Text]],
};
const JUDGEMENTS: Layout = Layout {
    names: &[(Field::Id, "queryid qid"), (Field::Document, "corpusid docid"), (Field::Label, "score relevance label")],
    needs: &[&[Field::Id], &[Field::Document]],
};

pub(super) fn each_document(files: &[DataFile], columns: &Columns, each: impl FnMut(Item) -> Result<()>) -> Result<()> {
    each_item(files, Request::new(&CORPUS, columns), each)
}

/// Streams texts with their ids. Empty texts stay, as in trec_eval; a row that repeats another is read once.
fn each_item(files: &[DataFile], request: Request, mut each: impl FnMut(Item) -> Result<()>) -> Result<()> {
    let mut seen = HashMap::new();
    files.iter().try_for_each(|file| {
        read::records(file, request, &mut |record| {
            let (id, text) = (id(&record, Field::Id)?, texts::text(&record)?);
            match seen.insert(hash(&id), hash(&text)) {
                None => each(Item { id, text }),
                Some(earlier) if earlier == hash(&text) => Ok(()),
                Some(_) => bail!(problem(
                    format!("{}: the id {id:?} already belongs to another text", record.place),
                    "give each text an id of its own",
                )),
            }
        })
    })
}

fn id(record: &Record, field: Field) -> Result<String> {
    let missing = || problem(format!("{}: an id is empty or missing", record.place), "add it, or remove the row");
    record.word(field).map(str::to_owned).ok_or_else(missing)
}

/// Without a score column every judgement counts 1.
fn grade(record: &Record) -> Result<i32> {
    let score = if record.binding.has(Field::Label) { record.word(Field::Label).unwrap_or_default() } else { "1" };
    match score.parse::<f64>() {
        Ok(number) if number == f64::from(number as i32) => Ok(number as i32),
        _ => bail!(problem(
            format!("{}: the score \"{score:.40}\" is not a whole number", record.place),
            "use grades such as 0, 1 and 2",
        )),
    }
}

/// A table of judgements in any format, such as BEIR's `qrels/test.tsv`.
pub fn judgements(path: &Path) -> Result<Judgements> {
    judgements_in(&[DataFile { name: path.display().to_string(), origin: Origin::Disk(path.to_owned()) }])
}

fn judgements_in(files: &[DataFile]) -> Result<Judgements> {
    let (columns, mut judgements) = (Columns::default(), Judgements::new());
    for file in files {
        read::records(file, Request::new(&JUDGEMENTS, &columns), &mut |record| {
            let grade = grade(&record)?;
            let grades = judgements.entry(id(&record, Field::Id)?).or_default();
            let earlier = grades.insert(id(&record, Field::Document)?, grade);
            let cause = || format!("{}: this query and document already have another score", record.place);
            ensure!(earlier.is_none_or(|earlier| earlier == grade), problem(cause(), "remove one of the two"));
            Ok(())
        })?;
    }
    Ok(judgements)
}

/// The judged queries, in the file's order, and their judgements.
pub(super) fn judged(queries: &[DataFile], files: &[DataFile]) -> Result<(Vec<Item>, Judgements)> {
    let (columns, mut judgements) = (Columns::default(), judgements_in(files)?);
    let (mut items, mut kept) = (Vec::new(), Judgements::new());
    each_item(queries, Request::new(&QUERIES, &columns), |item| {
        if let Some(grades) = judgements.remove(&item.id) {
            kept.insert(item.id.clone(), grades);
            items.push(item);
        }
        Ok(())
    })?;
    let mut unknown = Tally::default();
    for id in judgements.keys() {
        unknown.add("a judged query is not among the queries", format_args!("{}: query {id}", files[0].name));
    }
    let cause = format!("{}: no query is judged{unknown}", files[0].name);
    ensure!(!items.is_empty(), problem(cause, format!("use the query ids of {}", queries[0].name)));
    unknown.warn("queries dropped");
    Ok((items, kept))
}

/// A row per judged query: its relevant documents, best first, are the positives, and the others the negatives.
pub(super) fn examples(
    corpus: &[DataFile],
    queries: &[DataFile],
    judgements: &[DataFile],
    columns: &Columns,
) -> Result<Vec<Example>> {
    let (queries, judgements) = judged(queries, judgements)?;
    let mut texts: HashMap<&str, Arc<str>> =
        judgements.values().flat_map(BTreeMap::keys).map(|id| (id.as_str(), Arc::default())).collect();
    each_document(corpus, columns, |item| {
        if let Some(text) = texts.get_mut(item.id.as_str()) {
            *text = item.text;
        }
        Ok(())
    })?;
    let example = |query: Item| {
        let mut graded: Vec<_> =
            judgements[&query.id].iter().map(|(id, &grade)| (grade, &texts[id.as_str()])).collect();
        graded.sort_by_key(|&(grade, _)| Reverse(grade));
        let pick = |relevant: bool| -> Vec<Arc<str>> {
            let fitting = graded.iter().filter(|(grade, text)| (*grade > 0) == relevant && !text.is_empty());
            fitting.map(|&(_, text)| text.clone()).collect()
        };
        let (positives, negatives) = (pick(true), pick(false));
        let is_unusable = query.text.is_empty() || positives.is_empty();
        let flaw = is_unusable.then(|| "the query is empty or has no relevant document in the corpus".to_owned());
        Example { query: query.text, positives, negatives, flaw, lists_negatives: true, ..Example::default() }
    };
    Ok(queries.into_iter().map(example).collect())
}
