//! Plain texts, for `encode` and `search`. No row is ever dropped, so vector `i` belongs to row `i`.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};

use super::columns::{Columns, Field, Layout};
use super::files::{self, Purpose, Set};
use super::read::{self, Cell, Record, Request};
use super::{Item, Tally};
use crate::error::problem;

const TEXTS: Layout = Layout {
    // A title is joined to the text only if `--columns` names it.
    names: &[
        (Field::Text, "text passage context document contents content sentence"),
        (Field::Id, "id docid"),
        (Field::Title, ""),
    ],
    needs: &[&[Field::Text]],
};

/// The lines of a text file, or the `text` column of a table. A blank line or empty cell is an empty text.
pub fn texts(path: &Path, columns: &Columns) -> Result<Vec<String>> {
    Ok(passages(path, columns)?.iter().map(|item| item.text.to_string()).collect())
}

/// The same rows as `texts`, each with its id, or with its row number from 1 if it has none.
pub fn passages(path: &Path, columns: &Columns) -> Result<Vec<Item>> {
    let path = path.to_string_lossy();
    let (Set::Rows(files) | Set::Beir { corpus: files, .. }) = files::fetch(&path, Purpose::Scoring)?;
    let (mut items, mut empty) = (Vec::new(), Tally::default());
    for file in &files {
        read::records(file, Request::new(&TEXTS, columns), &mut |record| {
            let text = text(&record)?;
            if text.is_empty() {
                empty.add("the text is empty", record.place);
            }
            let id = record.word(Field::Id).map_or_else(|| (items.len() + 1).to_string(), str::to_owned);
            items.push(Item { id, text });
            Ok(())
        })?;
    }
    let fix = "write a text on each line, or in each row of a \"text\" column";
    ensure!(empty.total() < items.len(), problem(format!("{path}: there are no texts"), fix));
    empty.warn("rows kept, so that later ones stay in place");
    Ok(items)
}

/// The record's title, a space and its text. Either may be empty.
pub(super) fn text(record: &Record) -> Result<Arc<str>> {
    let text = match record.one(Field::Text) {
        Cell::Text(text) | Cell::Literal(text) => text,
        Cell::Empty => "",
        Cell::Other(kind) => bail!(problem(format!("{}: the text is {kind}", record.place), "write it as one string")),
    };
    Ok(format!("{} {text}", record.word(Field::Title).unwrap_or_default()).trim().into())
}
