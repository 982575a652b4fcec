//! Fetches one blob: resumed from what an earlier attempt left, checked, then renamed into place.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::Path;

use anyhow::Result;
use sha2::{Digest, Sha256};
use ureq::http::Method;

use super::cache::unwritable;
use super::client::{Client, RETRIES, transient};
use super::is_hash;
use crate::error::problem;
use crate::progress::Progress;
use crate::text::hex;

const BUFFER: usize = 1 << 18;

pub struct Download<'a> {
    pub client: &'a Client,
    pub url: &'a str,
    pub label: &'a str,
    pub size: u64,
    /// For a file in large-file storage, as weights and data are, this is its SHA-256.
    pub etag: &'a str,
}

impl Download<'_> {
    /// The caller holds the blob's lock.
    pub fn save(&self, blob: &Path) -> Result<()> {
        let partial = blob.with_file_name(format!("{}.incomplete", self.etag));
        let failed = unwritable(&partial);
        let file = File::options().create(true).append(true).open(&partial).map_err(&failed)?;
        // What an earlier process left may be at fault, so a resumed file gets a second, clean start.
        let starts = if file.metadata()?.len() > 0 { 2 } else { 1 };
        for _ in 0..starts {
            let mut progress = Progress::bytes(self.label, self.size);
            // The retries start afresh after any attempt that got further than all before it.
            let mut done = file.metadata()?.len();
            while done < self.size {
                done = self.client.retry(RETRIES, || {
                    let result = self.append(&file, &partial, &mut progress);
                    let length = file.metadata()?.len();
                    if length > done { Ok(length) } else { result.and(Err(transient("the download stopped early"))) }
                })?;
            }
            if done == self.size && (!is_hash(self.etag, 64) || sha256(&partial)? == self.etag) {
                return file.sync_all().and_then(|()| fs::rename(&partial, blob)).map_err(&failed);
            }
            file.set_len(0).map_err(&failed)?;
        }
        fs::remove_file(&partial).map_err(&failed)?;
        let fix = "run again; if it fails again, check HF_ENDPOINT and any proxy";
        Err(problem("the download does not have the size and checksum that the hub gave", fix))
    }

    /// Appends what one request brings.
    fn append(&self, mut file: &File, path: &Path, progress: &mut Progress) -> Result<()> {
        let mut from = file.metadata()?.len();
        let response = self.client.send(&Method::GET, self.url, from)?;
        match response.status().as_u16() {
            206 => {}
            // The server ignored the range.
            200 => {
                from = 0;
                file.set_len(0).map_err(unwritable(path))?;
            }
            _ => return Err(transient(format!("the hub answered {}", response.status()))),
        }
        progress.start_at(from);
        // One byte too many is enough to show that the file is the wrong one.
        let body = response.into_body().into_reader().take((self.size - from).saturating_add(1));
        let mut body = BufReader::with_capacity(BUFFER, body);
        loop {
            let bytes = body.fill_buf().map_err(|error| transient(format!("the download broke off: {error}")))?;
            let count = bytes.len();
            if count == 0 {
                return Ok(());
            }
            file.write_all(bytes).map_err(unwritable(path))?;
            progress.advance(count as u64);
            body.consume(count);
        }
    }
}

fn sha256(path: &Path) -> io::Result<String> {
    let (mut file, mut hasher, mut buffer) = (File::open(path)?, Sha256::new(), vec![0; BUFFER]);
    while let count @ 1.. = file.read(&mut buffer)? {
        hasher.update(&buffer[..count]);
    }
    Ok(hex(&hasher.finalize()))
}
