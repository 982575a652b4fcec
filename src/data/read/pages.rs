//! A check of each Parquet page's header. The library reserves whatever memory that asks for, and has no limit.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};

use bytes::Bytes;
use parquet::errors::Result;
use parquet::file::reader::{ChunkReader, Length};

use super::delta::varint;

const MAX_PAGE: u64 = 512 << 20;
const DICTIONARY_PAGE: u64 = 2;
/// The low four bits of a field's first byte, in Thrift's compact protocol.
const I32: u8 = 5;
const STRUCT: u8 = 12;

/// A file for the library's page readers, which take headers from `get_read` and all else from `get_bytes`.
pub(super) struct Pages(pub File);

impl Length for Pages {
    fn len(&self) -> u64 {
        self.0.len()
    }
}

impl ChunkReader for Pages {
    type T = Header;

    fn get_read(&self, start: u64) -> Result<Header> {
        Ok(Header { bytes: self.0.get_read(start)?, is_checked: false })
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes> {
        self.0.get_bytes(start, length)
    }
}

/// Checked when it is first read, since the library also opens readers where there is no header, and drops them.
pub(super) struct Header {
    bytes: BufReader<File>,
    is_checked: bool,
}

impl Read for Header {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if !std::mem::replace(&mut self.is_checked, true) {
            check(self.bytes.fill_buf()?).map_err(io::Error::other)?;
        }
        self.bytes.read(buffer)
    }
}

/// A header starts with integers: its kind, its unpacked size and one or two more. Then comes a struct, which starts
/// with the count of values.
fn check(mut header: &[u8]) -> Result<(), String> {
    let numbers: Vec<u64> = std::iter::from_fn(|| integer(&mut header)).collect();
    let values =
        header.split_first().filter(|(tag, _)| *tag & 15 == STRUCT).and_then(|(_, mut rest)| integer(&mut rest));
    match (&numbers[..], values) {
        (&[_, size, ..], _) if size > MAX_PAGE => Err(format!("a page unpacks to over {} MiB", MAX_PAGE >> 20)),
        (&[DICTIONARY_PAGE, size, ..], Some(values)) if values > size => {
            Err("a dictionary has more values than bytes".into())
        }
        _ => Ok(()),
    }
}

/// Takes an `i32` field: a tag, then a number whose lowest bit is the sign.
fn integer(bytes: &mut &[u8]) -> Option<u64> {
    *bytes = bytes.split_first().filter(|(tag, _)| *tag & 15 == I32)?.1;
    Some(varint(bytes)? as u64 >> 1)
}
