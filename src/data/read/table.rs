//! What CSV files and workbooks share: a header that may lie below a title, blank rows, and lists inside cells.

use anyhow::{Context, Result, bail};

use super::{Cell, Request, Sink, json};
use crate::data::columns::{Binding, Field};
use crate::error::problem;

/// The header is among this many first rows.
pub(super) const HEADER_ROWS: usize = 100;

pub(super) struct Header {
    /// The rows above it.
    pub skipped: usize,
    pub width: usize,
    pub binding: Binding,
}

impl Header {
    /// The first row that names the needed columns. Failing that, explains the row that comes nearest.
    pub fn find(rows: &[Vec<String>], request: Request) -> Result<Self> {
        let nearness = |row: &[String]| {
            (request.layout.bind(row, request.columns).0.len(), row.iter().filter(|name| !name.is_empty()).count() > 1)
        };
        let skipped = rows.iter().position(|row| request.bind(row).is_ok());
        match skipped.or_else(|| (0..rows.len()).rev().max_by_key(|&at| nearness(&rows[at]))) {
            Some(skipped) => Ok(Self { skipped, width: rows[skipped].len(), binding: request.bind(&rows[skipped])? }),
            None => bail!(problem("the file is empty", "save it again")),
        }
    }

    /// Sends on one row below the header. `cell` gives the cell at a position.
    pub fn push(&self, sink: &mut Sink, line: u64, cell: impl Fn(usize) -> Cell) -> Result<()> {
        let mut cells = Vec::new();
        for (field, at) in sink.request.wanted(&self.binding) {
            match (field, cell(at)) {
                (Field::Positive | Field::Negative | Field::Answers, Cell::Text(text)) => {
                    add_list(field, text, &mut cells).with_context(|| sink.place(Some(line)).to_string())?;
                }
                // Rows with fewer negatives than others leave cells blank.
                (_, Cell::Empty) => {}
                (_, cell) => cells.push((field, cell)),
            }
        }
        sink.push(Some(line), &self.binding, cells)
    }
}

/// A cell that holds a JSON list of passages stands for them. Taking it for one passage would train on its brackets.
fn add_list(field: Field, text: String, cells: &mut Vec<(Field, Cell)>) -> Result<()> {
    let opens = |starts: &[&str]| starts.iter().any(|start| text.starts_with(start)) && text.ends_with([']', '}']);
    let is_list = opens(&["[]", "[\"", "[{\"", "{\"text\""]);
    match is_list.then(|| serde_json::from_str(&text)) {
        Some(Ok(list)) => json::flatten(field, &list, cells),
        _ if opens(&["['", "[{'", "{'text'"]) => bail!(problem(
            format!("the {field} is a list as Python prints it"),
            "save the table as JSON Lines or Parquet, or write the list with json.dumps",
        )),
        _ => cells.push((field, Cell::Text(text))),
    }
    Ok(())
}
