//! Writes Parquet files of strings, for the tests and the data benchmark.

use std::fs::File;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use parquet::basic::Compression;
use parquet::data_type::{ByteArray, ByteArrayType};
use parquet::file::properties::{EnabledStatistics, WriterProperties, WriterPropertiesBuilder};
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::parser::parse_message_type;

const GROUP_ROWS: usize = 1000;

pub fn text_field(name: &str) -> String {
    format!("optional binary {name} (STRING);")
}

/// The columns of `rlhn/rlhn-680K`.
pub fn rlhn_fields() -> String {
    let fields = ["docid", "text", "title"].map(text_field).concat();
    let passages = ["positive_passages", "negative_passages"].map(|name| {
        format!("optional group {name} (LIST) {{ repeated group list {{ optional group element {{ {fields} }} }} }}")
    });
    [text_field("query_id"), text_field("query"), passages.concat(), text_field("subset")].concat()
}

/// `values` gives the strings of one row in the leaf column with that path.
pub fn write(path: &Path, fields: &str, rows: Range<usize>, values: impl FnMut(&[String], usize) -> Vec<ByteArray>) {
    write_with(WriterProperties::builder().set_compression(Compression::SNAPPY), path, fields, rows, values);
}

pub fn write_with(
    properties: WriterPropertiesBuilder,
    path: &Path,
    fields: &str,
    rows: Range<usize>,
    mut values: impl FnMut(&[String], usize) -> Vec<ByteArray>,
) {
    let schema = Arc::new(parse_message_type(&format!("message schema {{ {fields} }}")).unwrap());
    let properties = Arc::new(properties.set_statistics_enabled(EnabledStatistics::None).build());
    let mut file = SerializedFileWriter::new(File::create(path).unwrap(), schema, properties).unwrap();
    for rows in rows.collect::<Vec<_>>().chunks(GROUP_ROWS) {
        let mut group = file.next_row_group().unwrap();
        while let Some(mut column) = group.next_column().unwrap() {
            let leaf = column.typed::<ByteArrayType>().get_descriptor().clone();
            let all = rows.iter().flat_map(|&row| values(leaf.path().parts(), row).into_iter().enumerate());
            let (repeats, values): (Vec<_>, Vec<_>) = all.map(|(at, value)| (i16::from(at > 0), value)).unzip();
            let levels = vec![leaf.max_def_level(); values.len()];
            column.typed::<ByteArrayType>().write_batch(&values, Some(&levels), Some(&repeats)).unwrap();
            column.close().unwrap();
        }
        group.close().unwrap();
    }
    file.close().unwrap();
}
