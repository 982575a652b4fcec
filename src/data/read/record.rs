//! What every reader is asked for, and what it gives.

use std::fmt;

use anyhow::{Result, bail};

use crate::data::columns::{Binding, Columns, Field, Layout};
use crate::error::problem;

const MAX_TEXT: usize = 4 << 20;

#[derive(Debug, PartialEq)]
pub(in crate::data) enum Cell {
    /// Null, missing or only white space.
    Empty,
    /// Trimmed, and otherwise as in the file.
    Text(String),
    /// A number, or true or false. It can be an id or a label, but not a text to embed.
    Literal(String),
    /// Anything else, with the name of its type.
    Other(&'static str),
}

impl Cell {
    pub fn text(text: &str) -> Self {
        match text.trim() {
            "" => Self::Empty,
            text => Self::Text(text.to_owned()),
        }
    }

    /// A passage is embedded as its title, a space and its text.
    pub fn titled(self, title: &str) -> Self {
        match self {
            Self::Text(text) if !title.trim().is_empty() => Self::Text(format!("{} {text}", title.trim())),
            other => other,
        }
    }
}

/// Where a record is: its line where the format has lines, else its number.
#[derive(Clone, Copy)]
pub(in crate::data) struct Place<'a> {
    pub file: &'a str,
    pub line: Option<u64>,
    /// Counts the file's records from 0.
    pub index: u64,
}

impl fmt::Display for Place<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.line {
            Some(line) => write!(f, "{}:{line}", self.file),
            None => write!(f, "{}: row {}", self.file, self.index + 1),
        }
    }
}

pub(in crate::data) struct Record<'a> {
    pub place: Place<'a>,
    pub binding: &'a Binding,
    /// A list gives a cell per element.
    cells: Vec<(Field, Cell)>,
}

impl Record<'_> {
    pub fn all(&self, field: Field) -> impl Iterator<Item = &Cell> {
        self.cells.iter().filter(move |(of, _)| *of == field).map(|(_, cell)| cell)
    }

    pub fn one(&self, field: Field) -> &Cell {
        let mut cells = self.all(field);
        match (cells.next(), cells.next()) {
            (None, _) => &Cell::Empty,
            (Some(cell), None) => cell,
            _ => &Cell::Other("a list"),
        }
    }

    /// An id, title or label, which may be written as a number.
    pub fn word(&self, field: Field) -> Option<&str> {
        match self.one(field) {
            Cell::Text(word) | Cell::Literal(word) => Some(word),
            Cell::Empty | Cell::Other(_) => None,
        }
    }
}

#[derive(Clone, Copy)]
pub(in crate::data) struct Request<'a> {
    pub layout: &'a Layout,
    pub columns: &'a Columns,
    /// A field whose cells are left out. Parquet then never touches its bytes.
    pub without: Option<Field>,
    /// The indices of the only records wanted, ascending.
    pub only: Option<&'a [u64]>,
}

impl<'a> Request<'a> {
    pub fn new(layout: &'a Layout, columns: &'a Columns) -> Self {
        Self { layout, columns, without: None, only: None }
    }

    pub fn bind(&self, header: &[String]) -> Result<Binding> {
        let binding = self.layout.bind(header, self.columns);
        self.layout.check(&binding, header, self.columns).map(|()| binding)
    }

    /// The fields to read, each with its position in the header.
    pub fn wanted(self, binding: &Binding) -> impl Iterator<Item = (Field, usize)> {
        binding.0.iter().copied().filter(move |&(field, _)| Some(field) != self.without)
    }
}

/// Where the readers put their records.
pub(super) struct Sink<'a> {
    pub file: &'a str,
    pub request: Request<'a>,
    /// The index of the next record.
    pub index: u64,
    pub each: &'a mut dyn FnMut(Record) -> Result<()>,
}

impl<'a> Sink<'a> {
    pub fn place(&self, line: Option<u64>) -> Place<'a> {
        Place { file: self.file, line, index: self.index }
    }

    /// The index of the next record that is wanted, if any is.
    pub fn next_wanted(&self) -> Option<u64> {
        let Some(only) = self.request.only else { return Some(self.index) };
        only.get(only.partition_point(|&index| index < self.index)).copied()
    }

    pub fn push(&mut self, line: Option<u64>, binding: &Binding, cells: Vec<(Field, Cell)>) -> Result<()> {
        let (place, wanted) = (self.place(line), self.next_wanted() == Some(self.index));
        self.index += 1;
        for (field, cell) in &cells {
            if matches!(cell, Cell::Text(text) if text.len() > MAX_TEXT) {
                let cause = format!("{place}: the {field} is longer than {} MiB", MAX_TEXT >> 20);
                bail!(problem(cause, "split long documents into passages"));
            }
        }
        if wanted { (self.each)(Record { place, binding, cells }) } else { Ok(()) }
    }
}
