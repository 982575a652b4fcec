//! JSON and JSON Lines. A row is an object; a SQuAD article is a row for each of its questions.

use std::collections::HashMap;
use std::fmt;
use std::io::BufReader;

use anyhow::{Context, Result, bail, ensure};
use serde::de::{self, DeserializeSeed, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

use super::{Cell, Input, MAX_COLUMNS, Sink};
use crate::data::columns::{Binding, Field, plain};
use crate::error::problem;

/// A needed key may be missing from some rows, but not from all of the first this many.
const HEADER_ROWS: u64 = 1000;

pub(super) fn read_lines(input: &mut Input, sink: &mut Sink) -> Result<()> {
    let (file, mut rows) = (sink.file, Rows::new(sink));
    input.lines(file, |line, text| {
        let value = serde_json::from_str(text).map_err(|error| {
            let cause = format!("{file}:{line}:{}: {}", error.column(), describe(&error));
            problem(cause, "write one whole JSON object on each line; name the file .json if objects span lines")
        })?;
        rows.add(Some(line), value)
    })?;
    rows.check()
}

/// Streams a list of rows, an object with such a list under `data`, or any number of either.
pub(super) fn read_document(input: &mut Input, sink: &mut Sink) -> Result<()> {
    let (file, row) = (sink.file, input.row.clone());
    let (mut rows, mut failure) = (Rows::new(sink), None);
    let mut each = |value| {
        row.set(0);
        rows.add(None, value).map_err(|error| failure = Some(error)).is_ok()
    };
    let mut parser = serde_json::Deserializer::from_reader(BufReader::with_capacity(1 << 16, input));
    let mut parsed = Ok(());
    // `end` fails with a syntax error when another value follows.
    while parsed.is_ok() {
        match parser.end() {
            Ok(()) => return rows.check(),
            Err(error) if error.is_io() => parsed = Err(error),
            Err(_) => parsed = Stream(&mut each).deserialize(&mut parser),
        }
    }
    match (failure, parsed) {
        (Some(error), _) => Err(error),
        (_, Err(error)) if !error.is_io() => {
            let cause = format!("{file}:{}:{}: {}", error.line(), error.column(), describe(&error));
            Err(problem(cause, "correct the JSON there, or copy the file again if it is cut off"))
        }
        (_, parsed) => parsed.map_err(std::io::Error::from).with_context(|| rows.sink.place(None).to_string()),
    }
}

/// The parser's message without its position.
fn describe(error: &serde_json::Error) -> String {
    format!("invalid JSON: {:.200}", error.to_string().split(" at line ").next().unwrap_or_default())
}

/// Hands over each row as it is parsed, until the receiver returns false.
struct Stream<'a>(&'a mut dyn FnMut(Value) -> bool);

impl<'de> DeserializeSeed<'de> for Stream<'_> {
    type Value = ();

    fn deserialize<D: de::Deserializer<'de>>(self, parser: D) -> Result<(), D::Error> {
        parser.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Stream<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a list of rows")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        while let Some(row) = list.next_element()? {
            self.0(row).then_some(()).ok_or_else(|| de::Error::custom("stopped"))?;
        }
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<(), A::Error> {
        let (mut row, mut is_wrapper) = (Map::new(), false);
        while let Some(key) = object.next_key::<String>()? {
            if plain(&key) == "data" {
                is_wrapper = true;
                object.next_value_seed(Stream(self.0))?;
            } else {
                row.insert(key, object.next_value()?);
            }
        }
        (is_wrapper || self.0(row.into())).then_some(()).ok_or_else(|| de::Error::custom("stopped"))
    }
}

/// Treats objects as a table whose header is every key seen so far.
struct Rows<'a, 'b> {
    sink: &'a mut Sink<'b>,
    header: Vec<String>,
    positions: HashMap<String, usize>,
    binding: Binding,
}

impl<'a, 'b> Rows<'a, 'b> {
    fn new(sink: &'a mut Sink<'b>) -> Self {
        Self { sink, header: Vec::new(), positions: HashMap::new(), binding: Binding::default() }
    }

