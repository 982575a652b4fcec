//! One streaming reader for every container. A file becomes records, each a few cells labelled with their field.

mod csv;
mod delta;
mod input;
mod json;
mod pages;
mod parquet;
mod record;
mod table;
mod xlsx;

use std::fmt;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use flate2::read::MultiGzDecoder;

use super::columns::{Binding, Field};
use crate::error::problem;
use input::{Input, MAX_ROW, long_row, utf8};
use record::Sink;
pub(super) use record::{Cell, Place, Record, Request};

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

pub fn has_known_format(path: &Path) -> bool {
    split_name(&path.to_string_lossy()).1.is_some()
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

fn damaged<E: fmt::Display>(file: &str, format: &str) -> impl Fn(E) -> anyhow::Error {
    move |error| problem(format!("{file}: not a whole {format} file: {error}"), "copy, download or save it again")
}

/// Whether a text is mostly runs of `?`, which is what saving as Excel's plain CSV makes of most scripts.
pub(super) fn is_question_marks(text: &str) -> bool {
    let marks = || text.matches('?').count();
    text.contains("??") && marks() >= 5 && marks() * 2 > text.chars().filter(|c| !c.is_whitespace()).count()
}
