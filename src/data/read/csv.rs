//! CSV and TSV. The separator is the one under which the header names the needed columns.

use std::collections::VecDeque;
use std::io::{self, Read};

use anyhow::{Context, Result, bail};
use csv::{ByteRecord, Reader, ReaderBuilder};

use super::table::{HEADER_ROWS, Header};
use super::{Cell, Input, Request, Sink, is_question_marks, utf8};
use crate::error::problem;

const HEADER_BYTES: u64 = 1 << 18;

pub(super) fn read(input: &mut Input, usual: u8, sink: &mut Sink) -> Result<()> {
    let (file, row_size) = (sink.file, input.row.clone());
    let mut start = Vec::new();
    input.take(HEADER_BYTES).read_to_end(&mut start).context(file.to_owned())?;
    let (separator, header) = find_header(&start, usual, sink.request).context(file.to_owned())?;

    let line_end = if start.contains(&b'\n') { b'\n' } else { b'\r' };
    let line_ends = |bytes: &[u8]| bytes.iter().filter(|&&byte| byte == line_end).count() as u64;
    let mut reader = parser(Tee { inner: start.chain(input), seen: VecDeque::new() }, separator);
    let (mut record, mut line, mut done, mut rows) = (ByteRecord::new(), 1, 0, 0);
    let mut scripts = Scripts::default();
    while reader.read_byte_record(&mut record).with_context(|| format!("{file}:{line}"))? {
        row_size.set(0);
        let size = reader.position().byte() - done;
        let raw: Vec<u8> = reader.get_mut().seen.drain(..size as usize).collect();
        let (gap, raw) = raw.split_at(raw.iter().take_while(|byte| b"\r\n".contains(byte)).count());
        let first = line + line_ends(gap);
        (line, done, rows) = (first + line_ends(raw), done + size, rows + 1);
        if rows <= header.skipped + 1 {
            continue;
        }
        let split = split(&record, raw, separator, header.width).with_context(|| format!("{file}:{first}"))?;
        // In a table of one column, this is how an empty cell is told from a blank line.
        let is_empty_cell = header.width == 1 && raw.starts_with(b"\"");
        let is_row = |row: &[&str]| is_empty_cell || row.iter().any(|cell| !cell.trim().is_empty());
        for (line, row) in (first..).zip(split).filter(|(_, row)| is_row(row)) {
            row.iter().for_each(|cell| scripts.see(line, cell));
            header.push(sink, line, |at| row.get(at).map_or(Cell::Empty, |cell| Cell::text(cell)))?;
        }
    }
    match scripts {
        Scripts { first_lost: Some(line), any_kept: false } => bail!(problem(
            format!("{file}:{line}: the text is question marks, as when Excel saves Indic text as plain CSV"),
            "save the original workbook again as \"CSV UTF-8\", or pass the .xlsx file itself",
        )),
        _ => Ok(()),
    }
}

fn parser<R: Read>(input: R, separator: u8) -> Reader<R> {
    ReaderBuilder::new().delimiter(separator).has_headers(false).flexible(true).from_reader(input)
}

fn find_header(start: &[u8], usual: u8, request: Request) -> Result<(u8, Header)> {
    let attempts = [usual, b',', b'\t', b';', b'|'].map(|separator| {
        let records = parser(start, separator).into_byte_records().take(HEADER_ROWS).map_while(Result::ok);
        let names =
            |record: ByteRecord| record.iter().map(|name| String::from_utf8_lossy(name).trim().into()).collect();
        let rows: Vec<Vec<String>> = records.map(names).collect();
        let header = Header::find(&rows, request);
        // A header beats none and an early one a late one. Otherwise the separator that splits the most wins.
        let (skipped, width) = match &header {
            Ok(header) => (header.skipped, header.width),
            Err(_) => (usize::MAX, rows.iter().map(Vec::len).find(|&width| width > 1).unwrap_or(0)),
        };
        let first = rows.iter().position(|row| row.len() == width);
        ((skipped, first.unwrap_or(usize::MAX), usize::MAX - width), separator, header)
    });
    let (_, separator, header) = attempts.into_iter().min_by_key(|attempt| attempt.0).expect("there are attempts");
    Ok((separator, header?))
}

/// The rows in the bytes `raw`, which the parser read as `record`.
///
/// The parser forgives stray quotes by dropping them, or by swallowing lines up to the next one. So its reading holds
/// only if writing it out gives `raw` again. If not, tabs can still be trusted, as many TSV files quote nothing.
fn split<'a>(record: &'a ByteRecord, raw: &'a [u8], separator: u8, width: usize) -> Result<Vec<Vec<&'a str>>> {
    let (raw, cells) = (utf8(raw)?, record.iter().map(utf8).collect::<Result<Vec<_>>>()?);
    let rewritten = cells.iter().try_fold(raw, |rest, cell| {
        let rest = match rest.strip_prefix('"') {
            Some(quoted) => quoted.strip_prefix(&cell.replace('"', "\"\""))?.strip_prefix('"'),
            None if separator != b'\t' && cell.trim_start().starts_with('"') => None,
            None => rest.strip_prefix(cell),
        };
        Some(rest?.get(1..).unwrap_or_default())
    });
    let rows = match rewritten {
        Some(_) => vec![cells],
        None if separator == b'\t' => {
            raw.split(if raw.contains('\n') { '\n' } else { '\r' }).map(|line| line.split('\t').collect()).collect()
        }
        None => bail!(problem(
            "a quote is not closed, or does not enclose its whole cell",
            "put the quotes right next to the separators, and double each quote inside a cell",
        )),
    };
    if rows.iter().any(|row| row.iter().skip(width).any(|cell| !cell.trim().is_empty())) {
        let fix = format!("put quotes around each text that contains {:?}", separator as char);
        bail!(problem(format!("the row has more cells than the header's {width}"), fix));
    }
    Ok(rows)
}

/// Keeps the bytes that the parser has read.
struct Tee<R> {
    inner: R,
    seen: VecDeque<u8>,
}

impl<R: Read> Read for Tee<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.inner.read(buffer)?;
        self.seen.extend(&buffer[..read]);
        Ok(read)
    }
}

/// Question marks in a file that has no letter beyond Latin were once letters. Elsewhere they are one bad row.
#[derive(Default)]
struct Scripts {
    first_lost: Option<u64>,
    any_kept: bool,
}

impl Scripts {
    fn see(&mut self, line: u64, cell: &str) {
        self.any_kept = self.any_kept || !cell.is_ascii() && cell.chars().any(|c| c > '\u{2ff}' && c.is_alphabetic());
        self.first_lost = self.first_lost.or_else(|| is_question_marks(cell).then_some(line));
    }
}
