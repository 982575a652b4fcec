//! One row of any training layout: a query, its passages, and what ties it to other rows.

use std::sync::Arc;

use anyhow::{Result, bail};

use super::columns::{Columns, Field, Layout, plain};
use super::files::Set;
use super::read::{self, Cell, DataFile, Place, Record, Request};
use super::{Tally, beir};
use crate::error::problem;

/// The first of these that a file has holds its positives.
const TARGETS: [Field; 4] = [Field::Positive, Field::Context, Field::Answer, Field::Answers];

const EXAMPLES: Layout = Layout {
    names: &[
        (Field::Query, "query question anchor querytext questiontext queries questions"),
        (Field::Positive, "positive positives pos positivepassage positivepassages positivectxs positivetext"),
        (
            Field::Negative,
            "hardnegative hardnegatives hardnegativectxs negative negatives neg negativepassage negativepassages \
             negativectxs negativetext",
        ),
        (Field::Context, "context passage paragraph document passagetext"),
        (Field::Answer, "answer answertext"),
        (Field::Answers, "answers"),
        (Field::Impossible, "isimpossible"),
        (Field::Label, "label relevant"),
        (Field::Title, "title articletitle"),
        (Field::Id, "queryid questionid qid id"),
    ],
    needs: &[&[Field::Query], &TARGETS],
};

#[derive(Clone, Default)]
pub(super) struct Example {
    pub query: Arc<str>,
    /// Not empty unless there is a flaw. An unanswerable question keeps its paragraph here.
    pub positives: Vec<Arc<str>>,
    pub negatives: Vec<Arc<str>>,
    pub id: Option<String>,
    /// Names the article that the first positive is a paragraph of, without its case and punctuation.
    pub title: Option<String>,
    /// The bytes of the first positive up to where it first holds a whole answer, if the row has one apart from it.
    pub answer_end: Option<usize>,
    /// Why the row cannot be used.
    pub flaw: Option<String>,
    /// What is wrong with a passage that was left out of a list.
    pub skipped: Vec<String>,
    /// Whether the file has negatives, whether or not they were read.
    pub lists_negatives: bool,
}

impl Example {
    fn new(record: &Record) -> Self {
        let has = |field| record.binding.has(field);
        let target = target(record).unwrap_or(Field::Positive);
        let mut skipped = Vec::new();
        let mut passages = |field| -> Vec<Arc<str>> {
            record.all(field).filter_map(|cell| text(field, cell).map_err(|flaw| skipped.push(flaw)).ok()).collect()
        };
        let (positives, negatives) = (passages(target), passages(Field::Negative));
        let query = text(Field::Query, record.one(Field::Query));

        let says =
            |field, words: &[&str]| record.word(field).is_some_and(|word| words.contains(&&*word.to_lowercase()));
        // A blank inside SQuAD's list is an answer lost in translation: the paragraph still holds it.
        let is_unanswered = has(Field::Answers) && record.all(Field::Answers).next().is_none()
            || has(Field::Answer) && *record.one(Field::Answer) == Cell::Empty;
        let flaw = if let Err(flaw) = &query {
            Some(flaw.clone())
        } else if positives.is_empty() {
            text(target, record.all(target).next().unwrap_or(&Cell::Empty)).err()
        } else if says(Field::Impossible, &["true", "1"]) || target == Field::Context && is_unanswered {
            Some("the question has no answer".to_owned())
        } else if says(Field::Label, &["0", "0.0", "-1", "false", "no"]) {
            Some("the label says that the passage is not relevant".to_owned())
        } else {
            None
        };
        let (query, id) = (query.unwrap_or_default(), record.word(Field::Id).map(str::to_owned));
        let title = record.word(Field::Title).map(plain).filter(|title| !title.is_empty());
        let answers = record.all(Field::Answer).chain(record.all(Field::Answers));
        let passage = positives.first().filter(|_| matches!(target, Field::Positive | Field::Context));
        let end = |cell: &Cell| match cell {
            Cell::Text(answer) | Cell::Literal(answer) => Some(passage?.find(answer)? + answer.len()),
            Cell::Empty | Cell::Other(_) => None,
        };
        let (answer_end, lists_negatives) = (answers.filter_map(end).min(), has(Field::Negative));
        Self { query, positives, negatives, id, title, answer_end, flaw, skipped, lists_negatives }
    }
}

