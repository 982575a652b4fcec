//! Excel workbooks. The rows come from the one sheet whose header names the needed columns.

use std::fs::File;
use std::io::BufReader;

use anyhow::{Context, Result, bail, ensure};
use calamine::{Data, Reader, Xlsx};

use super::table::{HEADER_ROWS, Header};
use super::{Cell, MAX_COLUMNS, Sink, damaged};
use crate::error::problem;

/// A workbook's texts are all in one table, which is held in memory.
const MAX_WORKBOOK: u128 = 2 << 30;

pub(super) fn read(disk: File, sink: &mut Sink) -> Result<()> {
    let file = sink.file;
    let size = zip::ZipArchive::new(&disk).map_err(damaged(file, "xlsx"))?.decompressed_size();
    let cause = format!("{file}: the workbook unpacks to more than {} GiB", MAX_WORKBOOK >> 30);
    ensure!(size.unwrap_or(0) <= MAX_WORKBOOK, problem(cause, "save it as \"CSV UTF-8\""));
    let mut book = Xlsx::new(BufReader::new(disk)).map_err(damaged(file, "xlsx"))?;

    let (mut found, mut failure) = (Vec::new(), None);
    for sheet in book.sheets_metadata().to_vec().into_iter().filter(|sheet| sheet.typ == calamine::SheetType::WorkSheet)
    {
        let mut first = Vec::new();
        rows(&mut book, file, &sheet.name, HEADER_ROWS, |_, row| {
            first.push(row.iter().map(|cell| cell.to_string().trim().to_owned()).collect());
            Ok(())
        })?;
        match Header::find(&first, sink.request) {
            Ok(header) => found.push((sheet.name, header)),
            Err(error) if !first.is_empty() => failure = failure.or(Some(error)),
            Err(_) => {}
        }
    }
    let (sheet, header) = match found.as_slice() {
        [only] => only,
        [] => return failure.map_or(Ok(()), Err).context(file.to_owned()),
        [(a, _), (b, _), ..] => bail!(problem(
            format!("{file}: the sheets {a:?} and {b:?} both have the needed columns"),
            "save each sheet that you want as a file of its own",
        )),
    };
    let mut seen = 0;
    rows(&mut book, file, sheet, usize::MAX, |line, row| {
        seen += 1;
        if seen <= header.skipped + 1 {
            return Ok(());
        }
        header.push(sink, line, |at| match row.get(at) {
            None => Cell::Empty,
            Some(Data::DateTime(_) | Data::DateTimeIso(_) | Data::DurationIso(_)) => Cell::Other("a date"),
            Some(Data::Error(_)) => Cell::Other("a formula's error"),
            // A spreadsheet stores "1947" as a number unasked, so here a number is a text, as in its CSV.
            Some(cell) => Cell::text(&cell.to_string()),
        })
    })
}

/// Streams the first `limit` rows that are not blank, each with its number in the sheet.
fn rows(
    book: &mut Xlsx<BufReader<File>>,
    file: &str,
    sheet: &str,
    limit: usize,
    mut each: impl FnMut(u64, Vec<Data>) -> Result<()>,
) -> Result<()> {
    let mut cells = book.worksheet_cells_reader(sheet).map_err(damaged(file, "xlsx"))?;
    let (mut row, mut line, mut sent) = (Vec::new(), 0, 0);
    while let Some(cell) = cells.next_cell().map_err(damaged(file, "xlsx"))? {
        let (at, column) = (u64::from(cell.get_position().0) + 1, cell.get_position().1 as usize);
        ensure!(column < MAX_COLUMNS, damaged(file, "xlsx")("a cell lies past the last column"));
        if at != line && !row.is_empty() {
            each(line, std::mem::take(&mut row))?;
            sent += 1;
            if sent == limit {
                return Ok(());
            }
        }
        line = at;
        let value = Data::from(cell.get_value().clone());
        if !value.to_string().trim().is_empty() {
            row.resize(row.len().max(column + 1), Data::Empty);
            row[column] = value;
        }
    }
    if row.is_empty() { Ok(()) } else { each(line, row) }
}
