//! The log again, as a TensorBoard event file: protobuf `Event`s in TFRecord frames.
//!
//! Each job empties the earlier files and makes its own from the log, so a step that is trained twice still shows once.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};
use serde_json::Value;

const FOLDER: &str = "tensorboard";
const ENDING: &str = ".kern-train";

pub struct Board {
    file: File,
    path: PathBuf,
    /// Counted through all stages.
    steps: u64,
}

impl Board {
    /// Starts the run's event file afresh, with the lines that its log has so far.
    pub fn start(run: &Path, log: &[u8]) -> Result<Self> {
        let (folder, now) = (run.join(FOLDER), now());
        // A TensorBoard that is watching notices only a new name, which must sort after the old. Its Python
        // loader never moves on from a file that has been deleted.
        let path = folder.join(format!("events.out.tfevents.{now:.6}{ENDING}"));
        let create = || {
            fs::create_dir_all(&folder)?;
            let ours = folder.read_dir()?.flatten().filter(|old| old.file_name().to_string_lossy().ends_with(ENDING));
            ours.map(|old| old.path()).try_for_each(|old| fs::write(old, []))?;
            // A `SessionLog` with the status START makes it forget the old file's steps.
            let opening = [field(3, b"brain.Event:2"), field(7, &[1 << 3, 1])];
            let mut file = File::create(&path)?;
            file.write_all(&opening.map(|content| record(now, 0, &content)).concat()).map(|()| file)
        };
        let mut board = Self { file: create().with_context(|| path.display().to_string())?, path, steps: 0 };
        board.append(log)?;
        Ok(board)
    }

    /// Adds whole lines of the log. The last is dated now, and the others back from it by their `seconds`.
    pub fn append(&mut self, lines: &[u8]) -> Result<()> {
        let parsed = || lines.split_inclusive(|&byte| byte == b'\n').map(serde_json::from_slice::<Value>);
        let seconds = |line: &Value| line["seconds"].as_f64().unwrap_or(0.0);
        let (mut time, mut bytes) = (now() - parsed().flatten().map(|line| seconds(&line)).sum::<f64>(), Vec::new());
        for line in parsed().map(Result::unwrap_or_default) {
            (time, self.steps) = (time + seconds(&line), self.steps + 1);
            bytes.extend(record(time, self.steps, &summary(&line)));
        }
        self.file.write_all(&bytes).with_context(|| self.path.display().to_string())
    }
}

fn now() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}

/// A line's numbers by tag. TensorBoard groups them by what stands before the slash.
fn scalars(line: &Value) -> impl Iterator<Item = (String, f32)> {
    let own = ["loss", "lr", "gradient_norm", "tokens", "seconds"].map(|key| (format!("train/{key}"), &line[key]));
    let groups = [
        ("loss", "languages", ""),
        ("weights", "weights", ""),
        ("validation_loss", "validation", "/loss"),
        ("validation_p1", "validation", "/p@1"),
    ];
    let by_language = groups.into_iter().flat_map(|(group, key, within)| {
        let languages = line[key].as_object().into_iter().flatten();
        languages.filter_map(move |(language, value)| Some((format!("{group}/{language}"), value.pointer(within)?)))
    });
    own.into_iter().chain(by_language).filter_map(|(tag, value)| Some((tag, value.as_f64()? as f32)))
}

/// An `Event`'s `summary` field, with a tag and a `simple_value` for each number.
fn summary(line: &Value) -> Vec<u8> {
    let value = |(tag, value): (String, f32)| {
        field(1, &[&field(1, tag.as_bytes())[..], &[2 << 3 | 5], &value.to_le_bytes()].concat())
    };
    field(5, &Vec::from_iter(scalars(line).flat_map(value)))
}

/// An `Event` of `wall_time`, `step` and the field in `content`, in its frame.
fn record(time: f64, step: u64, content: &[u8]) -> Vec<u8> {
    let event = [&[1 << 3 | 1][..], &time.to_le_bytes(), &[2 << 3], &varint(step), content].concat();
    let length = (event.len() as u64).to_le_bytes();
    [&length[..], &checksum(&length), &event, &checksum(&event)].concat()
}

/// A protobuf field that holds a string or a message.
fn field(number: u8, bytes: &[u8]) -> Vec<u8> {
    [&[number << 3 | 2][..], &varint(bytes.len() as u64), bytes].concat()
}

fn varint(value: u64) -> Vec<u8> {
    if value < 128 { vec![value as u8] } else { [vec![value as u8 | 128], varint(value >> 7)].concat() }
}

/// CRC-32C, masked as in TFRecord.
fn checksum(bytes: &[u8]) -> [u8; 4] {
    let shift = |crc: u32, _| crc >> 1 ^ if crc & 1 == 1 { 0x82f6_3b78 } else { 0 };
    let crc = !bytes.iter().fold(!0, |crc, &byte| (0..8).fold(crc ^ u32::from(byte), shift));
    crc.rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The expected bytes are from TensorBoard 2.22's own `Event` and `RecordWriter`.
    #[test]
    fn a_step_has_the_bytes_that_tensorboard_writes() {
        let line = serde_json::json!({ "stage": "mixed", "loss": 0.25, "validation": { "hi": { "p@1": 0.5 } } });
        let ours: String = record(1.5, 300, &summary(&line)).iter().map(|byte| format!("{byte:02x}")).collect();
        let theirs = "3a000000000000001295eae209000000000000f83f10ac022a2c0a110a0a747261696e2f6c6f7373150000803e\
                      0a170a1076616c69646174696f6e5f70312f6869150000003f86bd0949";
        assert_eq!(ours, theirs);
    }
}