fn target(record: &Record) -> Option<Field> {
    TARGETS.into_iter().find(|&field| record.binding.has(field))
}

/// The cell as a text to embed, or what is wrong with it.
fn text(field: Field, cell: &Cell) -> Result<Arc<str>, String> {
    match cell {
        Cell::Text(text) if read::is_question_marks(text) => Err(format!("the {field} is mostly question marks")),
        Cell::Text(text) => Ok(text.as_str().into()),
        Cell::Empty => Err(format!("the {field} is empty or missing")),
        Cell::Literal(_) => Err(format!("the {field} is a number or a boolean, not text")),
        Cell::Other(kind) => Err(format!("the {field} is {kind}, not text")),
    }
}

pub(super) fn none_usable(path: &str, dropped: &Tally) -> anyhow::Error {
    let cause = if dropped.total() == 0 { "there are no rows" } else { "no row can be used" };
    problem(format!("{path}: {cause}{dropped}"), "give each row a query and a passage, as text")
}

/// A source's rows, which can be read any number of times.
pub(super) struct Examples<'a> {
    pub shards: Vec<Shard>,
    columns: &'a Columns,
}

pub(super) enum Shard {
    File(DataFile),
    /// Joined from the parts of a BEIR set, with the name of its judgements.
    Joined(String, Vec<Example>),
}

impl<'a> Examples<'a> {
    pub fn new(set: Set<DataFile>, columns: &'a Columns) -> Result<Self> {
        let shards = match set {
            Set::Rows(files) => files.into_iter().map(Shard::File).collect(),
            Set::Beir { corpus, queries, judgements } => {
                vec![Shard::Joined(
                    judgements[0].name.clone(),
                    beir::examples(&corpus, &queries, &judgements, columns)?,
                )]
            }
        };
        Ok(Self { shards, columns })
    }

    /// Calls `each` with every row and its shard's number, in order. Negatives, the bulk of most sets, are left out.
    pub fn skim(&self, mut each: impl FnMut(usize, Place, Example)) -> Result<()> {
        let request = Request { without: Some(Field::Negative), ..Request::new(&EXAMPLES, self.columns) };
        (0..self.shards.len())
            .try_for_each(|shard| self.scan(shard, request, &mut |place, row| each(shard, place, row)))
    }

    /// Calls `each` with one shard's whole rows: all of them, or `only` those at the given ascending indices.
    pub fn read(&self, shard: usize, only: Option<&[u64]>, mut each: impl FnMut(Place, Example)) -> Result<()> {
        self.scan(shard, Request { only, ..Request::new(&EXAMPLES, self.columns) }, &mut each)
    }

    fn scan(&self, shard: usize, request: Request, each: &mut dyn FnMut(Place, Example)) -> Result<()> {
        match &self.shards[shard] {
            Shard::File(file) => {
                // JSON shows its keys row by row, and a late one may reveal that earlier rows were misread.
                let mut earlier = None;
                read::records(file, request, &mut |record| {
                    if let (Some(taken), Some(better)) = (earlier, target(&record))
                        && taken != better
                    {
                        let cause =
                            format!("{}: this row has a {better}, but the rows before it have none", record.place);
                        bail!(problem(cause, "add it to those rows, or choose with --columns positive=NAME"));
                    }
                    earlier = target(&record);
                    each(record.place, Example::new(&record));
                    Ok(())
                })
            }
            Shard::Joined(file, rows) => {
                let is_wanted = |index: &u64| request.only.is_none_or(|only| only.binary_search(index).is_ok());
                for (index, row) in (0..).zip(rows).filter(|(index, _)| is_wanted(index)) {
                    each(Place { file, line: None, index }, row.clone());
                }
                Ok(())
            }
        }
    }
}
