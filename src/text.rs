//! Values as text: lists, columns and digests.

use std::collections::HashSet;
use std::hash::Hash;
use std::ops::Range;

use unicode_width::UnicodeWidthStr;

/// Each value once, in order of first appearance.
pub fn distinct<T: Copy + Eq + Hash>(values: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut seen = HashSet::new();
    values.into_iter().filter(|&value| seen.insert(value)).collect()
}

/// The values with commas between them.
pub fn list(values: impl IntoIterator<Item = impl ToString>) -> String {
    values.into_iter().map(|value| value.to_string()).collect::<Vec<_>>().join(", ")
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// `text` on one line, without the control characters that a terminal would obey.
pub fn one_line(text: &str) -> String {
    text.replace(char::is_control, " ")
}

/// Aligns rows of equal length: the columns of `numbers` to the right, the others to the left. Empty ones vanish.
pub fn align(rows: &[Vec<String>], numbers: Range<usize>) -> String {
    let rows: Vec<Vec<String>> = rows.iter().map(|row| row.iter().map(|cell| one_line(cell)).collect()).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].width()).max().unwrap_or(0);
    let widths: Vec<usize> = (0..rows.first().map_or(0, Vec::len)).map(width).collect();
    let line = |row: &Vec<String>| {
        let cells = row.iter().zip(&widths).enumerate().filter(|(_, (_, width))| **width > 0);
        let padded = cells.map(|(column, (cell, width))| {
            let padding = " ".repeat(width - cell.width());
            if numbers.contains(&column) { format!("{padding}{cell}") } else { format!("{cell}{padding}") }
        });
        format!("{}\n", padded.collect::<Vec<_>>().join("  ").trim_end())
    };
    rows.iter().map(line).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_line_up_by_display_width_and_control_characters_are_inert() {
        let rows =
            [["set", "", "n"], ["日本", "", "10"], ["a\x1b\nb", "", "5"]].map(|row| row.map(String::from).to_vec());
        assert_eq!(align(&rows, 2..3), "set    n\n日本  10\na  b   5\n");
    }
}
