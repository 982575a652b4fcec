//! Parquet, a leaf column at a time, so that unwanted columns and row groups are never read.

use std::fs::File;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Once};

use anyhow::{Context, Result, ensure};
use parquet::column::reader::{ColumnReader, ColumnReaderImpl, get_column_reader};
use parquet::data_type::DataType;
use parquet::errors::ParquetError;
use parquet::file::metadata::{ParquetMetaDataReader, RowGroupMetaData};
use parquet::file::reader::SerializedPageReader;
use parquet::schema::types::{ColumnDescPtr, SchemaDescriptor};

use super::delta::Counted;
use super::pages::Pages;
use super::{Cell, MAX_ROW, Sink, damaged, long_row, utf8};
use crate::data::columns::Field;
use crate::error::problem;

/// pyarrow can write a page without values. The library stops there as if the column had ended, until asked again.
const EMPTY_PAGES: usize = 8;

/// The leaves that hold one field. As in JSON, a struct stands for its `text`, after its `title`.
struct Leaves {
    field: Field,
    text: Option<usize>,
    title: Option<usize>,
}

impl Leaves {
    fn find(schema: &SchemaDescriptor, field: Field, root: usize) -> Self {
        let all: Vec<usize> = (0..schema.num_columns()).filter(|&at| schema.get_column_root_idx(at) == root).collect();
        let named = |name: &str| {
            let is_under = |leaf: &ColumnDescPtr| leaf.path().parts()[1..].iter().any(|p| p.eq_ignore_ascii_case(name));
            all.iter().copied().find(|&at| is_under(&schema.column(at)))
        };
        Self { field, text: if let [only] = all[..] { Some(only) } else { named("text") }, title: named("title") }
    }
}

pub(super) fn read(disk: File, sink: &mut Sink) -> Result<()> {
    let name = sink.file;
    let metadata = ParquetMetaDataReader::new().parse_and_finish(&disk).map_err(damaged(name, "Parquet"))?;
    let pages = Arc::new(Pages(disk));
    let schema = metadata.file_metadata().schema_descr();
    let header: Vec<String> = schema.root_schema().get_fields().iter().map(|field| field.name().to_owned()).collect();
    let binding = sink.request.bind(&header).context(name.to_owned())?;
    let fields: Vec<Leaves> =
        sink.request.wanted(&binding).map(|(field, at)| Leaves::find(schema, field, at)).collect();

    for group in metadata.row_groups() {
        let end = sink.index.saturating_add(u64::try_from(group.num_rows()).map_err(damaged(name, "Parquet"))?);
        let open = |leaf: Option<usize>| leaf.map(|at| Leaf::open(&pages, group, at)).transpose();
        let leaves = fields.iter().map(|leaves| Ok((leaves.field, open(leaves.text)?, open(leaves.title)?)));
        let mut leaves = without_panic(|| leaves.collect::<Result<Vec<_>>>()).context(name.to_owned())?;

        while let Some(index) = sink.next_wanted().filter(|&index| index < end) {
            let skip = (index - sink.index) as usize;
            sink.index = index;
            let mut cells = Vec::new();
            for (field, text, title) in &mut leaves {
                let next =
                    |leaf: &mut Leaf| without_panic(|| leaf.next(skip)).with_context(|| sink.place(None).to_string());
                let texts = text.as_mut().map_or(Ok(vec![Cell::Other("a struct without \"text\"")]), next)?;
                let mut titles = title.as_mut().map_or(Ok(Vec::new()), next)?.into_iter();
                cells.extend(texts.into_iter().map(|text| match titles.next() {
                    Some(Cell::Text(title)) => (*field, text.titled(&title)),
                    _ => (*field, text),
                }));
            }
            sink.push(None, &binding, cells)?;
        }
        sink.index = end;
    }
    Ok(())
}

/// The library panics on some corrupt pages. That is the file's fault, so it becomes an error and prints nothing.
fn without_panic<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    thread_local!(static IS_GUARDED: std::cell::Cell<bool> = const { std::cell::Cell::new(false) });
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            if !IS_GUARDED.get() {
                report(info);
            }
        }));
    });
    IS_GUARDED.set(true);
    let result = panic::catch_unwind(AssertUnwindSafe(work));
    IS_GUARDED.set(false);
    result.unwrap_or_else(|_| Err(problem("a Parquet page is corrupt", "copy, download or save the file again")))
}

struct Leaf {
    reader: ColumnReader,
    column: ColumnDescPtr,
}

impl Leaf {
    fn open(pages: &Arc<Pages>, group: &RowGroupMetaData, at: usize) -> Result<Self> {
        let (chunk, column) = (group.column(at), group.column(at).column_descr_ptr());
        let pages = SerializedPageReader::new(pages.clone(), chunk, group.num_rows() as usize, None);
        let pages =
            Box::new(Counted { pages: pages.map_err(damaged(column.name(), "Parquet"))?, column: column.clone() });
        Ok(Self { reader: get_column_reader(column.clone(), pages), column })
    }

    /// The cells of the row that follows the next `skip` rows.
    fn next(&mut self, skip: usize) -> Result<Vec<Cell>> {
        fn literal(value: &impl ToString) -> Result<Cell> {
            Ok(Cell::Literal(value.to_string()))
        }
        let (column, mut size) = (&self.column, 0);
        match &mut self.reader {
            ColumnReader::ByteArrayColumnReader(reader) => row(reader, column, skip, |bytes| {
                size += bytes.len();
                ensure!(size <= MAX_ROW, long_row());
                utf8(bytes.data()).map(Cell::text)
            }),
            ColumnReader::BoolColumnReader(reader) => row(reader, column, skip, literal),
            ColumnReader::Int32ColumnReader(reader) => row(reader, column, skip, literal),
            ColumnReader::Int64ColumnReader(reader) => row(reader, column, skip, literal),
            ColumnReader::FloatColumnReader(reader) => row(reader, column, skip, literal),
            ColumnReader::DoubleColumnReader(reader) => row(reader, column, skip, literal),
            _ => Ok(vec![Cell::Other("binary data")]),
        }
    }
}

fn row<T: DataType>(
    reader: &mut ColumnReaderImpl<T>,
    column: &ColumnDescPtr,
    skip: usize,
    mut cell: impl FnMut(&T::T) -> Result<Cell>,
) -> Result<Vec<Cell>> {
    let (mut levels, mut repeats, mut values) = (Vec::new(), Vec::new(), Vec::new());
    let damaged = damaged(column.name(), "Parquet");
    // The library's own skipping never ends on a list whose levels are cut short, so lists are read and dropped.
    let dropped = if column.max_rep_level() > 0 { skip } else { 0 };
    reader.skip_records(skip - dropped).map_err(&damaged)?;
    for _ in 0..=dropped {
        levels.clear();
        repeats.clear();
        values.clear();
        for _ in 0..=EMPTY_PAGES {
            if reader.read_records(1, Some(&mut levels), Some(&mut repeats), &mut values).map_err(&damaged)?.0 == 1 {
                break;
            }
        }
        ensure!(levels.len() + values.len() > 0, damaged(ParquetError::EOF("the column ends early".into())));
    }
    if column.max_def_level() == 0 {
        return values.iter().map(cell).collect();
    }
    // The top definition level is a value. Below that of the innermost list there is no element; between is a null.
    let mut values = values.iter();
    let elements = levels.into_iter().filter(|&level| level >= column.repeated_ancestor_def_level());
    let present = elements.map(|level| if level == column.max_def_level() { values.next() } else { None });
    present.map(|value| value.map_or(Ok(Cell::Empty), &mut cell)).collect()
}
