//! Bytes as UTF-8 text, in rows of a limited size.

use std::io::{self, BufRead, BufReader, Read};

use anyhow::{Context, Result};
use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::error::problem;

pub const MAX_ROW: usize = 16 << 20;

/// A text file as UTF-8. Reading fails once a row passes the limit, before it can fill the memory.
pub struct Input<'a> {
    text: Box<dyn Read + 'a>,
    /// Bytes since the last row ended. Readers set it back to 0.
    pub row: std::rc::Rc<std::cell::Cell<usize>>,
}

impl<'a> Input<'a> {
    pub fn new(bytes: &'a mut dyn Read) -> Self {
        let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes);
        Self { text: Box::new(text), row: Default::default() }
    }

    /// Calls `each` with every line that is not blank, and its number. Lines end in LF, CRLF or CR.
    pub fn lines(&mut self, file: &str, mut each: impl FnMut(u64, &str) -> Result<()>) -> Result<()> {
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

pub fn utf8(bytes: &[u8]) -> Result<&str> {
    str::from_utf8(bytes).map_err(|_| problem("the text is not UTF-8", "save it as UTF-8; in Excel, as \"CSV UTF-8\""))
}

pub fn long_row() -> anyhow::Error {
    let cause = format!("a row or article is longer than {} MiB", MAX_ROW >> 20);
    problem(cause, "look for an unclosed quote, or split it")
}
