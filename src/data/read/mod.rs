//! One streaming reader for every container. A file becomes records, each a few cells labelled with their field.

mod csv;
mod delta;
mod json;
mod pages;
mod parquet;
mod table;
mod xlsx;

use std::fmt;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;

use super::columns::{Binding, Columns, Field, Layout};
use crate::error::problem;

const MAX_TEXT: usize = 4 << 20;
const MAX_ROW: usize = 16 << 20;
const MAX_COLUMNS: usize = 16_384;
/// For a compressed Parquet file or workbook, which is unpacked to a temporary file.
const MAX_UNPACKED: u64 = 16 << 30;

#[derive(Clone, Debug)]
pub(super) struct DataFile {
    /// For messages. Its extension gives the format.
    pub name: String,
    pub origin: Origin,
}

#[derive(Clone, Debug)]
pub(super) enum Origin {
    Disk(PathBuf),
    /// JSON, embedded in the binary.
    Builtin(&'static str),
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Format {
    Json,
    JsonLines,
    Csv,
    Tsv,
    Xlsx,
    Parquet,
    Zip,
}

/// Splits a file name into its stem, its format if we know it, and whether it is gzipped.
pub(super) fn split_name(name: &str) -> (&str, Option<Format>, bool) {
    let Some((stem, extension)) = name.rsplit_once('.') else { return (name, None, false) };
    let format = match extension.to_ascii_lowercase().as_str() {
        "gz" => {
            let (stem, format, _) = split_name(stem);
            return (stem, format, true);
        }
        "zip" => return (split_name(stem).0, Some(Format::Zip), false),
        "json" => Format::Json,
        "jsonl" | "ndjson" => Format::JsonLines,
        "csv" => Format::Csv,
        "tsv" | "tab" => Format::Tsv,
        "xlsx" | "xlsm" => Format::Xlsx,
        "parquet" => Format::Parquet,
        _ => return (name, None, false),
    };
    (stem, Some(format), false)
}

pub(super) fn stem(name: &str) -> &str {
    split_name(name).0
}

pub fn has_known_format(path: &Path) -> bool {
    split_name(&path.to_string_lossy()).1.is_some()
}

#[derive(Debug, PartialEq)]
pub(super) enum Cell {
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
    fn text(text: &str) -> Self {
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
pub(super) struct Place<'a> {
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

pub(super) struct Record<'a> {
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
pub(super) struct Request<'a> {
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

    fn bind(&self, header: &[String]) -> Result<Binding> {
        let binding = self.layout.bind(header, self.columns);
        self.layout.check(&binding, header, self.columns).map(|()| binding)
    }

    /// The fields to read, each with its position in the header.
    fn wanted(self, binding: &Binding) -> impl Iterator<Item = (Field, usize)> {
        binding.0.iter().copied().filter(move |&(field, _)| Some(field) != self.without)
    }
}

/// Where the readers put their records.
struct Sink<'a> {
    file: &'a str,
    request: Request<'a>,
    /// The index of the next record.
    index: u64,
    each: &'a mut dyn FnMut(Record) -> Result<()>,
}

impl<'a> Sink<'a> {
    fn place(&self, line: Option<u64>) -> Place<'a> {
        Place { file: self.file, line, index: self.index }
    }

    /// The index of the next record that is wanted, if any is.
    fn next_wanted(&self) -> Option<u64> {
        let Some(only) = self.request.only else { return Some(self.index) };
        only.get(only.partition_point(|&index| index < self.index)).copied()
    }

    fn push(&mut self, line: Option<u64>, binding: &Binding, cells: Vec<(Field, Cell)>) -> Result<()> {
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

/// Calls `each` with the file's records, in order.
pub(super) fn records(file: &DataFile, request: Request, each: &mut dyn FnMut(Record) -> Result<()>) -> Result<()> {
    let sink = &mut Sink { file: &file.name, request, index: 0, each };
    let path = match &file.origin {
        Origin::Builtin(json) => return read_stream(Some(Format::Json), &mut json.as_bytes(), sink),
        Origin::Disk(path) => path,
    };
    let mut disk = File::open(path).context(file.name.clone())?;
    match split_name(&file.name) {
        (_, format, true) => read_stream(format, &mut MultiGzDecoder::new(disk), sink),
        (_, Some(Format::Zip), _) => read_zip(disk, sink),
        (_, Some(Format::Parquet), _) => parquet::read(disk, sink),
        (_, Some(Format::Xlsx), _) => xlsx::read(disk, sink),
        (_, format, _) => read_stream(format, &mut disk, sink),
    }
}

/// Calls `each` with every line of a text file that is not blank. Its errors get the file and line.
pub fn lines(path: &Path, mut each: impl FnMut(&str) -> Result<()>) -> Result<()> {
    let name = path.display().to_string();
    let mut disk = File::open(path).context(name.clone())?;
    Input::new(&mut disk).lines(&name, |line, text| each(text).with_context(|| format!("{name}:{line}")))
}

fn read_zip(disk: File, sink: &mut Sink) -> Result<()> {
    let mut archive = zip::ZipArchive::new(disk).map_err(damaged(sink.file, "zip"))?;
    let names = archive.file_names().filter_map(Result::ok);
    let is_data = |name: &str| !name.starts_with("__MACOSX") && matches!(split_name(name), (_, Some(_), false));
    let names: Vec<String> = names.filter(|name| is_data(name)).map(String::from).collect();
    let [name] = names.as_slice() else {
        let cause = format!("{}: the archive holds {} data files, not one", sink.file, names.len());
        bail!(problem(cause, "unpack it, and name the folder or a file"));
    };
    let mut member = archive.by_name(name).map_err(damaged(sink.file, "zip"))?;
    read_stream(split_name(name).1, &mut member, sink)
}

fn read_stream(format: Option<Format>, bytes: &mut dyn Read, sink: &mut Sink) -> Result<()> {
    match format {
        Some(Format::Parquet) => parquet::read(unpack(bytes).context(sink.file.to_owned())?, sink),
        Some(Format::Xlsx) => xlsx::read(unpack(bytes).context(sink.file.to_owned())?, sink),
        Some(Format::Json) => json::read_document(&mut Input::new(bytes), sink),
        Some(Format::JsonLines) => json::read_lines(&mut Input::new(bytes), sink),
        Some(Format::Csv) => csv::read(&mut Input::new(bytes), b',', sink),
        Some(Format::Tsv) => csv::read(&mut Input::new(bytes), b'\t', sink),
        // Where one column is all that is needed, any other file is a text per line.
        None if sink.request.layout.needs == [[Field::Text]] => read_texts(&mut Input::new(bytes), sink),
        // Excel's "Unicode Text" is a table.
        None if sink.file.to_lowercase().ends_with(".txt") => csv::read(&mut Input::new(bytes), b'\t', sink),
        None | Some(Format::Zip) => bail!(problem(
            format!("{}: the name does not end in a known format", sink.file),
            "save or rename it as .jsonl, .json, .csv, .tsv, .xlsx or .parquet",
        )),
    }
}

/// Parquet files and workbooks are read by seeking.
fn unpack(bytes: &mut dyn Read) -> Result<File> {
    let mut file = tempfile::tempfile()?;
    let size = io::copy(&mut bytes.take(MAX_UNPACKED), &mut file)?;
    ensure!(size < MAX_UNPACKED, problem(format!("it unpacks to over {} GiB", MAX_UNPACKED >> 30), "unpack it first"));
    file.rewind()?;
    Ok(file)
}

/// A text per line. Blank lines are records too, except at the end.
fn read_texts(input: &mut Input, sink: &mut Sink) -> Result<()> {
    let binding = Binding(vec![(Field::Text, 0)]);
    input.lines(sink.file, |line, text| {
        while sink.index + 1 < line {
            sink.push(Some(sink.index + 1), &binding, Vec::new())?;
        }
        sink.push(Some(line), &binding, vec![(Field::Text, Cell::text(text))])
    })
}

/// A text file as UTF-8. Reading fails once a row passes the limit, before it can fill the memory.
struct Input<'a> {
    text: Box<dyn Read + 'a>,
    /// Bytes since the last row ended. Readers set it back to 0.
    row: std::rc::Rc<std::cell::Cell<usize>>,
}

impl<'a> Input<'a> {
    fn new(bytes: &'a mut dyn Read) -> Self {
        let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes);
        Self { text: Box::new(text), row: Default::default() }
    }

    /// Calls `each` with every line that is not blank, and its number. Lines end in LF, CRLF or CR.
    fn lines(&mut self, file: &str, mut each: impl FnMut(u64, &str) -> Result<()>) -> Result<()> {
        let (row, mut input) = (self.row.clone(), BufReader::with_capacity(1 << 16, self));
        let (mut line, mut bytes) = (1, Vec::new());
        while input.read_until(b'\n', &mut bytes).with_context(|| format!("{file}:{line}"))? > 0 {
            let text = utf8(&bytes).with_context(|| format!("{file}:{line}"))?.trim_end_matches('\n');
            for text in text.trim_end_matches('\r').split('\r') {
                if !text.trim().is_empty() {
                    each(line, text)?;
                }
                line += 1;
            }
            bytes.clear();
            row.set(0);
        }
        Ok(())
    }
}

impl Read for Input<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.row.get() > MAX_ROW {
            return Err(io::Error::other(long_row()));
        }
        let read = self.text.read(buffer).map_err(|error| {
            io::Error::other(problem(format!("cannot read it: {error}"), "if it is cut off, copy or download it again"))
        })?;
        self.row.set(self.row.get() + read);
        Ok(read)
    }
}

fn utf8(bytes: &[u8]) -> Result<&str> {
    str::from_utf8(bytes).map_err(|_| problem("the text is not UTF-8", "save it as UTF-8; in Excel, as \"CSV UTF-8\""))
}

fn long_row() -> anyhow::Error {
    let cause = format!("a row or article is longer than {} MiB", MAX_ROW >> 20);
    problem(cause, "look for an unclosed quote, or split it")
}

fn damaged<E: fmt::Display>(file: &str, format: &str) -> impl Fn(E) -> anyhow::Error {
    move |error| problem(format!("{file}: not a whole {format} file: {error}"), "copy, download or save it again")
}

/// Whether a text is mostly runs of `?`, which is what saving as Excel's plain CSV makes of most scripts.
pub(super) fn is_question_marks(text: &str) -> bool {
    let marks = || text.matches('?').count();
    text.contains("??") && marks() >= 5 && marks() * 2 > text.chars().filter(|c| !c.is_whitespace()).count()
}
