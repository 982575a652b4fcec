//! A check of the counts within delta-encoded text. The library reserves whatever memory they ask for.

use parquet::basic::Encoding;
use parquet::column::page::{Page, PageMetadata, PageReader};
use parquet::errors::{ParquetError, Result};
use parquet::schema::types::ColumnDescPtr;

/// A column's pages, each checked before the library decodes it.
pub(super) struct Counted<R> {
    pub pages: R,
    pub column: ColumnDescPtr,
}

impl<R: PageReader> PageReader for Counted<R> {
    fn get_next_page(&mut self) -> Result<Option<Page>> {
        match self.pages.get_next_page()? {
            Some(page) if check(&page, &self.column).is_none() => {
                Err(ParquetError::General("a page of delta-encoded text has a wrong count".into()))
            }
            page => Ok(page),
        }
    }

    fn peek_next_page(&mut self) -> Result<Option<PageMetadata>> {
        self.pages.peek_next_page()
    }

    fn skip_next_page(&mut self) -> Result<()> {
        self.pages.skip_next_page()
    }

    fn supports_deferred_dictionary(&self) -> bool {
        self.pages.supports_deferred_dictionary()
    }

    fn take_deferred_dictionary(&mut self) -> Result<Option<Page>> {
        self.pages.take_deferred_dictionary()
    }

    fn at_record_boundary(&mut self) -> Result<bool> {
        self.pages.at_record_boundary()
    }
}

impl<R: PageReader> Iterator for Counted<R> {
    type Item = Result<Page>;

    fn next(&mut self) -> Option<Self::Item> {
        self.get_next_page().transpose()
    }
}

/// After its levels, such a page has a list of lengths, or one of the prefixes' and one of the suffixes'.
fn check(page: &Page, column: &ColumnDescPtr) -> Option<()> {
    let lists = match page.encoding() {
        Encoding::DELTA_LENGTH_BYTE_ARRAY => 1,
        Encoding::DELTA_BYTE_ARRAY => 2,
        _ => return Some(()),
    };
    let (mut bytes, values) = (&page.buffer()[..], page.num_values() as usize);
    match *page {
        Page::DataPageV2 { def_levels_byte_len, rep_levels_byte_len, .. } => {
            bytes.split_off(..def_levels_byte_len as usize + rep_levels_byte_len as usize)?;
        }
        Page::DataPage { rep_level_encoding, def_level_encoding, .. } => {
            let levels = [(column.max_rep_level(), rep_level_encoding), (column.max_def_level(), def_level_encoding)];
            for (top, encoding) in levels.into_iter().filter(|&(top, _)| top > 0) {
                let length = match encoding {
                    Encoding::RLE => u32::from_le_bytes(bytes.split_off(..4)?.try_into().ok()?) as usize,
                    _ => (values * (top.ilog2() as usize + 1)).div_ceil(8),
                };
                bytes.split_off(..length)?;
            }
        }
        Page::DictionaryPage { .. } => return Some(()),
    }
    // A page of nothing but nulls may end here.
    (0..lists).try_for_each(|_| if bytes.is_empty() { Some(()) } else { skip_list(&mut bytes, values) })
}

/// Takes a `DELTA_BINARY_PACKED` list of at most `most` numbers. Its header ends with the first. Each block has its
/// least delta, a width in bits for each of its parts, and those parts that hold any number.
fn skip_list(bytes: &mut &[u8], most: usize) -> Option<()> {
    let [block, parts, count, _] = [varint(bytes)?, varint(bytes)?, varint(bytes)?, varint(bytes)?];
    let part = block.checked_div(parts).filter(|&part| part > 0 && count <= most)?;
    let mut left = count.saturating_sub(1).div_ceil(part);
    while left > 0 {
        varint(bytes)?;
        for &width in bytes.split_off(..parts)?.iter().take(left) {
            bytes.split_off(..(part.checked_mul(width.into())? / 8).min(bytes.len()))?;
        }
        left = left.saturating_sub(parts);
    }
    Some(())
}

/// Takes a number with seven bits to a byte, the lowest first.
pub(super) fn varint(bytes: &mut &[u8]) -> Option<usize> {
    let digits = bytes.split_off(..=bytes.iter().position(|&byte| byte < 128)?)?;
    Some(digits.iter().rev().fold(0, |number, &digit| number << 7 | usize::from(digit & 127)))
}
