//! NumPy `.npy` files of f32 rows, streamed in both directions.

use std::fs::File;
use std::io::BufReader;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use npyz::{NpyFile, NpyReader, Order, WriteOptions, WriterBuilder};

use super::hash;
use crate::error::problem;
use crate::output::{self, Output};

const FIX: &str = "write it again with `kern-train encode`";

/// Writes a `[rows, width]` array from blocks of whole rows. Each block is asked for once the last is written.
pub fn write(path: &Path, rows: usize, width: usize, blocks: impl Iterator<Item = Result<Vec<f32>>>) -> Result<()> {
    let mut output = Output::create(path)?;
    let shape = [rows as u64, width as u64];
    let mut array = WriteOptions::<f32>::new().default_dtype().shape(&shape).writer(&mut output).begin_nd()?;
    for block in blocks {
        array.extend(block?)?;
    }
    array.finish()?;
    output.finish()
}

/// The file beside `vectors` that holds a hash of each row's text. Some readers refuse an array with more in it.
pub fn hashes_path(vectors: &Path) -> PathBuf {
    let mut path = vectors.as_os_str().to_owned();
    path.push(".hashes");
    path.into()
}

pub fn write_hashes(vectors: &Path, texts: &[&str]) -> Result<()> {
    output::write(&hashes_path(vectors), texts.iter().flat_map(|text| hash(text).to_le_bytes()).collect::<Vec<_>>())
}

/// Refuses `texts` if `vectors` were made from others.
pub fn check_hashes<'a>(vectors: &Path, texts: impl Iterator<Item = &'a str>) -> Result<()> {
    let (path, name) = (hashes_path(vectors), vectors.display());
    if !path.exists() {
        eprintln!("warning: without {}, a passage that changed after {name} was made can go unnoticed", path.display());
        return Ok(());
    }
    let bytes = std::fs::read(&path).with_context(|| path.display().to_string())?;
    let mut known = bytes.as_chunks().0.iter().map(|&bytes| u64::from_le_bytes(bytes));
    match texts.map(hash).position(|hash| known.next() != Some(hash)) {
        None => Ok(()),
        Some(row) => bail!(problem(
            format!("passage {} is new or has changed since {name} was made", row + 1),
            format!("{FIX}; if another program has rewritten it, delete {}", path.display()),
        )),
    }
}

pub struct Reader {
    pub name: String,
    pub rows: usize,
    pub width: usize,
    values: NpyReader<f32, BufReader<File>>,
}

impl Reader {
    pub fn open(path: &Path) -> Result<Self> {
        let name = path.display().to_string();
        let file = BufReader::new(File::open(path).context(name.clone())?);
        let array = NpyFile::new(file).map_err(|error| problem(format!("{name}: not a .npy file: {error}"), FIX))?;
        let (&[rows, width], Order::C) = (array.shape(), array.order()) else {
            bail!(problem(format!("{name}: the array is not a row-major matrix, a row for each text"), FIX));
        };
        let kind = array.dtype().descr();
        let values = array.data().map_err(|_| problem(format!("{name}: the values are {kind}, not float32"), FIX))?;
        Ok(Self { name, rows: rows as usize, width: width as usize, values })
    }

    /// The next `rows` rows.
    pub fn read(&mut self, rows: usize) -> Result<Vec<f32>> {
        let values: Result<_, _> = self.values.by_ref().take(rows * self.width).collect();
        values.map_err(|error| problem(format!("{}: the file is cut off or unreadable: {error}", self.name), FIX))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A file laid out as NumPy's format description says.
    fn numpy(descr: &str, fortran: &str, shape: &str, data: &[u8]) -> Result<Reader> {
        let header = format!("{{'descr': '{descr}', 'fortran_order': {fortran}, 'shape': {shape}, }}");
        let file = tempfile::NamedTempFile::new()?;
        std::fs::write(&file, [b"\x93NUMPY\x01\x00\x76\x00", format!("{header:117}\n").as_bytes(), data].concat())?;
        Reader::open(file.path())
    }

    #[test]
    fn rows_written_in_blocks_read_back_in_other_blocks() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("v.npy");
        write(&path, 3, 2, [vec![1.0, 2.0], vec![3.0, 4.0, 5.0, 6.0]].map(Ok).into_iter()).unwrap();
        let mut reader = Reader::open(&path).unwrap();
        assert_eq!((reader.rows, reader.width), (3, 2));
        assert_eq!([reader.read(2).unwrap(), reader.read(1).unwrap()], [vec![1.0, 2.0, 3.0, 4.0], vec![5.0, 6.0]]);
    }

    #[test]
    fn other_arrays_and_cut_off_files_are_refused() {
        let one = 1f32.to_le_bytes();
        assert_eq!(numpy("<f4", "False", "(1, 1)", &one).unwrap().read(1).unwrap(), [1.0]);
        for (array, cause) in [
            (numpy("<f8", "False", "(1, 1)", &[0; 8]), "not float32"),
            (numpy("<f4", "True", "(1, 1)", &one), "row-major"),
            (numpy("<f4", "False", "(1,)", &one), "row-major"),
            (numpy("<f4", "False", "(1, 2)", &one), "cut off"),
        ] {
            assert!(array.and_then(|mut reader| reader.read(1)).unwrap_err().to_string().contains(cause), "{cause}");
        }
    }
}