    fn add(&mut self, line: Option<u64>, value: Value) -> Result<()> {
        match value {
            Value::Object(object) => self.add_nested(line, &[], &object, &["paragraphs", "qas"]),
            // A list of texts, for `encode`.
            Value::String(_) => self.add_row(line, &[("text", &value)]),
            _ => bail!(problem(
                format!("{}: the row is not a JSON object", self.sink.place(line)),
                "write each row as {\"NAME\": VALUE, ...}",
            )),
        }
    }

    /// Descends through SQuAD's `levels`. Each question inherits the keys of its paragraph and article.
    fn add_nested(
        &mut self,
        line: Option<u64>,
        outer: &[(&str, &Value)],
        object: &Map<String, Value>,
        levels: &[&str],
    ) -> Result<()> {
        let mut row: Vec<_> = outer.iter().copied().filter(|(key, _)| !object.contains_key(*key)).collect();
        row.extend(object.iter().map(|(key, value)| (key.as_str(), value)));
        let holds_objects = |value: &Value| value.as_array().is_some_and(|list| list.iter().all(Value::is_object));
        let nested = levels.iter().enumerate().find_map(|(level, name)| {
            Some((level, row.iter().position(|(key, value)| key.eq_ignore_ascii_case(name) && holds_objects(value))?))
        });
        let Some((level, at)) = nested else { return self.add_row(line, &row) };
        let inner = row.remove(at).1.as_array().map_or(&[][..], Vec::as_slice);
        if inner.is_empty() {
            return self.add_row(line, &row);
        }
        row.retain(|(key, _)| !key.to_lowercase().ends_with("id"));
        let mut inner = inner.iter().filter_map(Value::as_object);
        inner.try_for_each(|object| self.add_nested(line, &row, object, &levels[level + 1..]))
    }

    fn add_row(&mut self, line: Option<u64>, row: &[(&str, &Value)]) -> Result<()> {
        let known = self.header.len();
        for &(key, _) in row {
            if !self.positions.contains_key(key) {
                self.positions.insert(key.to_owned(), self.header.len());
                self.header.push(key.to_owned());
            }
        }
        let (request, grew) = (self.sink.request, self.header.len() > known);
        if grew {
            let cause = format!("{}: the file has more than {MAX_COLUMNS} different keys", self.sink.place(line));
            ensure!(self.header.len() <= MAX_COLUMNS, problem(cause, "write it as a list of rows with the same keys"));
            self.binding = request.layout.bind(&self.header, request.columns);
        }
        if self.sink.index == HEADER_ROWS {
            self.check()?;
        }
        let mut cells = Vec::new();
        for (field, at) in request.wanted(&self.binding) {
            if let Some((_, value)) = row.iter().find(|(key, _)| *key == self.header[at]) {
                flatten(field, value, &mut cells);
            }
        }
        self.sink.push(line, &self.binding, cells)
    }

    fn check(&self) -> Result<()> {
        match self.sink.index {
            0 => Ok(()),
            _ => self.sink.request.bind(&self.header).map(drop).context(self.sink.file.to_owned()),
        }
    }
}

/// Adds a cell for a value, or for each element of a list. An object stands for its `text`, after its `title`.
pub(super) fn flatten(field: Field, value: &Value, cells: &mut Vec<(Field, Cell)>) {
    let cell = match value {
        Value::Null => Cell::Empty,
        Value::String(text) => Cell::text(text),
        Value::Bool(_) | Value::Number(_) => Cell::Literal(value.to_string().trim_end_matches(".0").to_owned()),
        Value::Array(list) => return list.iter().for_each(|value| flatten(field, value, cells)),
        Value::Object(object) => {
            let get = |name| object.iter().find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value);
            match get("text") {
                Some(Value::String(text)) => {
                    Cell::text(text).titled(get("title").and_then(Value::as_str).unwrap_or_default())
                }
                Some(other) => return flatten(field, other, cells),
                None => Cell::Other("an object without \"text\""),
            }
        }
    };
    cells.push((field, cell));
}
